"""Find image files, and decode them to upright 8-bit sRGB."""

import io
import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, UnidentifiedImageError

from mmrahp.structures.color_profiles import get_srgb_transform
from mmrahp.utils.errors import InputError

MAX_PIXELS = 250_000_000
MIN_SIDE = 768  # sufficient for the detector and for visualizations
IMAGE_SUFFIXES = (
    '.avif', '.bmp', '.gif', '.heic', '.heif', '.jfif', '.jp2', '.jpe', '.jpeg', '.jpg',
    '.pgm', '.png', '.ppm', '.tif', '.tiff', '.webp',
)  # fmt: skip
# An allowlist: Pillow also supports EPS, which it opens by running Ghostscript.
_FORMATS = ('JPEG', 'PNG', 'WEBP', 'TIFF', 'AVIF', 'HEIF', 'BMP', 'GIF', 'PPM', 'JPEG2000')
_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)

pillow_heif.register_heif_opener()
# Pillow warns at its limit and raises at twice that, which excludes 200-megapixel phone images.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS // 2)
warnings.filterwarnings('ignore', category=Image.DecompressionBombWarning)
warnings.filterwarnings('ignore', '(Possibly )?corrupt EXIF|Truncated File Read', module='PIL')


@dataclass(frozen=True)
class DecodedImage:
    """A decoded image, possibly downscaled.

    Attributes:
        image: The upright RGB pixels.
        size: (width, height) of the upright image at full size, the coordinate frame of boxes.
        path: The file that it came from, if any.
    """

    image: Image.Image
    size: tuple[int, int]
    path: Path | None = None


ImageSource = str | os.PathLike | bytes | Image.Image | np.ndarray | DecodedImage


def load_image(source: ImageSource) -> Image.Image:
    """Return an image's upright RGB pixels at full size. See `decode_image`."""
    return decode_image(source).image


def decode_image(source: ImageSource, min_side: int | None = None) -> DecodedImage:
    """Decode an image, applying its EXIF rotation and ICC profile, with transparency on white.

    Args:
        source: A path, a file's bytes, a PIL image, or an RGB array [H, W], [H, W, 3] or
            [H, W, 4] (integers, or floats in 0..1). A `DecodedImage` is returned unchanged.
        min_side: Allows downscaling by an integer factor that leaves both sides at least this many
            pixels. A JPEG is decoded at that size, several times faster.

    Raises:
        InputError: The image is missing, unreadable, truncated or larger than `MAX_PIXELS`.
    """
    if isinstance(source, DecodedImage):
        return source
    with _open_image(source) as image:
        size = _get_upright_size(image)
        if min_side and image is not source:
            image.draft(None, (min_side, min_side))
        image.load()
        # Read after loading, because the TIFF decoder rotates the pixels itself.
        orientation = _get_orientation(image)
        to_srgb = get_srgb_transform(image)
        is_cmyk = to_srgb is not None and to_srgb.input_mode == 'CMYK'
        pixels = image if is_cmyk else _to_rgb(image)
    if min_side and min(pixels.size) >= 2 * min_side:
        pixels = pixels.reduce(min(pixels.size) // min_side)
    if to_srgb is not None:  # After `reduce`, so that there are fewer pixels to convert.
        is_other_mode = pixels.mode != to_srgb.input_mode
        pixels = to_srgb.apply(pixels.convert(to_srgb.input_mode) if is_other_mode else pixels)
    if orientation in _EXIF_TRANSPOSES:
        pixels = pixels.transpose(_EXIF_TRANSPOSES[orientation])
    pixels.info = {}  # Otherwise a second call would apply the EXIF rotation again.
    return DecodedImage(
        pixels, size, Path(source) if isinstance(source, str | os.PathLike) else None
    )


def read_image_size(source: ImageSource) -> tuple[int, int]:
    """Return the upright (width, height), from the file's header where the format allows."""
    if isinstance(source, DecodedImage):
        return source.size
    with _open_image(source) as image:
        return _get_upright_size(image)


def orient_boxes(boxes: np.ndarray, source: ImageSource) -> np.ndarray:
    """Apply an image's EXIF rotation to boxes [n, 4] that refer to its pixels as stored.

    Boxes, in and out, are (x1, y1, x2, y2) as fractions of the width and height.
    """
    with _open_image(source) as image:
        orientation = 1 if image.format == 'TIFF' else _get_orientation(image)
    corners = boxes.reshape(-1, 2, 2)
    corners = (corners[..., ::-1] if orientation in _TRANSPOSED_ORIENTATIONS else corners).copy()
    for axis, orientations in enumerate(((2, 3, 6, 7), (3, 4, 7, 8))):
        if orientation in orientations:
            corners[..., axis] = 1 - corners[:, ::-1, axis]
    return corners.reshape(-1, 4)


def find_images(
    inputs: Iterable[str | os.PathLike], excluded_directory: Path | None = None
) -> list[Path]:
    """List unique image paths in input order; directories are searched recursively, by name.

    In a directory, hidden entries and files without an image suffix are skipped. Any other
    input is listed unchanged, so that a missing file is reported where it is read.

    Args:
        inputs: Files and directories.
        excluded_directory: A subdirectory to skip, such as that of the visualizations.

    Raises:
        InputError: A directory holds no image or cannot be listed.
    """
    image_paths: dict[str, Path] = {}
    for path in map(Path, inputs):
        matches = [path]
        if path.is_dir():
            matches = list(
                _walk_images(
                    path, visited={excluded_directory.resolve()} if excluded_directory else set()
                )
            )
            if not matches:
                raise InputError(f'{path}: the directory holds no images')
        for image_path in matches:
            image_paths.setdefault(os.path.abspath(image_path), image_path)
    return list(image_paths.values())


def _walk_images(directory: Path, visited: set[Path]) -> Iterator[Path]:
    visited.add(directory.resolve())  # Symlinks may form a cycle.
    try:
        entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
    except OSError as error:
        raise InputError(f'{directory}: cannot list the directory: {error.strerror}') from error
    for entry in entries:
        path = directory / entry.name
        if entry.name.startswith('.'):
            continue
        if entry.is_dir():
            if path.resolve() not in visited:
                yield from _walk_images(path, visited)
        elif path.suffix.lower() in IMAGE_SUFFIXES:
            yield path


@contextmanager
def _open_image(source: ImageSource) -> Iterator[Image.Image]:
    """Open an image without decoding it, and convert any failure to an `InputError`."""
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else 'the image'
    try:
        if isinstance(source, str | os.PathLike | bytes):
            with io.BytesIO(source) if isinstance(source, bytes) else open(source, 'rb') as file:
                if not file.read(1):
                    raise InputError(f'{name}: the file is empty')
                file.seek(0)
                yield _validate_size(Image.open(file, formats=_FORMATS))
        elif isinstance(source, Image.Image):
            yield _validate_size(source)
        else:
            yield _validate_size(_array_to_image(np.asarray(source)))
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise InputError(
            f'{name}: exceeds the limit of {MAX_PIXELS // 10**6} megapixels; downscale it'
        ) from error
    except UnidentifiedImageError as error:
        raise InputError(f'{name}: not an image in a known format, or truncated') from error
    except Exception as error:  # Decoders raise many exception types for corrupt files.
        cause = getattr(error, 'strerror', None) or f'corrupt or truncated ({error})'
        raise InputError(f'{name}: {" ".join(cause.split())}') from error


def _validate_size(image: Image.Image) -> Image.Image:
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if 0 in image.size:
        raise InputError('the image has no pixels')
    return image


def _get_orientation(image: Image.Image) -> int:
    if image.format == 'PNG' and 'exif' not in image.info:
        image.load()  # The EXIF chunk may follow the pixels, whose decoding errors must propagate.
    try:
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    except Exception:  # Malformed EXIF raises errors of many types; the pixels are still valid.
        return 1


def _get_upright_size(image: Image.Image) -> tuple[int, int]:
    # A TIFF already reports its upright size.
    is_transposed = image.format != 'TIFF' and _get_orientation(image) in _TRANSPOSED_ORIENTATIONS
    return (image.height, image.width) if is_transposed else image.size


def _array_to_image(array: np.ndarray) -> Image.Image:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    has_image_shape = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))
    if not has_image_shape or array.dtype.kind not in 'buif' or not array.size:
        raise InputError(
            'an image array must be numeric, of shape [height, width] or [height, width, 3 or 4], '
            f'not {array.dtype} of shape {list(array.shape)}'
        )
    return Image.fromarray(_to_uint8(array))


def _to_uint8(array: np.ndarray) -> np.ndarray:
    """Scale to uint8. The white level is inferred, since 16-bit files may hold 12-bit data."""
    if array.dtype == np.uint8:
        return array
    values = np.nan_to_num(array.astype(np.float32), copy=False, posinf=0, neginf=0)
    max_value = float(values.max())
    if array.dtype.kind in 'bf' and max_value < 2:  # resampling overshoots 1 a little
        white_level = 1.0
    else:
        white_level = next(
            (w for w in (255, 1023, 4095, 16383, 65535) if max_value <= w), max_value
        )
    values *= 255 / white_level
    return values.round().clip(0, 255).astype(np.uint8)


def _to_rgb(image: Image.Image) -> Image.Image:
    """Return a new RGB image. Pillow's own conversion clips 16-bit values and drops alpha."""
    if image.mode.startswith(('I', 'F')):
        image = Image.fromarray(_to_uint8(np.asarray(image)))
    if not image.has_transparency_data:
        return image.convert('RGB')
    foreground = image.convert('RGBA')
    background = Image.new('RGB', image.size, 'white')
    background.paste(foreground, mask=foreground)
    return background
