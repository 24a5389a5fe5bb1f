"""Classifiers that compare a pair's feature with text embeddings."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import MLP

from mmrahp.encoders.base import build_encoder
from mmrahp.models.classifiers.base import (
    INITIAL_BIAS,
    EncoderClassifier,
    PairBatch,
    PredicateOutput,
)
from mmrahp.registry import CLASSIFIERS, LOSSES
from mmrahp.structures.vocabulary import Vocabulary
from mmrahp.utils.errors import InputError

FIXED_TEMPLATE = 'A photo of something {} something'


class PromptClassifier(EncoderClassifier):
    """Projects H to R, scores R against prompts, and distills the encoder's features into R.

    Args:
        in_channels: The width of H.
        projection: The widths of the MLP's layers; by default, three of the encoder's width.
            With ``()``, R is H itself and nothing is trained.
        temperature: Cosines are divided by it.
        distillation: A loss config, with ``target`` saying what V is: the encoder's feature of
            the whole ``'image'`` or of the ``'union'`` box. None disables it.
        encoder: A ``VisionLanguageEncoder`` config; the model's by default.
    """

    def __init__(
        self,
        in_channels: int,
        vocabulary: Vocabulary,
        projection: Sequence[int] | None = None,
        temperature: float = 0.07,
        loss: dict | None = None,
        distillation: dict | None = None,
        encoder: dict | None = None,
    ) -> None:
        super().__init__(vocabulary, loss)
        self.encoder = build_encoder(encoder)
        self.temperature = temperature
        widths = [self.encoder.embed_dim] * 3 if projection is None else list(projection)
        self.relation_dim = widths[-1] if widths else self.encoder.embed_dim
        self.projection = MLP(in_channels, widths) if widths else nn.Identity()
        # Cosines alone cannot express "no relation", so a softmax gets a learned background
        # logit, and a sigmoid a learned bias.
        self.background = self.bias = None
        if widths and self.predicate_loss.background:
            self.background = nn.Linear(self.relation_dim, 1)
        elif widths:
            self.bias = nn.Parameter(torch.tensor(INITIAL_BIAS))
        cfg = dict(distillation or {})
        self.teacher: Literal['image', 'union'] = cfg.pop('target', 'image')
        if self.teacher not in ('image', 'union'):
            raise InputError(f"distillation.target is 'image' or 'union', not {self.teacher!r}")
        self.distillation = LOSSES.build(cfg) if distillation else None

    def validate_relation_dim(self) -> None:
        """Raise unless R lies in the encoder's space."""
        if self.relation_dim != self.encoder.embed_dim:
            raise InputError(
                f"projection ends in {self.relation_dim}, and must end in the encoder's "
                f'embed_dim, {self.encoder.embed_dim}'
            )

    def get_predicates(self, vocabulary: Vocabulary) -> tuple[str, ...]:
        return tuple(vocabulary.predicates[i] for i in self.get_predicate_ids(vocabulary))

    @abstractmethod
    def compile_vocabulary(self, vocabulary: Vocabulary) -> Any:
        """Encode the ``prompts`` of ``get_predicates(vocabulary)``."""

    @abstractmethod
    def compute_similarities(self, relation: Tensor, prompts: Any, pairs: PairBatch) -> Tensor:
        """Unit R [n, d] -> the scores S [n, predicates]."""

    def project(self, pairs: PairBatch) -> Tensor:
        """H -> R [n, d]."""
        return F.normalize(self.projection(pairs.features).float(), dim=-1)

    def forward(self, pairs: PairBatch) -> PredicateOutput:
        relation = self.project(pairs)
        logits = self.compute_logits(relation, self.get_vocabulary(pairs).prompts, pairs)
        return PredicateOutput(logits, relation)

    def compute_logits(self, relation: Tensor, prompts: Any, pairs: PairBatch) -> Tensor:
        # The cosines of competing prompts differ by less than bfloat16 can represent.
        with torch.autocast(relation.device.type, enabled=False):
            scores = self.compute_similarities(relation, prompts, pairs)
            if self.background is not None:
                scores = torch.cat([scores, self.background(relation)], dim=1)
            elif self.predicate_loss.background:
                scores = F.pad(scores, (0, 1), value=-torch.inf)
        logits = scores / self.temperature
        return logits if self.bias is None else logits + self.bias

    def loss(
        self,
        pairs: PairBatch,
        output: PredicateOutput,
        targets: Tensor,
        normaliser: float | None = None,
    ) -> dict[str, Tensor]:
        losses = super().loss(pairs, output, targets, normaliser)
        if self.distillation is not None:
            encode = self.get_union_features if self.teacher == 'union' else self._encode_images
            losses['loss_distillation'] = self.distillation(output.relation, encode(pairs))
        return losses

    def get_union_features(self, pairs: PairBatch) -> Tensor:
        """U [n, d] (Eq. 2), computed once. Both directions of a pair share one region."""
        if pairs.union is None:
            if pairs.boxes is None or pairs.image_ids is None:
                raise ValueError('union features need pairs.boxes, images and image_ids')
            boxes = torch.cat([pairs.boxes[..., :2].amin(1), pairs.boxes[..., 2:].amax(1)], dim=1)
            image_ids, order = pairs.image_ids.cpu().sort(stable=True)
            counts = image_ids.bincount(minlength=len(pairs.images)).tolist()
            features = self.encode_region_batch(pairs.images, boxes.cpu()[order].split(counts))
            inverse = order.argsort().to(features.device, non_blocking=True)
            pairs.union = features[inverse].to(boxes.device)
        return pairs.union

    def _encode_images(self, pairs: PairBatch) -> Tensor:
        boxes = [torch.tensor([[0, 0, image.shape[2], image.shape[1]]]) for image in pairs.images]
        features = self.encode_region_batch(pairs.images, boxes)
        return features.to(pairs.features.device)[pairs.image_ids]


@CLASSIFIERS.register_module()
class FixedPromptClassifier(PromptClassifier):
    """One prompt for each predicate: the paper's "+p" baseline (Eq. 1).

    It takes ``template`` and the arguments of :class:`PromptClassifier`.
    """

    def __init__(self, template: str = FIXED_TEMPLATE, **base: Any) -> None:
        super().__init__(**base)
        self.validate_relation_dim()
        self.template = template

    def compile_vocabulary(self, vocabulary: Vocabulary) -> Tensor:
        texts = tuple(map(self.template.format, self.get_predicates(vocabulary)))
        return self.memoize(texts, lambda: self.encoder.encode_text(texts).to(self.encoder.device))

    def compute_similarities(self, relation: Tensor, prompts: Tensor, pairs: PairBatch) -> Tensor:
        return relation @ prompts.T
