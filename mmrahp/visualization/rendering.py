"""Draw the boxes on the image beside the node-and-edge diagram, as in RAHP's Figure 8."""

import math
from collections.abc import Mapping, Sequence
from typing import IO

import numpy as np
from PIL import Image, ImageDraw

from mmrahp.structures.graph import SceneGraph
from mmrahp.structures.photos import MIN_SIDE, ImageSource, decode_image
from mmrahp.visualization.diagram import (
    EDGE_FONT_SIZE,
    MAX_RELATIONS,
    NODE_FONT_SIZE,
    Diagram,
    Point,
    compute_layout,
)
from mmrahp.visualization.tags import TAG_FONT_SIZE, get_canvas_size, place_tags, scale_boxes
from mmrahp.visualization.text import draw_text

_MAX_IMAGE_SIZE = (800, 680)
_MIN_DIAGRAM_SIZE = (300, 260)
_PADDING = 16
_FOOTER_HEIGHT = 30
_SUPERSAMPLING = 2  # Pillow does not antialias shapes.
_SMALL_BOX_SIDE = 40
_OUTWARD = np.array([-1, -1, 1, 1])
_TITLE_FONT_SIZE, _TITLE_HEIGHT = 20, 44
BACKGROUND, TEXT_COLOR, NOTE_COLOR = '#ffffff', '#1e293b', '#64748b'
_EDGE_COLOR, _NOVEL_COLOR = '#7c8aa0', '#b45309'


def draw_graph(
    photo: ImageSource, graph: SceneGraph, max_relations: int = MAX_RELATIONS
) -> Image.Image:
    """Draw the boxes on the image, beside the diagram. Novel predicates are dashed.

    Args:
        photo: The image that ``graph`` describes, at any scale.
        graph: The objects, and the relations in descending order of score.
        max_relations: Further relations are counted in a footnote, not drawn.
    """
    diagram = compute_layout(graph, max_relations)
    right = _draw_diagram(diagram)
    scale = max(1, (right.height - 2 * _PADDING) / _MAX_IMAGE_SIZE[1])  # large graphs need space
    left = draw_boxes(photo, graph, diagram, scale * np.array(_MAX_IMAGE_SIZE))
    height = max(left.height + 2 * _PADDING, right.height)
    canvas = Image.new('RGB', (_PADDING + left.width + right.width, height), BACKGROUND)
    canvas.paste(left, (_PADDING, (height - left.height) // 2))
    canvas.paste(right, (_PADDING + left.width, (height - right.height) // 2))
    return canvas


def draw_columns(
    image: ImageSource, graphs: Mapping[str, SceneGraph], max_relations: int
) -> Image.Image:
    """Draw a column for each title in ``graphs``, with the boxes above the diagram."""
    panels = []
    for title, graph in graphs.items():
        diagram = compute_layout(graph, max_relations)
        boxes = draw_boxes(image, graph, diagram, np.array(_MAX_IMAGE_SIZE))
        panels.append((title, boxes, _draw_diagram(diagram)))
    width = 2 * _PADDING + max(panel.width for _, *images in panels for panel in images)
    height = _TITLE_HEIGHT + max(upper.height + lower.height for _, upper, lower in panels)
    canvas = Image.new('RGB', (width * len(panels), height), BACKGROUND)
    for index, (title, upper, lower) in enumerate(panels):
        x = index * width + width // 2
        draw_text(canvas, (x, _TITLE_HEIGHT / 2), title, _TITLE_FONT_SIZE, TEXT_COLOR)
        canvas.paste(upper, (x - upper.width // 2, _TITLE_HEIGHT))
        canvas.paste(lower, (x - lower.width // 2, _TITLE_HEIGHT + upper.height))
    return canvas


def save_visualization(visualization: Image.Image, file: IO[bytes]) -> None:
    """Save as JPEG, which is far faster than PNG. Chroma subsampling would blur the text."""
    visualization.save(file, 'JPEG', quality=90, subsampling=0)


def draw_boxes(
    source: ImageSource, graph: SceneGraph, diagram: Diagram, max_size: np.ndarray
) -> Image.Image:
    decoded = decode_image(source, MIN_SIDE)
    graph_size = np.array((graph.width or decoded.size[0], graph.height or decoded.size[1]))
    width, height = (graph_size * min(max_size / graph_size)).round().clip(1).astype(int).tolist()
    canvas = Image.new('RGB', get_canvas_size((width, height)), BACKGROUND)
    canvas.paste(decoded.image.resize((width, height), Image.Resampling.BILINEAR))
    nodes = diagram.nodes
    boxes = [graph.objects[node.index].box for node in nodes]
    draw_tagged_boxes(
        canvas,
        scale_boxes(boxes, tuple(graph_size), (width - 1, height - 1)),
        [node.text for node in nodes],
        [node.color for node in nodes],
    )
    return canvas


def draw_tagged_boxes(
    canvas: Image.Image, boxes: np.ndarray, texts: Sequence[str], colors: Sequence[str]
) -> None:
    """Draw the outline and the label of each of ``boxes`` [n, 4], which are in canvas pixels."""
    draw, boxes = ImageDraw.Draw(canvas), boxes.round()
    # The outline of a small box lies outside it, so that the object stays visible.
    is_small = (boxes[:, 2:] - boxes[:, :2]).min(axis=1, keepdims=True) < _SMALL_BOX_SIDE
    boxes = boxes + 2 * _OUTWARD * is_small
    tags = place_tags(boxes, texts, canvas.size)
    for box, tag, color in zip(boxes, tags, colors, strict=True):
        draw.rectangle((box + _OUTWARD).tolist(), outline=BACKGROUND)  # for contrast
        draw.rectangle(box.tolist(), outline=color, width=3)
        if tag.leader:
            draw.line(tag.leader, color, 2)
    for tag, text, color in zip(tags, texts, colors, strict=True):
        left, top, right, bottom = tag.bounds
        draw.rectangle((left, top, right - 1, bottom - 1), fill=color)
        center = (left + right) / 2, (top + bottom) / 2
        draw_text(canvas, center, text, TAG_FONT_SIZE, BACKGROUND)


def _draw_diagram(diagram: Diagram) -> Image.Image:
    has_novel = any(edge.novel for edge in diagram.edges)
    footer = _FOOTER_HEIGHT * (has_novel + bool(diagram.note))
    width = math.ceil(max(diagram.size[0], _MIN_DIAGRAM_SIZE[0]))
    height = math.ceil(max(diagram.size[1] + footer, _MIN_DIAGRAM_SIZE[1]))
    canvas = _DiagramCanvas(
        (width, height), ((width, height - footer) - np.array(diagram.size)) / 2
    )

    for edge in diagram.edges:
        canvas.draw_arrow(edge.path, edge.novel)
    for edge in diagram.edges:
        canvas.draw_rounded_box(edge.centre, edge.size, BACKGROUND)
        canvas.add_text(
            edge.centre, edge.text, EDGE_FONT_SIZE, _NOVEL_COLOR if edge.novel else TEXT_COLOR
        )
    for node in diagram.nodes:
        canvas.draw_rounded_box(node.centre, node.size, node.color)
        canvas.add_text(node.centre, node.text, NODE_FONT_SIZE, BACKGROUND)

    x, y = diagram.size[0] / 2, diagram.size[1] + 6
    if has_novel:
        canvas.draw_arrow([(x - 80, y), (x - 30, y)], novel=True)
        canvas.add_text((x + 28, y), 'novel predicate', 13, NOTE_COLOR)
    if diagram.note:
        canvas.add_text((x, y + _FOOTER_HEIGHT * has_novel), diagram.note, 13, NOTE_COLOR)
    return canvas.render()


class _DiagramCanvas:
    """Draws supersampled shapes and native-resolution text, offset by ``origin``."""

    def __init__(self, size: tuple[int, int], origin: np.ndarray) -> None:
        self._canvas = Image.new(
            'RGB', (size[0] * _SUPERSAMPLING, size[1] * _SUPERSAMPLING), BACKGROUND
        )
        self._draw = ImageDraw.Draw(self._canvas)
        self._origin = origin
        self._texts: list[tuple[Point, str, int, str]] = []

    def draw_rounded_box(self, center: Point, size: Point, color: str) -> None:
        corners = center + np.outer((-0.5, 0.5), size)
        self._draw.rounded_rectangle(self._to_pixels(corners), 9 * _SUPERSAMPLING, fill=color)

    def draw_arrow(self, path: Sequence[Point], novel: bool) -> None:
        color = _NOVEL_COLOR if novel else _EDGE_COLOR
        points = np.array(path) @ (1, 1j)
        distances = np.concatenate([[0], np.abs(np.diff(points)).cumsum()])
        # Evenly spaced points, 3 px apart, that stop where the arrowhead starts.
        line = np.interp(np.arange(0, max(distances[-1] - 7, 4), 3), distances, points)
        dashes = [line[start : start + 3] for start in range(0, len(line) - 1, 4)]
        for stroke in dashes if novel else [np.append(line[::4], line[-1])]:
            self._draw.line(self._to_pixels(stroke.view(float)), color, 2 * _SUPERSAMPLING)
        direction = np.exp(1j * np.angle(points[-1] - line[-2]))
        head = points[-1] + direction * np.array([0, -11 + 5j, -11 - 5j])
        self._draw.polygon(self._to_pixels(head.view(float)), fill=color)

    def add_text(self, center: Point, text: str, size: int, color: str) -> None:
        self._texts.append((tuple(center + self._origin), text, size, color))

    def render(self) -> Image.Image:
        canvas = self._canvas.reduce(_SUPERSAMPLING)
        for text in self._texts:
            draw_text(canvas, *text)
        return canvas

    def _to_pixels(self, points: np.ndarray) -> list[float]:
        return ((points.reshape(-1, 2) + self._origin) * _SUPERSAMPLING).round().ravel().tolist()
