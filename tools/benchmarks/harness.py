"""Timing of functions and commands."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

#: The builtin model that the benchmarks run, whichever is the default.
MODEL = 'owlvit_vrd'
# Short jobs are repeated until their total measured time reaches this.
MIN_TOTAL_SECONDS = 3.0

# A child inherits its parent's ru_maxrss, so a small intermediate process starts the command.
_MEASURE_SCRIPT = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
print('\\0', time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


@dataclass
class Row:
    """One row of the table. ``check`` compares the output with the baseline's."""

    workload: str
    seconds: float
    baseline: str = ''
    baseline_seconds: float | None = None
    check: str = ''


def time_in_turn(*jobs: Callable[[], object], rounds: int = 3, warm_up: bool = True) -> list[float]:
    """Return each job's median seconds. The jobs are interleaved, so load affects all equally."""
    if warm_up:
        for job in jobs:
            job()
    durations: list[list[float]] = [[] for _ in jobs]
    while len(durations[0]) < rounds or sum(map(sum, durations)) < MIN_TOTAL_SECONDS:
        for job, job_durations in zip(jobs, durations):
            start = _get_synchronized_time()
            job()
            job_durations.append(_get_synchronized_time() - start)
    return list(map(statistics.median, durations))


def _get_synchronized_time() -> float:
    """``time.perf_counter()``, after any queued CUDA kernels have finished."""
    if (torch := sys.modules.get('torch')) and torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


class CommandResult(NamedTuple):
    seconds: float
    peak_gb: float
    output: bytes

    @property
    def peak(self) -> str:
        return f'{self.peak_gb:.2f} GB'


def run_command(*arguments: object, program: str = 'mmrahp', **environment: str) -> CommandResult:
    """Run ``python -m program`` in a subprocess, with ``environment`` added to this process's."""
    command = [sys.executable, '-c', _MEASURE_SCRIPT, sys.executable, '-m', program]
    process = subprocess.run(
        [*command, *map(str, arguments)],
        env={**os.environ, **environment},
        stdout=subprocess.PIPE,
        check=True,
    )
    output, _, measurements = process.stdout.rpartition(b'\0')
    seconds, kilobytes = map(float, measurements.split())
    return CommandResult(seconds, kilobytes / 2**20, output)
