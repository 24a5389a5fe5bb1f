"""The base class for formats whose labels are names rather than ids."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from mmrahp.datasets.formats.base import ClassNames, EntryReader
from mmrahp.datasets.validation import ValidationReport
from mmrahp.structures.annotation import Annotation, NameIds
from mmrahp.structures.graph import SceneGraph
from mmrahp.structures.vocabulary import Vocabulary, normalize_name
from mmrahp.utils.errors import InputError


@dataclass(kw_only=True)
class GraphReader(EntryReader):
    """A reader whose ``entries`` are `SceneGraph`s, with ``image`` relative to the image directory.

    Attributes:
        objects: The object names. By default ``objects.txt`` or ``objects.json`` beside the file,
            else the names that occur in it, sorted.
        predicates: The predicate names, likewise.
    """

    HAS_PLACEHOLDERS = False

    objects: ClassNames | None = None
    predicates: ClassNames | None = None

    def __post_init__(self) -> None:
        self.objects = self.objects or self._find_class_list('objects')
        self.predicates = self.predicates or self._find_class_list('predicates')

    def read_vocabulary(self) -> Vocabulary:
        objects, predicates = NameIds(), NameIds()
        if not (self.objects and self.predicates):
            for _, graph in self.entries(ValidationReport()):
                Annotation.from_graph(graph, objects, predicates)
        return Vocabulary(
            self.read_class_names(self.objects)
            if self.objects
            else sorted(objects.names, key=normalize_name),
            self.read_class_names(self.predicates)
            if self.predicates
            else sorted(predicates.names, key=normalize_name),
        )

    def parse(self, entry: SceneGraph) -> Annotation:
        if not entry.image:
            raise InputError('"image" is missing')
        annotation = Annotation.from_graph(entry, *self._name_ids)
        annotation.box_scores = _to_score_array([item.score for item in entry.objects])
        annotation.scores = _to_score_array([relation.score for relation in entry.relations])
        return annotation

    @cached_property
    def _name_ids(self) -> tuple[NameIds, NameIds]:
        vocabulary = self.file_vocabulary
        return (
            NameIds(vocabulary.objects, _describe_class_list('objects', self.objects)),
            NameIds(vocabulary.predicates, _describe_class_list('predicates', self.predicates)),
        )

    def _find_class_list(self, class_type: str) -> str | None:
        files = (f'{class_type}.txt', f'{class_type}.json')
        return next((file for file in files if self.path.with_name(file).is_file()), None)


def _to_score_array(scores: list[float | None]) -> np.ndarray | None:
    return None if scores.count(None) == len(scores) else np.array(scores, np.float64)


def _describe_class_list(class_type: str, names: ClassNames | None) -> str:
    return (
        f'the {class_type} ({names!s:.80})'
        if isinstance(names, str | Path)
        else f'the {class_type}'
    )
