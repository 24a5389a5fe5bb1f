"""Compare two frames' thumbnails, to find scene cuts and the camera's translation."""

import numpy as np

from mmrahp.apis.video.reader import Frame

_THUMBNAIL_SIDE = 96
_TILE_SIDE = 8
_MAX_BORDER_LEVEL = 12
# A tile with a lower standard deviation, in gray levels, says nothing about its alignment.
_MIN_TILE_CONTRAST = 3
_MIN_TILE_CORRELATION = 0.7
# At a cut, few tiles match and the color distribution changes. Fast motion changes only the
# first, and a change of lighting only the second.
_MAX_CUT_MATCH_RATIO = 0.15
_MIN_CUT_HISTOGRAM_DISTANCE = 0.1


def create_thumbnail(frame: Frame) -> np.ndarray:
    """Return the upright frame as uint8 [96, 96, 3]."""
    return np.asarray(frame.to_image((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE)))


def is_scene_cut(previous: np.ndarray, current: np.ndarray) -> bool:
    previous, current = _crop_borders(previous, current)
    distance = np.abs(_compute_histogram(previous) - _compute_histogram(current)).sum() / 2
    if distance < _MIN_CUT_HISTOGRAM_DISTANCE:
        return False
    return _align_thumbnails(previous, current)[1] < _MAX_CUT_MATCH_RATIO


def estimate_translation(previous: np.ndarray, current: np.ndarray) -> np.ndarray:
    """Return how far most of the scene moved, (x, y) as fractions of the width and height."""
    (dy, dx), match_ratio = _align_thumbnails(*_crop_borders(previous, current))
    return np.array([dx, dy]) / _THUMBNAIL_SIDE * (match_ratio >= _MAX_CUT_MATCH_RATIO)


def _crop_borders(previous: np.ndarray, current: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Remove letterbox bars, which match across any cut."""
    is_content = np.maximum(previous, current).max(axis=2) > _MAX_BORDER_LEVEL
    rows, columns = (np.flatnonzero(is_content.any(axis=axis)) for axis in (1, 0))
    if min(len(rows), len(columns)) < 3 * _TILE_SIDE:
        return previous, current
    region = np.s_[rows[0] + 1 : rows[-1], columns[0] + 1 : columns[-1]]
    return previous[region], current[region]


def _compute_histogram(thumbnail: np.ndarray) -> np.ndarray:
    bins = (thumbnail >> 5).reshape(-1, 3) @ np.array([64, 8, 1])
    return np.bincount(bins, minlength=512) / len(bins)


def _align_thumbnails(previous: np.ndarray, current: np.ndarray) -> tuple[tuple[int, int], float]:
    """Return the shift (dy, dx) that aligns the most tiles, and their ratio.

    Phase correlation proposes a shift. It may follow one large object, so no shift is tried too.
    """
    first, second = previous.mean(axis=2), current.mean(axis=2)
    window = np.outer(*(np.hanning(side) ** 0.5 for side in first.shape))
    spectra = [np.fft.rfft2((gray - gray.mean()) * window) for gray in (first, second)]
    cross_power = spectra[1] * spectra[0].conj()
    response = np.fft.irfft2(cross_power / (np.abs(cross_power) + 1e-6), first.shape)
    peak = np.unravel_index(response.argmax(), first.shape)
    dy, dx = (int(i - side * (i > side // 2)) for i, side in zip(peak, first.shape))
    ratios = {shift: _compute_match_ratio(first, second, *shift) for shift in ((0, 0), (dy, dx))}
    return max(ratios.items(), key=lambda item: item[1])


def _compute_match_ratio(first: np.ndarray, second: np.ndarray, dy: int, dx: int) -> float:
    """The ratio of textured tiles that correlate after ``first`` is shifted; 1 if there is none."""
    rows, columns = ((side - abs(d)) // _TILE_SIDE for side, d in zip(first.shape, (dy, dx)))

    def split_tiles(gray: np.ndarray, top: int, left: int) -> np.ndarray:
        region = gray[max(top, 0) :, max(left, 0) :][: rows * _TILE_SIDE, : columns * _TILE_SIDE]
        tiles = region.reshape(rows, _TILE_SIDE, columns, _TILE_SIDE)
        return tiles - tiles.mean(axis=(1, 3), keepdims=True)

    old, new = split_tiles(first, -dy, -dx), split_tiles(second, dy, dx)
    old_contrast, new_contrast = old.std(axis=(1, 3)), new.std(axis=(1, 3))
    is_textured = np.maximum(old_contrast, new_contrast) >= _MIN_TILE_CONTRAST
    correlations = (old * new).mean(axis=(1, 3)) / (old_contrast * new_contrast + 1e-6)
    if not is_textured.any():
        return 1.0
    return float((correlations[is_textured] >= _MIN_TILE_CORRELATION).mean())
