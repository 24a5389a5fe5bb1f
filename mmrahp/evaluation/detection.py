"""COCO's mean average precision of a detector, for MMEngine's Runner."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster
from mmengine.evaluator import BaseMetric

from mmrahp.registry import METRICS

#: COCO's limit, which holds for each class of each image.
MAX_DETECTIONS = 100
#: Indices into COCO's IoU thresholds 0.5, 0.55, ..., 0.95.
IOU_50, IOU_75 = 0, 5
#: One box per row, at 28 bytes: Visual Genome's test set gives up to 8 million detections.
BOX_DTYPE = np.dtype([('box', 'f4', 4), ('label', 'i4'), ('score', 'f4'), ('image', 'i4')])


@METRICS.register_module()
class DetectionMetric(BaseMetric):
    """``mAP`` over IoU 0.5 to 0.95, ``mAP@50`` and ``mAP@75``, in percent.

    As in Scene-Graph-Benchmark, a box's side is ``x2 - x1 + 1``, and the mean is over the classes
    that have a ground-truth box.
    """

    default_prefix = ''

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        # Exactly one result for each sample: MMEngine drops a sampler's padding by count.
        for sample in data_samples:
            predicted = {k: v.cpu().double().numpy() for k, v in sample['pred_instances'].items()}
            ground_truth = _pack_boxes(sample['ori_bboxes'], sample['gt_instances']['labels'].cpu())
            detections = _pack_boxes(predicted['bboxes'], predicted['labels'], predicted['scores'])
            self.results.append((ground_truth, detections))

    def compute_metrics(self, results: list[tuple[np.ndarray, np.ndarray]]) -> dict[str, float]:
        ground_truth, detections = (_concatenate_images(boxes) for boxes in zip(*results))
        # One class at a time, since the evaluator takes a Python dict for each box.
        precisions = [
            _compute_average_precision(
                *(b[b['label'] == label] for b in (ground_truth, detections))
            )
            for label in np.unique(ground_truth['label'])
        ]
        means = 100 * np.mean(precisions, axis=0)
        metrics = {'mAP': means.mean(), 'mAP@50': means[IOU_50], 'mAP@75': means[IOU_75]}
        return {name: float(value) for name, value in metrics.items()}


def _pack_boxes(boxes: Any, labels: Any, scores: Any = 1.0) -> np.ndarray:
    rows = np.zeros(len(labels), BOX_DTYPE)
    rows['box'], rows['label'], rows['score'] = np.reshape(boxes, (-1, 4)), labels.tolist(), scores
    return rows


def _concatenate_images(images: Sequence[np.ndarray]) -> np.ndarray:
    rows = np.concatenate(images)
    rows['image'] = np.arange(len(images)).repeat([len(boxes) for boxes in images])
    return rows


def _compute_average_precision(ground_truth: np.ndarray, detections: np.ndarray) -> np.ndarray:
    """One class's AP [10] at each IoU threshold."""
    image_ids = np.union1d(ground_truth['image'], detections['image']).tolist()
    evaluator = COCOeval_faster(
        _build_coco(ground_truth, image_ids), _build_coco(detections, image_ids), 'bbox'
    )
    parameters = evaluator.params
    parameters.maxDets = [MAX_DETECTIONS]
    # The first area range holds every box.
    parameters.areaRng, parameters.areaRngLbl = parameters.areaRng[:1], parameters.areaRngLbl[:1]
    evaluator.evaluate()
    evaluator.accumulate()
    # The axes are IoU threshold, recall, class, area range and detection limit.
    return evaluator.eval['precision'][:, :, 0, 0, 0].mean(axis=1)


def _build_coco(rows: np.ndarray, image_ids: list[int]) -> COCO:
    corners = rows['box'].astype(np.float64)
    boxes = np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2] + 1]).tolist()
    columns = zip(boxes, rows['score'].tolist(), rows['image'].tolist())
    annotations = [
        # The id 0 would mean "unmatched".
        dict(id=i, image_id=image, category_id=1, bbox=box, area=1, score=score, iscrowd=0)
        for i, (box, score, image) in enumerate(columns, start=1)
    ]
    images = [dict(id=image_id) for image_id in image_ids]
    return COCO(dict(images=images, categories=[dict(id=1)], annotations=annotations))
