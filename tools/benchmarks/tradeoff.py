"""Recall against time for `owlvit_vrd` and `fast`, in float32 and this machine's default precision.

It also writes the plot to work_dirs/tradeoff.png. The feature cache is used for the recall, never
for the timing.
"""

from functools import partial
from pathlib import Path

from benchmarks.harness import MODEL, Row, time_in_turn
from benchmarks.predict import BASELINE, build_baseline
from matplotlib.figure import Figure
from result_tables.recall import load_config_evaluation

from mmrahp import SceneGraphInferencer
from mmrahp.encoders.precision import get_default_device, get_detector_dtype
from mmrahp.structures.photos import find_images
from mmrahp.utils.files import atomic_write, get_data_dir
from mmrahp.utils.resources import configs_dir

PLOT_PATH = Path('work_dirs', 'tradeoff.png')


def run() -> list[Row]:
    default = str(get_detector_dtype(get_default_device())).removeprefix('torch.')
    inferencers = {
        f'`{model}`, {precision}': _build_inferencer(model, precision)
        for model, precision in ((MODEL, 'float32'), (MODEL, default), ('fast', default))
    }
    image = next(iter(find_images([get_data_dir() / 'vrd' / 'images'])))
    jobs = (partial(inferencer, image) for inferencer in inferencers.values())
    baseline, *durations = time_in_turn(build_baseline(image), *jobs, rounds=7)
    recalls = [_compute_recalls(inferencer) for inferencer in inferencers.values()]
    figure = _plot_recalls(list(inferencers), [value / baseline for value in durations], recalls)
    with atomic_write(PLOT_PATH, 'wb') as file:
        figure.savefig(file, format='png', dpi=110)
    checks = [', '.join(f'{task} R@50 {row[task]:.1f}' for task in row) for row in recalls]
    return [
        Row(label, seconds, BASELINE, baseline, check)
        for label, seconds, check in zip(inferencers, durations, checks)
    ]


def _build_inferencer(model: str, precision: str) -> SceneGraphInferencer:
    inferencer = SceneGraphInferencer(model)
    inferencer.model.detector.precision = precision
    return inferencer


def _compute_recalls(inferencer: SceneGraphInferencer) -> dict[str, float]:
    inferencer.model.set_feature_caching(True)
    evaluation = load_config_evaluation(configs_dir() / 'rahp' / f'{MODEL}.py', inferencer)
    return dict(
        SGDet=evaluation.compute_recall('sgdet')['R@50'],
        PredCls=evaluation.compute_recall('predcls')['R@50'],
    )


def _plot_recalls(
    labels: list[str], time_ratios: list[float], recalls: list[dict[str, float]]
) -> Figure:
    figure = Figure(figsize=(8, 3.2), layout='constrained')
    for axes, task in zip(figure.subplots(1, 2), recalls[0]):
        values = [row[task] for row in recalls]
        axes.plot(time_ratios, values, color='lightgray')
        for label, time_ratio, value in zip(labels, time_ratios, values):
            axes.plot(time_ratio, value, 'o', label=label.replace('`', ''))
        axes.axvline(0.5, color='gray', linestyle=':')
        axes.set(xlim=(0, 1.1), ylim=(max(values) - 6, max(values) + 1), ylabel=f'{task} R@50')
        axes.set_xlabel('time relative to the baseline')
    axes.legend(loc='lower right')
    return figure
