"""SGTR's predicate node generator (Li et al., CVPR 2022), with our interpretation of SGTR+."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import starmap

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torchvision.ops import MLP, box_convert

from mmrahp.models.relation_heads.base import RelationHead, RelationInputs
from mmrahp.registry import RELATION_HEADS
from mmrahp.utils.cuda_graphs import CudaGraphCache, can_capture

ASSEMBLY_DIM = 512
# Few entities match a query. Without this bias, all queries learn that prior first, and collapse.
ASSEMBLY_BIAS = -3.2
# For CUDA graphs, the lengths are padded to multiples of these, so that few shapes occur.
ENTITY_MULTIPLE, MEMORY_MULTIPLE = 64, 512


@dataclass
class TokenBatch:
    """A padded batch of tokens to attend to."""

    states: Tensor  # [B, S, D]
    positions: Tensor  # [B, S, D], added to the keys
    padding: Tensor | None  # [B, S], true on padding


@dataclass
class RelationQueries:
    """One decoder layer's predictions. The axis of length 2 is the role: subject, object."""

    features: Tensor  # [B, Q, D]
    centers: Tensor  # [B, Q, 2, 2], in 0..1
    logits: Tensor  # [B, Q, 2, C + 1], of the entity indicators
    boxes: Tensor  # [B, Q, 2, 4], of the entity indicators: normalized (cx, cy, w, h)
    assembly_logits: Tensor | None = None  # [B, Q, 2, E], of the learned correspondence matrix

    def get_tensors(self) -> list[Tensor]:
        return [value for value in vars(self).values() if value is not None]


def select_image_queries(
    layers: Sequence[RelationQueries], entity_counts: Sequence[int]
) -> list[RelationQueries]:
    """Each image's L * Q queries, layer by layer, without the batch axis and padded entities."""
    fields = [torch.cat(values, dim=1) for values in zip(*(x.get_tensors() for x in layers))]
    images = list(starmap(RelationQueries, zip(*fields)))
    for queries, count in zip(images, entity_counts):
        if queries.assembly_logits is not None:
            queries.assembly_logits = queries.assembly_logits[..., :count]
    return images


class _PreNormLayer(nn.Module):
    """A DETR layer that normalizes before each block; MMDetection's normalize after."""

    def __init__(
        self, width: int, heads: int, hidden: int, dropout: float, cross_attention: bool
    ) -> None:
        super().__init__()
        self.attentions = nn.ModuleList(
            nn.MultiheadAttention(width, heads, dropout, batch_first=True)
            for _ in range(1 + cross_attention)
        )
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2 + cross_attention))
        self.feed_forward = MLP(width, [hidden, width], dropout=dropout)
        self.dropout = nn.Dropout(dropout)

    def forward(self, queries: TokenBatch, memory: TokenBatch | None = None) -> Tensor:
        x = queries.states
        for attention, norm, source in zip(self.attentions, self.norms, (None, memory)):
            normed = norm(x)
            keys = source or TokenBatch(normed, queries.positions, queries.padding)
            attended, _ = attention(
                normed + queries.positions,
                keys.states + keys.positions,
                keys.states,
                key_padding_mask=keys.padding,
                need_weights=False,
            )
            x = x + self.dropout(attended)
        return x + self.feed_forward(self.norms[-1](x))


def compute_positional_encoding(coordinates: Tensor, width: int) -> Tensor:
    """Coordinates [..., k] in 0..1 -> [..., width], DETR's sinusoidal encoding of each."""
    count = width // (2 * coordinates.shape[-1])
    frequencies = 2 * math.pi / 10000 ** (torch.arange(count, device=coordinates.device) / count)
    angles = coordinates[..., None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], dim=-1).flatten(-2)


@RELATION_HEADS.register_module()
class SGTRHead(RelationHead):
    """Decodes relation queries in three streams: subject, object and predicate.

    Args:
        rounds: The number of decoder layers.
        spatial_cue: Add box encodings to the indicators' queries and the entities' keys.
        learned_links: Learn the correspondence matrix, instead of using SGTR's formula. These two
            options are our interpretation of what SGTR+ adds; with both false, this is SGTR.
    """

    def __init__(
        self,
        num_objects: int,
        width: int = 256,
        heads: int = 8,
        hidden: int = 2048,
        dropout: float = 0.1,
        num_queries: int = 180,
        encoder_layers: int = 3,
        rounds: int = 6,
        spatial_cue: bool = True,
        learned_links: bool = True,
    ) -> None:
        super().__init__()
        self.out_dim = width
        self.graphs = CudaGraphCache()

        def build_layers(count: int, cross_attention: bool = True) -> nn.ModuleList:
            return nn.ModuleList(
                _PreNormLayer(width, heads, hidden, dropout, cross_attention) for _ in range(count)
            )

        def build_role_layers(inputs: int, outputs: int) -> nn.ModuleList:
            return nn.ModuleList(nn.Linear(inputs, outputs) for _ in range(2))

        self.encoder = build_layers(encoder_layers, cross_attention=False)
        self.encoder_norm = nn.LayerNorm(width)
        self.centre_code = nn.Linear(width, width)
        self.positions = nn.Embedding(3 * num_queries, width)  # subject, object, predicate
        self.start_layer = _PreNormLayer(width, heads, hidden, dropout, cross_attention=True)
        self.start = nn.Sequential(nn.LayerNorm(width), nn.ReLU(), nn.Linear(width, 3 * width))
        self.predicate_layers, self.predicate_norm = build_layers(rounds), nn.LayerNorm(width)
        self.role_layers, self.role_norm = build_layers(2 * rounds), nn.LayerNorm(width)
        self.fuse = build_role_layers(width, width)
        self.centres = nn.Linear(width, 4)
        self.role_classes = build_role_layers(width, num_objects + 1)
        self.role_boxes = nn.ModuleList(MLP(width, [width, width, 4]) for _ in range(2))
        self.box_code = nn.Linear(width, width) if spatial_cue else None
        self.role_links = build_role_layers(width, ASSEMBLY_DIM) if learned_links else None
        self.entity_links = nn.Linear(width, ASSEMBLY_DIM) if learned_links else None

    def forward(self, inputs: RelationInputs) -> list[RelationQueries]:
        """The queries after each decoder layer. ``inputs.pairs`` is unused: they predict theirs."""

        context = inputs.context
        uses_graph = self.training and can_capture(context.memory)
        # One more row, so that an image without objects still has a key to attend to.
        length = max(map(len, inputs.objects)) + 1
        length += -length % ENTITY_MULTIPLE if uses_graph else 0

        def pad_field(field: str) -> Tensor:
            padded = pad_sequence([item[field] for item in inputs.objects], batch_first=True)
            return nn.functional.pad(padded, (0, 0, 0, length - padded.shape[1]))

        entities, boxes = pad_field('features'), box_convert(pad_field('boxes'), 'xyxy', 'cxcywh')
        counts = boxes.new_tensor([max(len(item), 1) for item in inputs.objects])
        padding = torch.arange(length, device=boxes.device) >= counts[:, None]
        memory = TokenBatch(context.memory, context.memory_pos, context.memory_mask)
        if not uses_graph:
            return self._decode(entities, boxes, padding, memory)

        def decode_tensors(*tensors: Tensor) -> list[Tensor]:
            entities, boxes, padding, states, positions, mask = tensors
            layers = self._decode(entities, boxes, padding, TokenBatch(states, positions, mask))
            return [torch.stack(values) for values in zip(*(x.get_tensors() for x in layers))]

        tensors = entities, boxes, padding, *_pad_memory(memory)
        return list(starmap(RelationQueries, zip(*self.graphs.run(self, decode_tensors, *tensors))))

    def _decode(
        self, entities: Tensor, boxes: Tensor, padding: Tensor, memory: TokenBatch
    ) -> list[RelationQueries]:
        """Entities [B, E, D], with their (cx, cy, w, h) ``boxes`` and ``padding`` mask [B, E]."""
        states = memory.states
        for layer in self.encoder:
            states = layer(TokenBatch(states, memory.positions, memory.padding))
        memory = TokenBatch(self.encoder_norm(states), memory.positions, memory.padding)

        positions = self.positions.weight.expand(len(entities), -1, -1).chunk(3, dim=1)
        centers = self.centre_code(compute_positional_encoding(boxes[..., :2], self.out_dim))
        initial_states = self.start_layer(
            TokenBatch(positions[2], torch.zeros_like(positions[2]), None),
            TokenBatch(entities + centers, torch.zeros_like(entities), padding),
        )
        *roles, predicate = self.start(initial_states).chunk(3, dim=2)
        keys = TokenBatch(entities, self._encode_boxes(boxes), padding)

        outputs: list[RelationQueries] = []
        for index, layer in enumerate(self.predicate_layers):
            predicate = self.predicate_norm(
                layer(TokenBatch(predicate, positions[2], None), memory)
            )
            for role in range(2):
                box_encoding = (
                    self._encode_boxes(outputs[-1].boxes[:, :, role].detach()) if outputs else 0
                )
                queries = TokenBatch(roles[role], positions[role] + box_encoding, None)
                roles[role] = self.role_norm(self.role_layers[2 * index + role](queries, keys))
            predicate = predicate + _apply_role_layers(self.fuse, roles).sum(dim=2).relu()
            outputs.append(self._predict(predicate, roles, keys))
        return outputs

    def _encode_boxes(self, boxes: Tensor) -> Tensor:
        encoding = compute_positional_encoding(boxes, self.out_dim)
        return torch.zeros_like(encoding) if self.box_code is None else self.box_code(encoding)

    def _predict(self, predicate: Tensor, roles: list[Tensor], keys: TokenBatch) -> RelationQueries:
        logits = None
        if self.role_links is not None and self.entity_links is not None:
            role_queries = _apply_role_layers(self.role_links, [role.relu() for role in roles])
            entity_keys = self.entity_links((keys.states + keys.positions).relu())
            products = torch.einsum('bqrd,bed->bqre', role_queries, entity_keys).float()
            logits = products / math.sqrt(ASSEMBLY_DIM) + ASSEMBLY_BIAS
        return RelationQueries(
            features=predicate,
            centers=self.centres(predicate).float().sigmoid().unflatten(2, (2, 2)),
            logits=_apply_role_layers(self.role_classes, roles).float(),
            boxes=_apply_role_layers(self.role_boxes, roles).float().sigmoid(),
            assembly_logits=logits,
        )


def _pad_memory(memory: TokenBatch) -> tuple[Tensor, Tensor, Tensor]:
    """The fields of ``memory``, with masked tokens up to a multiple of ``MEMORY_MULTIPLE``."""
    states, mask = memory.states, memory.padding
    if mask is None:
        mask = states.new_zeros(states.shape[:2], dtype=torch.bool)
    extra = -states.shape[1] % MEMORY_MULTIPLE
    states, positions = (nn.functional.pad(x, (0, 0, 0, extra)) for x in (states, memory.positions))
    return states, positions, nn.functional.pad(mask, (0, extra), value=True)


def _apply_role_layers(layers: nn.ModuleList, roles: list[Tensor]) -> Tensor:
    """Each role's states [B, Q, D] through its own layer -> [B, Q, 2, ...]."""
    return torch.stack([layer(states) for layer, states in zip(layers, roles)], dim=2)
