"""Listing the input images of `index` and `search`, and extracting their features."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from mmrahp.apis.batch.jobs import VISUALIZATION_SUFFIX
from mmrahp.apis.inferencer import ImageFeatures, SceneGraphInferencer
from mmrahp.apis.search.storage import FILENAME
from mmrahp.structures.photos import MIN_SIDE, DecodedImage, ImageSource, decode_image, find_images
from mmrahp.utils.errors import InputError

BUFFER_SIZE = 4

#: Receives the one-line cause for each image that is skipped.
type ErrorHandler = Callable[[str], object]


def list_inputs(inputs: Any) -> list[Any]:
    """One input, or an iterable of them, as a list."""
    is_single = isinstance(inputs, ImageSource) or not isinstance(inputs, Iterable)
    return [inputs] if is_single else list(inputs)


def list_image_files(inputs: list[str | os.PathLike]) -> list[Path]:
    """As `find_images`, without the visualizations that `mmrahp predict` left in a directory."""
    explicit = dict.fromkeys(map(Path, inputs))
    for path in explicit:
        if not os.path.lexists(path):
            raise InputError(f'{path}: no such file or directory')
        if path.name == FILENAME:
            raise InputError(f'{path}: is a part of an index; name its directory')
    return [
        path
        for path in find_images(inputs)
        if path in explicit or not path.name.endswith(VISUALIZATION_SUFFIX)
    ]


def validate_file_name(path: str | os.PathLike) -> None:
    """Raise if a path cannot be written as JSON, as each hit's is."""
    try:
        os.path.abspath(path).encode()
    except UnicodeEncodeError as error:
        raise InputError(f'{os.fspath(path)!a}: the path is not valid UTF-8') from error


def extract_images(
    inferencer: SceneGraphInferencer, sources: Iterable[ImageSource]
) -> Iterator[ImageFeatures | InputError]:
    """Yield each image's features, or why it is unreadable. Decoding overlaps the model."""
    with ThreadPoolExecutor(2) as pool:
        decoded = pool.map(_decode_source, sources, buffersize=BUFFER_SIZE)
        for batch in itertools.batched(decoded, inferencer.model.batch_size, strict=False):
            images = [item for item in batch if isinstance(item, DecodedImage)]
            scenes = iter(inferencer.extract_features(images) if images else ())
            yield from (item if isinstance(item, InputError) else next(scenes) for item in batch)


def _decode_source(source: ImageSource) -> DecodedImage | InputError:
    try:
        if isinstance(source, str | os.PathLike):
            validate_file_name(source)
        return decode_image(source, MIN_SIDE)
    except InputError as error:
        return error
