"""Hand-crafted features of boxes and of pairs of boxes, each of about unit scale."""

import torch
from torch import Tensor

MIN_SIDE = 0.005
BOX_FEATURE_DIM = 12
PAIR_FEATURE_DIM = 33


def _get_sides(boxes: Tensor) -> Tensor:
    return (boxes[:, 2:] - boxes[:, :2]).clamp(min=MIN_SIDE)


def encode_boxes(boxes: Tensor, log_aspects: Tensor) -> Tensor:
    """Boxes [m, 4] in 0..1, and the log of each image's width over height [m] -> [m, 12]."""
    sides, centers = _get_sides(boxes), (boxes[:, :2] + boxes[:, 2:]) / 2
    shape = (sides[:, :1] / sides[:, 1:]).log() + log_aspects[:, None]
    location = torch.cat([boxes, centers, sides], dim=1) * 4 - 2
    return torch.cat([location, sides.log() + 1.5, shape, log_aspects[:, None]], dim=1)


def encode_box_pairs(subjects: Tensor, objects: Tensor) -> Tensor:
    """Two boxes [n, 4] in 0..1 -> [n, 33]: offsets in three units, size ratios and overlaps."""
    first, second = _get_sides(subjects), _get_sides(objects)
    gap = subjects[:, 2:].minimum(objects[:, 2:]) - subjects[:, :2].maximum(objects[:, :2])
    edges = subjects - objects
    offsets = torch.cat([edges, (edges[:, :2] + edges[:, 2:]) / 2, gap], dim=1)
    units = [10 * offsets, 2 * offsets / first.repeat(1, 4), 2 * offsets / second.repeat(1, 4)]
    shared = gap.clamp(min=0)
    area, area_1, area_2 = (sides[:, :1] * sides[:, 1:] for sides in (shared, first, second))
    overlaps = 3 * area / torch.cat([area_1, area_2, area_1 + area_2 - area], dim=1)
    sizes = [(first / second).log(), 2 * shared / first, 2 * shared / second]
    return torch.cat([torch.cat(units, dim=1).asinh(), *sizes, overlaps], dim=1)
