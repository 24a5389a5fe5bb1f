"""RelTR's layout (Cong et al., 2023), which EGTR shares: COCO files, and relations in rel.json."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmrahp.datasets.formats.base import SUBSETS, normalize_id, validate_subset
from mmrahp.datasets.formats.coco import CocoReader
from mmrahp.datasets.formats.json_files import search_file
from mmrahp.datasets.formats.registry import register_format
from mmrahp.datasets.validation import ValidationReport
from mmrahp.structures.vocabulary import Vocabulary
from mmrahp.utils.errors import InputError

RELATION_FILE = 'rel.json'


@register_format('reltr')
@dataclass(kw_only=True)
class RelTRReader(CocoReader):
    """Reads ``train.json``, ``val.json`` or ``test.json``, beside ``rel.json``.

    A relation is [subject, object, predicate]: two indices into the image's annotations in file
    order, and one into ``rel_categories``, which starts with a placeholder for Visual Genome but
    not for Open Images.

    Attributes:
        subset: 'train', 'val' or 'test'. By default the one that the file is named after.
    """

    TITLE = 'RelTR'
    LAYOUT = 'train.json, val.json, test.json, rel.json and images/ in one directory'
    JSON_KEY = None

    subset: str | None = None

    @classmethod
    def recognize(cls, path: Path, head: bytes) -> bool:
        if path.is_dir():
            return (path / RELATION_FILE).is_file() and not any(path.glob('*.h5'))
        return path.name == RELATION_FILE or (
            head.startswith(b'{')
            and path.with_name(RELATION_FILE).is_file()
            and search_file(path, rb'"categories"') is not None
            and search_file(path, rb'"rel_annotations"') is None
        )

    def __post_init__(self) -> None:
        validate_subset(self.subset)
        if self.path.is_dir() or self.path.name == RELATION_FILE:
            directory = self.path if self.path.is_dir() else self.path.parent
            present = [name for name in SUBSETS if (directory / f'{name}.json').is_file()]
            if self.subset is None and len(present) != 1:
                raise InputError(f'{self.path}: set --subset{self.describe_layout()}')
            self.subset = self.subset or present[0]
            self.path = directory / f'{self.subset}.json'

    def get_default_image_dir(self) -> Path:
        return self.path.parent / 'images'

    def load_document(self) -> dict[str, Any]:
        return self.load_json(self.path) | {'rel_categories': [], 'rel_annotations': []}

    def read_vocabulary(self) -> Vocabulary:
        objects = super().read_vocabulary().objects
        path = self.path.with_name(RELATION_FILE)
        content = self.load_json(path)
        with self.wrap_structure_errors(path):
            self._relations = content[self.subset or self._infer_subset(content)]
            return Vocabulary(objects, content['rel_categories'])

    def entries(self, report: ValidationReport) -> Iterator[tuple[str, Any]]:
        image_ids = {normalize_id(image['id']) for image in self._document['images']}
        if image_ids and image_ids.isdisjoint(self._relations):
            raise InputError(
                f'{self.path}: none of its image ids is in that subset of {RELATION_FILE}; '
                'check --subset'
            )
        yield from super().entries(report)
        del self._relations

    def parse_relations(self, image: dict, items: list[dict], relations: list[dict]) -> list:
        return self._relations.get(normalize_id(image['id']), [])

    def _infer_subset(self, content: dict) -> str:
        """Infer the subset from the file name, else from the image ids."""
        subsets = [name for name in SUBSETS if name in self.path.stem.lower()]
        if len(subsets) != 1:
            image_ids = {normalize_id(image['id']) for image in self._document['images']}
            subsets = [name for name in SUBSETS if not image_ids.isdisjoint(content.get(name, ()))]
        if len(subsets) != 1:
            raise InputError(f'{self.path}: set --subset to select a part of {RELATION_FILE}')
        return subsets[0]
