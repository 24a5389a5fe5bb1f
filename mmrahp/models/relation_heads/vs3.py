"""VS3's relation feature (Zhang et al., CVPR 2023)."""

import math

import torch
from torch import Tensor, nn
from torchvision.ops import MLP, sigmoid_focal_loss

from mmrahp.models.relation_heads.base import RelationHead, RelationInputs
from mmrahp.registry import RELATION_HEADS


def compute_pair_geometry(boxes: Tensor) -> Tensor:
    """A subject's and an object's box [m, 2, 4], in 0..1 -> VS3's 16 values [m, 16]."""
    top_left, bottom_right = boxes[..., :2], boxes[..., 2:]
    centers = (top_left + bottom_right) / 2
    dx, dy = (centers[:, 0] - centers[:, 1]).unbind(1)
    intersection = (bottom_right.amin(1) - top_left.amax(1)).clamp(min=0).prod(1)
    enclosing = (bottom_right.amax(1) - top_left.amin(1)).prod(1)
    values = [dx, dy, torch.hypot(dx, dy), torch.atan2(dy, dx) / math.pi, intersection, enclosing]
    return torch.cat(
        [boxes.flatten(1), torch.stack(values, 1), (bottom_right - top_left).prod(2)], dim=1
    )


@RELATION_HEADS.register_module()
class VS3Head(RelationHead):
    """Fuses the difference and the sum of two anchors' features with their boxes' geometry."""

    def __init__(self, in_channels: int, width: int = 256) -> None:
        super().__init__()
        self.out_dim = width
        self.difference = MLP(in_channels, [width, width])
        self.sum = MLP(in_channels, [width, width])
        self.spatial = nn.Linear(16, width)
        self.fuse = MLP(2 * width, [width, width])
        self.relatedness = nn.Linear(width, 1)

    def forward(self, inputs: RelationInputs) -> Tensor:
        subjects, objects = inputs.gather('features').unbind(1)
        boxes = inputs.gather_normalized_boxes()
        visual = self.difference(subjects - objects) + self.sum(subjects + objects)
        return self.fuse(torch.cat([visual, self.spatial(compute_pair_geometry(boxes))], dim=1))

    def compute_relatedness_loss(self, features: Tensor, is_related: Tensor) -> Tensor:
        """An auxiliary focal loss on whether a pair is related at all. Prediction ignores it."""
        logits = self.relatedness(features)[:, 0].float()
        total = sigmoid_focal_loss(logits, is_related.float(), alpha=-1, reduction='sum')
        return total / is_related.sum().clamp(min=1)
