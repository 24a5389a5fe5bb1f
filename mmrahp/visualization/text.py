"""Measure and draw labels without markup, in any script, without requiring system fonts."""

import importlib.util
import itertools
import unicodedata
from collections.abc import Iterator
from functools import cache, lru_cache
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

FONT_PATH = Path(__file__).parent / 'fonts' / 'wqy-microhei.ttf'  # Latin, Cyrillic and CJK
_MAX_CHARACTERS = 32
_UNASSIGNED_CHARACTER = '\U0010fffd'


def truncate_label(label: str) -> str:
    """Return ``label`` as one line that fits a node."""
    line = ' '.join(unicodedata.normalize('NFC', label).split())
    return line if len(line) <= _MAX_CHARACTERS else line[: _MAX_CHARACTERS - 1] + '…'


def measure_text_width(text: str, size: int) -> int:
    """Return the width in pixels of `text` at a font size."""
    return render_text_mask(text, size).width


def draw_text(
    canvas: Image.Image, center: tuple[float, float], text: str, size: int, color: str
) -> None:
    """Draw one line of text centered at ``center``."""
    mask = render_text_mask(text, size)
    origin = round(center[0] - mask.width / 2), round(center[1] - mask.height / 2)
    canvas.paste(color, origin, mask)


@lru_cache(maxsize=2048)
def render_text_mask(text: str, size: int) -> Image.Image:
    """Return the alpha mask of one line. It is cached, since labels recur across images."""
    runs = [(run, _load_font(path, size)) for run, path in _split_font_runs(text)]
    widths = [font.getlength(run) for run, font in runs]
    mask = Image.new('L', (round(sum(widths)) + 2, round(size * 1.5)))
    draw, left = ImageDraw.Draw(mask), 1.0
    for (run, font), width in zip(runs, widths, strict=True):
        draw.text((left, round(size * 1.1)), run, fill=255, font=font, anchor='ls')
        left += width
    return mask


def _split_font_runs(text: str) -> Iterator[tuple[str, str]]:
    """Split text by font. A single font is preferred, since Arabic shaping needs a whole run."""
    paths = [_find_font(character) for character in text]
    for path in dict.fromkeys(paths):
        if all(_has_glyph(path, character) for character in text):
            yield text, path
            return
    for path, group in itertools.groupby(zip(text, paths, strict=True), key=lambda pair: pair[1]):
        yield ''.join(character for character, _ in group), path


@cache
def _find_font(character: str) -> str:
    return next(
        (path for path in _iter_font_paths() if _has_glyph(path, character)), str(FONT_PATH)
    )


def _iter_font_paths() -> Iterator[str]:
    """Yield our font, then Matplotlib's (Greek, Arabic, Hebrew, symbols), then the system's."""
    yield str(FONT_PATH)
    matplotlib = importlib.util.find_spec('matplotlib')  # importing it would take half a second
    if matplotlib and matplotlib.origin:
        yield str(Path(matplotlib.origin).parent / 'mpl-data/fonts/ttf/DejaVuSans.ttf')
        from matplotlib.font_manager import findSystemFonts

        yield from sorted(findSystemFonts(), key=lambda path: ('Regular' not in path, path))


@lru_cache(maxsize=8192)
def _has_glyph(path: str, character: str) -> bool:
    try:
        font = _load_font(path, 16)
    except OSError:  # a bitmap font that lacks this size
        return False
    return bytes(font.getmask(character)) != bytes(font.getmask(_UNASSIGNED_CHARACTER))


@lru_cache(maxsize=32)
def _load_font(path: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(path, size)
