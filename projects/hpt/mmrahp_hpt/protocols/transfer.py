"""Cross-dataset transfer and domain generalization: train on one dataset, and test on others."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from mmrahp.engine.experiment import format_mean

from .experiment import Experiment
from .report import build_report_header, compute_std, format_table


def run_transfer(
    protocol: str, experiment: Experiment, source: str, targets: Sequence[str], seeds: Sequence[int]
) -> dict[str, Any]:
    """Return a report on ``source`` and ``targets``, whose ``average`` excludes ``source``."""
    datasets = {name: dict(name=name, subset='all') for name in [source, *targets]}
    experiment.validate_datasets([datasets[source]], datasets.values())
    tests: dict[str, list[dict]] = {name: [] for name in datasets}
    for seed in seeds if experiment.is_trainable else seeds[:1]:
        run = experiment.train(datasets[source], seed)
        for name, dataset in datasets.items():
            tests[name].append(experiment.test(run, dataset))
    results = {name: _summarize_tests(runs) for name, runs in tests.items()}
    return dict(
        **build_report_header(protocol, experiment, seeds),
        source=source,
        average=fmean(results[name]['accuracy'] for name in targets),
        datasets=results,
    )


def _summarize_tests(runs: Sequence[Mapping]) -> dict[str, Any]:
    by_seed = [run['accuracy'] for run in runs]
    return dict(
        accuracy=fmean(by_seed),
        std=compute_std(by_seed),
        by_seed=by_seed,
        zero_shot=runs[0]['zero_shot'],
        test_images=runs[0]['images'],
    )


def format_transfer(report: Mapping[str, Any]) -> str:
    rows = [['dataset', 'accuracy', 'zero-shot', 'test images']]
    for name, result in report['datasets'].items():
        rows.append(
            [
                f'{name} (source)' if name == report['source'] else name,
                format_mean(result['accuracy'], result['std']),
                format_mean(result['zero_shot']),
                str(result['test_images']),
            ]
        )
    rows.append(['average of the targets', format_mean(report['average']), '', ''])
    return format_table(report, rows)
