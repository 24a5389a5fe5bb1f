"""Time each workload against its baseline, and print a Markdown table.

Each topic runs in its own process, whose peak memory (baseline included) is reported.
Datasets are read from $MMRAHP_DATA.
"""

import argparse
import multiprocessing
import resource
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path
from typing import Any

from mmrahp.utils.errors import exit_on_input_error
from mmrahp.utils.tables import format_markdown_table

HEADER = ('workload', 'seconds', 'baseline', 'baseline seconds', 'speedup', 'peak GB', 'check')
DIRECTORY = Path(__file__).parent / 'benchmarks'
TOPICS = sorted(path.stem for path in DIRECTORY.glob('*.py') if '\ndef run(' in path.read_text())


def run_topic(topic: str) -> tuple[list[Any], float]:
    """Return a topic's rows, and the peak memory in GB of the process or of its largest child."""
    rows = import_module(f'benchmarks.{topic}').run()
    scopes = resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN
    return rows, max(resource.getrusage(scope).ru_maxrss for scope in scopes) / 2**20


def generate_table_rows(topics: list[str]) -> Iterator[list[str]]:
    for topic in topics:
        with ProcessPoolExecutor(1, multiprocessing.get_context('spawn')) as pool:
            rows, peak_gb = pool.submit(run_topic, topic).result()
        for row in rows:
            seconds, baseline = row.seconds, row.baseline_seconds
            cells = [f'{baseline:.3g}', f'{baseline / seconds:.1f}'] if baseline else ['', '']
            yield [
                row.workload,
                f'{seconds:.3g}',
                row.baseline,
                *cells,
                f'{peak_gb:.1f}',
                row.check,
            ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        'topics', nargs='*', metavar='TOPIC', help=f'{", ".join(TOPICS)} (default: all)'
    )
    topics = parser.parse_args().topics or TOPICS
    if unknown := set(topics) - set(TOPICS):
        parser.error(f'no such topic: {", ".join(sorted(unknown))}')
    for line in format_markdown_table(HEADER, generate_table_rows(topics)):
        print(line, flush=True)


if __name__ == '__main__':
    with exit_on_input_error('benchmark.py'):
        main()
