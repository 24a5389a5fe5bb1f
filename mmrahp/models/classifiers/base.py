"""The interface between a scene-graph model and its predicate classifier."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from mmrahp.encoders.base import EncoderModule
from mmrahp.encoders.region_cache import encode_cached_regions
from mmrahp.models.relation_heads import RelationInputs
from mmrahp.models.task_modules.ranking import get_pair_indices
from mmrahp.models.vocabulary import CompiledVocabulary, MemoizingModule
from mmrahp.registry import LOSSES
from mmrahp.structures.vocabulary import Vocabulary, normalize_name
from mmrahp.utils.errors import InputError

#: The logit of a predicate that cannot be predicted; finite in float16.
DISABLED_LOGIT = -1e4
#: The initial bias of a sigmoid classifier: a probability of 1%.
INITIAL_BIAS = -4.6


@dataclass
class PairBatch:
    """n ordered pairs, from one image or several.

    Attributes:
        features: The relation head's output H [n, in_channels].
        labels: The subject's and the object's class [n, 2].
        boxes: The subject's and the object's box [n, 2, 4], in pixels of ``images``.
        images: RGB uint8 [3, H, W] each, for classifiers that encode regions.
        image_ids: The index [n] of each pair's image.
        union: The encoder's feature U [n, d] of the union box. The classifier fills it in on
            first use.
        reverse: The index [n] of each pair with its subject and object swapped, if there is one.
        vocabulary: The names to score; the classifier's training vocabulary if None.
        context: The detector's image-level features.
    """

    features: Tensor
    labels: Tensor | None = None
    boxes: Tensor | None = None
    images: Sequence[Tensor] = ()
    image_ids: Tensor | None = None
    union: Tensor | None = None
    reverse: Tensor | None = None
    vocabulary: CompiledVocabulary | None = None
    context: Any = None

    @classmethod
    def from_inputs(
        cls, features: Tensor, images: Sequence[Tensor], inputs: RelationInputs
    ) -> Self:
        pairs, count = inputs.pairs[0], inputs.objects[0].labels.shape[0]
        reverse = None
        if len(inputs.pairs) == 1 and pairs.shape[0] == count * (count - 1):
            rows = get_pair_indices(pairs, count).argsort()
            reverse = rows[get_pair_indices(pairs.flip(1), count)]
        return cls(
            features,
            labels=inputs.gather('labels'),
            boxes=inputs.gather('bboxes'),
            images=images,
            image_ids=inputs.get_image_ids(),
            reverse=reverse,
            vocabulary=inputs.vocabulary,
            context=inputs.context,
        )


@dataclass
class PredicateOutput:
    """``logits`` [n, columns], for :meth:`PredicateClassifier.loss` and ``probabilities``.

    ``relation`` is the unit feature R [n, d] that was scored, if the classifier has one.
    """

    logits: Tensor
    relation: Tensor | None = None


class PredicateClassifier(MemoizingModule, ABC):
    """Scores predicates for pairs. In training it knows the base predicates alone.

    A closed-set classifier returns logits for ``self.columns``, and :meth:`predict` selects the
    requested ones. An open-vocabulary one overrides :meth:`compile_vocabulary`, and returns
    logits for the predicates of ``pairs.vocabulary``.

    Args:
        vocabulary: The names that it is trained with.
        loss: A ``PredicateLoss`` config; RAHP's focal loss by default.
    """

    open_vocabulary: ClassVar[bool] = False
    #: Whether region features go through the feature cache, if it encodes any.
    cache_regions = False

    def __init__(self, vocabulary: Vocabulary, loss: dict | None = None) -> None:
        super().__init__()
        self.vocabulary = vocabulary
        self.predicate_loss = LOSSES.build(loss or dict(type='FocalLoss'))

    @property
    def columns(self) -> list[int]:
        """The ids in the training vocabulary that the logits cover, before any background."""
        return self.get_predicate_ids(self.vocabulary)

    def get_predicate_ids(self, vocabulary: Vocabulary) -> list[int]:
        """The predicates to score: the base ones in training, else all."""
        all_ids = list(range(len(vocabulary.predicates)))
        return vocabulary.base_predicate_ids if self.training else all_ids

    def compile_vocabulary(self, vocabulary: Vocabulary) -> Any:
        """Compute ``pairs.vocabulary.prompts``; for a closed set, each predicate's column or -1."""
        own = self.vocabulary
        keys = list(map(normalize_name, vocabulary.predicates))
        trained = set(map(normalize_name, own.base_predicates))
        if unknown := [i for i in vocabulary.base_predicate_ids if keys[i] not in trained]:
            raise InputError(
                'this model has a closed-set classifier, and was not trained on '
                + ', '.join(vocabulary.predicates[index] for index in unknown)
            )
        return [own.predicate_ids.get(key, -1) for key in keys]

    def get_vocabulary(self, pairs: PairBatch) -> CompiledVocabulary:
        own = self.vocabulary
        return pairs.vocabulary or CompiledVocabulary(own, prompts=self.compile_vocabulary(own))

    @abstractmethod
    def forward(self, pairs: PairBatch) -> PredicateOutput: ...

    def predict(self, pairs: PairBatch) -> PredicateOutput:
        """As ``forward`` in evaluation mode, with one column for each requested predicate."""
        output = self(pairs)
        if self.open_vocabulary:
            return output
        background = [len(self.vocabulary.predicates)] * self.predicate_loss.background
        logits = F.pad(output.logits, (0, 1), value=DISABLED_LOGIT)
        return replace(output, logits=logits[:, self.get_vocabulary(pairs).prompts + background])

    def probabilities(self, output: PredicateOutput) -> Tensor:
        """[n, all predicates]; in training, zero for the novel ones."""
        scored = self.predicate_loss.probabilities(output.logits)
        if not self.training:
            return scored
        result = scored.new_zeros(len(scored), len(self.vocabulary.predicates))
        result[:, self.columns] = scored
        return result

    def loss(
        self,
        pairs: PairBatch,
        output: PredicateOutput,
        targets: Tensor,
        normaliser: float | None = None,
    ) -> dict[str, Tensor]:
        """The classifier's losses. With no pairs they are zero, and still reach every weight.

        Args:
            targets: Predicate ids [n], with -1 for an unrelated pair; or [n, all predicates]
                in 0..1.
            normaliser: The divisor of the predicate loss, in place of the loss's default.
        """
        targets = self.to_dense_targets(targets)
        return {'loss_predicate': self.predicate_loss(output.logits, targets, normaliser)}

    def to_dense_targets(self, targets: Tensor) -> Tensor:
        """Either form of targets -> [n, columns] in 0..1."""
        if targets.ndim == 1:
            targets = F.one_hot(targets + 1, len(self.vocabulary.predicates) + 1)[:, 1:]
        return targets[:, self.columns].to(torch.float32)


class EncoderClassifier(EncoderModule, PredicateClassifier):
    """An open-vocabulary classifier on a ``VisionLanguageEncoder``."""

    open_vocabulary = True

    def encode_regions(self, image: Tensor, boxes: Tensor) -> Tensor:
        """As the encoder's method, through the feature cache if ``cache_regions`` is set."""
        if self.cache_regions:
            return encode_cached_regions(self.encoder, image, boxes)
        return self.encoder.encode_regions(image, boxes)

    def encode_region_batch(self, images: Sequence[Tensor], boxes: Sequence[Tensor]) -> Tensor:
        """:meth:`encode_regions` of each image with its boxes, concatenated."""
        if self.cache_regions:
            return torch.cat(list(map(self.encode_regions, images, boxes)))
        return self.encoder.encode_region_batch(images, boxes)
