"""Visual Genome as published (Krishna et al., 2017): ``relationships.json``, free-form names."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from mmrahp.datasets.formats.base import (
    ClassNames,
    EntryReader,
    normalize_id,
    validate_subset,
    xywh_to_xyxy,
)
from mmrahp.datasets.formats.image_paths import VG_DIRECTORIES, locate_vg_images
from mmrahp.datasets.formats.json_files import iter_json_items
from mmrahp.datasets.formats.registry import register_format
from mmrahp.datasets.formats.vg150 import CORRUPTED_IDS, TEST, TRAIN, select_subset
from mmrahp.datasets.table import AnnotationTable
from mmrahp.datasets.validation import ValidationReport
from mmrahp.structures.annotation import Annotation, NameIds
from mmrahp.structures.vocabulary import Vocabulary, normalize_name

FILE_NAME = 'relationships.json'
TRAIN_RATIO = 0.7

_RELATIONSHIPS_KEY = re.compile(rb'"relationships"\s*:\s*\[')


@register_format('visual-genome')
@dataclass(kw_only=True)
class VisualGenomeReader(EntryReader):
    """Reads ``relationships.json`` or ``scene_graphs.json``, beside ``image_data.json``.

    Names are lower-cased. Objects and relations outside the vocabulary are skipped.

    Attributes:
        objects: The object names, or how many of the most frequent to keep. By default all.
        predicates: The predicate names, likewise. Excluded ones don't count towards a number.
        subset: 'train', 'val' or 'test', split by index as for VG150: the last 30% of the images
            are 'test'. By default every image.
    """

    TITLE = 'Visual Genome'
    LAYOUT = f'{FILE_NAME}, image_data.json, VG_100K/ and VG_100K_2/ in one directory'
    READS_DIRECTORY = True
    HAS_PLACEHOLDERS = False

    objects: ClassNames | int | None = None
    predicates: ClassNames | int | None = None
    subset: str | None = None

    @classmethod
    def recognize(cls, path: Path, head: bytes) -> bool:
        if path.is_dir():
            return (path / FILE_NAME).is_file() and not any(path.glob('*.h5'))
        return head.startswith(b'[') and _RELATIONSHIPS_KEY.search(head) is not None

    def __post_init__(self) -> None:
        validate_subset(self.subset)
        if self.path.is_dir():
            self.path = self.path / FILE_NAME

    def get_default_image_dir(self) -> Path:
        return self.path.parent

    def read_vocabulary(self) -> Vocabulary:
        excluded = self.read_class_names(self.exclude) if self.exclude else []
        return Vocabulary(
            self.select_names(self.objects, lambda: self._count_names(0)),
            self.select_names(self.predicates, lambda: self._count_names(1), excluded),
        )

    def read_table(self, report: ValidationReport) -> AnnotationTable:
        table, parse_report = self._parsed
        del self._parsed
        report.errors += parse_report.errors
        report.warnings += parse_report.warnings
        # A requested name that never occurs gets an id past those that do.
        vocabulary = self.file_vocabulary
        objects, predicates = (
            NameIds(table.vocabulary.objects),
            NameIds(table.vocabulary.predicates),
        )
        object_ids = [objects[name] for name in vocabulary.objects]
        predicate_ids = [predicates[name] for name in vocabulary.predicates]
        table = replace(table, vocabulary=Vocabulary(objects.names, predicates.names))
        table = replace(table.select_classes(object_ids, predicate_ids), vocabulary=vocabulary)
        if self.subset is None:
            return table
        table = table.select_images(
            ~np.isin(table.locations, [f'image {i}' for i in CORRUPTED_IDS])
        )
        flags = np.where(np.arange(len(table)) < int(TRAIN_RATIO * len(table)), TRAIN, TEST)
        return table.select_images(select_subset(table, flags, self.subset, self.require_relations))

    def entries(self, report: ValidationReport) -> Iterator[tuple[str, Any]]:
        return ((f'image {_get_id(entry)}', entry) for _, entry in iter_json_items(self.path))

    def parse(self, entry: dict) -> Annotation:
        items = {item['object_id']: item for item in entry.get('objects', ())}
        endpoint_ids, predicates = [], []
        for relation in entry['relationships']:
            if 'subject' in relation:
                pair = _add_item(items, relation['subject']), _add_item(items, relation['object'])
            else:
                pair = relation['subject_id'], relation['object_id']
                if pair[0] not in items or pair[1] not in items:
                    self._dangling_count += 1
                    continue
            endpoint_ids.append(pair)
            predicates.append(self._predicate_ids[relation['predicate']])
        indices = {object_id: index for index, object_id in enumerate(items)}
        return Annotation.from_arrays(
            *self._image_info.get(_get_id(entry), (f'{_get_id(entry)}.jpg', (0, 0))),
            [xywh_to_xyxy((item['x'], item['y'], item['w'], item['h'])) for item in items.values()],
            [self._object_ids[_get_name(item)] for item in items.values()],
            [(indices[s], indices[o], p) for (s, o), p in zip(endpoint_ids, predicates)],
        )

    @cached_property
    def _parsed(self) -> tuple[AnnotationTable, ValidationReport]:
        """The file with every name in it, parsed once for both the vocabulary and the table."""
        self._object_ids, self._predicate_ids, self._dangling_count = NameIds(), NameIds(), 0
        self._image_info = self._read_image_info()
        report = ValidationReport()
        annotations = self.parse_entries(report)
        del self._image_info
        all_names = self._object_ids.names, self._predicate_ids.names
        vocabulary = Vocabulary(*([normalize_name(name) for name in names] for names in all_names))
        del self._object_ids, self._predicate_ids
        table = AnnotationTable.from_annotations(vocabulary, self.image_directory, annotations)
        table.images = np.array(
            locate_vg_images(Path(self.image_directory), table.images.tolist()), str
        )
        for count, description in (
            (self._dangling_count, 'relations whose subject or object is not listed'),
            (np.sum(table.labels == vocabulary.object_ids.get('', -1)), 'objects without a name'),
            (
                np.sum(table.relations[:, 2] == vocabulary.predicate_ids.get('', -1)),
                'relations without a predicate',
            ),
        ):
            if count:
                report.warnings.append(f'{self.path}: skipped {count:,} {description}')
        return table, report

    def _count_names(self, column: int) -> Counter[str]:
        """Count the objects (``column`` 0) or the predicates (1)."""
        table, _ = self._parsed
        names = (table.vocabulary.objects, table.vocabulary.predicates)[column]
        counts = np.bincount((table.labels, table.relations[:, 2])[column], minlength=len(names))
        return Counter({name: count for name, count in zip(names, counts.tolist()) if name})

    def _read_image_info(self) -> dict[str, tuple[str, tuple[int, int]]]:
        """Return each image's default path and size by id. Without the file, images are opened."""
        path = self.path.with_name('image_data.json')
        if not path.is_file():
            return {}
        info = {}
        with self.wrap_structure_errors(path):
            for image in self.load_json(path):
                name = image.get('file_name') or f'{_get_id(image)}.jpg'
                directory = (image.get('url') or '').rpartition('/')[0].rpartition('/')[2]
                name = f'{directory}/{name}' if directory in VG_DIRECTORIES else name
                info[_get_id(image)] = name, (image['width'], image['height'])
        return info


def _get_id(image: dict) -> str:
    return normalize_id(image['id' if 'id' in image and 'image_id' not in image else 'image_id'])


def _get_name(item: dict) -> str:
    """Version 1.4 gives some objects ``name``, and others a list of ``names``."""
    return item['name'] if 'name' in item else next(iter(item['names']), '')


def _add_item(items: dict[Any, dict], item: dict) -> Any:
    """Add a relation's subject or object unless it is listed, and return its key."""
    key = item.get('object_id')
    if key is None:
        key = _get_name(item), item['x'], item['y'], item['w'], item['h']
    items.setdefault(key, item)
    return key
