"""Draw a video frame's graph: boxes on the frame, and a panel that lists the relations."""

import numpy as np
from PIL import Image

from mmrahp.structures.graph import SceneGraph, SceneObject
from mmrahp.visualization.diagram import COLORS
from mmrahp.visualization.rendering import draw_tagged_boxes
from mmrahp.visualization.text import render_text_mask, truncate_label

PANEL_WIDTH = 360

_FONT_SIZE, _ROW_HEIGHT, _MARGIN, _WORD_SPACING = 15, 22, 10, 4
_TEXT_COLOR, _NOTE_COLOR = '#1e293b', '#64748b'


def draw_tracks(canvas: Image.Image, graph: SceneGraph, boxes: np.ndarray) -> None:
    """Draw the objects of ``graph`` at ``boxes`` [n, 4], which are in canvas pixels."""
    if graph.objects:
        texts, colors = zip(*map(_get_name_and_color, graph.objects))
        draw_tagged_boxes(canvas, boxes, texts, colors)


def draw_relation_panel(graph: SceneGraph, height: int) -> Image.Image:
    """Return a list of the relations that fit, below the time of the graph's frame."""
    panel = Image.new('RGB', (PANEL_WIDTH, height), 'white')
    relations = graph.relations[: max((height - _MARGIN) // _ROW_HEIGHT - 1, 0)]
    title = f'{graph.extra["time"]:.1f} s'
    if len(relations) < len(graph.relations):
        title += f', showing {len(relations)} of {len(graph.relations)} relations'
    rows = [[(title, _NOTE_COLOR)]] + [
        [
            (f'{relation.score:.2f}', _NOTE_COLOR),
            _get_name_and_color(graph.objects[relation.subject]),
            (truncate_label(relation.predicate), _TEXT_COLOR),
            _get_name_and_color(graph.objects[relation.object]),
        ]
        for relation in relations
    ]
    for index, row in enumerate(rows):
        masks = [render_text_mask(text, _FONT_SIZE) for text, _ in row]
        available_width = PANEL_WIDTH - 2 * _MARGIN - _WORD_SPACING * len(row)
        scale = min(1, available_width / sum(mask.width for mask in masks))
        left = _MARGIN
        for mask, (_, color) in zip(masks, row):
            mask = mask.resize((max(round(mask.width * scale), 1), mask.height))
            panel.paste(color, (left, _MARGIN // 2 + index * _ROW_HEIGHT), mask)
            left += mask.width + _WORD_SPACING
    return panel


def _get_name_and_color(item: SceneObject) -> tuple[str, str]:
    track_id = item.extra['track_id']
    return f'{truncate_label(item.label)} {track_id}', COLORS[(track_id - 1) % len(COLORS)]
