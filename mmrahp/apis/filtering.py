"""Select a graph's relations by their subject, predicate and object."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from mmrahp.prompts.bank import canonicalize_predicate
from mmrahp.structures.graph import Relation, SceneGraph, SceneObject, reindex_graph
from mmrahp.structures.names import read_names
from mmrahp.structures.vocabulary import normalize_name
from mmrahp.utils.errors import InputError

type FilterNames = str | os.PathLike | Iterable[str] | None

_WILDCARD = '*'
_NORMALIZERS: dict[str, Callable[[str], str]] = dict(
    subject=normalize_name, predicate=canonicalize_predicate, object=normalize_name
)


class RelationFilter:
    """Matches the relations whose subject, predicate and object are each among the given names.

    An argument is a vocabulary, as for `read_names`; None or ``'*'`` matches any name. A filter
    that matches everything is false.
    """

    def __init__(
        self, subject: FilterNames = None, predicate: FilterNames = None, object: FilterNames = None
    ) -> None:
        self._names: dict[str, dict[str, str]] = {}
        for role, value in zip(_NORMALIZERS, (subject, predicate, object)):
            if value is not None and _WILDCARD not in (names := read_names(value)):
                self._names[role] = {_NORMALIZERS[role](name): name for name in names}

    def __bool__(self) -> bool:
        return bool(self._names)

    def select_relations(
        self, relations: Iterable[Relation], objects: Sequence[SceneObject]
    ) -> list[Relation]:
        def is_match(relation: Relation) -> bool:
            subject, target = objects[relation.subject].label, objects[relation.object].label
            names = dict(subject=subject, predicate=relation.predicate, object=target)
            return all(_NORMALIZERS[r](names[r]) in keys for r, keys in self._names.items())

        return list(filter(is_match, relations))

    def apply(
        self, graph: SceneGraph, top: int | None = None, keep_objects: bool = False
    ) -> SceneGraph:
        """Return a copy with the first ``top`` matching relations and their objects."""
        relations = self.select_relations(graph.relations, graph.objects)[:top]
        negatives = self.select_relations(graph.negative_relations, graph.objects)
        kept_indices = set(range(len(graph.objects)) if keep_objects or not self else ())
        objects, reindexed = reindex_graph(graph.objects, relations + negatives, kept_indices)
        is_emptied = graph.relations and not relations
        return replace(
            graph,
            objects=objects,
            relations=reindexed[: len(relations)],
            negative_relations=reindexed[len(relations) :],
            extra=dict(graph.extra),
            empty_reason='no relation matches the filter' if is_emptied else graph.empty_reason,
        )

    def validate_names(self, objects: Iterable[str] | None, predicates: Iterable[str]) -> None:
        """Raise for a name that a model with this vocabulary cannot return; None is any object."""
        for role, names in self._names.items():
            option, known = (
                ('predicates', predicates) if role == 'predicate' else ('objects', objects)
            )
            if known is not None and (missing := names.keys() - map(_NORMALIZERS[role], known)):
                raise InputError(
                    f'the {role} filter {names[min(missing)]!r} is not in the vocabulary, so it '
                    f'cannot match; add it to --{option}'
                )


def filter_graph(
    graph: SceneGraph,
    subject: FilterNames = None,
    predicate: FilterNames = None,
    object: FilterNames = None,
) -> SceneGraph:
    """Return a copy of ``graph`` with only the matching relations and their objects.

    Each argument is a name, a list of names or a comma-separated string; None or ``'*'`` matches
    any. Case is ignored, and so is a predicate's inflection: "riding" matches "ride".
    """
    return RelationFilter(subject, predicate, object).apply(graph)
