"""Tokenizing a class's graph as a low-level prompt, with relation counts that bias attention."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from mmrahp.utils.errors import InputError

from ..backbone.text import Sequences
from .knowledge import Description

PLACEHOLDER = 'X'
MAX_COUNT = np.iinfo(np.uint8).max


@dataclass(frozen=True)
class SequenceFormat:
    """How a class and one of its graphs become a sequence.

    Attributes:
        num_prompts: The number of placeholder tokens that prompt vectors replace.
        entities: Whether the graph's entities are listed.
        attributes: Whether its attributes are listed.
        as_paper: Puts the name before the prompts, relates the listed phrases, and counts a pair at
            most once. The reference implementation relates each phrase's first occurrence.
    """

    num_prompts: int
    entities: bool = True
    attributes: bool = True
    as_paper: bool = False

    def build(
        self, tokenizer: Any, names: Sequence[str], graphs: Sequence[Description]
    ) -> Sequences:
        """One sequence for each name and graph, with counts [S, 2, 77, 77] in uint8.

        Dimension 1 of the counts is the relation type: entity-entity, then entity-attribute.
        """
        graphs = [self._select_phrases(graph) for graph in graphs]
        tokens = tokenizer([self.format_text(name, graph) for name, graph in zip(names, graphs)])
        length = tokens.shape[1]
        counts = np.zeros((len(tokens), 2, length, length), np.uint8)
        prompt_starts = []
        for name, graph, ids, matrix in zip(names, graphs, tokens.tolist(), counts):
            name_length = len(tokenizer.encode(name))
            if self.num_prompts + name_length + 2 > length:
                raise InputError(
                    f"the class name {name!r:.40} is too long for CLIP's text encoder: it has "
                    f'{name_length} tokens, and the token limit is {length - self.num_prompts - 2}'
                )
            prompt_starts.append(1 + name_length if self.as_paper else 1)
            if self.as_paper:
                spans = self.find_listed_spans(tokenizer, name, graph, ids)
            else:
                phrases = graph.entities + graph.attributes
                spans = {p.lower(): find_subsequence(ids, tokenizer.encode(p)) for p in phrases}
            matrix[:] = self._count_relations(graph, spans, length)
        return Sequences(tokens, torch.tensor(prompt_starts), torch.from_numpy(counts))

    def format_text(self, name: str, graph: Description) -> str:
        placeholders = ' '.join([PLACEHOLDER] * self.num_prompts)
        parts = [f'{name} {placeholders}' if self.as_paper else f'{placeholders} {name}']
        parts += [', '.join(graph.entities)] * self.entities
        parts += [', '.join(graph.attributes)] * self.attributes
        return '. '.join(parts) + '.'

    def find_listed_spans(
        self, tokenizer: Any, name: str, graph: Description, ids: list[int]
    ) -> dict[str, slice]:
        """Map each lowercase phrase to its token span in the entity and attribute lists."""
        spans: dict[str, slice] = {}
        cursor = 1 + self.num_prompts + len(tokenizer.encode(name))
        for phrase in graph.entities + graph.attributes:
            span = find_subsequence(ids, tokenizer.encode(phrase), cursor)
            spans.setdefault(phrase.lower(), span)
            cursor = max(cursor, span.stop)
        return spans

    def _select_phrases(self, graph: Description) -> Description:
        return replace(
            graph,
            entities=graph.entities if self.entities else (),
            attributes=graph.attributes if self.attributes else (),
        )

    def _count_relations(
        self, graph: Description, spans: dict[str, slice], length: int
    ) -> np.ndarray:
        entities = {phrase.lower() for phrase in graph.entities}
        attributes = {phrase.lower() for phrase in graph.attributes}
        counts = np.zeros((2, length, length), np.int32)
        relation_types = [
            (graph.entity_relations, entities),
            (graph.attribute_relations, attributes),
        ]
        for matrix, (relations, targets) in zip(counts, relation_types):
            for source, target in relations:
                if source.lower() in entities and target.lower() in targets:
                    matrix[spans[source.lower()], spans[target.lower()]] += 1
        counts += counts.transpose(0, 2, 1).copy()
        if self.as_paper:
            counts[1][counts[0] > 0] = 0
        return counts.clip(max=1 if self.as_paper else MAX_COUNT)


def find_subsequence(ids: list[int], subsequence: list[int], start: int = 0) -> slice:
    """The first span of ``subsequence`` in ``ids`` from ``start``; empty if there is none."""
    index = ''.join(map(chr, ids)).find(''.join(map(chr, subsequence)), start)
    return slice(0, 0) if index < 0 else slice(index, index + len(subsequence))
