"""Keeping, with a predicted graph, the pair features that explain its scores."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from mmrahp.models.classifiers import PairBatch
from mmrahp.models.vocabulary import Task
from mmrahp.structures.graph import Relation, SceneGraph, SceneObject
from mmrahp.structures.sample import SceneGraphSample
from mmrahp.structures.vocabulary import Vocabulary, normalize_name
from mmrahp.utils.errors import InputError


@dataclass(frozen=True)
class PairEvidence:
    """The classifier's inputs for the pairs of a graph.

    Attributes:
        model_id: Identifies the inferencer that computed them.
        indices: Each pair's row in ``arrays``. Pairs are keyed by their labels and boxes, so a
            graph may be filtered or reordered.
        arrays: ``relation`` [n, d], ``labels`` [n, 2] and, if it was computed, ``union`` [n, d].
    """

    model_id: Hashable
    vocabulary: Vocabulary
    task: Task
    indices: dict[tuple, int]
    arrays: dict[str, np.ndarray]

    @classmethod
    def from_sample(
        cls,
        model_id: Hashable,
        sample: SceneGraphSample,
        objects: Sequence[SceneObject],
        relations: Sequence[Relation],
    ) -> PairEvidence | None:
        """None if the model did not score the pairs through a relation feature R."""
        pairs, batch, output = sample.get('scored_pairs', (None, None, None))
        if output is None or output.relation is None:
            return None
        table = np.full((len(objects), len(objects)), -1)
        table[tuple(pairs.cpu().numpy().T)] = np.arange(len(pairs))
        rows = {_get_key(objects, r): int(table[r.subject, r.object]) for r in relations}
        rows = {key: row for key, row in rows.items() if row >= 0}
        tensors = dict(relation=output.relation, labels=batch.labels, union=batch.union)
        arrays = {k: v[[*rows.values()]].cpu().numpy() for k, v in tensors.items() if v is not None}
        indices = {key: index for index, key in enumerate(rows)}
        return cls(model_id, sample.request.vocabulary.names, sample.request.task, indices, arrays)

    def covers(self, model_id: Hashable, graph: SceneGraph, relation: Relation) -> bool:
        has_pair = model_id == self.model_id and _get_key(graph.objects, relation) in self.indices
        return has_pair and normalize_name(relation.predicate) in self.vocabulary.predicate_ids

    @torch.no_grad()
    def explain(self, model: Any, graph: SceneGraph, relation: Relation) -> list[tuple[str, float]]:
        predicate_id = self.vocabulary.predicate_ids.get(normalize_name(relation.predicate))
        if predicate_id is None:
            raise InputError(f'{relation.predicate!r} is not among the predicates')
        if (index := self.indices.get(_get_key(graph.objects, relation))) is None:
            return []
        row = {
            k: torch.tensor(v[[index]], device=model.encoder.device) for k, v in self.arrays.items()
        }
        vocabulary = model.compile_vocabulary(self.vocabulary, self.task)
        pairs = PairBatch(
            row['relation'], row.get('labels'), union=row.get('union'), vocabulary=vocabulary
        )
        return model.classifier.explain(row['relation'], pairs, predicate_id)


def _get_key(objects: Sequence[SceneObject], relation: Relation) -> tuple:
    return tuple((objects[i].label, *objects[i].box) for i in (relation.subject, relation.object))
