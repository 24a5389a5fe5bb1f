"""The tables for a config's test set: recall in six settings, and the default graph's precision."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from mmengine.config import Config
from result_tables.evaluation import Evaluation

from mmrahp.apis.inferencer import SceneGraphInferencer
from mmrahp.evaluation.matching import MIN_IOU, iou
from mmrahp.models.vocabulary import Task
from mmrahp.registry import DATASETS
from mmrahp.structures.annotation import Annotation
from mmrahp.structures.names import read_names

COLUMNS = {
    'R@50': 'R@50',
    'mR@50': 'mR_occurring@50',
    'R@100': 'R@100',
    'base R@50': 'base/R@50',
    'novel R@50': 'novel/R@50',
    'novel mR@50': 'novel/mR_occurring@50',
}
RECALL_HEADER = ('setting', *COLUMNS)
PRECISION_HEADER = ('boxes', 'threshold', 'relations per image', '% annotated')
THRESHOLDS = (0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5)


def load_config_evaluation(
    config: str | Path, inferencer: SceneGraphInferencer, limit: int | None = None
) -> Evaluation:
    dataset = DATASETS.build(Config.fromfile(config).test_dataloader.dataset)
    return Evaluation(inferencer, list(dataset.table)[:limit], dataset.vocabulary)


def iterate_recall_rows(evaluation: Evaluation) -> Iterator[list[str]]:
    reworded, extended = evaluation.reword_names(), evaluation.reword_names(add_distractors=True)
    distractor_count = len(extended.vocabulary.predicates) - len(reworded.vocabulary.predicates)
    settings: tuple[tuple[str, Evaluation, Task, bool], ...] = (
        ('PredCls', evaluation, 'predcls', False),
        ('PredCls, shuffled images', evaluation, 'predcls', True),
        ('PredCls, reworded names', reworded, 'predcls', False),
        (f'the same, with {distractor_count} more predicates', extended, 'predcls', False),
        ("SGDet, the dataset's object names", evaluation, 'sgdet', False),
        ('SGDet, the default object names', _add_default_objects(evaluation), 'sgdet', False),
    )
    for title, variant, task, shuffle_images in settings:
        metrics = variant.compute_recall(task, shuffle_images)
        yield [title, *(f'{metrics[k]:.1f}' if k in metrics else '' for k in COLUMNS.values())]


def iterate_precision_rows(evaluation: Evaluation) -> Iterator[list[object]]:
    """Each threshold, the mean size of the default graph, and the percent of it annotated."""
    evaluation = _add_default_objects(evaluation)
    tasks: dict[str, Task] = dict(detected='sgdet', input='predcls')
    for title, task in tasks.items():
        graphs = list(evaluation.predict_graphs(task, threshold=THRESHOLDS[0]))
        scores = np.array([relation.score for graph in graphs for relation in graph.relations])
        predictions = evaluation.convert_graphs(graphs)
        annotated = np.concatenate(list(map(_is_annotated, predictions, evaluation.ground_truth)))
        for threshold in THRESHOLDS:
            if (kept := scores >= threshold).any():
                size, precision = kept.sum() / len(graphs), 100 * annotated[kept].mean()
                yield [title, threshold, f'{size:.1f}', f'{precision:.0f}']


def _add_default_objects(evaluation: Evaluation) -> Evaluation:
    # The dataset's names come first, so that label ids match the ground truth's.
    vocabulary = evaluation.vocabulary
    objects = read_names([*vocabulary.objects, *evaluation.inferencer.vocabulary.objects])
    return replace(evaluation, vocabulary=replace(vocabulary, objects=objects))


def _is_annotated(predictions: Annotation, ground_truth: Annotation) -> np.ndarray:
    """Whether each predicted relation matches a ground-truth one."""
    is_same_object = iou(predictions.boxes[:, None], ground_truth.boxes) >= MIN_IOU
    is_same_object &= predictions.labels[:, None] == ground_truth.labels
    pred_triplets, gt_triplets = predictions.relations.T, ground_truth.relations.T
    endpoints_match = (
        is_same_object[pred_triplets[0]][:, gt_triplets[0]]
        & is_same_object[pred_triplets[1]][:, gt_triplets[1]]
    )
    return (endpoints_match & (pred_triplets[2][:, None] == gt_triplets[2])).any(axis=1)
