"""A relation head over names, geometry, the detector's features and the image's other pairs."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from mmengine.structures import InstanceData
from torch import Tensor, nn

from mmrahp.models.relation_heads import geometry
from mmrahp.models.relation_heads.base import RelationHead, RelationInputs
from mmrahp.models.relation_heads.names import NameEncoder
from mmrahp.models.task_modules.ranking import get_pair_indices
from mmrahp.registry import RELATION_HEADS
from mmrahp.structures.vocabulary import Vocabulary

# The sum over an image's objects is divided by this typical count.
TYPICAL_OBJECT_COUNT = 8


class PairGraph(NamedTuple):
    """The m objects and n ordered pairs of a batch.

    Attributes:
        scores: [m], each object's weight as the context of others.
        image_indices: The index of each object's image in the batch, [m].
        pairs: Indices of the objects, [n, 2].
        reverse: The index of each pair with its subject and object swapped, [n].
    """

    scores: Tensor
    image_indices: Tensor
    pairs: Tensor
    reverse: Tensor

    @classmethod
    def from_inputs(cls, inputs: RelationInputs) -> PairGraph:
        """``inputs`` must hold all pairs, in the order of ``list_all_pairs``."""
        parts, first_object, first_pair = [], 0, 0
        for index, (objects, pairs) in enumerate(zip(inputs.objects, inputs.pairs)):
            count = objects.labels.shape[0]
            reverse = first_pair + get_pair_indices(pairs.flip(1), count)
            image_indices = torch.full_like(objects.labels, index)
            parts.append((objects.scores, image_indices, first_object + pairs, reverse))
            first_object, first_pair = first_object + count, first_pair + pairs.shape[0]
        return cls(*map(torch.cat, zip(*parts)))


def _build_mlp(inputs: int, hidden: int, outputs: int, dropout: float = 0.0) -> nn.Sequential:
    layers = nn.Linear(inputs, hidden), nn.GELU(), nn.Dropout(dropout), nn.Linear(hidden, outputs)
    return nn.Sequential(*layers)


def _sum_by_index(values: Tensor, index: Tensor, like: Tensor) -> Tensor:
    """Sum the rows of ``values`` by ``index``, into as many rows as ``like`` has."""
    total = values.new_zeros(like.shape[0], values.shape[1])
    return total.scatter_add(0, index[:, None].expand_as(values), values)


class ContextLayer(nn.Module):
    """Message passing: each object attends to its pairs, and sends the result back to them.

    So pairs that share an object compete, at a cost linear in the number of pairs.
    """

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.pair_norm, self.object_norm, self.out_norm = (nn.LayerNorm(width) for _ in range(3))
        self.attention = nn.Linear(width, 1)
        self.scene = nn.Linear(width, width)
        self.update = _build_mlp(3 * width, 2 * width, 3 * width, dropout)
        self.reverse = nn.Linear(width, width)
        self.feed_forward = _build_mlp(width, 2 * width, width)

    def forward(self, pairs: Tensor, objects: Tensor, graph: PairGraph) -> tuple[Tensor, Tensor]:
        """The states [n, width] and [m, width] -> the same."""
        first, second = graph.pairs.unbind(1)
        normed, scores = self.pair_norm(pairs).float(), graph.scores[:, None]
        attention = self.attention(normed).float().clamp(max=15).exp()
        context = []
        for own, other in ((first, second), (second, first)):
            weights = attention * scores[other]
            # The 1 lets an object attend to nothing.
            total = 1 + _sum_by_index(weights, own, objects)
            context.append(_sum_by_index(weights * normed, own, objects) / total)
        states = self.object_norm(objects).float()
        is_same_image = (graph.image_indices[:, None] == graph.image_indices).float()
        pooled = is_same_image @ (states * scores) / TYPICAL_OBJECT_COUNT
        context.append(states + self.scene(pooled))
        as_subject, as_object, change = self.update(torch.cat(context, dim=1)).chunk(3, dim=1)
        pairs = pairs + as_subject.index_select(0, first) + as_object.index_select(0, second)
        pairs = pairs + self.reverse(normed).index_select(0, graph.reverse)
        return pairs + self.feed_forward(self.out_norm(pairs)), objects + change


@RELATION_HEADS.register_module()
class PairContextHead(RelationHead):
    """Works with any detector: objects may lack ``features`` and ``occupancy``.

    Args:
        paraphrases: Synonyms of object names, which training substitutes at random.
        name_noise: The standard deviation of the noise that training adds to name embeddings.
        feature_dropout: The dropout on the detector's features.
    """

    def __init__(
        self,
        in_channels: int,
        vocabulary: Vocabulary,
        encoder: dict | None = None,
        width: int = 128,
        layers: int = 2,
        dropout: float = 0.2,
        paraphrases: Mapping[str, Sequence[str]] | None = None,
        name_noise: float = 0.06,
        feature_dropout: float = 0.5,
    ) -> None:
        super().__init__()
        self.out_dim, self.in_channels = width, in_channels
        self.name_noise = name_noise
        self.names = NameEncoder(vocabulary, paraphrases or {}, encoder)
        self.name = nn.Linear(self.names.encoder.embed_dim, width)
        self.box = _build_mlp(geometry.BOX_FEATURE_DIM, width, width)
        projection = nn.Linear(in_channels, width, bias=False)
        nn.init.zeros_(projection.weight)
        self.look = nn.Sequential(nn.Dropout(feature_dropout), projection)
        self.roles = nn.Sequential(nn.GELU(), nn.Dropout(dropout), nn.Linear(width, 4 * width))
        self.geometry = _build_mlp(geometry.PAIR_FEATURE_DIM + 2, width, width)
        self.layers = nn.ModuleList(ContextLayer(width, dropout) for _ in range(layers))
        self.norm = nn.LayerNorm(width)

    def init_weights(self) -> None:
        self.names.init_weights()

    def compile_vocabulary(self, vocabulary: Vocabulary) -> Tensor:
        return self.names.embed_names(vocabulary.objects)

    def forward(self, inputs: RelationInputs) -> Tensor:
        graph = PairGraph.from_inputs(inputs)
        labels, boxes, features, occupancy = map(
            torch.cat, zip(*map(self._read_fields, inputs.objects, inputs.pairs))
        )
        sizes = inputs.image_sizes[graph.image_indices]
        boxes, log_aspects = boxes / sizes.repeat(1, 2), (sizes[:, 0] / sizes[:, 1]).log()
        names = self.names(inputs.vocabulary.embeddings, labels)
        if self.training:
            names = names + self.name_noise * torch.randn_like(names)
        # The factor brings a unit vector's entries to the scale of the geometry's.
        objects = self.name(8 * names) + self.look(8 * features)
        objects = (objects + self.box(geometry.encode_boxes(boxes, log_aspects))).float()
        first, second = graph.pairs.unbind(1)
        roles = self.roles(objects).float().chunk(4, dim=1)
        a, b, c, d = (role.index_select(0, end) for role, end in zip(roles, (first, second) * 2))
        layout = geometry.encode_box_pairs(boxes[first], boxes[second])
        pairs = a + b + c * d + self.geometry(torch.cat([layout, 3 * occupancy], dim=1))
        for layer in self.layers:
            pairs, objects = layer(pairs, objects, graph)
        return self.norm(pairs)

    def _read_fields(self, objects: InstanceData, pairs: Tensor) -> tuple[Tensor, ...]:
        boxes, features, occupancy = objects.bboxes, *map(objects.get, ('features', 'occupancy'))
        if features is None:
            features = boxes.new_zeros(len(boxes), self.in_channels)
        occupancy = 0.0 * pairs if occupancy is None else occupancy[pairs, pairs.flip(1)]
        return objects.labels, boxes, features, occupancy
