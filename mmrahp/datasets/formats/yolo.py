"""Ultralytics' YOLO layout: a text file of boxes for each image, without relations."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from mmrahp.datasets.formats.base import SUBSETS, EntryReader, validate_subset
from mmrahp.datasets.formats.image_paths import find_image
from mmrahp.datasets.formats.json_files import search_file
from mmrahp.datasets.formats.registry import register_format
from mmrahp.datasets.validation import ValidationReport
from mmrahp.structures.annotation import Annotation
from mmrahp.structures.names import parse_yaml
from mmrahp.structures.photos import find_images
from mmrahp.structures.vocabulary import Vocabulary
from mmrahp.utils.errors import InputError
from mmrahp.utils.files import read_text

CLASS_LIST = 'classes.txt'

_YAML_SUFFIXES = ('.yaml', '.yml')
_MAX_COORDINATE = 1.1


@register_format('yolo')
@dataclass(kw_only=True)
class YoloReader(EntryReader):
    """Reads ``data.yaml``, or a directory that holds it or ``classes.txt``.

    A line is ``class cx cy width height [score]`` in normalized coordinates, or a class and a
    polygon, which gives its enclosing box. An image without a label file has no objects.

    Attributes:
        subset: 'train', 'val' or 'test', as ``data.yaml`` lists them. By default every image.
    """

    TITLE = 'YOLO'
    LAYOUT = f'data.yaml or {CLASS_LIST}, images/NAME.jpg and labels/NAME.txt in one directory'
    SUFFIXES = _YAML_SUFFIXES
    READS_DIRECTORY = True
    BOXES_ONLY = True

    subset: str | None = None

    @classmethod
    def recognize(cls, path: Path, head: bytes) -> bool:
        return path.is_dir() and (
            (path / CLASS_LIST).is_file()
            or any(path.glob('labels/*.txt'))
            or any(search_file(file, rb'\bnames["\s]*:') for file in _list_yaml_files(path))
        )

    def __post_init__(self) -> None:
        validate_subset(self.subset)
        self._root = self.path if self.path.is_dir() else self.path.parent
        if self.path.is_dir():
            yaml_files = _list_yaml_files(self.path)
            candidates = [self.path / 'data.yaml', *(yaml_files if len(yaml_files) == 1 else ())]
            candidates += [self.path / CLASS_LIST, self.path / 'labels' / CLASS_LIST]
            self.path = next((path for path in candidates if path.is_file()), candidates[0])

    def get_default_image_dir(self) -> Path:
        return self._root

    def read_vocabulary(self) -> Vocabulary:
        # Not `read_names`: it drops placeholders and duplicates, which would shift the ids.
        names = self._config['names']
        if isinstance(names, dict):
            names = {int(key): name for key, name in names.items()}
            if missing := set(range(len(names))) - names.keys():
                raise InputError(f'{self.path}: "names" has no class {min(missing)}')
            names = [names[class_id] for class_id in range(len(names))]
        if not isinstance(names, list):
            raise InputError(f'{self.path}: "names" must be a list, or map ids to names')
        return Vocabulary(names, ())

    def entries(self, report: ValidationReport) -> Iterator[tuple[str, Any]]:
        label_paths: dict[Path, Path] = {}
        for image_source, label_directory in self._list_sources():
            if image_source.is_dir():
                labels_by_image = {
                    image: label_directory / image.relative_to(image_source).with_suffix('.txt')
                    for image in find_images([image_source])
                }
                self._report_unmatched(label_directory, set(labels_by_image.values()), report)
                label_paths |= labels_by_image
            else:
                images = self._read_image_list(image_source)
                label_paths |= {
                    image: _to_label_path(image).with_suffix('.txt') for image in images
                }
        if not any(path.is_file() for path in label_paths.values()):
            raise InputError(f'{self.path}: no image has a label file{self.describe_layout()}')
        for image, label_path in label_paths.items():
            entry = os.path.relpath(image, self.image_directory), label_path
            yield os.path.relpath(label_path, self._root), entry

    def parse(self, entry: tuple[str, Path]) -> Annotation:
        image, label_path = entry
        has_labels = label_path.is_file()
        text = read_text(self.require_file(label_path)) if has_labels else ''
        values = parse_labels(text, has_keypoints='kpt_shape' in self._config)
        size = self.require_image_size(image, 'the boxes are normalized')
        scores = None if np.isnan(values[:, 5]).all() else values[:, 5]
        return Annotation.from_arrays(
            image, size, values[:, 1:5] * (size * 2), values[:, 0], [], None, scores
        )

    @cached_property
    def _config(self) -> dict[str, Any]:
        text = read_text(self.path)
        if self.path.suffix.lower() not in _YAML_SUFFIXES:
            return {'names': [line.strip() for line in text.splitlines() if line.strip()]}
        config = parse_yaml(text, str(self.path))
        if not isinstance(config, dict) or not config.get('names'):
            raise InputError(
                f'{self.path}: expected a YOLO config that lists the classes as "names"'
            )
        return config

    def _list_sources(self) -> list[tuple[Path, Path]]:
        """Return each image directory or image list, with the directory of its label files."""
        if self.image_dir is not None:
            directory = self._root / 'labels'
            if self.subset:
                directory = _to_label_path(self._resolve_entry(self._list_entries()[0]))
            return [(Path(self.image_dir), directory if directory.is_dir() else self._root)]
        sources = [self._resolve_entry(entry) for entry in self._list_entries()]
        if not self.subset:  # Roboflow's export lists subsets that are empty and absent.
            sources = [source for source in sources if source.exists()]
        if not sources:
            sources = [self._root / 'images' if (self._root / 'images').is_dir() else self._root]
        return [(source, _to_label_path(source)) for source in dict.fromkeys(sources)]

    def _list_entries(self) -> list[str]:
        if self.subset and not self._config.get(self.subset):
            raise InputError(f'{self.path}: does not list the subset {self.subset!r}')
        values = [self._config.get(name) for name in SUBSETS if self.subset in (None, name)]
        lists = [value if isinstance(value, list) else [value] for value in values if value]
        return [entry for entries in lists for entry in entries]

    def _resolve_entry(self, entry: str) -> Path:
        """``path`` may refer to another machine, and Roboflow prefixes entries with "../"."""
        roots = self._root / (self._config.get('path') or ''), self._root
        candidates = [root / path for root in roots for path in (entry.removeprefix('../'), entry)]
        return next((path for path in candidates if path.exists()), candidates[-2])

    def _read_image_list(self, path: Path) -> list[Path]:
        lines = [line.strip() for line in read_text(path).splitlines() if line.strip()]
        return [path.parent / (find_image(line, str(path.parent)) or line) for line in lines]

    def _report_unmatched(
        self, directory: Path, matched: set[Path], report: ValidationReport
    ) -> None:
        if directory.name == 'labels' or directory.parent.name == 'labels':
            report.errors += [
                f'{path}: no image has its name'
                for path in sorted(directory.rglob('*.txt'))
                if path not in matched and path.name != CLASS_LIST and path.name[0] != '.'
            ]


def parse_labels(text: str, has_keypoints: bool = False) -> np.ndarray:
    """Return a label file's rows [n, 6]: class, normalized (x1, y1, x2, y2), and score or NaN."""
    rows = []
    for line_number, line in enumerate(text.splitlines(), 1):
        if line.strip():
            try:
                rows.append(_parse_line(line, has_keypoints))
            except ValueError as error:
                raise InputError(f'line {line_number}: {error}') from error
    return np.array(rows, np.float64).reshape(-1, 6)


def _parse_line(line: str, has_keypoints: bool) -> tuple[float, ...]:
    class_id, *values = map(float, line.split())
    if has_keypoints:
        values = values[:4]
    if not class_id.is_integer() or len(values) < 4 or (len(values) > 5 and len(values) % 2):
        raise InputError(f'expected "class cx cy width height [score]", not {line!r:.60}')
    if max(values) > _MAX_COORDINATE:
        raise InputError(f'{max(values):g} is out of range: coordinates and scores must be in 0..1')
    if len(values) > 5:
        xs, ys = values[::2], values[1::2]
        return class_id, min(xs), min(ys), max(xs), max(ys), np.nan
    x, y, width, height, score = [*values, np.nan][:5]
    return class_id, x - width / 2, y - height / 2, x + width / 2, y + height / 2, score


def _list_yaml_files(directory: Path) -> list[Path]:
    paths = directory.iterdir()
    return [path for path in paths if path.suffix.lower() in _YAML_SUFFIXES and path.is_file()]


def _to_label_path(path: Path) -> Path:
    """Replace the last "images" in a path by "labels", if that directory exists."""
    for directory in (path, *path.parents):
        if directory.name == 'images' and directory.with_name('labels').is_dir():
            return directory.with_name('labels') / path.relative_to(directory)
    return path
