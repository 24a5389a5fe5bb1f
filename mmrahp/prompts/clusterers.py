"""Clusterers: callables that turn class names into a super-entity map."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mmrahp.prompts.super_entities import (
    MAX_SUPER_ENTITIES,
    SuperEntityMap,
    assign_super_entities,
    read_super_entity_map,
)
from mmrahp.registry import CLUSTERERS
from mmrahp.structures.names import clean_names
from mmrahp.utils.errors import InputError
from mmrahp.utils.extras import require_extra


@CLUSTERERS.register_module()
@dataclass
class WordNetClusterer:
    """The paper's method: K-means on the CLIP text embeddings of WordNet groups.

    WordNet names the clusters; :func:`mmrahp.prompts.llm_naming.rename_super_entities`
    lets an LLM do so.

    Attributes:
        count: The number of super entities.
        clip: open_clip's names of the architecture and the weights.
    """

    count: int
    seed: int = 0
    clip: tuple[str, str] = ('ViT-B-32-quickgelu', 'openai')

    def __call__(self, names: Sequence[str]) -> SuperEntityMap:
        names = clean_names(names)
        max_count = min(len(names), MAX_SUPER_ENTITIES)
        if not 1 <= self.count <= max_count:
            raise InputError(
                f'count must be from 1 to {max_count} for {len(names):,} names, not {self.count}'
            )
        if not 0 <= self.seed < 2**32:
            raise InputError(f'seed must be from 0 to {2**32 - 1}, not {self.seed}')
        with require_extra('prompts'):
            from mmrahp.encoders.base import build_encoder
            from mmrahp.encoders.precision import get_default_device
            from mmrahp.prompts.clustering import cluster_names

        encoder_cfg = dict(type='CLIP', name=self.clip[0], pretrained=self.clip[1])
        encoder = build_encoder(encoder_cfg, get_default_device())
        return cluster_names(names, self.count, self.seed, encoder)


@CLUSTERERS.register_module()
@dataclass
class MappingClusterer:
    """Assigns names to a fixed super-entity map, and omits the super entities that get none.

    Attributes:
        mapping: A builtin map, a file or a mapping; see ``read_super_entity_map``.
        encoder: The config of the encoder that assigns unlisted names; CLIP by default.
    """

    mapping: str | os.PathLike | SuperEntityMap
    encoder: Mapping[str, Any] = field(default_factory=dict)

    def __call__(self, names: Sequence[str]) -> SuperEntityMap:
        fixed_map = read_super_entity_map(self.mapping)
        clusters: SuperEntityMap = {super_entity: [] for super_entity in fixed_map}
        assignments = assign_super_entities(clean_names(names), fixed_map, self.encoder)
        for name, super_entity in assignments.items():
            clusters[super_entity].append(name)
        return {super_entity: members for super_entity, members in clusters.items() if members}
