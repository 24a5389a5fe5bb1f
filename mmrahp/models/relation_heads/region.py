"""A relation head over names, geometry and regions pooled from one pass of the encoder."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mmrahp.encoders.base import EncoderModule, build_encoder
from mmrahp.models.relation_heads import geometry
from mmrahp.models.relation_heads.base import RelationHead, RelationInputs
from mmrahp.models.whitening import Whitening
from mmrahp.prompts.neighbors import encode_names
from mmrahp.registry import RELATION_HEADS
from mmrahp.structures.vocabulary import Vocabulary, normalize_name
from mmrahp.utils.errors import InputError

# The contact region of two boxes extends by this fraction of the image on each side.
CONTACT_MARGIN = 0.05
NEIGHBOR_TEMPERATURE = 0.05
SAME_NAME_COSINE = 0.999
# Three pairs of regions, with two kinds of feature.
COSINE_COUNT = 6
GEOMETRY_DIM = 2 * geometry.BOX_FEATURE_DIM + geometry.PAIR_FEATURE_DIM


@RELATION_HEADS.register_module()
class RegionHead(EncoderModule, RelationHead):
    """It reads no detector features, so any boxes will do.

    Args:
        encoder: An encoder with ``extract_tokens``, ``pool_regions`` and ``average_tokens``.
        input_dim: The width to which each name embedding and region feature is reduced.
        name_noise, region_noise: The standard deviations of the noise that training adds to them.
        region_gain: Scales the regions' contribution, and so its learning rate.
        neighbor_weight: Interpolates an untrained name toward its nearest trained ones.
    """

    encoder: Any
    trained_names: Tensor

    def __init__(
        self,
        vocabulary: Vocabulary,
        encoder: dict | None = None,
        width: int = 192,
        depth: int = 2,
        input_dim: int = 128,
        dropout: float = 0.2,
        name_noise: float = 0.2,
        region_noise: float = 1.3,
        region_gain: float = 0.22,
        neighbor_weight: float = 0.5,
    ) -> None:
        super().__init__()
        self.encoder = build_encoder(encoder)
        if not hasattr(self.encoder, 'extract_tokens'):
            raise InputError(
                f'RegionHead needs an encoder with patch tokens, such as SigLIP2, '
                f'not {self.encoder.cfg["type"]}'
            )
        self.out_dim = width
        self.name_noise, self.region_noise, self.region_gain = name_noise, region_noise, region_gain
        self.name_whitening, self.pooled_whitening, self.token_whitening = (
            Whitening(self.encoder.embed_dim, input_dim) for _ in range(3)
        )
        self.neighbor_weight = neighbor_weight
        shape = len(vocabulary.objects), input_dim
        self.register_buffer('trained_names', torch.zeros(shape, dtype=torch.float16))
        self.name_layer = nn.Linear(2 * input_dim, width, bias=False)
        self.region_layer = nn.Linear(6 * input_dim, width)
        self.geometry_mlp = nn.Sequential(
            nn.Linear(GEOMETRY_DIM + COSINE_COUNT, width), nn.GELU(), nn.Linear(width, width)
        )
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(width),
                nn.Linear(width, width),
                nn.GELU(),
                nn.Dropout(dropout),
                nn.Linear(width, width),
            )
            for _ in range(depth)
        )
        self.output_norm = nn.LayerNorm(width)

    def encode_names(self, names: Sequence[str]) -> Tensor:
        return encode_names(list(map(normalize_name, names)), self.encoder).to(self.encoder.device)

    def fit_statistics(self, names: Sequence[str], regions: Tensor) -> None:
        """Fit to the trained names, and to a sample [r, 2, d] of :meth:`pool_regions`."""
        embeddings = self.encode_names(names)
        self.name_whitening.fit(embeddings)
        self.trained_names.copy_(self.name_whitening(embeddings))
        self.pooled_whitening.fit(regions[:, 0])
        self.token_whitening.fit(regions[:, 1])

    def compile_vocabulary(self, vocabulary: Vocabulary) -> Tensor:
        names = self.name_whitening(self.encode_names(vocabulary.objects))
        trained = self.trained_names.float()
        cosines = F.normalize(names, dim=1) @ F.normalize(trained, dim=1).T
        neighbors = (cosines / NEIGHBOR_TEMPERATURE).softmax(dim=1) @ trained
        is_untrained = cosines.amax(dim=1, keepdim=True) < SAME_NAME_COSINE
        return names.lerp(neighbors, self.neighbor_weight * is_untrained)

    def pool_regions(self, tokens: Tensor, boxes: Tensor, pairs: Tensor) -> Tensor:
        """Features [m + n, 2, d] of ``boxes`` [m, 4] in 0..1, then of ``pairs`` [n, 2].

        The first is attention-pooled over the box or the union. The second is the mean token of
        the box, or of the contact region: the pair's intersection, or the gap between them.
        """
        first, second = boxes[pairs[:, 0]], boxes[pairs[:, 1]]
        low, high = first.minimum(second), first.maximum(second)
        unions = torch.cat([low[:, :2], high[:, 2:]], dim=1)
        starts, ends = high[:, :2].minimum(low[:, 2:]), high[:, :2].maximum(low[:, 2:])
        contacts = torch.cat([starts - CONTACT_MARGIN, ends + CONTACT_MARGIN], dim=1).clamp(0, 1)
        pooled = self.encoder.pool_regions(tokens, torch.cat([boxes, unions]))
        return torch.stack(
            [pooled, self.encoder.average_tokens(tokens, torch.cat([boxes, contacts]))], 1
        )

    def reduce_regions(self, regions: Tensor) -> tuple[Tensor, Tensor]:
        """Features [r, 2, d] -> the reduced [r, 2 * input_dim], and centered unit U [r, d]."""
        pooled, tokens = regions.unbind(1)
        reduced = torch.cat([self.pooled_whitening(pooled), self.token_whitening(tokens)], dim=1)
        return reduced, F.normalize(pooled.float() - self.pooled_whitening.mean, dim=1)

    def forward(self, inputs: RelationInputs) -> Tensor:
        """``inputs.context`` is each pair's reduced subject, object and union, [n, 3, c]."""
        names = inputs.vocabulary.embeddings[inputs.gather('labels')]
        return self.encode_pairs(names, inputs.gather_normalized_boxes(), inputs.context)

    def encode_pairs(
        self, names: Tensor, boxes: Tensor | None, regions: Tensor | None, has_pixels: Any = 1
    ) -> Tensor:
        """Reduced names [n, 2, c], boxes [n, 2, 4] in 0..1 and regions [n, 3, 2c] -> H [n, width].

        Args:
            boxes, regions: Both are None for text triplets.
            has_pixels: [n, 1], false where a pair's ``regions`` are to be ignored.
        """
        states = self.name_layer(self._add_noise(names, self.name_noise).flatten(1))
        if boxes is not None and regions is not None:
            subjects, objects = boxes.unbind(1)
            # The training images are squashed, so the aspect ratio is not an input.
            aspects = torch.zeros_like(subjects[:, 0])
            layout = [geometry.encode_boxes(part, aspects) for part in (subjects, objects)]
            layout.append(geometry.encode_box_pairs(subjects, objects))
            layout.append(has_pixels * _compare_regions(regions))
            states = states + self.geometry_mlp(torch.cat(layout, dim=1))
            regions = self._add_noise(regions, self.region_noise).flatten(1)
            states = states + self.region_gain * has_pixels * self.region_layer(regions)
        for block in self.blocks:
            states = states + block(states)
        return self.output_norm(states)

    def _add_noise(self, values: Tensor, scale: float) -> Tensor:
        return values + scale * torch.randn_like(values) if self.training else values


def _compare_regions(regions: Tensor) -> Tensor:
    """[n, 3, 2c] -> the scaled cosines [n, 6] among the subject, the object and their contact.

    The contact region resembles the box that occludes the other.
    """
    cosines = []
    for part in regions.chunk(2, dim=2):
        unit = F.normalize(part, dim=2)
        cosines.append((unit * unit[:, [1, 2, 0]]).sum(dim=2))
    return 3 * torch.cat(cosines, dim=1)
