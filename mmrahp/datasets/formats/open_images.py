"""Open Images relationships (Kuznetsova et al., 2020): PySGG's JSON, and the raw CSV."""

import csv
import io
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from mmrahp.datasets.formats.base import EntryReader, merge_inline_objects
from mmrahp.datasets.formats.registry import register_format
from mmrahp.datasets.validation import ValidationReport
from mmrahp.structures.annotation import Annotation, NameIds
from mmrahp.structures.vocabulary import Vocabulary
from mmrahp.utils.errors import InputError
from mmrahp.utils.files import read_json, read_text

# Rows with this predicate state an attribute of one object.
_ATTRIBUTE_PREDICATE = 'is'
_ENDPOINT_COLUMNS = [
    [f'{column}{suffix}' for column in ('LabelName', 'XMin', 'YMin', 'XMax', 'YMax')]
    for suffix in '12'
]
_COLUMNS = ['ImageID', 'RelationshipLabel', *_ENDPOINT_COLUMNS[0], *_ENDPOINT_COLUMNS[1]]


@register_format('oiv6')
@dataclass(kw_only=True)
class OpenImagesReader(EntryReader):
    """Reads ``annotations/vrd-*-anno.json``, beside ``categories_dict.json``."""

    TITLE = 'Open Images (PySGG)'
    LAYOUT = 'annotations/vrd-NAME-anno.json, annotations/categories_dict.json and images/'
    JSON_KEY = rb'det_labels"'

    def get_default_image_dir(self) -> Path:
        sibling_directory = super().get_default_image_dir()
        return (
            sibling_directory
            if sibling_directory.is_dir()
            else self.path.absolute().parent.parent / 'images'
        )

    def read_vocabulary(self) -> Vocabulary:
        categories = self.load_json(self.path.with_name('categories_dict.json'))
        return Vocabulary(categories['obj'], categories['rel'])

    def entries(self, report: ValidationReport) -> Iterator[tuple[str, Any]]:
        return ((f'entry {index}', entry) for index, entry in enumerate(read_json(self.path)))

    def parse(self, entry: dict) -> Annotation:
        image = f'{entry["img_fn"]}.jpg'
        return Annotation.from_arrays(
            image, entry['img_size'], entry['bbox'], entry['det_labels'], entry['rel']
        )


@register_format('openimages-csv')
@dataclass(kw_only=True)
class OpenImagesCSVReader(EntryReader):
    """Reads one triplet per row, skipping attributes. Normalized boxes need the image sizes.

    Attributes:
        classes: The ``code,name`` file of the objects. By default ``*class*.csv`` beside the file.
        relationships: The same for predicates. By default ``*relationships-description.csv``.
    """

    TITLE = 'Open Images CSV'
    SUFFIXES = ('.csv', '.tsv')

    classes: str | Path | None = None
    relationships: str | Path | None = None

    def read_vocabulary(self) -> Vocabulary:
        return Vocabulary(self._objects[0], self._predicates[0])

    def entries(self, report: ValidationReport) -> Iterator[tuple[str, Any]]:
        rows = _read_rows(self.path)
        header = [cell.lower() for cell in next(rows, (0, []))[1]]
        if missing := [column for column in _COLUMNS if column.lower() not in header]:
            raise InputError(
                f'{self.path}: the first row must name the columns; it lacks {", ".join(missing)}'
            )
        columns = [header.index(column.lower()) for column in _COLUMNS]
        triplets_by_image = defaultdict(list)
        for line_number, row in rows:
            try:
                if len(row) <= max(columns):
                    raise InputError(f'{len(row)} cells, but the header has {len(header)}')
                image, predicate, *cells = (row[column] for column in columns)
                if predicate.lower() != _ATTRIBUTE_PREDICATE:
                    endpoints = self._parse_endpoint(cells[:5]), self._parse_endpoint(cells[5:])
                    triplets_by_image[image].append(
                        (*endpoints, _get_class_id(predicate, self._predicates[1]))
                    )
            except ValueError as error:
                report.errors.append(f'{self.path}, line {line_number}: {error}')
        return (
            (f'image {image}', (f'{image}.jpg', rows)) for image, rows in triplets_by_image.items()
        )

    def parse(self, entry: tuple[str, list]) -> Annotation:
        image, triplets = entry
        size = self.require_image_size(image, 'the boxes are normalized')
        annotation = merge_inline_objects(image, size, triplets)
        annotation.boxes *= size * 2
        return annotation

    def _parse_endpoint(self, cells: list[str]) -> tuple:
        # A comma within a cell is a decimal mark.
        box = tuple(float(cell.replace(',', '.')) for cell in cells[1:])
        return _get_class_id(cells[0], self._objects[1]), box

    @cached_property
    def _objects(self) -> tuple[list[str], dict[str, int]]:
        return self._read_codes(self.classes, '*class*.csv')

    @cached_property
    def _predicates(self) -> tuple[list[str], dict[str, int]]:
        return self._read_codes(self.relationships, '*relationships-description.csv')

    def _read_codes(self, file: str | Path | None, pattern: str) -> tuple[list[str], dict]:
        """Return the names in a ``code,name`` file, and each code's id."""
        paths = [self.resolve_path(file)] if file else sorted(self.path.parent.glob(pattern))
        if len(paths) != 1:
            raise InputError(f'{self.path}: expected one {pattern} beside it, found {len(paths)}')
        names = NameIds()
        with self.wrap_structure_errors(paths[0]):
            ids = {
                row[0].lower(): names[row[1]]
                for _, row in _read_rows(self.require_file(paths[0]))
                if row[0].lower() not in (_ATTRIBUTE_PREDICATE, 'labelname')
            }
        return names.names, ids


def _get_class_id(code: str, ids: dict[str, int]) -> int:
    if code.lower() not in ids:
        raise InputError(f'the code {code!r} is in no description file')
    return ids[code.lower()]


def _read_rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield (line number, cells), detecting the separator and skipping titles and blank rows."""
    text = read_text(path)
    separator = max(',;\t|', key=text[:10_000].count)
    rows = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    is_past_title = False
    try:
        for row in rows:
            cells = [cell.strip() for cell in row]
            if sum(map(bool, cells)) > (0 if is_past_title else 1):
                is_past_title = True
                yield rows.line_num, cells
    except csv.Error as error:
        raise InputError(f'{path}, line {rows.line_num}: {error}') from error
