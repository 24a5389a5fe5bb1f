"""Faster R-CNN, exposing the fields of each detection that PE-NET reads."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from mmdet.models import FasterRCNN
from mmdet.structures.bbox import bbox2roi
from mmengine.config import ConfigDict
from mmengine.structures import InstanceData
from torch import Tensor
from torchvision.ops import batched_nms

from mmrahp.models.detectors.base import Detections, get_input_objects
from mmrahp.models.detectors.mmdetection.common import FeatureMaps, MMDetectionAdapter
from mmrahp.models.detectors.mmdetection.inclusive_boxes import (
    offset_far_corner,
    use_inclusive_boxes,
)
from mmrahp.models.vocabulary import Task
from mmrahp.registry import DETECTORS
from mmrahp.structures.sample import SceneGraphSample


@DETECTORS.register_module()
class FasterRCNNAdapter(MMDetectionAdapter, FasterRCNN):
    """MMDetection's ``predict`` drops the logits, the per-class boxes and the proposal.

    Args:
        inclusive_boxes: Follow maskrcnn-benchmark: a width of ``x2 - x1 + 1``, unaligned RoIAlign,
            and anchors that ``rpn_head.anchor_generator`` lists as ``sizes``.
    """

    head_path = ('roi_head', 'bbox_head')

    def __init__(self, inclusive_boxes: bool = False, **cfg: Any) -> None:
        cfg = ConfigDict(copy.deepcopy(cfg))
        if inclusive_boxes:
            use_inclusive_boxes(cfg)
        super().__init__(**cfg)

    @property
    def feature_dim(self) -> int:
        return self.roi_head.bbox_roi_extractor.out_channels

    def pool_boxes(self, maps: Sequence[Tensor], boxes: list[Tensor]) -> Tensor:
        """RoIAlign of each image's boxes on the level assigned to their size: [n, c, 7, 7]."""
        extractor = self.roi_head.bbox_roi_extractor
        return extractor(maps[: extractor.num_inputs], bbox2roi(boxes))

    def pool_all_levels(self, maps: Sequence[Tensor], rois: Tensor) -> Tensor:
        """RoIAlign of ``rois`` [n, 5] (image index, box) on every level: [n, levels * c, 7, 7]."""
        layers = self.roi_head.bbox_roi_extractor.roi_layers
        return torch.cat([layer(level, rois) for layer, level in zip(layers, maps)], dim=1)

    def classify_boxes(
        self, maps: Sequence[Tensor], boxes: list[Tensor], samples: Sequence[SceneGraphSample]
    ) -> list[InstanceData]:
        """Run the box head on each image's boxes.

        Returns:
            Per image: ``proposals`` [n, 4], ``logits`` [n, C + 1] with the background last,
            and ``class_bboxes`` [n, C, 4].
        """
        head = self.roi_head.bbox_head
        counts = [len(image_boxes) for image_boxes in boxes]
        logits, deltas = (out.float().split(counts) for out in head(self.pool_boxes(maps, boxes)))
        return [
            InstanceData(
                proposals=proposals,
                logits=image_logits,
                class_bboxes=head.bbox_coder.decode(proposals, image_deltas, sample.img_shape).view(
                    len(proposals), head.num_classes, 4
                ),
            )
            for proposals, image_logits, image_deltas, sample in zip(boxes, logits, deltas, samples)
        ]

    def detect(
        self, features: FeatureMaps, queries: None, sample: SceneGraphSample, task: Task
    ) -> Detections:
        """The context is :meth:`pool_all_levels`, bound to the image's maps."""
        maps = features.get_maps(sample)
        [objects] = self.detect_batch(maps, [sample], task)
        return Detections(objects, partial(self.pool_all_levels, maps))

    def detect_batch(
        self,
        maps: Sequence[Tensor],
        samples: Sequence[SceneGraphSample],
        task: Task,
        add_gt_proposals: bool = False,
    ) -> list[InstanceData]:
        """Each image's objects, with ``roi_features`` [m, c, 7, 7] and their mean as ``features``.

        Except in PredCls, they also have the fields of :meth:`classify_boxes`.
        """
        with torch.no_grad():
            if task == 'sgdet':
                proposals = [p.bboxes.float() for p in self.rpn_head.predict(maps, samples, False)]
                if add_gt_proposals:
                    proposals = [
                        torch.cat([p, s.gt_instances.bboxes]) for p, s in zip(proposals, samples)
                    ]
                objects = list(map(self._apply_nms, self.classify_boxes(maps, proposals, samples)))
            elif task == 'sgcls':
                objects = self.classify_boxes(
                    maps, [s.gt_instances.bboxes for s in samples], samples
                )
                for item, sample in zip(objects, samples):
                    item.update(get_input_objects(sample, item.logits.softmax(dim=1)[:, :-1]))
            else:
                objects = list(map(get_input_objects, samples))
        pooled = self.pool_boxes(maps, [item.bboxes for item in objects])
        for item, roi_features in zip(objects, pooled.split(list(map(len, objects)))):
            item.roi_features, item.features = roi_features, roi_features.mean(dim=(2, 3))
        return objects

    def _apply_nms(self, candidates: InstanceData) -> InstanceData:
        """Per-class NMS, after which a proposal keeps only its highest-scoring remaining class."""
        cfg = self.test_cfg.rcnn
        scores = candidates.logits.softmax(dim=1)[:, :-1]
        indices, labels = (scores > cfg.score_thr).nonzero(as_tuple=True)
        keep = batched_nms(
            offset_far_corner(candidates.class_bboxes[indices, labels], cfg.nms.get('offset', 0)),
            scores[indices, labels],
            labels,
            cfg.nms.iou_threshold,
        )
        kept_scores = torch.zeros_like(scores)
        kept_scores[indices[keep], labels[keep]] = scores[indices[keep], labels[keep]]
        best_scores, best_labels = kept_scores.max(dim=1)
        candidates.bboxes = candidates.class_bboxes[torch.arange(len(candidates)), best_labels]
        candidates.labels, candidates.scores = best_labels, best_scores
        count = min(cfg.max_per_img, int((best_scores > 0).sum()))
        return candidates[best_scores.topk(count).indices]
