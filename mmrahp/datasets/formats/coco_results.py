"""A detector's output in COCO's results format: boxes and scores, without relations."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmrahp.datasets.formats.base import normalize_id
from mmrahp.datasets.formats.coco import CocoReader
from mmrahp.datasets.formats.json_files import read_head, search_file
from mmrahp.datasets.formats.registry import register_format
from mmrahp.utils.errors import InputError
from mmrahp.utils.files import read_json


@register_format('coco-results')
@dataclass(kw_only=True)
class CocoResultsReader(CocoReader):
    """Reads a list of ``{image_id, category_id, bbox, score}``.

    Attributes:
        annotations: The COCO file whose ``images`` and ``categories`` the ids refer to. By default
            the one beside the results that lists all their images.
    """

    TITLE = 'COCO results'
    JSON_KEY = None
    READS_DIRECTORY = False
    BOXES_ONLY = True

    annotations: str | Path | None = None

    @classmethod
    def recognize(cls, path: Path, head: bytes) -> bool:
        keys = (b'"image_id"', b'"category_id"', b'"bbox"')
        return head.startswith(b'[') and all(key in head for key in keys)

    def __post_init__(self) -> None:
        if self.annotations is None and self.image_dir and os.path.isfile(self.image_dir):
            self.annotations, self.image_dir = Path(self.image_dir).absolute(), None

    def get_default_image_dir(self) -> Path:
        directory = self.path.parent / 'images'
        return directory if directory.is_dir() else self.path.parent

    def load_document(self) -> dict[str, Any]:
        results = self.load_json(self.path)
        path = self.resolve_path(self.annotations or self._find_annotations(results))
        dataset = self.load_json(path)
        with self.wrap_structure_errors(path):
            lists = {key: dataset[key] for key in ('images', 'categories')}
            ids_by_field = {
                field: {normalize_id(entry['id']): entry['id'] for entry in lists[key]}
                for field, key in (('image_id', 'images'), ('category_id', 'categories'))
            }
        for result in results:
            for field, ids in ids_by_field.items():
                result[field] = ids.get(normalize_id(result[field]), result[field])
        return lists | {'annotations': results, 'rel_categories': [], 'rel_annotations': []}

    def parse_relations(self, image: dict, items: list[dict], relations: list[dict]) -> list:
        return []

    def _find_annotations(self, results: list[dict]) -> str:
        image_ids = set(map(normalize_id, {result['image_id'] for result in results}))
        names = []
        for path in sorted(self.path.parent.glob('*.json', case_sensitive=False)):
            if path.is_file() and _is_coco_dataset(path):
                with self.wrap_structure_errors(path):
                    if image_ids <= {
                        normalize_id(image['id']) for image in read_json(path)['images']
                    }:
                        names.append(path.name)
        if len(names) != 1:
            raise InputError(
                f'{self.path}: expected one COCO file beside it whose "images" and "categories" '
                f'hold its ids, found {", ".join(names) or "none"}; name it with '
                '--option annotations=FILE'
            )
        return names[0]


def _is_coco_dataset(path: Path) -> bool:
    keys = (rb'"images"\s*:\s*\[', rb'"categories"\s*:\s*\[')
    return read_head(path).startswith(b'{') and all(search_file(path, key) for key in keys)
