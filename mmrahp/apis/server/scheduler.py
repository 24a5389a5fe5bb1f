"""Running model code in threads that can be paused and cancelled between torch operations."""

import asyncio
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from mmrahp.encoders.text_cache import WAIT_FOR_LOCKS

# Each prediction allocates scores for all pairs and prompts, so this bounds the peak memory.
MAX_RUNNING_JOBS = 2
# A job's level rises when its CPU time reaches this, and again each time that it quadruples.
FIRST_LEVEL_SECONDS = 0.5
# The time between two scheduling decisions for a job.
TIME_SLICE_SECONDS = 0.01
# A longer slice, such as a download of weights, is not followed by a longer pause.
MAX_SLICE_SECONDS = 0.5
# Preempted jobs together pause this many times longer than they run, so that none starves.
PAUSE_RATIO = 6


class _JobCancelled(BaseException):
    """Unwinds a job's thread. Model code that catches ``Exception`` must not stop it."""


@dataclass(eq=False)
class _Job:
    cpu_seconds: float = 0.0
    is_cancelled: bool = False

    @property
    def level(self) -> int:
        return math.floor(math.log(max(4 * self.cpu_seconds / FIRST_LEVEL_SECONDS, 1), 4))


class _PreemptionMode(TorchFunctionMode):
    """Calls ``preempt`` after each time slice, with its wall time and CPU time in seconds.

    A mode is thread-local and sees every torch operation, so it serves any model and plugin.
    """

    def __init__(self, preempt: Callable[[float, float], None]) -> None:
        super().__init__()
        self._preempt = preempt
        self._start_slice()

    def _start_slice(self) -> None:
        self._wall_start, self._cpu_start = time.perf_counter(), time.thread_time()

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        # Calls without a tensor include those that restore the thread's grad and autocast modes.
        if args and isinstance(args[0], Tensor):
            wall_seconds = time.perf_counter() - self._wall_start
            if wall_seconds >= TIME_SLICE_SECONDS:
                self._preempt(wall_seconds, time.thread_time() - self._cpu_start)
                self._start_slice()
        return func(*args, **(kwargs or {}))


class Scheduler:
    """A multilevel feedback queue: jobs that have used less CPU time preempt the others.

    A request's cost depends on how many of its names are not in the text cache, so it is not
    known in advance.
    """

    def __init__(self, max_job_count: int) -> None:
        self._executor = ThreadPoolExecutor(max_job_count, 'mmrahp-job')
        self._jobs: list[_Job] = []  # In order of arrival.
        self._condition = threading.Condition()

    async def run[T](self, function: Callable[[], T]) -> T:
        """Return ``function()``. Cancelling this coroutine stops it, and waits for its thread."""
        job = _Job()
        future = asyncio.wrap_future(self._executor.submit(self._run_job, job, function))
        try:
            return await asyncio.shield(future)
        except asyncio.CancelledError:
            with self._condition:
                job.is_cancelled = True
                self._condition.notify_all()
            # The caller's locks and queue entry stay held while the thread uses memory.
            await asyncio.gather(future, return_exceptions=True)
            raise

    def _run_job(self, job: _Job, function: Callable[[], Any]) -> Any:
        WAIT_FOR_LOCKS.set(False)
        try:
            with self._condition:
                self._jobs.append(job)
                self._wait_until_runnable(job, timeout=None)
            with _PreemptionMode(partial(self._preempt_job, job)):
                return function()
        except _JobCancelled:
            return None
        finally:
            with self._condition:
                self._jobs.remove(job)
                self._condition.notify_all()

    def _preempt_job(self, job: _Job, wall_seconds: float, cpu_seconds: float) -> None:
        with self._condition:
            previous_level = job.level
            job.cpu_seconds += cpu_seconds
            if job.level != previous_level:
                self._condition.notify_all()
            preempted_count = sum(other.cpu_seconds > 0 for other in self._jobs) - 1
            pause = min(wall_seconds, MAX_SLICE_SECONDS) * PAUSE_RATIO * max(preempted_count, 1)
            self._wait_until_runnable(job, pause)

    def _wait_until_runnable(self, job: _Job, timeout: float | None) -> None:
        def is_runnable() -> bool:
            level = min(other.level for other in self._jobs)
            return job in [other for other in self._jobs if other.level == level][:MAX_RUNNING_JOBS]

        self._condition.wait_for(lambda: job.is_cancelled or is_runnable(), timeout)
        if job.is_cancelled:
            raise _JobCancelled
