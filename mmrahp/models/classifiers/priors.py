"""Terms that are added to a classifier's logits."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mmrahp.models.classifiers.base import PairBatch
from mmrahp.prompts.bank import canonicalize_predicate
from mmrahp.registry import MODELS
from mmrahp.structures.vocabulary import Vocabulary


class PredicatePrior(nn.Module, ABC):
    """Its constructor may take ``in_channels`` and ``vocabulary``."""

    def compile_predicates(self, predicates: Sequence[str]) -> Any:
        return None

    def update(self, targets: Tensor) -> None:
        """Observe a training batch's targets [n, base predicates]."""

    @abstractmethod
    def forward(self, pairs: PairBatch, compiled: Any) -> Tensor:
        """A term that broadcasts to [n, predicates]."""


@MODELS.register_module()
class RelatednessPrior(PredicatePrior):
    """A learned logit, shared by all predicates, for the pair being related at all."""

    def __init__(self, in_channels: int, bias: float = -1.5) -> None:
        super().__init__()
        self.linear = nn.Linear(in_channels, 1)
        nn.init.constant_(self.linear.bias, bias)

    def forward(self, pairs: PairBatch, compiled: None) -> Tensor:
        return self.linear(pairs.features).float()


@MODELS.register_module()
class RarityPrior(PredicatePrior):
    """Trades recall for mean recall at test time, without retraining.

    Args:
        bonus: A trained predicate's odds are multiplied by (1 + bonus / frequency) / (1 + bonus),
            where the most frequent predicate has the frequency 1.
    """

    counts: Tensor

    def __init__(self, vocabulary: Vocabulary, bonus: float = 0.0) -> None:
        super().__init__()
        self.bonus = bonus
        self.base_predicates = vocabulary.base_predicates
        self.register_buffer('counts', torch.zeros(len(self.base_predicates)))

    def update(self, targets: Tensor) -> None:
        self.counts += targets.sum(dim=0)

    def compile_predicates(self, predicates: Sequence[str]) -> Tensor:
        if self.training:
            return self.counts.new_zeros(())
        frequency = (self.counts + 1) / (self.counts.max() + 1)
        logits = ((1 + self.bonus / frequency) / (1 + self.bonus)).log()
        return nn.functional.pad(logits, (0, 1))[match_predicates(predicates, self.base_predicates)]

    def forward(self, pairs: PairBatch, compiled: Tensor) -> Tensor:
        return compiled


@MODELS.register_module()
class NoveltyPrior(PredicatePrior):
    """Subtracts ``penalty`` from every novel predicate's logit, which training did not lower."""

    def __init__(self, vocabulary: Vocabulary, penalty: float = 1.5) -> None:
        super().__init__()
        self.base_predicates = vocabulary.base_predicates
        self.register_buffer('penalty', torch.tensor(penalty), persistent=False)

    def compile_predicates(self, predicates: Sequence[str]) -> Tensor:
        penalty = self.get_buffer('penalty')
        if self.training:
            return penalty.new_zeros(())
        is_novel = penalty.new_tensor(match_predicates(predicates, self.base_predicates)) < 0
        return -penalty * is_novel

    def forward(self, pairs: PairBatch, compiled: Tensor) -> Tensor:
        return compiled


def match_predicates(predicates: Sequence[str], trained: Sequence[str]) -> list[int]:
    """The index in ``trained`` of each predicate, in any inflection; -1 for a novel one."""
    by_name = {name: index for index, name in enumerate(trained)}
    by_key = {canonicalize_predicate(name): index for index, name in enumerate(trained)}
    return [by_name.get(name, by_key.get(canonicalize_predicate(name), -1)) for name in predicates]
