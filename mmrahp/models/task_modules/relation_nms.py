"""The relation NMS with which PE-NET is evaluated in PredCls and SGCls (from HL-Net, CVPR 2022)."""

import numpy as np
import torch
from torch import Tensor

from mmrahp.evaluation.matching import iou


def apply_relation_nms(
    pairs: Tensor, probabilities: Tensor, boxes: Tensor, labels: Tensor, iou_threshold: float
) -> Tensor:
    """Select one predicate for each pair, so that near-duplicate pairs get different ones.

    Entries are visited in score order. A pair's predicate is then suppressed for every pair whose
    subject and object each have the same label and an IoU of at least ``iou_threshold``.

    Args:
        pairs: Indices of the subject and the object, [n, 2].
        probabilities: [n, predicates].
        boxes: [objects, 4], in pixels of the original image.
        labels: [objects].

    Returns:
        ``probabilities``, with 0 for every predicate but the selected one.
    """
    box_array, label_array = boxes.double().cpu().numpy(), labels.cpu().numpy()
    is_duplicate = iou(box_array[:, None], box_array) >= iou_threshold
    is_duplicate &= label_array[:, None] == label_array
    pair_array = pairs.cpu().numpy()
    selected = probabilities.argmax(dim=1)
    # Only a pair with a duplicated object can lose its best predicate.
    pair_indices = np.flatnonzero((is_duplicate.sum(axis=1) > 1)[pair_array].any(axis=1))
    subjects, objects = pair_array[pair_indices].T
    scores = probabilities[pair_indices].float().cpu().numpy()
    best_scores, predicates = scores.max(axis=1), np.zeros(len(pair_indices), np.int64)
    for _ in pair_indices:
        index = best_scores.argmax()
        predicates[index] = scores[index].argmax()
        best_scores[index] = -np.inf
        suppressed = is_duplicate[subjects[index], subjects] & is_duplicate[objects[index], objects]
        suppressed &= best_scores > -np.inf
        scores[suppressed, predicates[index]] = 0
        best_scores[suppressed] = scores[suppressed].max(axis=1)
    selected[pair_indices] = torch.from_numpy(predicates).to(selected.device)
    return torch.zeros_like(probabilities).scatter(
        1, selected[:, None], probabilities.gather(1, selected[:, None])
    )
