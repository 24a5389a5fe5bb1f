"""Faster R-CNN's components for maskrcnn-benchmark's boxes, whose width is ``x2 - x1 + 1``.

MMDetection's own legacy classes follow its version 1, whose decoded boxes are a pixel larger.
"""

from collections.abc import Sequence
from typing import Any

import torch
from mmdet.models.roi_heads import SingleRoIExtractor
from mmdet.models.task_modules import AnchorGenerator, DeltaXYWHBBoxCoder
from mmengine.config import ConfigDict
from torch import Tensor

#: maskrcnn-benchmark's ``BBOX_REG_WEIGHTS`` (10, 10, 5, 5), inverted.
BOX_HEAD_STDS = (0.1, 0.1, 0.2, 0.2)


def offset_far_corner(boxes: Tensor, offset: int) -> Tensor:
    """Add ``offset`` to x2 and y2, the last two columns of ``boxes`` [..., 4 or 5]."""
    return torch.cat([boxes[..., :-2], boxes[..., -2:] + offset], dim=-1)


class InclusiveBoxCoder(DeltaXYWHBBoxCoder):
    def encode(self, bboxes: Tensor, gt_bboxes: Tensor) -> Tensor:
        return super().encode(offset_far_corner(bboxes, 1), offset_far_corner(gt_bboxes, 1))

    def decode(self, bboxes: Tensor, deltas: Tensor, max_shape: Any = None) -> Tensor:
        """``bboxes`` [n, 4] and ``deltas`` [n, 4 C] -> [n, 4 C], within ``max_shape`` (H, W)."""
        decoded = super().decode(offset_far_corner(bboxes, 1), deltas).unflatten(1, (-1, 4))
        decoded = offset_far_corner(decoded, -1)
        if max_shape is not None:
            height, width = max_shape[:2]
            decoded = decoded.clamp(min=0).minimum(decoded.new_tensor([width, height] * 2) - 1)
        return decoded.flatten(1)


class InclusiveRoIExtractor(SingleRoIExtractor):
    def map_roi_levels(self, rois: Tensor, num_levels: int) -> Tensor:
        return super().map_roi_levels(offset_far_corner(rois, 1), num_levels)


class ExplicitAnchorGenerator(AnchorGenerator):
    """Tiles ``sizes``: the (width, height) of each anchor, for each of the ``strides``."""

    def __init__(self, strides: Sequence[int], sizes: Sequence[Sequence[Sequence[float]]]) -> None:
        self.sizes = sizes
        super().__init__(strides, ratios=[1.0] * len(sizes[0]), scales=[1])

    def gen_base_anchors(self) -> list[Tensor]:
        sizes = torch.tensor(self.sizes, dtype=torch.float32)
        centers = (torch.tensor(self.base_sizes)[:, None, None] - 1) / 2
        return list(torch.cat([centers - (sizes - 1) / 2, centers + (sizes - 1) / 2], dim=2))


def use_inclusive_boxes(cfg: ConfigDict) -> None:
    """Change every option of a Faster R-CNN's ``cfg`` that depends on the box convention."""
    cfg.rpn_head.anchor_generator.type = ExplicitAnchorGenerator
    cfg.rpn_head.bbox_coder = dict(type=InclusiveBoxCoder)
    cfg.roi_head.bbox_head.bbox_coder = dict(type=InclusiveBoxCoder, target_stds=BOX_HEAD_STDS)
    cfg.roi_head.bbox_roi_extractor.type = InclusiveRoIExtractor
    cfg.roi_head.bbox_roi_extractor.roi_layer.aligned = False
    for stage in (cfg.train_cfg.rpn_proposal, cfg.test_cfg.rpn):
        stage.min_bbox_size -= 1
    for stage in (cfg.train_cfg.rpn_proposal, cfg.test_cfg.rpn, cfg.test_cfg.rcnn):
        stage.nms.offset = 1
