"""Encoding a prompt bank into the embeddings that RAHP scores against."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from mmrahp.encoders.base import VisionLanguageEncoder
from mmrahp.prompts.bank import PromptBank
from mmrahp.prompts.super_entities import assign_super_entities, check_triplet_count

# From this many distinct descriptions (100 MB in float32), embeddings are stored in float16.
HALF_PRECISION_MIN_COUNT = 50_000

logger = logging.getLogger(__name__)


@dataclass
class EncodedBank:
    """A bank for P predicates and J super pairs. All vectors have unit length.

    Attributes:
        entity: The entity-aware prompts [P, J, d], in float32.
        regions: Each distinct region-aware prompt once, [M, d]; float16 in a large bank.
        region_index: Each triplet's rows of ``regions``, [P, J, L], padded with -1 at the end.
            It is [P, 1, L] when the super pairs share their descriptions. L is at least 1.
        region_texts: The description of each row of ``regions``, without the template.
        cache: A cache of values computed from the tensors, which must therefore not change.
    """

    entity: Tensor
    regions: Tensor
    region_index: Tensor
    region_texts: list[str]
    cache: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    def to(self, device: torch.device | str) -> EncodedBank:
        return replace(
            self,
            entity=self.entity.to(device),
            regions=self.regions.to(device),
            region_index=self.region_index.to(device),
        )


def encode_bank(
    bank: PromptBank,
    predicates: Sequence[str],
    encoder: VisionLanguageEncoder,
    super_pairs: Sequence[int] | None = None,
) -> EncodedBank:
    """Encode both prompt levels, through the text cache. The result is on the CPU.

    Args:
        super_pairs: The super pairs to encode, each as subject * C + object. All, by default.
    """
    names = bank.super_entities
    pairs = _list_super_pairs(bank, super_pairs)
    entity = encode_entity_prompts(bank, predicates, encoder, super_pairs)
    described_pairs = [(names[0], names[0])] if bank.shares_descriptions else pairs
    text_indices: dict[str, int] = {}
    index_lists = [
        [text_indices.setdefault(text, len(text_indices)) for text in bank.descriptions(s, p, o)]
        for p in predicates
        for s, o in described_pairs
    ]
    if empty_count := index_lists.count([]):
        logger.info(f'{empty_count:,} of {len(index_lists):,} lists of descriptions are empty')
    max_length = max([1, *map(len, index_lists)])
    index = torch.tensor(
        [indices + [-1] * (max_length - len(indices)) for indices in index_lists], dtype=torch.long
    )
    dtype = torch.float16 if len(text_indices) >= HALF_PRECISION_MIN_COUNT else torch.float32
    return EncodedBank(
        entity=entity,
        regions=encoder.encode_text(
            [bank.format_region_prompt(text) for text in text_indices], dtype, truncate=True
        ),
        region_index=index.view(len(predicates), len(described_pairs), max_length),
        region_texts=list(text_indices),
    )


def encode_entity_prompts(
    bank: PromptBank,
    predicates: Sequence[str],
    encoder: VisionLanguageEncoder,
    super_pairs: Sequence[int] | None = None,
) -> Tensor:
    """The ``entity`` [P, J, d] of :func:`encode_bank` alone."""
    pairs = _list_super_pairs(bank, super_pairs)
    check_triplet_count(len(predicates), len(pairs))
    entity = encoder.encode_text(
        [bank.format_entity_prompt(s, p, o) for p in predicates for s, o in pairs]
    )
    return entity.view(len(predicates), len(pairs), entity.shape[1])


def _list_super_pairs(bank: PromptBank, indices: Sequence[int] | None) -> list[tuple[str, str]]:
    names = bank.super_entities
    indices = range(len(names) ** 2) if indices is None else indices
    return [(names[index // len(names)], names[index % len(names)]) for index in indices]


def get_super_entity_indices(
    bank: PromptBank, object_names: Sequence[str], encoder: VisionLanguageEncoder
) -> list[int]:
    """Return the index of each object's super entity, for any names."""
    super_entity_of = assign_super_entities(object_names, bank.groups, encoder)
    return [bank.super_entities.index(super_entity_of[name]) for name in object_names]
