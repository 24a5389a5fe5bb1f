"""An image's scene graph: ground truth, prediction or input boxes."""

# Some names are imported for type checkers alone, so inspect.signature() must not evaluate them.
from __future__ import annotations

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

from mmrahp.utils.errors import InputError

if TYPE_CHECKING:
    import networkx
    from PIL.Image import Image

Box = tuple[float, float, float, float]
Task = Literal['predcls', 'sgcls', 'sgdet']

# The label of an input box that the model is to classify (SGCls).
UNLABELED = ''
BOX_KEYS = ('x1', 'y1', 'x2', 'y2')

_MAX_REPR_RELATIONS = 20


@dataclass(slots=True)
class SceneObject:
    """An object. ``box`` is (x1, y1, x2, y2) in pixels of the upright image."""

    label: str
    box: Box
    score: float | None = None
    extra: dict[str, Any] = field(default_factory=dict, repr=False)

    def to_dict(self) -> dict[str, Any]:
        return (
            _drop_none_values(label=self.label, box=list(self.box), score=self.score) | self.extra
        )


@dataclass(slots=True)
class Relation:
    """A triplet whose ``subject`` and ``object`` are indices into the graph's ``objects``.

    ``score`` ranks the triplet and ``predicate_score`` is the predicate's own probability.
    ``novel`` marks a predicate that the model was never trained on.
    """

    subject: int
    predicate: str
    object: int
    score: float | None = None
    predicate_score: float | None = None
    novel: bool = False
    extra: dict[str, Any] = field(default_factory=dict, repr=False)

    def to_dict(self) -> dict[str, Any]:
        record = _drop_none_values(
            subject=self.subject,
            predicate=self.predicate,
            object=self.object,
            score=self.score,
            predicate_score=self.predicate_score,
            novel=self.novel or None,
        )
        return record | self.extra


@dataclass
class SceneGraph:
    """The objects of one image and their relations, by descending score in a prediction.

    Attributes:
        image: The image's path, if it came from a file.
        width: In pixels of the upright image; 0 if unknown.
        height: Likewise.
        extra: Any other keys of its line in a JSON Lines file.
        renderer: Draws the graph on its image. The inferencer sets it.
        empty_reason: Why a prediction has no relation, such as too high a threshold.
        evidence: The pair features from which the inferencer explains the relations' scores.
        negative_relations: In ground truth, the triplets that are known to be false.
    """

    image: str | None
    width: int
    height: int
    objects: list[SceneObject] = field(default_factory=list)
    relations: list[Relation] = field(default_factory=list)
    extra: dict[str, Any] = field(default_factory=dict)
    renderer: Callable[[SceneGraph], Image] | None = field(default=None, compare=False)
    empty_reason: str | None = field(default=None, compare=False)
    evidence: Any = field(default=None, compare=False, repr=False)
    negative_relations: list[Relation] = field(default_factory=list)

    def triplets(self) -> list[tuple[str, str, str]]:
        """Return (subject label, predicate, object label) for each relation."""
        labels = [item.label for item in self.objects]
        return [(labels[r.subject], r.predicate, labels[r.object]) for r in self.relations]

    def to_dict(self) -> dict[str, Any]:
        """Return the graph's JSON Lines record."""
        negatives = [relation.to_dict() for relation in self.negative_relations]
        return {
            'image': self.image,
            **_drop_none_values(width=self.width or None, height=self.height or None),
            'objects': [item.to_dict() for item in self.objects],
            'relations': [relation.to_dict() for relation in self.relations],
            **_drop_none_values(negative_relations=negatives or None),
            **self.extra,
        }

    def to_networkx(self) -> networkx.MultiDiGraph:
        """Return a graph with a node per object, keyed by its index, and an edge per relation.

        Every attribute is a scalar, as networkx's file formats require: a box becomes ``x1``,
        ``y1``, ``x2`` and ``y2``, and a list or dict among the extra keys becomes JSON text.
        """
        import networkx

        graph = networkx.MultiDiGraph()
        attributes = dict(image=self.image, width=self.width, height=self.height)
        graph.graph.update(to_scalars(attributes | self.extra))
        for index, item in enumerate(self.objects):
            node = item.to_dict()
            node |= zip(BOX_KEYS, map(float, node.pop('box')))
            graph.add_nodes_from([(index, to_scalars(node))])
        for relation in self.relations:
            edge = to_scalars(relation.to_dict())
            graph.add_edges_from([(edge.pop('subject'), edge.pop('object'), edge)])
        return graph

    def draw(self) -> Image:
        """Return a visualization: the boxes on the image, and a diagram of the graph."""
        if self.renderer is None:
            raise InputError(
                'this graph does not hold its image; '
                'call mmrahp.visualization.draw_graph(image, graph)'
            )
        return self.renderer(self)

    def _repr_jpeg_(self) -> bytes | None:
        """Return the visualization as JPEG, for Jupyter."""
        if self.renderer is None:
            return None
        buffer = io.BytesIO()
        self.draw().save(buffer, 'JPEG', quality=90, subsampling=0)
        return buffer.getvalue()

    def __repr__(self) -> str:
        header_fields = [
            self.image,
            f'{self.width}x{self.height}' if self.width else None,
            _format_count(len(self.objects), 'object'),
            _format_count(len(self.relations), 'relation'),
        ]
        lines = [f'SceneGraph({", ".join(str(value) for value in header_fields if value)})']
        lines += [f'  {self._format_relation(r)}' for r in self.relations[:_MAX_REPR_RELATIONS]]
        if len(self.relations) > _MAX_REPR_RELATIONS:
            lines.append(f'  ... and {len(self.relations) - _MAX_REPR_RELATIONS} more')
        if self.empty_reason and not self.relations:
            lines.append(f'  {self.empty_reason}')
        return '\n'.join(lines)

    def _format_relation(self, relation: Relation) -> str:
        subject, target = (
            f'{self.objects[index].label}[{index}]' for index in (relation.subject, relation.object)
        )
        score = '' if relation.score is None else f'{relation.score:.3f}  '
        return f'{score}{subject} {relation.predicate} {target}{" (novel)" * relation.novel}'


def get_task(boxes: Sequence[SceneObject] | None) -> Task:
    """Return the task that these input boxes leave to the model."""
    if boxes is None:
        return 'sgdet'
    return 'sgcls' if any(item.label == UNLABELED for item in boxes) else 'predcls'


def is_outside_image(box: Box, size: tuple[int, int]) -> bool:
    """Whether ``box`` lies entirely outside an image of (width, height) ``size``."""
    return box[0] > size[0] or box[1] > size[1] or box[2] < 0 or box[3] < 0


def reindex_graph(
    objects: Sequence[SceneObject], relations: Sequence[Relation], kept_indices: set[int]
) -> tuple[list[SceneObject], list[Relation]]:
    """Keep the objects that are in a relation or in ``kept_indices``, and renumber them."""
    kept = sorted(kept_indices.union(*((r.subject, r.object) for r in relations)))
    index = {old: new for new, old in enumerate(kept)}
    reindexed = [replace(r, subject=index[r.subject], object=index[r.object]) for r in relations]
    return [objects[old] for old in kept], reindexed


def to_scalars(record: dict[str, Any]) -> dict[str, Any]:
    """Return ``record`` with builtin scalars: None is dropped, and containers become JSON text."""
    import orjson

    values = orjson.loads(orjson.dumps(record, default=str, option=orjson.OPT_SERIALIZE_NUMPY))
    return {
        key: orjson.dumps(value).decode() if isinstance(value, list | dict) else value
        for key, value in _drop_none_values(**values).items()
    }


def _drop_none_values(**values: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _format_count(count: int, noun: str) -> str:
    return f'{count} {noun}{"s" * (count != 1)}'
