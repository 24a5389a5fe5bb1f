"""Read and write scene-graph JSON Lines: one image per line."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from math import isfinite
from pathlib import Path
from typing import Any

import orjson

from mmrahp.structures.graph import UNLABELED, Box, Relation, SceneGraph, SceneObject
from mmrahp.structures.vocabulary import normalize_name
from mmrahp.utils.errors import InputError
from mmrahp.utils.files import atomic_write, get_base_directory

MAX_LINE_LENGTH = 100_000_000
MAX_COORDINATE = 1_000_000

# Compared with type(), since isinstance() would let true and false pass as numbers.
_NUMBER_TYPES = {int, float}
# An object with such a key has a misspelled label key; it is not an unlabeled box.
_LABEL_KEY = re.compile(r'\s*(lab[el]{2}|name|class|cls|categor)', re.IGNORECASE)
_URL = re.compile(r'[a-z]{2,}://')
_RELATIONS_KEY = r'(relations?|relationships|rels|triplets)\s*'
_MISSPELLED_KEYS = {
    'relations': re.compile(rf'\s*{_RELATIONS_KEY}', re.IGNORECASE),
    'negative_relations': re.compile(rf'\s*neg(ative)?[ _-]?{_RELATIONS_KEY}', re.IGNORECASE),
}


def read_graphs(path: str | Path) -> Iterator[SceneGraph]:
    """Yield a file's graphs one by one, each ``image`` joined to the file's directory.

    Boxes are not clipped to the image.

    Raises:
        InputError: With the file, the line and the cause.
    """
    return (graph for _, graph in read_numbered_graphs(path))


def read_numbered_graphs(
    path: str | Path,
    on_error: Callable[[InputError], None] | None = None,
    resolve_paths: bool = True,
    require_labels: bool = True,
) -> Iterator[tuple[int, SceneGraph]]:
    """Like `read_graphs`, with line numbers.

    Args:
        on_error: Receives the error of each invalid line, which is then skipped.
        resolve_paths: Whether ``image`` is joined to the file's directory.
        require_labels: If false, an object without ``label`` gets `UNLABELED`.
    """
    directory = os.path.dirname(path) if resolve_paths else ''
    for line_number, line in read_numbered_lines(path):
        try:
            graph = parse_line(line, directory, require_labels)
        except InputError as cause:
            error = InputError(f'{path}, line {line_number}: {cause}')
            if on_error is None:
                raise error from None
            on_error(error)
            continue
        yield line_number, graph


def parse_line(line: str, directory: str | Path = '', require_labels: bool = True) -> SceneGraph:
    """Parse one line of a file in ``directory``, to which its ``image`` is joined."""
    graph = parse_graph(decode_line(line), require_labels)
    if graph.image and not _URL.match(graph.image):
        graph.image = os.path.join(directory, graph.image.replace('\\', '/'))
    return graph


def write_graphs(path: str | Path, graphs: Iterable[SceneGraph]) -> None:
    """Write a JSON Lines file atomically."""
    base_directory = get_base_directory(path)
    with atomic_write(path) as file:
        file.writelines(serialize_graph(graph, base_directory) for graph in graphs)


def serialize_graph(graph: SceneGraph, directory: str | Path | None = None) -> str:
    """Return the graph's line, newline included, for a file in ``directory``."""
    record = graph.to_dict()
    record['image'] = graph.image and format_image_path(graph.image, directory)
    options = orjson.OPT_APPEND_NEWLINE | orjson.OPT_SERIALIZE_NUMPY
    try:
        return orjson.dumps(record, option=options).decode()
    except orjson.JSONEncodeError as error:
        raise InputError(f'{graph.image!a}: cannot be written as JSON: {error}') from error


def format_image_path(image: str, directory: str | Path | None) -> str:
    """Return ``image`` as a file in ``directory`` stores it.

    It is made relative to ``directory``, unless it is an absolute path outside it. If
    ``directory`` is None, it is made absolute. The name of a camera or a stream is unchanged.
    """
    if _URL.match(image):
        return image
    return str(Path(image).absolute()) if directory is None else get_relative_path(image, directory)


def get_relative_path(image: str, directory: str | Path) -> str:
    """Return the path by which a file in ``directory`` refers to ``image``."""
    image_path, directory_path = (
        os.path.abspath(image),
        os.path.join(os.path.abspath(directory), ''),
    )
    if image_path.startswith(directory_path) and '..' not in image:
        return image_path.removeprefix(directory_path)
    if os.path.isabs(image):
        return image
    # '..' resolves to the parent of a symlink's target, so symlinks are resolved first.
    parent, name = os.path.split(image)
    return os.path.relpath(
        os.path.join(os.path.realpath(parent), name), os.path.realpath(directory)
    )


def parse_graph(record: Any, require_labels: bool = True) -> SceneGraph:
    """Validate a record in the form of `SceneGraph.to_dict`, and return its graph."""
    if not isinstance(record, dict):
        raise InputError(f'expected one JSON object per line, found {_format_value(record)}')
    if 'objects' not in record:
        raise InputError(f'"objects" is missing; the line has {_format_value(list(record))}')
    extra = dict(record)
    image = extra.pop('image', None)
    if image is not None and (not isinstance(image, str) or '\0' in image):
        raise InputError(f'"image" must be a path, not {_format_value(image)}')
    width, height = (_parse_dimension(extra.pop(key, None), key) for key in ('width', 'height'))
    if bool(width) != bool(height):
        raise InputError('"width" and "height" must both be set, or both omitted')
    parse_object = _parse_object if require_labels else _parse_input_box
    objects = _parse_items(extra.pop('objects'), 'objects', parse_object)
    if not 0 < max(width, height) <= 2:
        _validate_pixel_units(objects)
    relations, negatives = (
        _pop_relations(extra, key, len(objects)) for key in ('relations', 'negative_relations')
    )
    if negatives:
        _validate_negatives(relations, negatives)
    image = image and image.strip()
    return SceneGraph(image, width, height, objects, relations, extra, negative_relations=negatives)


def read_numbered_lines(path: str | Path) -> Iterator[tuple[int, str]]:
    """Yield (line number, stripped text) for each non-empty line."""
    try:
        with open(path, encoding='utf-8-sig') as file:
            for line_number, line in enumerate(iter(lambda: file.readline(MAX_LINE_LENGTH), ''), 1):
                if len(line) == MAX_LINE_LENGTH:
                    raise InputError(
                        f'{path}, line {line_number}: exceeds the line limit of 100 MB'
                    )
                # Files joined with `cat` have byte-order marks in the middle.
                if line := line.lstrip('\ufeff').strip():
                    yield line_number, line
    except OSError as error:
        raise InputError(f'{path}: {error.strerror}') from error
    except UnicodeDecodeError as error:
        raise InputError(f'{path}: not UTF-8 text; save it as UTF-8') from error


def decode_line(line: str) -> Any:
    try:
        return orjson.loads(line)
    except orjson.JSONDecodeError as error:
        if line in ('{', '[', '[{'):
            raise InputError('expected JSON Lines: one complete record per line') from None
        context = line[max(error.pos - 20, 0) : error.pos + 20]
        raise InputError(f'not valid JSON near {context!r}: {error.msg}') from None


def _parse_items(items: Any, key: str, parse: Callable[..., Any], *arguments: Any) -> list:
    if items is None:
        return []
    if not isinstance(items, list):
        raise InputError(f'"{key}" must be a list, not {_format_value(items)}')
    parsed: list = []
    try:
        for item in items:
            if not isinstance(item, dict):
                raise InputError(f'expected a JSON object, found {_format_value(item)}')
            parsed.append(parse(item.copy(), *arguments))
    except KeyError as error:
        actual_keys = _format_value(list(items[len(parsed)]))
        raise InputError(
            f'{key}[{len(parsed)}]: "{error.args[0]}" is missing; it has {actual_keys}'
        ) from None
    except InputError as error:
        raise InputError(f'{key}[{len(parsed)}]: {error}') from None
    return parsed


def _parse_object(item: dict) -> SceneObject:
    label, box = _parse_name(item.pop('label'), 'label'), _parse_box(item.pop('box'))
    return SceneObject(label, box, _parse_score(item.pop('score', None)), item)


def _parse_input_box(item: dict) -> SceneObject:
    if item.get('label') not in (None, UNLABELED):
        return _parse_object(item)
    item.pop('label', None)
    if any(map(_LABEL_KEY.match, item)):
        raise KeyError('label')
    return SceneObject(
        UNLABELED, _parse_box(item.pop('box')), _parse_score(item.pop('score', None)), item
    )


def _parse_relation(item: dict, object_count: int) -> Relation:
    return Relation(
        _parse_index(item.pop('subject'), 'subject', object_count),
        _parse_name(item.pop('predicate'), 'predicate'),
        _parse_index(item.pop('object'), 'object', object_count),
        _parse_score(item.pop('score', None)),
        _parse_score(item.pop('predicate_score'), 'predicate_score')
        if 'predicate_score' in item
        else None,
        item.pop('novel', False) is True,
        item,
    )


def _parse_box(box: Any) -> Box:
    has_four_values = isinstance(box, list | tuple) and len(box) == 4
    if not has_four_values or not _NUMBER_TYPES.issuperset(map(type, box)):
        raise InputError(
            f'the box must be four numbers, [x1, y1, x2, y2], not {_format_value(box)}'
        )
    x1, y1, x2, y2 = box
    if (
        -MAX_COORDINATE <= x1 <= x2 <= MAX_COORDINATE
        and -MAX_COORDINATE <= y1 <= y2 <= MAX_COORDINATE
    ):
        return x1, y1, x2, y2
    if x2 < x1 or y2 < y1:
        raise InputError(
            f'the box {_format_value(box)} is inverted: it must be [x1, y1, x2, y2] with '
            'x1 <= x2 and y1 <= y2, not [x, y, width, height]'
        )
    raise InputError(f'the box {_format_value(box)} exceeds the limit of {MAX_COORDINATE:,} pixels')


def _validate_pixel_units(objects: list[SceneObject]) -> None:
    # A scored sub-pixel box among larger ones is a detector's artifact, not a unit error.
    subpixel_objects = [
        (i, item) for i, item in enumerate(objects) if item.box[2] < 1.5 and item.box[3] < 1.5
    ]
    for index, item in subpixel_objects:
        is_unscored_fraction = item.score is None and any(0 < value < 1 for value in item.box[2:])
        if max(item.box) > 0 and (len(subpixel_objects) == len(objects) or is_unscored_fraction):
            raise InputError(
                f'objects[{index}]: the box {_format_value(item.box)} looks normalized to 0..1; '
                'multiply x by the width and y by the height to get pixels'
            )


def _pop_relations(record: dict, key: str, object_count: int) -> list[Relation]:
    if key in record:
        return _parse_items(record.pop(key), key, _parse_relation, object_count)
    for actual_key in filter(_MISSPELLED_KEYS[key].fullmatch, record):
        raise InputError(f'"{actual_key}" must be spelled "{key}"')
    return []


def _validate_negatives(relations: list[Relation], negatives: list[Relation]) -> None:
    positives = {(r.subject, r.object, normalize_name(r.predicate)) for r in relations}
    pairs = {triplet[:2] for triplet in positives}
    for index, negative in enumerate(negatives):
        pair = negative.subject, negative.object
        if pair in pairs and (*pair, normalize_name(negative.predicate)) in positives:
            raise InputError(
                f'negative_relations[{index}]: the triplet ({pair[0]}, {negative.predicate!r}, '
                f'{pair[1]}) is also in "relations"'
            )


def _parse_name(value: Any, key: str) -> str:
    if isinstance(value, str) and (name := _collapse_whitespace(value)):
        return name
    raise InputError(f'"{key}" must be a non-empty string, not {_format_value(value)}')


@lru_cache(maxsize=4096)
def _collapse_whitespace(name: str) -> str:
    return ' '.join(name.split())


def _parse_index(value: Any, key: str, object_count: int) -> int:
    if type(value) is int and 0 <= value < object_count:
        return value
    if type(value) not in _NUMBER_TYPES or value % 1:
        raise InputError(f'"{key}" must be an index into "objects", not {_format_value(value)}')
    if not 0 <= value < object_count:
        raise InputError(
            f'"{key}" is {value}, out of range: there are {object_count} objects, indexed from 0'
        )
    return int(value)


def _parse_score(value: Any, key: str = 'score') -> float | None:
    if value is None or (type(value) in _NUMBER_TYPES and isfinite(value)):
        return value
    raise InputError(f'"{key}" must be a number, not {_format_value(value)}')


def _parse_dimension(value: Any, key: str) -> int:
    if value is None:
        return 0
    if type(value) not in _NUMBER_TYPES or value % 1 or not 0 < value <= MAX_COORDINATE:
        raise InputError(
            f'"{key}" must be an integer in 1..{MAX_COORDINATE}, not {_format_value(value)}'
        )
    return int(value)


def _format_value(value: Any) -> str:
    try:
        text = orjson.dumps(value, default=repr).decode()
    except orjson.JSONEncodeError:
        return 'deeply nested data'
    return text if len(text) <= 70 else f'{text[:67]}...'
