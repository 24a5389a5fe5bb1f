"""Base-to-new generalization: train on half of the classes, and test on each half."""

from collections.abc import Mapping, Sequence
from statistics import fmean, harmonic_mean
from typing import Any

from mmrahp.engine.experiment import format_mean

from .experiment import Experiment
from .report import build_report_header, compute_std, format_table

SUBSETS = ('base', 'new')
SCORES = (*SUBSETS, 'hm')


def run_base_to_new(
    experiment: Experiment, datasets: Sequence[str], seeds: Sequence[int]
) -> dict[str, Any]:
    """Return a report whose ``base``, ``new`` and ``hm`` are means over ``datasets``."""
    experiment.validate_datasets(
        [dict(name=name, subset='base') for name in datasets],
        [dict(name=name, subset=subset) for name in datasets for subset in SUBSETS],
    )
    results = {}
    for name in datasets:
        runs = []
        for seed in seeds if experiment.is_trainable else seeds[:1]:
            run = experiment.train(dict(name=name, subset='base'), seed)
            runs.append({s: experiment.test(run, dict(name=name, subset=s)) for s in SUBSETS})
        results[name] = summarize_dataset(runs)
    means = {score: fmean(result[score] for result in results.values()) for score in SCORES}
    return {**build_report_header('base-to-new', experiment, seeds), **means, 'datasets': results}


def summarize_dataset(runs: Sequence[Mapping[str, Mapping]]) -> dict[str, Any]:
    """Aggregate each seed's base and new metrics. HM is computed from the means over seeds."""
    by_seed = [_build_scores(*(run[subset]['accuracy'] for subset in SUBSETS)) for run in runs]
    return dict(
        **_build_scores(*(fmean(scores[subset] for scores in by_seed) for subset in SUBSETS)),
        std={score: compute_std([scores[score] for scores in by_seed]) for score in SCORES},
        by_seed=by_seed,
        zero_shot=_build_scores(*(runs[0][subset]['zero_shot'] for subset in SUBSETS)),
        test_images={subset: runs[0][subset]['images'] for subset in SUBSETS},
    )


def _build_scores(base: float, new: float) -> dict[str, float]:
    return dict(base=base, new=new, hm=float(harmonic_mean([base, new])))


def format_base_to_new(report: Mapping[str, Any]) -> str:
    rows = [['dataset', 'base', 'new', 'HM', 'zero-shot base / new / HM', 'test images']]
    for name, result in report['datasets'].items():
        rows.append(
            [
                name,
                *(format_mean(result[score], result['std'][score]) for score in SCORES),
                ' / '.join(format_mean(result['zero_shot'][score]) for score in SCORES),
                ' / '.join(map(str, result['test_images'].values())),
            ]
        )
    if len(report['datasets']) > 1:
        rows.append(['average', *(format_mean(report[score]) for score in SCORES), '', ''])
    return format_table(report, rows)
