"""The metadata, statistics and table that all protocol reports share."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from .experiment import FORMAT_VERSION, Experiment


def compute_std(values: Sequence[float]) -> float | None:
    """The sample standard deviation; None for a single value."""
    return statistics.stdev(values) if len(values) > 1 else None


def build_report_header(
    protocol: str, experiment: Experiment, seeds: Sequence[int]
) -> dict[str, Any]:
    return dict(
        format_version=FORMAT_VERSION,
        protocol=protocol,
        **experiment.get_metadata(),
        seeds=list(seeds) if experiment.is_trainable else [],
    )


def format_table(report: Mapping[str, Any], rows: Sequence[Sequence[str]]) -> str:
    """A caption with the metadata of ``report``, then a Markdown table headed by ``rows[0]``."""
    training = 'no training'
    if report['seeds']:
        seeds = ', '.join(map(str, report['seeds']))
        training = f'shots: {report["shots"] or "all"}; epochs: {report["epochs"]}; seeds: {seeds}'
    limit = report['test_images_per_class']
    testing = f'at most {limit} test images per class' if limit else 'full test splits'
    caption = (
        f'{report["protocol"]}, {report["method"]} ({report["backbone"]}, {report["precision"]}); '
        f'{training}; {testing}.\n'
        'Top-1 accuracy in percent; ± is the standard deviation over seeds.'
    )
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = [rows[0], ['-' * width for width in widths], *rows[1:]]
    padded = [' | '.join(map(str.ljust, line, widths)) for line in lines]
    return '\n'.join([caption, '', *(f'| {line} |' for line in padded)])
