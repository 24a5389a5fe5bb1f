"""The calibration of a detector's scores for COCO's class names, and for held-out synonyms."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from mmrahp.apis.inferencer import SceneGraphInferencer
from mmrahp.datasets.formats.coco_images import COCO_CLASSES, parse_image_id, read_coco_boxes
from mmrahp.evaluation.classification import EXAMPLE_DTYPE
from mmrahp.evaluation.matching import MIN_IOU, iou
from mmrahp.utils.errors import InputError

# Model-written. No detector of this project was trained or calibrated on the values.
HELD_OUT_NAMES = {
    'person': 'human being', 'bicycle': 'pushbike', 'car': 'motorcar', 'dog': 'hound',
    'horse': 'steed', 'cup': 'mug', 'chair': 'seat', 'couch': 'settee', 'cell phone': 'cellphone',
    'dining table': 'dinner table', 'surfboard': 'surf board', 'skateboard': 'skate board',
    'tennis racket': 'tennis racquet', 'laptop': 'portable computer', 'hot dog': 'frankfurter',
    'backpack': 'knapsack', 'suitcase': 'travel case', 'tv': 'tv set',
}  # fmt: skip


def match_detections(
    inferencer: SceneGraphInferencer, paths: Sequence[str], coco_root: Path
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield each image's detections as ``EXAMPLE_DTYPE``, for COCO's names and for the synonyms."""
    instances_by_id = read_coco_boxes(coco_root, set(map(parse_image_id, paths)))
    class_ids = np.array(list(map(COCO_CLASSES.index, HELD_OUT_NAMES)))
    for path in paths:
        if (instances := instances_by_id.get(parse_image_id(path))) is None:
            raise InputError(f"{coco_root}: it has none of COCO's boxes for {path}")
        scene, results = inferencer.look(path), []
        gt_boxes = instances.boxes * (1 if all(instances.size) else scene.size * 2)
        for names in (list(HELD_OUT_NAMES), list(HELD_OUT_NAMES.values())):
            detections = inferencer.forward(scene, names, ['on'], top=1).pred_instances.numpy()
            matches = iou(detections.bboxes[:, None], gt_boxes) >= MIN_IOU
            matches &= class_ids[detections.labels, None] == instances.labels
            examples = np.zeros(len(detections), EXAMPLE_DTYPE)
            examples['score'] = detections.scores
            # The detections are sorted by score, and each box counts for its first match.
            examples['is_positive'] = (matches & (matches.cumsum(axis=0) == 1)).any(axis=1)
            results.append(examples)
        yield results[0], results[1]
