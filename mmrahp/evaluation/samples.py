"""Convert ``SceneGraphSample.to_dict()``, which metrics receive, to annotations."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mmrahp.structures.annotation import Annotation

Sample = Mapping[str, Any]

#: The sample field and JSON key for relations after a model's own graph constraint.
CONSTRAINED_KEY = 'constrained_relations'


def get_ground_truth(sample: Sample) -> Annotation:
    """The ground truth, in pixels of the original image."""
    return Annotation(
        sample.get('img_path', ''),
        sample['ori_shape'][1::-1],
        sample['ori_bboxes'],
        _to_numpy(sample['gt_instances']['labels']),
        _stack_relations(sample.get('gt_relations')),
        negative_relations=_stack_relations(sample.get('gt_negative_relations')),
    )


def get_prediction(sample: Sample, relations_key: str = 'pred_relations') -> Annotation:
    """The prediction, in pixels of the original image. A detector's has no relations."""
    instances, relations = sample['pred_instances'], sample.get(relations_key, {})
    return Annotation(
        sample.get('img_path', ''),
        sample['ori_shape'][1::-1],
        _to_numpy(instances['bboxes']),
        _to_numpy(instances['labels']),
        _stack_relations(relations),
        scores=_to_numpy(relations['scores']) if 'scores' in relations else None,
        box_scores=_to_numpy(instances['scores']) if 'scores' in instances else None,
    )


def get_constrained_prediction(sample: Sample) -> Annotation | None:
    return get_prediction(sample, CONSTRAINED_KEY) if CONSTRAINED_KEY in sample else None


def _stack_relations(relations: Sample | None) -> np.ndarray:
    """Subject index, object index and predicate id, shape [m, 3]."""
    if not relations:
        return np.empty((0, 3), np.int64)
    pairs = _to_numpy(relations['pairs']).reshape(-1, 2)
    return np.column_stack([pairs, _to_numpy(relations['labels'])])


def _to_numpy(tensor: Any) -> np.ndarray:
    return tensor.detach().cpu().double().numpy()  # NumPy has no bfloat16.
