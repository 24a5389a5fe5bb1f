"""RECODE (Li et al., NeurIPS 2023), the training-free baseline of the paper's Table 8."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from PIL import Image, ImageDraw
from torch import Tensor
from torch.nn import functional as F
from torchvision.transforms.functional import pil_to_tensor

from mmrahp.encoders.base import VisionLanguageEncoder, build_encoder
from mmrahp.models.classifiers.base import EncoderClassifier, PairBatch, PredicateOutput
from mmrahp.prompts.super_entities import DATA_DIR, assign_super_entities, read_super_entity_map
from mmrahp.prompts.templates import stem_predicate
from mmrahp.registry import CLASSIFIERS
from mmrahp.structures.vocabulary import Vocabulary
from mmrahp.utils.files import read_json

SCALE = 100.0
CANVAS = 224
# How each bin of size, shape and distance is drawn: a side and a distance relative to the
# canvas, and the square root of width over height.
SIDES, STRETCHES, DISTANCES = (0.12, 0.28, 0.45), (0.5, 1.0, 2.0), (0.08, 0.25, 0.5)


def quantize_layouts(boxes: Tensor) -> Tensor:
    """Pairs of boxes [n, 2, 4] -> [n, 7], one of 1,944 layouts.

    The columns are both sizes and both shapes (0..2), the subject's side of the object in x and
    in y (-1..1), and the distance (0..2).
    """
    sizes = (boxes[..., 2:] - boxes[..., :2]).clamp(min=1e-3)
    union = (boxes[..., 2:].amax(1) - boxes[..., :2].amin(1)).clamp(min=1e-3)
    centers = (boxes[..., :2] + boxes[..., 2:]) / 2
    offset = centers[:, 0] - centers[:, 1]
    length = offset.norm(dim=1, keepdim=True)
    cosine = offset[:, :1].abs() / length.clamp(min=1e-3)
    sides = torch.where(offset < 0, -1, 1) * torch.cat([cosine > 0.2, cosine < 0.8], dim=1)

    def bucketize(values: Tensor, low: float, high: float) -> Tensor:
        return (values >= low).long() + (values >= high).long()

    return torch.cat(
        [
            bucketize(sizes.prod(dim=2) / union.prod(dim=1, keepdim=True), 0.05, 0.5),
            bucketize(sizes[..., 0] / sizes[..., 1], 1 / 4, 4),
            sides,
            bucketize(length / union.norm(dim=1, keepdim=True), 0.15, 0.35),
        ],
        dim=1,
    )


def draw_layout(layout: tuple[int, ...]) -> Image.Image:
    """A red box for the subject and a green one for the object, half transparent."""
    *boxes, dx, dy, distance = layout
    step = DISTANCES[distance] / 2 / math.hypot(dx, dy)
    image = Image.new('RGB', (CANVAS, CANVAS), 'white')
    draw = ImageDraw.Draw(image, 'RGBA')
    for role, sign, color in ((1, -1, (0, 255, 0, 128)), (0, 1, (255, 0, 0, 128))):
        side, stretch = SIDES[boxes[role]] / 2, STRETCHES[boxes[2 + role]]
        x, y = 0.5 + sign * step * dx, 0.5 + sign * step * dy
        corners = (x - side * stretch, y - side / stretch, x + side * stretch, y + side / stretch)
        draw.rectangle([CANVAS * value for value in corners], fill=color)
    return image


@cache
def _load_builtin_cues() -> dict[str, dict[str, Any]]:
    groups = read_json(DATA_DIR / 'recode_cues.json')['cues']
    return {stem_predicate(name): group for group in groups for name in group['predicates']}


def build_plausibility_mask(vocabulary: Vocabulary, encoder: VisionLanguageEncoder) -> Tensor:
    """Whether each class can be each predicate's subject and object: [2, objects, predicates]."""
    rules = read_json(DATA_DIR / 'recode_plausibility.json')['rules']
    rules_by_predicate = {
        stem_predicate(name): rule for rule in rules for name in rule['predicates']
    }
    rules = [rules_by_predicate.get(stem_predicate(name), {}) for name in vocabulary.predicates]
    super_entity_map = assign_super_entities(
        vocabulary.objects, read_super_entity_map('coarse'), encoder
    )
    super_entities = [super_entity_map[name] for name in vocabulary.objects]
    return torch.tensor(
        [
            [[name in rule.get(role, [name]) for rule in rules] for name in super_entities]
            for role in ('subject', 'object')
        ]
    )


class CuePrompts(NamedTuple):
    """A vocabulary of P predicates, as RECODE scores it.

    Attributes:
        predicates: The embeddings [P, d] of the bare names.
        encode_cues: A part and a text prefix -> the weighted mean [P, d] of the cues.
        is_plausible: The result of :func:`build_plausibility_mask`, if the filter is on.
    """

    predicates: Tensor
    encode_cues: Callable[[str, str], Tensor]
    is_plausible: Tensor | None


@CLASSIFIERS.register_module()
class RECODEClassifier(EncoderClassifier):
    """Scores the subject's crop, the object's crop and a drawing of their layout against cues.

    A predicate without builtin cues has its own name as each cue.

    Args:
        plausibility_filter: Set the logit of a predicate to 0 where the subject's or the object's
            class cannot fill that role, as RECODE's test script does.
    """

    def __init__(
        self,
        in_channels: int,
        vocabulary: Vocabulary,
        plausibility_filter: bool = True,
        encoder: dict | None = None,
    ) -> None:
        super().__init__(vocabulary, dict(type='CrossEntropyLoss'))
        self.plausibility_filter = plausibility_filter
        self.encoder = build_encoder(encoder)

    def compile_vocabulary(self, vocabulary: Vocabulary) -> CuePrompts:
        cues = [
            _load_builtin_cues().get(stem_predicate(name))
            or dict(subject=[name], object=[name], spatial=[name], weights=[1, 1, 1])
            for name in vocabulary.predicates
        ]
        weights = torch.tensor([item['weights'] for item in cues], dtype=torch.float32)
        part_weights = dict(
            zip(('subject', 'object', 'spatial'), F.normalize(weights, p=1, dim=1).T)
        )

        # Encoded on first use, since most images need the cues of few object classes.
        @cache
        def encode_cues(part: str, prefix: str) -> Tensor:
            lists = [item[part] for item in cues]
            features = self.encoder.encode_text([prefix + cue for texts in lists for cue in texts])
            means = torch.stack([rows.mean(0) for rows in features.split(list(map(len, lists)))])
            return means * part_weights[part][:, None]

        mask = (
            build_plausibility_mask(vocabulary, self.encoder) if self.plausibility_filter else None
        )
        return CuePrompts(self.encoder.encode_text(vocabulary.predicates), encode_cues, mask)

    def _encode_layouts(self, boxes: Tensor) -> Tensor:
        """The encoder's features [n, d] of the pairs' drawings."""
        layouts, inverse = quantize_layouts(boxes).unique(dim=0, return_inverse=True)
        full_box = torch.tensor([[0, 0, CANVAS, CANVAS]])
        drawings = (pil_to_tensor(draw_layout(tuple(layout))) for layout in layouts.tolist())
        return torch.cat([self.encode_regions(image, full_box).cpu() for image in drawings])[
            inverse
        ]

    def forward(self, pairs: PairBatch) -> PredicateOutput:
        if pairs.boxes is None or pairs.labels is None or len(pairs.images) != 1:
            raise ValueError('RECODE needs one image, pairs.boxes and pairs.labels')
        vocabulary = self.get_vocabulary(pairs)
        predicates, encode_cues, is_plausible = vocabulary.prompts
        boxes, labels = pairs.boxes.cpu(), pairs.labels.cpu()
        scores = torch.zeros(len(boxes), len(predicates))
        if len(boxes):
            crops = self.encode_regions(pairs.images[0], boxes.flatten(0, 1)).cpu()
            crops = crops.unflatten(0, (-1, 2))
            scores = crops.sum(dim=1) @ predicates.T
            scores += 2 * 0.6 * self._encode_layouts(boxes) @ encode_cues('spatial', '').T
            for role, part in enumerate(('subject', 'object')):
                for label in labels[:, role].unique().tolist():
                    mask = labels[:, role] == label
                    cues = encode_cues(part, f'{vocabulary.names.objects[label]} ')
                    scores[mask] += 2 * crops[mask, role] @ cues.T
        if is_plausible is not None:
            scores *= is_plausible[0, labels[:, 0]] & is_plausible[1, labels[:, 1]]
        # There is no background.
        logits = F.pad(SCALE * scores, (0, 1), value=-math.inf)
        return PredicateOutput(logits.to(pairs.boxes.device))
