"""The Panoptic Scene Graph dataset (Yang et al., 2022), without masks."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from mmrahp.datasets.formats.base import EntryReader, compute_validation_size, validate_subset
from mmrahp.datasets.formats.registry import register_format
from mmrahp.datasets.validation import ValidationReport
from mmrahp.structures.annotation import Annotation
from mmrahp.structures.vocabulary import Vocabulary
from mmrahp.utils.files import read_json

MAX_VALIDATION_IMAGES = 1000

# COCO-Stuff's suffixes record how its classes were derived, and mean nothing to a text encoder.
_TAXONOMY_SUFFIX = re.compile(r'(-(stuff|other|merged))+$')
_SURFACE_AND_MATERIAL = re.compile(r'(wall|floor)-(brick|stone|tile|wood)')
_NAME_CORRECTIONS = {'playingfield': 'playing field', 'window-blind': 'window blind'}


@register_format('psg')
@dataclass(kw_only=True)
class PSGReader(EntryReader):
    """Reads ``psg.json``. Masks are not read.

    Attributes:
        subset: 'train', 'val' or 'test', each without the images that have no relation; 'val' and
            'test' also without duplicates, as in SGG-Benchmark. By default every image.
        original_names: Keep COCO-Stuff's names, such as "sky-other-merged" for "sky".
    """

    TITLE = 'PSG'
    LAYOUT = 'psg/psg.json beside coco/train2017/ and coco/val2017/'
    JSON_KEY = rb'thing_classes"|predicate_classes"|segments_info"'

    subset: str | None = None
    original_names: bool = False

    def __post_init__(self) -> None:
        validate_subset(self.subset)

    def get_default_image_dir(self) -> Path:
        child_directory, sibling_directory = (
            self.path.parent / 'coco',
            self.path.absolute().parent.parent / 'coco',
        )
        return (
            sibling_directory
            if sibling_directory.is_dir() and not child_directory.is_dir()
            else child_directory
        )

    def read_vocabulary(self) -> Vocabulary:
        document = self._document
        objects = document['thing_classes'] + document['stuff_classes']
        objects = objects if self.original_names else _simplify_names(objects)
        return Vocabulary(objects, document['predicate_classes'])

    def entries(self, report: ValidationReport) -> Iterator[tuple[str, Any]]:
        document = self._document
        del self._document  # Frees its memory once the table is built.
        entries = document['data']
        if self.subset is not None:
            test_ids, is_test = set(map(str, document['test_image_ids'])), self.subset == 'test'
            entries = [
                entry for entry in entries if (str(entry['image_id']) in test_ids) == is_test
            ]
            indices_with_relations = [
                index for index, entry in enumerate(entries) if entry['relations']
            ]
            val_indices = (
                set()
                if is_test
                else set(
                    indices_with_relations[
                        : compute_validation_size(
                            len(indices_with_relations), MAX_VALIDATION_IMAGES
                        )
                    ]
                )
            )
            indices = indices_with_relations if self.require_relations else range(len(entries))
            entries = [entries[i] for i in indices if (i in val_indices) == (self.subset == 'val')]
        return ((f'image {entry["image_id"]}', entry) for entry in entries)

    def parse(self, entry: dict) -> Annotation:
        relations = entry['relations']
        if self.subset in ('val', 'test'):
            relations = list(dict.fromkeys(map(tuple, relations)))
        return Annotation.from_arrays(
            entry['file_name'],
            (entry['width'], entry['height']),
            [item['bbox'] for item in entry['annotations']],
            [item['category_id'] for item in entry['annotations']],
            relations,
        )

    @cached_property
    def _document(self) -> dict[str, list]:
        return read_json(self.path)


def _simplify_names(names: list[str]) -> list[str]:
    """Return plain names, but keep a name whose plain form another class would get too."""
    plain_names = []
    for name in names:
        plain = _TAXONOMY_SUFFIX.sub('', _NAME_CORRECTIONS.get(name, name))
        match = _SURFACE_AND_MATERIAL.fullmatch(plain)
        plain_names.append(f'{match[2]} {match[1]}' if match else plain)
    counts = Counter(plain_names)
    return [plain if counts[plain] == 1 else name for name, plain in zip(names, plain_names)]
