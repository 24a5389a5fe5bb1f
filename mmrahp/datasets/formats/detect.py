"""Detect a file's format, and open its reader."""

import re
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from mmrahp.datasets.formats.base import Reader
from mmrahp.datasets.formats.json_files import read_head, search_file
from mmrahp.datasets.formats.registry import get_readers
from mmrahp.utils.errors import InputError


def detect_format(path: Path) -> str | None:
    """Return the name of a file's or a directory's format.

    A reader's ``SUFFIXES`` decide first, then its ``recognize``, then the ``JSON_KEY`` that occurs
    earliest in the file. Searching is much faster than parsing a large file twice.
    """
    readers = get_readers()
    is_file = not path.is_dir()
    suffix = path.suffix.lower() if is_file else None
    suffix_matches = [name for name, reader in readers.items() if suffix in reader.SUFFIXES]
    if suffix_matches and (len(suffix_matches) == 1 or not path.is_file()):
        return suffix_matches[0]
    head = read_head(path) if is_file else b''
    for name in suffix_matches or readers:
        if readers[name].recognize(path, head):
            return name
    if suffix_matches:
        return suffix_matches[0]
    keys = {name: reader.JSON_KEY for name, reader in readers.items() if reader.JSON_KEY}
    match = search_file(path, b'"(?:%b)' % b'|'.join(keys.values())) if is_file else None
    if match is None:
        return None
    return next(name for name, key in keys.items() if re.match(key, match[1:]))


def get_reader_class(path: Path, format_name: str | None) -> type[Reader]:
    """Return the reader that is registered as ``format_name``, by default that for ``path``."""
    readers = get_readers()
    if format_name is not None and format_name not in readers:
        raise InputError(f'unknown format {format_name!r}; the formats are {", ".join(readers)}')
    if not path.exists():
        raise InputError(f'{path}: no such file or directory')
    format_name = format_name or detect_format(path)
    if path.is_dir() and not (format_name and readers[format_name].READS_DIRECTORY):
        candidates = sorted(path.glob('*.json*')) + sorted(path.glob('annotations/*.json'))
        files = [str(file) for file in candidates[:50] if file.is_file() and detect_format(file)]
        raise InputError(f'{path}: name an annotation file' + f': {", ".join(files)}' * bool(files))
    if format_name is None and search_file(path, rb'"category_id"'):
        raise InputError(
            f'{path}: COCO boxes without relations: it has no "rel_annotations", and there is no '
            'rel.json (RelTR) beside it; to read the boxes alone, add --from coco'
        )
    if format_name is None:
        raise InputError(
            f'{path}: not in a known format; name one with --from ({", ".join(readers)}) for a '
            'specific error'
        )
    return readers[format_name]


def open_reader(path: Path, format_name: str | None, options: Mapping[str, Any]) -> Reader:
    """Return the reader for ``path``. ``options`` are its attributes; None values are ignored."""
    reader = get_reader_class(path, format_name)
    arguments = {key: value for key, value in options.items() if value is not None}
    field_names = [field.name for field in fields(reader) if field.name != 'path']
    for key in sorted(arguments.keys() - field_names):
        raise InputError(
            f'--{key.replace("_", "-")} does not apply to the {reader.TITLE} format, '
            f'whose options are {", ".join(field_names)}'
        )
    return reader(path=path, **arguments)
