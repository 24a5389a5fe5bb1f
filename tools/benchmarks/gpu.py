"""The hosts and HPT on a GPU, against an earlier commit, with random weights and generated images.

The baseline is the checkout in ``$MMRAHP_BASELINE``, or else ``BASELINE_COMMIT`` from Git. Each
workload runs in a process for each version. They all start together, and are timed one at a time.
"""

import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from benchmarks.harness import Row

BASELINE_COMMIT = '23e5336'
ROOT = Path(__file__).parents[2]
WORKER = Path(__file__).with_name('gpu_worker.py')
WORKLOADS = dict(
    union='union features of 80 boxes',
    sgdet='PE-NET SGDet test image',
    pe_net='PE-NET step',
    sgtr='SGTR+ step',
    ovsgtr='OvSGTR step',
    vs3='VS3 step',
    hpt='HPT step',
)


def run() -> list[Row]:
    if not torch.cuda.is_available():
        print('gpu: skipped, since there is no CUDA GPU', file=sys.stderr)
        return []
    print(f'gpu: {torch.cuda.get_device_name()}, torch {torch.__version__}', file=sys.stderr)
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        directory = Path(name)
        trees = ROOT, get_baseline_tree(directory)
        workers = {
            workload: [
                stack.enter_context(start_worker(tree, workload, directory)) for tree in trees
            ]
            for workload in WORKLOADS
        }
        processes = [process for pair in workers.values() for process in pair]
        for process in processes:
            stack.callback(process.kill)
        with start_worker(ROOT, 'inputs', directory) as writer:
            request_result(writer)
        for process in processes:
            send_signal(process)
        for process in processes:
            read_result(process)
        results = {workload: list(map(request_result, pair)) for workload, pair in workers.items()}
    return [row for workload, pair in results.items() for row in build_rows(workload, *pair)]


def get_baseline_tree(directory: Path) -> Path:
    if path := os.environ.get('MMRAHP_BASELINE'):
        return Path(path).absolute()
    archive = subprocess.check_output(['git', '-C', ROOT, 'archive', BASELINE_COMMIT])
    with tarfile.open(fileobj=io.BytesIO(archive)) as file:
        file.extractall(directory / 'baseline', filter='data')
    return directory / 'baseline'


def start_worker(tree: Path, workload: str, directory: Path) -> subprocess.Popen:
    """Start ``WORKER`` with the packages and configs of the checkout ``tree``."""
    search_path = [tree, tree / 'projects/hpt', *filter(None, [os.environ.get('PYTHONPATH')])]
    environment = dict(
        os.environ,
        PYTHONPATH=os.pathsep.join(map(str, search_path)),
        MMRAHP_MODELS=str(directory / 'models'),
        MMRAHP_CACHE=str(directory / 'cache'),
        HF_HUB_OFFLINE='1',
        OMP_NUM_THREADS='1',  # As under torchrun.
    )
    command = [sys.executable, '-P', str(WORKER), workload, str(directory)]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment, text=True)


def send_signal(process: Any) -> None:
    """Let a worker continue to its next stage."""
    print(file=process.stdin, flush=True)


def read_result(process: Any) -> Any:
    if not (line := process.stdout.readline()):
        raise subprocess.CalledProcessError(process.wait(), process.args)
    return json.loads(line)


def request_result(process: subprocess.Popen) -> Any:
    send_signal(process)
    return read_result(process)


def build_rows(workload: str, current: dict, baseline: dict) -> Iterator[Row]:
    """Each result maps a variant to its ``seconds``, ``peak_gb``, and output ``values``."""
    for variant, result in current.items():
        if variant == 'stock':
            continue
        references = {BASELINE_COMMIT: baseline[variant], 'stock open_clip': current.get('stock')}
        for name, reference in references.items():
            if reference is None:
                continue
            actual, expected = torch.tensor(result['values']), torch.tensor(reference['values'])
            if workload == 'union':
                check = f'features within {(actual - expected).abs().max():.0e}'
            else:
                output = 'top scores' if workload == 'sgdet' else 'losses'
                check = f'{output} within {((actual - expected) / expected).abs().max():.0e}'
            check += f'; GPU {result["peak_gb"]:.1f} GB, from {reference["peak_gb"]:.1f}'
            title = ', '.join(filter(None, [WORKLOADS[workload], variant]))
            yield Row(title, result['seconds'], name, reference['seconds'], check)
