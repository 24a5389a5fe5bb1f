"""An image's scene graph as id arrays, as datasets and metrics use it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from math import isnan
from typing import Any

import numpy as np

from mmrahp.structures.graph import Relation, SceneGraph, SceneObject
from mmrahp.structures.vocabulary import Vocabulary, normalize_name
from mmrahp.utils.errors import InputError


class NameIds(dict[str, int]):
    """Maps any spelling of a name to its id.

    Args:
        names: The names, in id order.
        description: If given, an unknown name raises an `InputError` that refers to ``names`` by
            this description. Otherwise it gets the next id.
    """

    def __init__(self, names: Iterable[str] = (), description: str | None = None) -> None:
        self.names = list(names)
        self._ids_by_key = {normalize_name(name): index for index, name in enumerate(self.names)}
        self._description = description

    def __missing__(self, name: str) -> int:
        key = normalize_name(name)
        if key not in self._ids_by_key:
            if self._description:
                raise InputError(f'{name!r} is not among {self._description}')
            self._ids_by_key[key] = len(self.names)
            self.names.append(name)
        self[name] = self._ids_by_key[key]
        return self[name]


@dataclass(slots=True)
class Annotation:
    """One image's objects and relations.

    Attributes:
        image: The image's path.
        size: Its (width, height); (0, 0) if unknown.
        boxes: [n, 4] x1, y1, x2, y2 in pixels, as annotated.
        labels: [n] object ids.
        relations: [m, 3] subject index, object index and predicate id.
        scores: [m] the relations' scores, in a prediction.
        box_scores: [n] the objects' scores. In both arrays, NaN marks a missing score.
        negative_relations: [k, 3] the triplets that are known to be false, like ``relations``.
    """

    image: str
    size: tuple[int, int]
    boxes: np.ndarray
    labels: np.ndarray
    relations: np.ndarray
    scores: np.ndarray | None = None
    box_scores: np.ndarray | None = None
    negative_relations: np.ndarray = field(default_factory=lambda: np.empty((0, 3), np.int64))

    def __post_init__(self) -> None:
        # With explicit row counts, rows of the wrong length raise instead of being regrouped.
        self.labels = np.asarray(self.labels, np.int64).reshape(len(self.labels))
        self.boxes = np.asarray(self.boxes, np.float64).reshape(len(self.labels), 4)
        self.relations = np.asarray(self.relations, np.int64).reshape(len(self.relations), 3)
        negatives = self.negative_relations
        self.negative_relations = np.asarray(negatives, np.int64).reshape(len(negatives), 3)
        if self.scores is not None:
            self.scores = np.asarray(self.scores, np.float64).reshape(len(self.relations))
        if self.box_scores is not None:
            self.box_scores = np.asarray(self.box_scores, np.float64).reshape(len(self.labels))

    @classmethod
    def from_arrays(
        cls,
        image: str,
        size: Iterable[int],
        boxes: Any,
        labels: Any,
        relations: Any,
        scores: Any = None,
        box_scores: Any = None,
        negative_relations: Any = (),
    ) -> Annotation:
        """Build an annotation from lists or arrays."""
        width, height = map(int, size)
        return cls(
            image, (width, height), boxes, labels, relations, scores, box_scores, negative_relations
        )

    @classmethod
    def from_graph(cls, graph: SceneGraph, objects: NameIds, predicates: NameIds) -> Annotation:
        relations, negatives = (
            [(r.subject, r.object, predicates[r.predicate]) for r in triplets]
            for triplets in (graph.relations, graph.negative_relations)
        )
        return cls.from_arrays(
            graph.image or '',
            (graph.width, graph.height),
            [item.box for item in graph.objects],
            [objects[item.label] for item in graph.objects],
            relations,
            negative_relations=negatives,
        )

    def to_graph(self, vocabulary: Vocabulary) -> SceneGraph:
        objects = [
            SceneObject(vocabulary.objects[label], tuple(map(to_json_number, box)))  # type: ignore[arg-type]
            for label, box in zip(self.labels.tolist(), self.boxes.tolist())
        ]
        relations, negatives = (
            [
                Relation(subject, vocabulary.predicates[predicate], target)
                for subject, target, predicate in triplets.tolist()
            ]
            for triplets in (self.relations, self.negative_relations)
        )
        for items, scores in ((objects, self.box_scores), (relations, self.scores)):
            if scores is not None:
                for item, score in zip(items, scores.tolist()):
                    item.score = None if isnan(score) else score  # type: ignore[attr-defined]
        return SceneGraph(self.image, *self.size, objects, relations, negative_relations=negatives)

    def get_label_triplets(self) -> np.ndarray:
        """Return (subject label, object label, predicate id) per relation, shape [m, 3]."""
        return np.column_stack([self.labels[self.relations[:, :2]], self.relations[:, 2]])


def to_json_number(value: float) -> float:
    """Round a coordinate for serialization: 12, not 12.0 or 12.000000000000002."""
    value = round(value, 10)
    return int(value) if value.is_integer() else value
