"""Per-image matching and aggregation into metrics, for the Runner and `mmrahp evaluate`."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mmrahp.evaluation import classification
from mmrahp.evaluation.matching import (
    RECALL_KS,
    TASKS,
    find_match_ranks,
    infer_task,
    rank_relations,
    substitute_gt_boxes,
)
from mmrahp.evaluation.open_images import Detections, compute_open_images_metrics, match_detections
from mmrahp.evaluation.report import PredicateResult, Report
from mmrahp.evaluation.zero_shot import ZeroShotFilter
from mmrahp.structures.annotation import Annotation
from mmrahp.structures.splits import describe_split
from mmrahp.structures.vocabulary import Vocabulary
from mmrahp.utils.errors import InputError

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class ImageResult:
    """What the metrics need of one image with m ground-truth relations.

    Attributes:
        triplets: Each relation's subject label, object label and predicate, shape [m, 3].
        ranks: The rank of its first match with and without the graph constraint, shape [m, 2].
        task: The result of `infer_task`.
        negative_count: The number of ground-truth negative relations.
        detections: The input of the Open Images score, if that is requested.
        examples: The input of mAP and mAUC, unless the prediction has boxes of its own.
    """

    triplets: np.ndarray
    ranks: np.ndarray
    task: str | None
    negative_count: int
    detections: Detections | None = None
    examples: np.ndarray | None = None


@dataclass
class Scorer:
    """Matches images one at a time, then aggregates the results.

    Attributes:
        vocabulary: The predicates that mR averages over, and the split. Larger ids are allowed:
            they count in R, but not in mR.
        task: 'PredCls', 'SGCls' or 'SGDet'; by default inferred from the predicted objects.
            'PredCls' replaces the predicted boxes with the ground-truth boxes.
        open_images: Whether to add the Open Images score.
        zero_shot: Adds zero-shot recall on the triplets that it selects.
        use_negatives: Whether to add mAP, mAUC and verb_AUC if there are negative relations.
    """

    vocabulary: Vocabulary
    task: str | None = None
    open_images: bool = False
    zero_shot: ZeroShotFilter | None = None
    use_negatives: bool = True

    def __post_init__(self) -> None:
        if self.task is not None:
            tasks = {task.lower(): task for task in TASKS}
            if self.task.lower() not in tasks:
                raise InputError(f'task must be one of {", ".join(TASKS)}, not {self.task!r}')
            self.task = tasks[self.task.lower()]

    def match(
        self,
        ground_truth: Annotation,
        prediction: Annotation,
        constrained: Annotation | None = None,
    ) -> ImageResult:
        """Match one image. The result is small, and independent of the other images.

        Args:
            constrained: The prediction after the model's own graph constraint, such as PE-NET's
                relation NMS. It replaces ``prediction`` in R and mR, but not in ngR and ngmR.
        """
        if self.task == 'PredCls':
            prediction = substitute_gt_boxes(ground_truth, prediction)
        rankings = [rank_relations(prediction, limit) for limit in (1, None)]
        result = ImageResult(
            ground_truth.get_label_triplets(),
            find_match_ranks(ground_truth, prediction, rankings),
            infer_task(ground_truth, prediction),
            len(ground_truth.negative_relations),
        )
        if constrained is not None:
            result.ranks[:, 0] = self.match(ground_truth, constrained).ranks[:, 0]
        if self.open_images:
            result.detections = match_detections(ground_truth, prediction)
        if self.use_negatives and (result.task != 'SGDet' or not len(prediction.relations)):
            result.examples = classification.collect_examples(ground_truth, prediction)
        return result

    def report(self, all_results: Sequence[ImageResult]) -> Report:
        results = [result for result in all_results if len(result.triplets)]
        if not results:
            raise InputError('the ground truth contains no relation')
        triplets = np.concatenate([result.triplets for result in results])
        ranks = np.concatenate([result.ranks for result in results])
        image_indices = np.arange(len(results)).repeat([len(r.triplets) for r in results])
        predicate_count = len(self.vocabulary.predicates)
        recalls = _RecallTable(image_indices, triplets[:, 2], ranks, predicate_count)

        metrics = recalls.compute_metrics(np.arange(predicate_count), all_relations=True)
        metrics |= self._compute_split_metrics(recalls, triplets)
        if self.zero_shot is not None:
            is_zero_shot = self.zero_shot.get_mask(triplets)
            if not is_zero_shot.any():
                logger.warning('No ground-truth relation is zero-shot, so zR is omitted')
            metrics |= _name_recalls('zR', recalls.compute_recall(is_zero_shot))
        if self.open_images:
            detections = [result.detections for result in results if result.detections]
            metrics |= compute_open_images_metrics(detections, triplets[:, 2])

        # One image with predicted boxes makes it SGDet; one with predicted labels, SGCls.
        tasks = {result.task for result in results if result.task}
        report = Report(
            task=self.task or max(tasks, key=TASKS.index, default='SGDet'),
            split=describe_split(self.vocabulary),
            image_count=len(results),
            relation_count=len(triplets),
            metrics=metrics,
            predicates=self._list_predicate_results(recalls),
            notes=self._list_empty_groups(metrics),
        )
        if self.use_negatives and any(result.negative_count for result in all_results):
            _add_classification_metrics(report, all_results)
        return report

    def _list_empty_groups(self, metrics: dict[str, float]) -> list[str]:
        groups = (
            ('base', 'a base predicate', self.vocabulary.novel_predicates),
            ('novel', 'a novel predicate', self.vocabulary.novel_predicates),
            ('novel_objects', 'two novel objects', self.vocabulary.novel_objects),
        )
        return [
            f'No {group}/R: no ground-truth relation has {condition}.'
            for group, condition, is_requested in groups
            if is_requested and f'{group}/R@{RECALL_KS[0]}' not in metrics
        ]

    def _compute_split_metrics(
        self, recalls: _RecallTable, triplets: np.ndarray
    ) -> dict[str, float]:
        vocabulary = self.vocabulary
        metrics: dict[str, float] = {}
        if vocabulary.novel_predicates:
            base_ids = np.array(vocabulary.base_predicate_ids, int)
            novel_ids = np.setdiff1d(np.arange(len(vocabulary.predicates)), base_ids)
            for group, ids in (('base', base_ids), ('novel', novel_ids)):
                metrics |= {f'{group}/{k}': v for k, v in recalls.compute_metrics(ids).items()}
        if vocabulary.novel_objects:
            novel_ids = np.setdiff1d(np.arange(len(vocabulary.objects)), vocabulary.base_object_ids)
            are_both_novel = np.isin(triplets[:, :2], novel_ids).all(axis=1)
            metrics |= _name_recalls('novel_objects/R', recalls.compute_recall(are_both_novel))
        return metrics

    def _list_predicate_results(self, recalls: _RecallTable) -> list[PredicateResult]:
        return [
            PredicateResult(
                name,
                int(recalls.counts[index]),
                name in self.vocabulary.novel_predicates,
                _name_recalls('R', recalls.by_predicate[index]) if recalls.counts[index] else {},
            )
            for index, name in enumerate(self.vocabulary.predicates)
        ]


class _RecallTable:
    """Averages over R ground-truth relations, given their images, predicates and ranks [R, 2].

    A recall has shape [2, len(RECALL_KS)], in percent: with, then without the graph constraint.
    """

    def __init__(
        self, image_indices: np.ndarray, predicates: np.ndarray, ranks: np.ndarray, class_count: int
    ) -> None:
        self.image_indices, self.predicates = image_indices, predicates
        self.is_recalled = ranks[:, :, None] < np.array(RECALL_KS)
        self.counts = np.bincount(predicates, minlength=class_count)
        # A predicate's recall is averaged within each image first, then over those images.
        id_count = len(self.counts)
        keys, group_ids = np.unique(image_indices * id_count + predicates, return_inverse=True)
        image_recalls = _average_groups(100.0 * self.is_recalled, group_ids, len(keys))
        self.by_predicate = _average_groups(image_recalls, keys % id_count, id_count)

    def compute_recall(self, mask: np.ndarray) -> np.ndarray | None:
        """Recall of the relations in ``mask`` [R], over the images that have any; else None."""
        if not mask.any():
            return None
        images, group_ids = np.unique(self.image_indices[mask], return_inverse=True)
        return _average_groups(100.0 * self.is_recalled[mask], group_ids, len(images)).mean(axis=0)

    def compute_metrics(self, ids: np.ndarray, all_relations: bool = False) -> dict[str, float]:
        """The metrics of the predicates ``ids``. With ``all_relations``, R covers the rest too."""
        recall = self.compute_recall(np.isin(self.predicates, ids) | all_relations)
        if recall is None:
            return {}
        mean_recall = self.by_predicate[ids].mean(axis=0)
        occurring_mean = self.by_predicate[ids[self.counts[ids] > 0]].mean(axis=0)
        total = recall + mean_recall
        harmonic_mean = 2 * recall * mean_recall / np.where(total > 0, total, 1)
        return {
            **_name_recalls('R', recall),
            **_name_recalls('mR', mean_recall),
            **_name_recalls('mR_occurring', occurring_mean),
            **_name_recalls('F', harmonic_mean),
            **_name_recalls('ngR', recall, constrained=False),
            **_name_recalls('ngmR', mean_recall, constrained=False),
        }


def _add_classification_metrics(report: Report, results: Sequence[ImageResult]) -> None:
    image_examples = [result.examples for result in results if result.examples is not None]
    if len(image_examples) < len(results):
        report.notes.append(
            'No mAP, mAUC or verb_AUC: they require predictions on the ground-truth boxes, in '
            'their order (pass the ground truth to predict, or set model.task).'
        )
        return
    examples = np.concatenate(image_examples)
    metrics, by_predicate = classification.compute_classification_metrics(examples)
    report.metrics |= metrics
    for index, predicate in enumerate(report.predicates):
        predicate.metrics |= by_predicate.get(index, {})
    if omitted := [key for key in classification.METRIC_KEYS if key not in metrics]:
        count = classification.MIN_EXAMPLE_COUNT
        report.notes.append(
            f'No {", ".join(omitted)}: no group has {count} positive and {count} negative triplets.'
        )
    if metrics and (missing_count := np.isnan(examples['score']).sum()):
        report.notes.append(
            f'{missing_count:,} of {len(examples):,} labeled triplets have no prediction and score '
            "0 in mAP and AUC (see predict --top and --predicates-per-pair, or the config's "
            'model.top).'
        )


def _average_groups(values: np.ndarray, group_ids: np.ndarray, group_count: int) -> np.ndarray:
    """The mean of ``values`` [R, ...] in each group; 0 for an empty group."""
    columns = values.reshape(len(values), -1).T
    sums = np.array([np.bincount(group_ids, column, group_count) for column in columns])
    means = sums / np.bincount(group_ids, minlength=group_count).clip(min=1)
    return means.T.reshape(group_count, *values.shape[1:])


def _name_recalls(
    name: str, recalls: np.ndarray | None, constrained: bool = True
) -> dict[str, float]:
    if recalls is None:
        return {}
    values = recalls[0 if constrained else 1].tolist()
    return {f'{name}@{k}': value for k, value in zip(RECALL_KS, values)}
