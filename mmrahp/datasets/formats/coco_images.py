"""Locate COCO's images and boxes, for the datasets that are annotated on top of COCO."""

import json
import os
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from mmrahp.datasets.formats.base import (
    STRUCTURE_ERRORS,
    EntryReader,
    format_cause,
    xywh_to_xyxy,
)
from mmrahp.datasets.formats.yolo import parse_labels
from mmrahp.structures.annotation import Annotation
from mmrahp.structures.names import split_names
from mmrahp.structures.photos import read_image_size
from mmrahp.structures.vocabulary import normalize_name
from mmrahp.utils.errors import InputError
from mmrahp.utils.files import read_text

# In the order of YOLO's class ids.
COCO_CLASSES = split_names(
    'person, bicycle, car, motorcycle, airplane, bus, train, truck, boat, traffic light, '
    'fire hydrant, stop sign, parking meter, bench, bird, cat, dog, horse, sheep, cow, elephant, '
    'bear, zebra, giraffe, backpack, umbrella, handbag, tie, suitcase, frisbee, skis, snowboard, '
    'sports ball, kite, baseball bat, baseball glove, skateboard, surfboard, tennis racket, '
    'bottle, wine glass, cup, fork, knife, spoon, bowl, banana, apple, sandwich, orange, broccoli, '
    'carrot, hot dog, pizza, donut, cake, chair, couch, potted plant, bed, dining table, toilet, '
    'tv, laptop, mouse, remote, keyboard, cell phone, microwave, oven, toaster, sink, '
    'refrigerator, book, clock, vase, scissors, teddy bear, hair drier, toothbrush'
)

_SUBSET_DIRECTORIES = ('', 'train2017', 'val2017', 'train2014', 'val2014')
_FILE_NAME = re.compile(r'(?:COCO_[a-z]+2014_)?(\d{1,12})\.\w+')


@dataclass(kw_only=True)
class CocoImageReader(EntryReader):
    """A reader of annotations on COCO's images, from the 2014 or the 2017 release.

    Attributes:
        scale_boxes: Scale the boxes to the size of each image file, for resized copies of COCO.
    """

    scale_boxes: bool = False

    def get_default_image_dir(self) -> Path:
        candidates = [self.path.parent / name for name in ('images', 'mscoco2014')]
        candidates.append(self.find_coco_root())
        return next((path for path in candidates if path.is_dir()), candidates[0])

    def find_coco_root(self) -> Path:
        """Return ``coco/`` in the annotation file's directory, or else beside that directory."""
        child, sibling = self.path.parent / 'coco', self.path.absolute().parent.parent / 'coco'
        return sibling if sibling.is_dir() and not child.is_dir() else child

    def locate_image(self, file_name: str) -> str:
        """Return an image's path in the image directory; ``file_name`` if it is not found."""
        names = dict.fromkeys([file_name, f'{parse_image_id(file_name):012d}.jpg'])
        return find_coco_file(self.image_directory, self._subdirectories, names) or file_name

    def apply_image_scale(self, annotation: Annotation) -> Annotation:
        """With ``scale_boxes``, change the annotation's size and boxes to the image file's."""
        if self.scale_boxes:
            if not all(annotation.size):
                raise InputError('scale_boxes needs the original image size, which is not given')
            size = read_image_size(os.path.join(self.image_directory, annotation.image))
            annotation.boxes = annotation.boxes * (size * 2) / (annotation.size * 2)
            annotation.size = size
        return annotation

    @cached_property
    def _subdirectories(self) -> list[str]:
        return list_coco_directories(self.image_directory, 'images')


def parse_image_id(file_name: str) -> int:
    """Return the id in a COCO file name, such as "COCO_val2014_000000000294.jpg"."""
    match = _FILE_NAME.fullmatch(os.path.basename(file_name))
    if match is None:
        raise InputError(f'{file_name!r:.60} is not a COCO file name, such as 000000000294.jpg')
    return int(match[1])


def list_coco_directories(root: str | Path, parent_name: str) -> list[str]:
    """Return those of '', 'train2017', ... that exist in ``root`` or ``root / parent_name``."""
    paths = [
        os.path.join(parent, name) for parent in ('', parent_name) for name in _SUBSET_DIRECTORIES
    ]
    return [path for path in paths if os.path.isdir(os.path.join(root, path))]


def find_coco_file(root: str | Path, directories: list[str], names: Collection[str]) -> str | None:
    """Return the first existing file among ``directories`` and ``names``, relative to ``root``."""
    paths = (os.path.join(directory, name) for directory in directories for name in names)
    return next((path for path in paths if os.path.isfile(os.path.join(root, path))), None)


def read_coco_boxes(
    root: Path, image_ids: Collection[int], track_file: Callable[[Path], Path] = Path
) -> dict[int, Annotation]:
    """Return each image's boxes: in pixels, or from YOLO labels with a ``size`` of (0, 0)."""
    instances_by_id: dict[int, Annotation] = {}
    paths = [*root.glob('instances_*.json'), *root.glob('annotations/instances_*.json')]
    # The releases of 2014 and 2017 hold the same images, so one of them suffices.
    for path in [root] if root.is_file() else sorted(paths, key=_get_release_order):
        if missing_ids := set(image_ids) - instances_by_id.keys():
            instances_by_id |= read_instances(track_file(path), missing_ids)
    directories = list_coco_directories(root, 'labels')
    for image_id in sorted(set(image_ids) - instances_by_id.keys()):
        if label_file := find_coco_file(root, directories, [f'{image_id:012d}.txt']):
            instances_by_id[image_id] = _read_label_file(track_file(root / label_file))
    return instances_by_id


def _get_release_order(path: Path) -> tuple[bool, Path]:
    return '2017' not in path.name, path


def _read_label_file(path: Path) -> Annotation:
    text = read_text(path)
    try:
        rows = parse_labels(text)
    except InputError as error:
        raise InputError(f'{path}, {error}') from error
    return Annotation.from_arrays('', (0, 0), rows[:, 1:5], rows[:, 0], [])


def read_instances(path: Path, image_ids: Collection[int]) -> dict[int, Annotation]:
    """Return the boxes of ``image_ids`` in an ``instances_*.json`` file, without crowd regions.

    The labels index `COCO_CLASSES`; boxes of any other class are skipped.
    """

    def drop_unused(item: dict[str, Any]) -> dict[str, Any] | None:
        # Most of the file is polygons, which would take gigabytes as Python floats.
        item.pop('segmentation', None)
        return None if 'bbox' in item and int(item['image_id']) not in image_ids else item

    text = read_text(path)
    class_ids = {name: index for index, name in enumerate(COCO_CLASSES)}
    try:
        document = json.loads(text, object_hook=drop_unused)
        labels = {c['id']: class_ids.get(normalize_name(c['name'])) for c in document['categories']}
        images = {int(image['id']): image for image in document['images']}
        items_by_id: dict[int, list[dict]] = {key: [] for key in images if key in image_ids}
        for item in filter(None, document['annotations']):
            if not item.get('iscrowd') and labels[item['category_id']] is not None:
                items_by_id[int(item['image_id'])].append(item)
        return {
            image_id: Annotation.from_arrays(
                '',
                (images[image_id]['width'], images[image_id]['height']),
                [xywh_to_xyxy(item['bbox']) for item in items],
                [labels[item['category_id']] for item in items],
                [],
            )
            for image_id, items in items_by_id.items()
        }
    except (*STRUCTURE_ERRORS, RecursionError) as error:
        raise InputError(f'{path}: not a COCO instances file: {format_cause(error)}') from error
