"""The base classes and helpers of the format readers."""

import os
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from mmrahp.datasets.table import AnnotationTable
from mmrahp.datasets.validation import ValidationReport, check_annotations
from mmrahp.structures.annotation import Annotation
from mmrahp.structures.names import is_placeholder, read_names
from mmrahp.structures.photos import read_image_size
from mmrahp.structures.vocabulary import Vocabulary, normalize_name
from mmrahp.utils.errors import InputError
from mmrahp.utils.files import read_json, read_text

ClassNames = str | Path | Sequence[str]

# The exceptions that decoded JSON with an unexpected structure causes.
STRUCTURE_ERRORS = (KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError)
SUBSETS = ('train', 'val', 'test')


@dataclass(kw_only=True)
class Reader(ABC):
    """Reads one annotation file.

    Any other file that an option names is resolved against the annotation file's directory, then
    the working directory.

    Attributes:
        path: The annotation file.
        image_dir: The image directory, if not the format's default.
        sizes: For images whose size the annotations omit: "WIDTHxHEIGHT", or a JSON object from
            file name to ``width`` and ``height``. By default the images are opened.
        only: The file names of the images to keep: a list, or a file with one per line.
        exclude: Predicates to remove from the relations and the vocabulary.
        require_relations: Whether a format's ``subset`` omits the images without relations.
    """

    TITLE: ClassVar[str]
    # The files that the format consists of, for the error about a missing one.
    LAYOUT: ClassVar[str | None] = None
    # For `detect_format`: lower-case suffixes, and a regular expression for a JSON key that only
    # this format has, without the opening quote.
    SUFFIXES: ClassVar[tuple[str, ...]] = ()
    JSON_KEY: ClassVar[bytes | None] = None
    READS_DIRECTORY: ClassVar[bool] = False
    # Whether the format cannot hold relations, so that their absence is no error.
    BOXES_ONLY: ClassVar[bool] = False
    # Whether the class lists may reserve ids with entries such as "__background__".
    HAS_PLACEHOLDERS: ClassVar[bool] = True
    # The options with which `mmrahp evaluate` reads predictions.
    EVALUATION_OPTIONS: ClassVar[Mapping[str, Any]] = {}

    path: Path
    image_dir: str | Path | None = None
    sizes: str | Path | None = None
    only: ClassNames | None = None
    exclude: ClassNames | None = None
    require_relations: bool = True

    @classmethod
    def recognize(cls, path: Path, head: bytes) -> bool:
        """Whether a directory, or a file that starts with ``head``, is in this format."""
        return False

    @classmethod
    def describe_layout(cls) -> str:
        """Return the clause that ends an error about a missing file."""
        return f'; the expected {cls.TITLE} layout is {cls.LAYOUT}' if cls.LAYOUT else ''

    @abstractmethod
    def read_vocabulary(self) -> Vocabulary:
        """Return the class names that the file's ids refer to."""

    @abstractmethod
    def read_table(self, report: ValidationReport) -> AnnotationTable:
        """Return the annotations, unvalidated. Unparsable entries are reported and skipped."""

    def get_default_image_dir(self) -> Path:
        return self.path.parent / 'images'

    @cached_property
    def image_directory(self) -> str:
        """``image_dir``, or the format's default."""
        return str(self.get_default_image_dir() if self.image_dir is None else self.image_dir)

    @cached_property
    def input_paths(self) -> set[Path]:
        """The annotation files and class lists opened so far; complete after `read`."""
        return {self.path}

    @cached_property
    def file_vocabulary(self) -> Vocabulary:
        self.require_file(self.path)
        with self.wrap_structure_errors():
            vocabulary = self.read_vocabulary()
        class_lists = vocabulary.objects, vocabulary.predicates
        for name in (*class_lists[0], *class_lists[1]):
            if not isinstance(name, str) or not normalize_name(name):
                raise InputError(
                    f'{self.path}: its vocabulary holds {name!r:.40}; expected a non-empty string'
                )
        return Vocabulary(*([' '.join(name.split()) for name in names] for names in class_lists))

    @cached_property
    def vocabulary(self) -> Vocabulary:
        """The file's vocabulary without placeholders and the excluded predicates."""
        file_vocabulary, (object_ids, predicate_ids) = self.file_vocabulary, self._class_ids
        return Vocabulary(
            [file_vocabulary.objects[index] for index in object_ids],
            [file_vocabulary.predicates[index] for index in predicate_ids],
        )

    @cached_property
    def _class_ids(self) -> tuple[list[int], list[int]]:
        """The ids in ``file_vocabulary`` of the objects and the predicates in ``vocabulary``."""
        file_vocabulary = self.file_vocabulary
        excluded = self.read_class_names(self.exclude) if self.exclude else []
        if missing := [
            name for name in excluded if normalize_name(name) not in file_vocabulary.predicate_ids
        ]:
            raise InputError(f'{self.path}: has no such predicate to exclude: {", ".join(missing)}')
        excluded_keys = set(map(normalize_name, excluded))
        object_ids, predicate_ids = (
            [
                i
                for i, name in enumerate(names)
                if not (self.HAS_PLACEHOLDERS and is_placeholder(name))
            ]
            for names in (file_vocabulary.objects, file_vocabulary.predicates)
        )
        if excluded_keys:
            predicate_ids = [
                i
                for i in predicate_ids
                if normalize_name(file_vocabulary.predicates[i]) not in excluded_keys
            ]
        return object_ids, predicate_ids

    def read(self, report: ValidationReport) -> AnnotationTable:
        """Return the validated annotations. Invalid images are added to ``report`` and skipped."""
        vocabulary = self.vocabulary
        with self.wrap_structure_errors():
            table = self.read_table(report)
        if self.only is not None:
            table = table.select_images(self._get_only_mask(table, self.only, report))
        for index in np.flatnonzero((table.sizes <= 0).any(axis=1)):
            table.sizes[index] = 0
            with suppress(InputError):  # Callers that need the size report the error.
                table.sizes[index] = self.get_image_size(str(table.images[index]))
        table = check_annotations(table, str(self.path), report)
        if vocabulary == table.vocabulary:
            return table
        if self.HAS_PLACEHOLDERS:
            self._report_placeholders(table, report)
        return table.select_classes(*self._class_ids)

    def _report_placeholders(self, table: AnnotationTable, report: ValidationReport) -> None:
        for item_type, names, ids in (
            ('objects', table.vocabulary.objects, table.labels),
            ('relations', table.vocabulary.predicates, table.relations[:, 2]),
        ):
            report.warnings += [
                f'{self.path}: skipped {count:,} {item_type} labeled {name!r}, a placeholder'
                for name, count in zip(names, np.bincount(ids).tolist())
                if count and is_placeholder(name)
            ]

    def require_file(self, path: Path) -> Path:
        """Return a file of the dataset, or raise an error that gives the expected layout."""
        if not path.is_file():
            raise InputError(f'{path}: no such file{self.describe_layout()}')
        self.input_paths.add(path)
        return path

    def load_json(self, path: Path) -> Any:
        return read_json(self.require_file(path))

    def require_image_size(self, image: str, reason: str) -> tuple[int, int]:
        """Like `get_image_size`, for a format whose boxes can't be decoded without it."""
        try:
            return self.get_image_size(image)
        except InputError as error:
            raise InputError(f'{error}; {reason}, so set --images or --sizes') from error

    def get_image_size(self, image: str) -> tuple[int, int]:
        """Return (width, height) of an image whose annotation omits them."""
        size = self.fallback_sizes.get(image) or self.fallback_sizes.get('*')
        return size or read_image_size(os.path.join(self.image_directory, image))

    @cached_property
    def fallback_sizes(self) -> dict[str, tuple[int, int]]:
        if self.sizes is None:
            return {}
        if match := re.fullmatch(r'([1-9]\d{0,5})x([1-9]\d{0,5})', str(self.sizes)):
            return {'*': (int(match[1]), int(match[2]))}
        path = self.resolve_path(self.sizes)
        with self.wrap_structure_errors(path):
            return {k: (int(v['width']), int(v['height'])) for k, v in read_json(path).items()}

    def resolve_path(self, file: str | Path) -> Path:
        """Resolve ``file`` against the annotation directory if it exists there."""
        sibling_path = self.path.parent / file
        path = sibling_path if os.path.isfile(sibling_path) else Path(file)
        if os.path.isfile(path):
            self.input_paths.add(path)
        return path

    def read_class_names(self, names: ClassNames) -> list[str]:
        is_file = isinstance(names, str | Path) and os.path.isfile(self.resolve_path(names))
        return read_names(self.resolve_path(names) if is_file else names, enforce_limits=False)  # type: ignore[arg-type]

    def select_names(
        self,
        requested: ClassNames | int | None,
        count_names: Callable[[], Counter[str]],
        excluded: Iterable[str] = (),
    ) -> list[str]:
        """Return the ``requested`` names; for an integer, that many most frequent names, sorted.

        The ``excluded`` names don't count towards the number, and are removed by `vocabulary`.
        """
        if isinstance(requested, str) and requested.isdecimal():
            requested = int(requested)
        if requested is not None and not isinstance(requested, int):
            return self.read_class_names(requested)
        counts = count_names()
        uncounted = counts.keys() & set(map(normalize_name, excluded))
        frequent = sorted(counts.keys() - uncounted, key=lambda name: (-counts[name], name))
        return sorted([*frequent[:requested], *uncounted])

    @contextmanager
    def wrap_structure_errors(self, path: Path | None = None) -> Iterator[None]:
        """Convert `STRUCTURE_ERRORS` to an `InputError` that names the file and the format."""
        try:
            yield
        except InputError:
            raise
        except STRUCTURE_ERRORS as error:
            raise InputError(
                f'{path or self.path}: not in the {self.TITLE} format: {format_cause(error)}'
            ) from error

    def _get_only_mask(
        self, table: AnnotationTable, only: ClassNames, report: ValidationReport
    ) -> np.ndarray:
        if isinstance(only, str | Path):
            text = read_text(self.resolve_path(only))
            only = read_json(self.resolve_path(only)) if text.startswith('[') else text.splitlines()
        requested = {str(name).strip() for name in only} - {''}
        aliases = [{image, os.path.basename(image)} for image in table.images.tolist()]
        missing = sorted(requested.difference(*aliases))
        if len(missing) == len(requested):
            raise InputError(f'{self.path}: holds none of the images listed in `only`')
        if missing:
            report.warnings.append(
                f'{self.path}: lacks {len(missing):,} of the images in `only`, such as {missing[0]}'
            )
        return np.array([not requested.isdisjoint(names) for names in aliases])


@dataclass(kw_only=True)
class EntryReader(Reader):
    """A reader of a format that has an entry for each image."""

    @abstractmethod
    def entries(self, report: ValidationReport) -> Iterable[tuple[str, Any]]:
        """Yield (location, entry) pairs; a location is text such as 'line 7'."""

    @abstractmethod
    def parse(self, entry: Any) -> Annotation:
        """Return the entry's annotation, with ``image`` relative to the image directory."""

    def read_table(self, report: ValidationReport) -> AnnotationTable:
        annotations = self.parse_entries(report)
        return AnnotationTable.from_annotations(
            self.file_vocabulary, self.image_directory, annotations
        )

    def parse_entries(self, report: ValidationReport) -> list[tuple[str, Annotation]]:
        annotations = []
        for location, entry in self.entries(report):
            try:
                annotations.append((location, self.parse(entry)))
            except STRUCTURE_ERRORS as error:
                self.report_error(location, error, report)
        return annotations

    def report_error(self, location: str, error: Exception, report: ValidationReport) -> None:
        report.errors.append(f'{self.path}, {location}: {format_cause(error)}')


def merge_inline_objects(
    image: str, size: tuple[int, int], triplets: Iterable[tuple[tuple, tuple, int]]
) -> Annotation:
    """Build an annotation from (subject, object, predicate id) triplets.

    Each endpoint is a (label, box) pair; equal endpoints are merged into one object.
    """
    indices: dict[tuple, int] = {}
    relations = [
        [*(indices.setdefault(endpoint, len(indices)) for endpoint in (subject, target)), predicate]
        for subject, target, predicate in triplets
    ]
    boxes, labels = [box for _, box in indices], [label for label, _ in indices]
    return Annotation.from_arrays(image, size, boxes, labels, relations)


def xywh_to_xyxy(box: Iterable[float]) -> tuple[float, float, float, float]:
    """Convert (left, top, width, height) to (x1, y1, x2, y2)."""
    left, top, width, height = map(float, box)
    return left, top, left + width, top + height


def normalize_id(value: object) -> str:
    """Return the key by which ids are matched across files, where 7, 7.0 and "7" are equal."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def validate_subset(subset: str | None) -> None:
    if subset is not None and subset not in SUBSETS:
        raise InputError(f'subset must be one of {", ".join(SUBSETS)}, not {subset!r}')


def compute_validation_size(training_size: int, max_size: int) -> int:
    """Return the size of the validation split: a tenth of the images, at most ``max_size``."""
    return min(max_size, max(training_size // 10, int(training_size > 1)))


def format_cause(error: Exception) -> str:
    if isinstance(error, InputError):
        return str(error)
    if isinstance(error, KeyError):
        return f'{error} is missing'
    return f'unexpected value ({" ".join(str(error).split())})'
