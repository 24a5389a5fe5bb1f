"""Visual Relationship Detection (Lu et al., 2016)."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmrahp.datasets.formats.base import EntryReader, merge_inline_objects
from mmrahp.datasets.formats.registry import register_format
from mmrahp.datasets.validation import ValidationReport
from mmrahp.structures.annotation import Annotation
from mmrahp.structures.vocabulary import Vocabulary
from mmrahp.utils.files import read_json


@register_format('vrd')
@dataclass(kw_only=True)
class VRDReader(EntryReader):
    """Reads ``annotations_NAME.json``, beside ``objects.json`` and ``predicates.json``.

    Sizes come from ``NAME_image_metadata.json`` where it exists, so no image is opened.
    """

    TITLE = 'VRD'
    LAYOUT = (
        'annotations_NAME.json, objects.json and predicates.json in one directory, with the images '
        'in images/ or sg_dataset/sg_NAME_images/'
    )
    JSON_KEY = rb'subject"\s*:\s*\{'

    def __post_init__(self) -> None:
        self._subset = self.path.stem.removeprefix('annotations_')
        metadata = self.path.with_name(f'{self._subset}_image_metadata.json')
        if self.sizes is None and metadata.is_file():
            self.sizes = metadata.name

    def get_default_image_dir(self) -> Path:
        official_directory = self.path.parent / 'sg_dataset' / f'sg_{self._subset}_images'
        return (
            official_directory if official_directory.is_dir() else super().get_default_image_dir()
        )

    def read_vocabulary(self) -> Vocabulary:
        return Vocabulary(
            self.load_json(self.path.with_name('objects.json')),
            self.load_json(self.path.with_name('predicates.json')),
        )

    def entries(self, report: ValidationReport) -> Iterator[tuple[str, Any]]:
        return ((image, (image, triplets)) for image, triplets in read_json(self.path).items())

    def parse(self, entry: tuple[str, list[dict]]) -> Annotation:
        image, triplets = entry
        parsed_triplets = (
            (_parse_endpoint(t['subject']), _parse_endpoint(t['object']), t['predicate'])
            for t in triplets
        )
        return merge_inline_objects(image, (0, 0), parsed_triplets)


def _parse_endpoint(endpoint: dict) -> tuple:
    top, bottom, left, right = endpoint['bbox']
    return endpoint['category'], (left, top, right, bottom)
