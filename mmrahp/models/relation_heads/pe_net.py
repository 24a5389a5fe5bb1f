"""PE-NET's relation feature (Zheng et al., CVPR 2023)."""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import MLP, box_iou

from mmrahp.encoders.base import build_encoder
from mmrahp.models.relation_heads.base import RelationHead, RelationInputs
from mmrahp.registry import RELATION_HEADS

WORD_DIM = 300
# The two strided layers of mask_net reduce the box masks to RoIAlign's 7 x 7.
ROI_SIZE, MASK_SIZE = 7, 27
# Each pair's union map takes 200 kB, and an image can have 6,320 pairs.
PAIRS_PER_CHUNK = 512


def compute_word_vectors(names: Sequence[str], encoder: Mapping | None) -> Tensor:
    """Vectors [n, 300] that initialize a word embedding, in place of the original's GloVe.

    They are the names' embeddings, centered, randomly projected and scaled to GloVe's variance.
    """
    features = build_encoder(encoder).encode_text(names)
    projection = torch.randn(
        features.shape[1], WORD_DIM, generator=torch.Generator().manual_seed(0)
    )
    return 0.4 * F.normalize(features - features.mean(dim=0), dim=1) @ projection


class _BoxNorm(nn.BatchNorm1d):
    def forward(self, x: Tensor) -> Tensor:
        # One box has no batch statistics.
        is_training = self.training and len(x) > 1
        return F.batch_norm(
            x, self.running_mean, self.running_var, self.weight, self.bias, is_training
        )


class _Residual(nn.Module):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.branch = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Dropout(dropout))
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x + self.branch(x))


class _GatedVisual(nn.Module):
    """Adds a gated visual vector to a semantic one (sign 1), or subtracts it (sign -1)."""

    def __init__(self, width: int, dropout: float, sign: int) -> None:
        super().__init__()
        self.sign = sign
        self.gate = nn.Linear(2 * width, width)
        self.residual = _Residual(width, dropout)

    def forward(self, semantic: Tensor, visual: Tensor) -> Tensor:
        gate = self.gate(torch.cat([semantic, visual], dim=1)).sigmoid()
        return self.residual(semantic + self.sign * gate * visual)


def _build_fc_layers(channels: int, width: int) -> nn.ModuleList:
    """Layers like the ``shared_fcs`` of mmdet's box head, from which they are initialized."""
    return nn.ModuleList([nn.Linear(channels * ROI_SIZE**2, width), nn.Linear(width, width)])


def _apply_fc_layers(layers: nn.ModuleList, pooled: Tensor) -> Tensor:
    x = pooled.flatten(1)
    for layer in layers:
        x = layer(x).relu()
    return x


class LabelRefiner(nn.Module):
    """Reclassifies each box from its feature, its location and the detector's logits."""

    def __init__(self, num_objects: int, box_dim: int) -> None:
        super().__init__()
        self.words = nn.Embedding(num_objects + 1, WORD_DIM)
        self.box_code = nn.Sequential(nn.Linear(9, 32), _BoxNorm(32), nn.Linear(32, 128), nn.ReLU())
        self.classify = nn.Sequential(
            nn.Linear(box_dim + WORD_DIM + 128, 512), nn.Linear(512, num_objects + 1)
        )

    def forward(self, features: Tensor, logits: Tensor, boxes: Tensor) -> Tensor:
        """Features [n, box_dim], logits [n, C + 1] and boxes [n, 4] in 0..1 -> new logits."""
        size, center = boxes[:, 2:] - boxes[:, :2], (boxes[:, :2] + boxes[:, 2:]) / 2
        location = self.box_code(
            torch.cat([size, center, boxes, size.prod(1, keepdim=True)], dim=1)
        )
        soft_embedding = logits.softmax(dim=1) @ self.words.weight
        return self.classify(torch.cat([features, soft_embedding, location], dim=1)).float()


@RELATION_HEADS.register_module()
class PENetHead(RelationHead):
    """Fuses word vectors and box features of a pair, minus the gated feature of the union box.

    Args:
        channels: The channel count of each of the ``levels`` feature maps.
        box_dim: The width of the detector's box head.
        width: The width of the embedding space; the relation feature is twice as wide.
    """

    def __init__(
        self,
        num_objects: int,
        channels: int = 256,
        levels: int = 4,
        box_dim: int = 4096,
        width: int = 2048,
        dropout: float = 0.2,
    ) -> None:
        super().__init__()
        self.box_dim, self.width, self.out_dim = box_dim, width, 2 * width
        self.box_fcs = _build_fc_layers(channels, box_dim)
        self.union_fcs = _build_fc_layers(channels, box_dim)
        self.reduce_levels = nn.Conv2d(levels * channels, channels, 3, padding=1)
        self.mask_net = nn.Sequential(
            nn.Conv2d(2, channels // 2, 7, stride=2, padding=3),
            nn.ReLU(),
            nn.BatchNorm2d(channels // 2),
            nn.MaxPool2d(3, stride=2, padding=1),
            nn.Conv2d(channels // 2, channels, 3, padding=1),
            nn.ReLU(),
            nn.BatchNorm2d(channels),
        )
        self.words = nn.Embedding(num_objects, WORD_DIM)
        self.split_roles = nn.Linear(box_dim, 2 * width)
        self.to_semantic = nn.Sequential(
            nn.Linear(width, 2 * width), nn.ReLU(), nn.Dropout(dropout), nn.Linear(2 * width, width)
        )
        self.role_words = nn.ModuleList(MLP(WORD_DIM, [width // 2, width]) for _ in range(2))
        self.role_gates = nn.ModuleList(_GatedVisual(width, dropout, 1) for _ in range(2))
        self.reduce_union = MLP(box_dim, [width, width])
        self.union_gate = _GatedVisual(width, dropout, -1)
        # PE-NET's own classifier applies this to its prototypes too.
        self.project = nn.Sequential(nn.ReLU(), nn.Dropout(dropout), MLP(width, [width, 2 * width]))

    def compute_box_features(self, pooled: Tensor) -> Tensor:
        """[n, channels, 7, 7] -> [n, box_dim]."""
        return _apply_fc_layers(self.box_fcs, pooled)

    def embed_entities(self, features: Tensor, labels: Tensor) -> Tensor:
        """Each object as a subject and as an object: [n, 2, width]."""
        words, halves = self.words(labels), self.split_roles(features).chunk(2, dim=1)
        roles = [
            gate(embed(words), self.to_semantic(half))
            for gate, embed, half in zip(self.role_gates, self.role_words, halves)
        ]
        return torch.stack(roles, dim=1)

    def forward(self, inputs: RelationInputs) -> Tensor:
        """Objects' ``features`` are from :meth:`compute_box_features`; the context pools RoIs."""
        features, labels = (
            torch.cat([item[key] for item in inputs.objects]) for key in ('features', 'labels')
        )
        roles = self.embed_entities(features, labels).split(list(map(len, inputs.objects)))
        subjects, objects = (
            torch.cat([states[pairs[:, role], role] for states, pairs in zip(roles, inputs.pairs)])
            for role in range(2)
        )
        boxes, image_ids = inputs.gather('bboxes'), inputs.get_image_ids()[:, None]
        rois = torch.cat([image_ids, boxes[..., :2].amin(1), boxes[..., 2:].amax(1)], dim=1)
        # Batch normalization needs the whole batch in training.
        size = max(len(rois), 1) if self.training else PAIRS_PER_CHUNK
        tensors = subjects, objects, inputs.gather_normalized_boxes(), rois
        chunks = zip(*(tensor.split(size) for tensor in tensors))
        return torch.cat([self._fuse(inputs.context(rois), *chunk) for *chunk, rois in chunks])

    def _fuse(self, unions: Tensor, subjects: Tensor, objects: Tensor, boxes: Tensor) -> Tensor:
        """Union maps [n, levels * channels, 7, 7], states [n, width], boxes [n, 2, 4] in 0..1."""
        fused = (subjects + objects).relu() - (subjects - objects) ** 2
        maps = self.reduce_levels(unions).relu() + self.mask_net(rasterize_boxes(boxes))
        union = self.to_semantic(self.reduce_union(_apply_fc_layers(self.union_fcs, maps)))
        return self.project(self.union_gate(fused, union))


def rasterize_boxes(boxes: Tensor) -> Tensor:
    """Boxes [..., 4] in 0..1 -> [..., 27, 27], 1 on the grid cells that a box intersects."""
    cells = torch.arange(MASK_SIZE, device=boxes.device)
    starts, ends = (boxes[..., None] * MASK_SIZE).chunk(2, dim=-2)
    columns, rows = ((cells >= starts.floor()) & (cells <= ends.ceil())).unbind(-2)
    return (rows[..., None] & columns[..., None, :]).float()


def assign_labels_greedily(scores: Tensor, class_boxes: Tensor, iou: float = 0.5) -> Tensor:
    """Label boxes in score order. Two boxes with an IoU of at least ``iou`` get different labels.

    Args:
        scores: [n, C].
        class_boxes: [n, C, 4], each box as regressed for each class.
    """
    # On a GPU, every step of this loop would synchronize.
    device, class_boxes = scores.device, class_boxes.cpu()
    scores, labels = scores.cpu().clone(), torch.zeros(len(scores), dtype=torch.long)
    for _ in range(len(scores)):
        index, label = divmod(int(scores.argmax()), scores.shape[1])
        labels[index] = label
        is_overlapping = box_iou(class_boxes[index, label, None], class_boxes[:, label])[0] >= iou
        scores[is_overlapping & (scores[:, label] > 0), label] = 0
        scores[index] = -1
    return labels.to(device)
