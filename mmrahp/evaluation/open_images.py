"""The Open Images score, as PySGG computes it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mmrahp.evaluation.matching import MIN_IOU, find_match_ranks, iou, rank_relations
from mmrahp.structures.annotation import Annotation
from mmrahp.utils.errors import InputError

PREDICATES_PER_PAIR = 2
MIN_SCORE = 1e-5
METRIC_KEYS = ('pooled_R@50', 'wmAP_rel', 'wmAP_phr', 'score_wtd')


@dataclass(slots=True)
class Detections:
    """The k triplets of one image that the score uses.

    Attributes:
        predicates: Predicate ids, shape [k].
        scores: Shape [k].
        true_positives: As a relation and as a phrase, shape [k, 2].
        recalled_count: The number of ground-truth relations that the top 50 match.
    """

    predicates: np.ndarray
    scores: np.ndarray
    true_positives: np.ndarray
    recalled_count: int


def match_detections(ground_truth: Annotation, prediction: Annotation) -> Detections:
    if prediction.scores is None and len(prediction.relations):
        raise InputError('the Open Images score needs a "score" on every relation')
    scores = np.empty(0) if prediction.scores is None else prediction.scores
    indices = rank_relations(prediction, PREDICATES_PER_PAIR)
    indices = indices[scores[indices] > MIN_SCORE]
    ranked = prediction.relations[indices]
    recalled_count = int((find_match_ranks(ground_truth, prediction, [indices]) < 50).sum())

    pred_triplets = prediction.get_label_triplets()[indices]
    same_labels = (pred_triplets[:, None] == ground_truth.get_label_triplets()).all(axis=2)
    candidates = np.flatnonzero(same_labels.any(axis=1))
    pred_boxes = prediction.boxes[ranked[candidates, :2]]  # [num_candidates, 2, 4]
    gt_boxes = ground_truth.boxes[ground_truth.relations[:, :2]]  # [num_gt_relations, 2, 4]
    overlaps = (
        iou(pred_boxes[:, None], gt_boxes).min(axis=2),
        iou(_get_union_boxes(pred_boxes)[:, None], _get_union_boxes(gt_boxes)),
    )
    true_positives = np.zeros((len(indices), 2), bool)
    for column, overlap in enumerate(overlaps if len(candidates) else ()):
        overlap = np.where(same_labels[candidates], overlap, 0)
        is_match = overlap.max(axis=1) > MIN_IOU
        # A ground-truth relation is assigned to its first match; later ones are false positives.
        _, first_indices = np.unique(overlap.argmax(axis=1)[is_match], return_index=True)
        true_positives[candidates[is_match][first_indices], column] = True
    predicates = ranked[:, 2].astype(np.int32)
    return Detections(predicates, scores[indices], true_positives, recalled_count)


def compute_open_images_metrics(
    images: Sequence[Detections], gt_predicates: np.ndarray
) -> dict[str, float]:
    """``METRIC_KEYS`` in percent. ``gt_predicates`` has one id for each ground-truth relation."""
    predicates = np.concatenate([image.predicates for image in images])
    scores = np.concatenate([image.scores for image in images])
    true_positives = np.concatenate([image.true_positives for image in images])
    # AP divides by a predicate's relation count and its weight multiplies by it, so they cancel.
    precision_sums = np.zeros(2)
    for predicate in np.unique(gt_predicates):
        indices = np.flatnonzero(predicates == predicate)
        ranked = true_positives[indices[np.argsort(-scores[indices], kind='stable')]]
        precision = ranked.cumsum(axis=0) / np.arange(1, len(ranked) + 1)[:, None]
        interpolated = np.maximum.accumulate(precision[::-1], axis=0)[::-1]
        precision_sums += (interpolated * ranked).sum(axis=0)
    relation_map, phrase_map = (100 * precision_sums / len(gt_predicates)).tolist()
    recall = 100 * sum(image.recalled_count for image in images) / len(gt_predicates)
    score = 0.2 * recall + 0.4 * relation_map + 0.4 * phrase_map
    return dict(zip(METRIC_KEYS, (recall, relation_map, phrase_map, score)))


def _get_union_boxes(pair_boxes: np.ndarray) -> np.ndarray:
    """[n, 2, 4] -> [n, 4]."""
    return np.hstack([pair_boxes[..., :2].min(axis=1), pair_boxes[..., 2:].max(axis=1)])
