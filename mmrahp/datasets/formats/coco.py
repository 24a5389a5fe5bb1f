"""COCO with relations, the format of Neau's SGG-Benchmark."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from mmrahp.datasets.formats.base import EntryReader, xywh_to_xyxy
from mmrahp.datasets.formats.registry import register_format
from mmrahp.datasets.validation import ValidationReport
from mmrahp.structures.annotation import Annotation, NameIds
from mmrahp.structures.names import is_placeholder
from mmrahp.structures.vocabulary import Vocabulary, normalize_name
from mmrahp.utils.errors import InputError

FILE_NAME = '_annotations.coco.json'


@register_format('coco')
@dataclass(kw_only=True)
class CocoReader(EntryReader):
    """Reads a COCO file that has ``rel_categories`` and ``rel_annotations``, or neither.

    Ids may start at any value. Subclasses that keep their lists elsewhere override `load_document`.
    """

    TITLE = 'COCO with relations'
    JSON_KEY: ClassVar[bytes | None] = rb'rel_annotations"|rel_categories"'
    READS_DIRECTORY = True

    @classmethod
    def recognize(cls, path: Path, head: bytes) -> bool:
        return (path / FILE_NAME).is_file()

    def __post_init__(self) -> None:
        if self.path.is_dir():
            self.path = self.path / FILE_NAME

    def get_default_image_dir(self) -> Path:
        return self.path.parent

    def load_document(self) -> dict[str, Any]:
        document = self.load_json(self.path)
        if 'rel_categories' not in document and 'rel_annotations' not in document:
            document |= {'rel_categories': [], 'rel_annotations': []}
        return document

    def read_vocabulary(self) -> Vocabulary:
        document = self._document
        categories = document['categories']
        parent_ids = _find_parents(categories)
        if parent_ids:
            parent_ids -= {item['category_id'] for item in document['annotations']}
        objects, self._object_ids = _index_categories(categories, parent_ids)
        predicates, self._predicate_ids = _index_categories(self._list_predicates())
        return Vocabulary(objects, predicates)

    def entries(self, report: ValidationReport) -> Iterator[tuple[str, Any]]:
        document = self._document
        del self._document  # Frees its memory once the table is built.
        image_ids = {image['id'] for image in document['images']}
        boxes: dict[Any, list] = defaultdict(list)
        relations: dict[Any, list] = defaultdict(list)
        for key, by_image in (('annotations', boxes), ('rel_annotations', relations)):
            for index, item in enumerate(document[key]):
                by_image[item['image_id']].append(item)
                if item['image_id'] not in image_ids:
                    report.errors.append(
                        f'{self.path}, {key}[{index}]: image_id {item["image_id"]!r} is not listed'
                    )
        for image in document['images']:
            yield f'image {image["id"]}', (image, boxes[image['id']], relations[image['id']])

    def parse(self, entry: tuple[dict, list[dict], list[dict]]) -> Annotation:
        image, items, relations = entry
        return Annotation.from_arrays(
            image['file_name'],
            (image['width'], image['height']),
            [xywh_to_xyxy(item['bbox']) for item in items],
            [_get_index(item, 'category_id', self._object_ids) for item in items],
            self.parse_relations(image, items, relations),
            _get_scores(relations),
            _get_scores(items),
        )

    def parse_relations(self, image: dict, items: list[dict], relations: list[dict]) -> list:
        """Return (subject index, object index, predicate id) of each of the image's relations."""
        indices = {item['id']: index for index, item in enumerate(items)}
        if len(indices) < len(items):
            (duplicate_id, _), *_ = Counter(item['id'] for item in items).most_common(1)
            raise InputError(f'two of its annotations have the id {duplicate_id!r}')
        return [
            (
                _get_index(relation, 'subject_id', indices),
                _get_index(relation, 'object_id', indices),
                _get_index(relation, 'predicate_id', self._predicate_ids),
            )
            for relation in relations
        ]

    @cached_property
    def _document(self) -> dict[str, list]:
        return self.load_document()

    def _list_predicates(self) -> list[dict]:
        """Assign ids to plain names: from 1 as in SGG-Benchmark, or from 0 after a placeholder."""
        categories = self._document['rel_categories']
        first_id = 0 if categories and is_placeholder(categories[0]) else 1
        has_names = any(isinstance(entry, str) for entry in categories)
        relations = self._document['rel_annotations']
        if has_names and first_id and any(item['predicate_id'] == 0 for item in relations):
            raise InputError(
                f'{self.path}: predicate_id 0 occurs, but plain names in "rel_categories" are '
                'numbered from 1; list them as {"id": 0, "name": "on"} to set their ids'
            )
        return [
            {'id': predicate_id, 'name': entry} if isinstance(entry, str) else entry
            for predicate_id, entry in enumerate(categories, first_id)
        ]


def _find_parents(categories: list[dict]) -> set[int]:
    """Return the ids of the categories that are another's ``supercategory``.

    Roboflow's export starts with one, which is named after the project and never annotated.
    """
    child_ids = defaultdict(set)
    for category in categories:
        child_ids[normalize_name(str(category.get('supercategory') or 'none'))].add(category['id'])
    child_ids.pop('none', None)
    parent_ids = set()
    for category in categories:
        key = normalize_name(category['name'])
        is_own_parent = category['id'] in child_ids[key]
        if len(child_ids[key]) > is_own_parent:
            parent_ids.add(category['id'])
    return parent_ids


def _index_categories(
    categories: list[dict], skipped_ids: Collection[int] = ()
) -> tuple[list[str], dict[int, int]]:
    """Return the names in id order, and the index in them for each of the file's ids."""
    names, ids, placeholders = NameIds(), {}, []
    for category in sorted(categories, key=lambda category: category['id']):
        # `NameIds` would merge "__background__" with a class named "background".
        if is_placeholder(category['name']):
            placeholders.append(category)
        elif category['id'] not in skipped_ids:
            ids[category['id']] = names[category['name']]
    ids |= {category['id']: index for index, category in enumerate(placeholders, len(names.names))}
    return names.names + [category['name'] for category in placeholders], ids


def _get_scores(items: list[dict]) -> list | None:
    return [item.get('score') for item in items] if items and 'score' in items[0] else None


def _get_index(item: dict, key: str, ids: dict[int, int]) -> int:
    if item[key] not in ids:
        raise InputError(f'{key} {item[key]!r} is out of range: no entry has that id')
    return ids[item[key]]
