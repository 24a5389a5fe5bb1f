"""Position the label (tag) of each box on an image, so that it hides no tag or small object."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mmrahp.structures.graph import Box
from mmrahp.visualization.diagram import Point
from mmrahp.visualization.text import measure_text_width

TAG_FONT_SIZE, TAG_HEIGHT = 14, 20

_MIN_CANVAS_SIZE = (120, 2 * TAG_HEIGHT)
# The distances from its box at which a tag is tried. A detached tag gets a leader line.
_GAPS = (0, 12, 32, 56, 84)
# The costs of covering any part of a tag, of covering all of a box, and of one pixel of distance.
_COLLISION_COST, _OCCLUSION_COST, _DISTANCE_COST = 100, 4, 0.02


@dataclass(frozen=True)
class Tag:
    """The label of one box. All coordinates are canvas pixels.

    Attributes:
        box: The object's box.
        bounds: The label's rectangle.
        leader: The line from a detached label to its box; empty if they touch.
        collides: Whether it overlaps another label, because the image has no free space.
    """

    box: Box
    bounds: Box
    leader: list[Point]
    collides: bool


def scale_boxes(boxes: Sequence[Box], source_size: Point, size: Point) -> np.ndarray:
    """Clip ``boxes`` to an image of ``source_size``, and map them [n, 4] to one of ``size``."""
    return (np.reshape(boxes, (-1, 4)) / np.tile(source_size, 2)).clip(0, 1) * np.tile(size, 2)


def get_canvas_size(image_size: tuple[int, int]) -> tuple[int, int]:
    """Return the size of a canvas that has room for the image and for tags."""
    return max(image_size[0], _MIN_CANVAS_SIZE[0]), max(image_size[1], _MIN_CANVAS_SIZE[1])


def place_tags(boxes: np.ndarray, texts: Sequence[str], canvas_size: Point) -> list[Tag]:
    """Greedily position a tag for each of ``boxes`` [n, 4], which are in canvas pixels."""
    widths = np.array([measure_text_width(text, TAG_FONT_SIZE) + 8 for text in texts])
    candidates = _list_candidates(boxes, widths, canvas_size)
    offsets = np.maximum(
        candidates[..., :2] - boxes[:, None, 2:], boxes[:, None, :2] - candidates[..., 2:]
    )
    distances = np.linalg.norm(offsets.clip(0), axis=2)
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1).clip(1)
    costs = (
        _OCCLUSION_COST * (_compute_intersections(candidates, boxes) @ (1 / areas))
        + _DISTANCE_COST * distances
        + np.linspace(0, 0.5, candidates.shape[1])  # Without a reason to move, a tag is top left.
    )
    tags: dict[int, Tag] = {}
    placed = np.zeros((0, 4))
    # A small box has the fewest positions that touch it, so it chooses first.
    for index in np.argsort(areas, kind='stable').tolist():
        overlaps = _compute_intersections(candidates[index], placed).sum(axis=1)
        best = np.argmin(costs[index] + _COLLISION_COST * (overlaps > 0) + overlaps / 10)
        box, bounds = boxes[index], candidates[index, best]
        leader = _compute_leader(bounds, box) if distances[index, best] > 2 else []
        tags[index] = Tag(_to_tuple(box), _to_tuple(bounds), leader, bool(overlaps[best]))
        placed = np.vstack([placed, bounds])
    return [tags[index] for index in range(len(boxes))]


def _list_candidates(boxes: np.ndarray, widths: np.ndarray, canvas_size: Point) -> np.ndarray:
    """Return rectangles [n, c, 4] in and around ``boxes`` [n, 4], the preferred ones first."""
    left, top, right, bottom = boxes.T
    columns = left, right - widths, (left + right - widths) / 2
    rows = top, bottom - TAG_HEIGHT, (top + bottom - TAG_HEIGHT) / 2
    corners = [(x, y) for y in (top - TAG_HEIGHT, *rows[:2]) for x in columns]
    for gap in _GAPS:
        outer_columns = right + gap, left - widths - gap
        outer_rows = top - TAG_HEIGHT - gap, bottom + gap
        corners += [(x, y) for y in outer_rows for x in columns]
        corners += [(x, y) for y in (*rows, *outer_rows) for x in outer_columns]
    sizes = np.stack([widths, np.full_like(widths, TAG_HEIGHT)], axis=1)[:, None]
    origins = np.minimum(np.transpose(corners, (2, 0, 1)).round(), np.floor(canvas_size) - sizes)
    return np.concatenate([origins.clip(0), origins.clip(0) + sizes], axis=2)


def _compute_intersections(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The intersection areas [..., m] of rectangles ``first`` [..., 4] and ``second`` [m, 4]."""
    width, height = (
        np.minimum(first[..., axis + 2, None], second[:, axis + 2])
        - np.maximum(first[..., axis, None], second[:, axis])
        for axis in (0, 1)
    )
    return np.maximum(width, 0) * np.maximum(height, 0)


def _compute_leader(bounds: np.ndarray, box: np.ndarray) -> list[Point]:
    start = ((box[:2] + box[2:]) / 2).clip(bounds[:2], bounds[2:])
    return [_to_tuple(start), _to_tuple(start.clip(box[:2], box[2:]))]


def _to_tuple(values: np.ndarray) -> tuple:
    return tuple(np.round(values, 1).astype(float).tolist())
