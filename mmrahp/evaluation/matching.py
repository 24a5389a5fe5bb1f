"""Rank one image's predicted triplets, and match them to its ground truth."""

from dataclasses import replace

import numpy as np

from mmrahp.structures.annotation import Annotation
from mmrahp.utils.errors import InputError

RECALL_KS = (20, 50, 100)
UNMATCHED_RANK = max(RECALL_KS)
MIN_IOU = 0.5
TASKS = ('PredCls', 'SGCls', 'SGDet')
#: Input boxes are returned clipped and rounded, so they may move by this many pixels.
INPUT_BOX_TOLERANCE = 2
_LABEL_STRIDES = np.array([1 << 42, 1 << 21])


def rank_relations(prediction: Annotation, predicates_per_pair: int | None) -> np.ndarray:
    """Indices of the top relations, with at most ``predicates_per_pair`` for each ordered pair.

    Relations with equal scores, or without scores, keep their order.
    """
    relations, scores = prediction.relations, prediction.scores
    order = np.arange(len(relations)) if scores is None else (-scores).argsort(kind='stable')
    if predicates_per_pair is not None:
        pair_keys = (relations[:, 0] * len(prediction.labels) + relations[:, 1])[order]
        pair_order = pair_keys.argsort(kind='stable')
        sorted_keys = pair_keys[pair_order]
        rank_in_pair = np.arange(len(pair_keys)) - sorted_keys.searchsorted(sorted_keys)
        order = order[np.sort(pair_order[rank_in_pair < predicates_per_pair])]
    return order[: max(RECALL_KS)]


def find_match_ranks(
    ground_truth: Annotation, prediction: Annotation, rankings: list[np.ndarray]
) -> np.ndarray:
    """The rank of each ground-truth relation's first match in each result of `rank_relations`.

    Only relations with equal labels are compared, so the cost is independent of the object count.

    Returns:
        Ranks from 0, or ``UNMATCHED_RANK``, of shape [num_gt_relations, len(rankings)].
    """
    ranked = prediction.relations[np.concatenate(rankings)]
    gt_keys = _pack_labels(ground_truth.labels, ground_truth.relations)
    gt_indices, pred_indices = (
        gt_keys[:, None] == _pack_labels(prediction.labels, ranked)
    ).nonzero()
    first_ranks = np.full((len(gt_keys), len(rankings)), UNMATCHED_RANK, np.int16)
    if len(pred_indices):
        gt_boxes = ground_truth.boxes[ground_truth.relations[gt_indices, :2]]
        is_match = iou(gt_boxes, prediction.boxes[ranked[pred_indices, :2]]).min(axis=1) >= MIN_IOU
        # An image has few matches, so a loop is faster than NumPy. The top rank is written last.
        for row, rank in zip(
            gt_indices[is_match].tolist()[::-1], pred_indices[is_match].tolist()[::-1]
        ):
            column = 0
            while rank >= len(rankings[column]):
                rank, column = rank - len(rankings[column]), column + 1
            first_ranks[row, column] = rank
    return first_ranks


def iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """IoU of boxes [..., 4], broadcast. A side is x2 - x1 + 1, as in Scene-Graph-Benchmark."""
    sides = np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2]) + 1
    sides = np.maximum(sides, 0)
    intersection = sides[..., 0] * sides[..., 1]
    return intersection / (_compute_area(a) + _compute_area(b) - intersection)


def substitute_gt_boxes(ground_truth: Annotation, prediction: Annotation) -> Annotation:
    """Replace the predicted boxes, as Scene-Graph-Benchmark does for PredCls."""
    if not len(prediction.relations):
        return prediction
    if not np.array_equal(ground_truth.labels, prediction.labels):
        raise InputError(
            f'{ground_truth.image}: PredCls requires the ground-truth objects, in their order'
        )
    return replace(prediction, boxes=ground_truth.boxes)


def infer_task(ground_truth: Annotation, prediction: Annotation) -> str | None:
    """The task that the predicted objects are consistent with; None if there is no object."""
    if not len(prediction.labels):
        return None
    if len(ground_truth.labels) != len(prediction.labels):
        return 'SGDet'
    limit = np.array([side or np.inf for side in ground_truth.size * 2])
    offsets = ground_truth.boxes.clip(0, limit) - prediction.boxes.clip(0, limit)
    if np.abs(offsets).max() > INPUT_BOX_TOLERANCE:
        return 'SGDet'
    return 'PredCls' if np.array_equal(ground_truth.labels, prediction.labels) else 'SGCls'


def _pack_labels(labels: np.ndarray, relations: np.ndarray) -> np.ndarray:
    """One integer for each relation's three labels, shape [m]; an id has 21 bits."""
    return labels[relations[:, :2]] @ _LABEL_STRIDES + relations[:, 2]


def _compute_area(boxes: np.ndarray) -> np.ndarray:
    sides = boxes[..., 2:] - boxes[..., :2] + 1
    return sides[..., 0] * sides[..., 1]
