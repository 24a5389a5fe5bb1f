"""A grid of search hits, each with its matching boxes, score, best triplet and file name."""

import math
import os
from collections.abc import Sequence

import numpy as np
from PIL import Image

from mmrahp.structures.graph import SceneGraph, reindex_graph
from mmrahp.structures.photos import ImageSource
from mmrahp.utils.errors import InputError
from mmrahp.visualization.diagram import compute_layout
from mmrahp.visualization.rendering import BACKGROUND, NOTE_COLOR, TEXT_COLOR, draw_boxes
from mmrahp.visualization.text import draw_text, measure_text_width

MAX_HITS = 100
# More triplets would hide a thumbnail behind their labels.
MAX_DRAWN_RELATIONS = 3

_THUMBNAIL_SIZE = (360, 300)
_MAX_COLUMNS = 5
_PADDING = 12
_TITLE_FONT_SIZE, _TITLE_HEIGHT = 22, 52
_CAPTION_FONT_SIZE, _CAPTION_HEIGHT = 15, 22
_PLACEHOLDER_COLOR = '#e2e8f0'


def draw_hit(
    hit: SceneGraph, max_size: tuple[int, int], image: ImageSource | None = None
) -> Image.Image:
    """Draw the boxes of a hit's best triplets on its image, or a placeholder if it is unreadable.

    Args:
        max_size: The (width, height) that the result fits.
        image: The pixels, if they are not in the file ``hit.image``.
    """
    relations = hit.relations[:MAX_DRAWN_RELATIONS]
    graph = SceneGraph(None, hit.width, hit.height, *reindex_graph(hit.objects, relations, set()))
    try:
        source = (hit.image or '') if image is None else image
        return draw_boxes(source, graph, compute_layout(graph), np.array(max_size))
    except InputError:  # An index outlives its files.
        placeholder = Image.new('RGB', max_size, _PLACEHOLDER_COLOR)
        center = max_size[0] / 2, max_size[1] / 2
        draw_text(placeholder, center, 'missing or unreadable', _CAPTION_FONT_SIZE, NOTE_COLOR)
        return placeholder


def draw_contact_sheet(
    hits: Sequence[SceneGraph], title: str = '', images: Sequence[ImageSource] = ()
) -> Image.Image:
    """Draw the first `MAX_HITS` of ``hits``, row by row.

    Args:
        images: The inputs of the search, if some were images in memory.
    """
    shown = hits[:MAX_HITS]
    if len(shown) < len(hits) or not hits:
        note = f'the first {len(shown)} of {len(hits):,} images' if hits else 'no images'
        title = f'{title} ({note})' if title else note
    row_count = math.ceil(len(shown) / _MAX_COLUMNS)
    column_count = math.ceil(len(shown) / row_count) if shown else 2
    width, height = _THUMBNAIL_SIZE
    cell_width, cell_height = width + _PADDING, height + 2 * _CAPTION_HEIGHT + 2 * _PADDING
    top = _TITLE_HEIGHT if title else _PADDING
    size = _PADDING + column_count * cell_width, top + row_count * cell_height
    canvas = Image.new('RGB', size, BACKGROUND)
    title = _truncate_text(title, _TITLE_FONT_SIZE, canvas.width - 2 * _PADDING)
    draw_text(canvas, (canvas.width / 2, top / 2), title, _TITLE_FONT_SIZE, TEXT_COLOR)
    for rank, hit in enumerate(shown):
        row, column = divmod(rank, column_count)
        center, bottom = (
            _PADDING + column * cell_width + width // 2,
            top + row * cell_height + height,
        )
        image = images[hit.extra['input_index']] if images and not hit.image else None
        thumbnail = draw_hit(hit, _THUMBNAIL_SIZE, image)
        canvas.paste(thumbnail, (center - thumbnail.width // 2, bottom - thumbnail.height))
        triplet = ' '.join(hit.triplets()[0]) if hit.relations else 'no match'
        captions = (
            (f'{hit.extra["score"]:.2f}  {triplet}', TEXT_COLOR),
            (f'{rank + 1}. {os.path.basename(hit.image or "")}', NOTE_COLOR),
        )
        for line, (text, color) in enumerate(captions):
            text = _truncate_text(text, _CAPTION_FONT_SIZE, width)
            y = bottom + (line + 0.7) * _CAPTION_HEIGHT
            draw_text(canvas, (center, y), text, _CAPTION_FONT_SIZE, color)
    return canvas


def _truncate_text(text: str, font_size: int, max_width: int) -> str:
    """Return ``text`` as one line of at most ``max_width`` pixels."""
    text = ' '.join(text.splitlines())
    while (width := measure_text_width(text, font_size)) > max_width:
        text = text[: min(len(text) * max_width // width, len(text) - 2)] + '…'
    return text
