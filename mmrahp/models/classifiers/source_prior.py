"""The predicate intercepts of a model that trains on sources with different label semantics."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mmrahp.models.classifiers.base import PairBatch
from mmrahp.models.classifiers.priors import PredicatePrior, match_predicates
from mmrahp.prompts.bank import canonicalize_predicate
from mmrahp.registry import MODELS
from mmrahp.structures.vocabulary import Vocabulary

# Predicates with a lower frequency, or with none, are equally salient.
MIN_SALIENCE_FREQUENCY = 0.002
NEIGHBOR_TEMPERATURE = 0.05


@MODELS.register_module()
class SourcePrior(PredicatePrior):
    """An intercept for each training source and predicate, so that scores learn what a pair adds.

    At test time, a predicate's intercept is a weighted mean over the sources that label it.

    Args:
        sources: For each source: ``learn_intercepts``, else they stay as counted;
            ``prior_weight``, its weight in the mean; ``min_odds``, added to its odds, since
            annotators omit rare predicates most; and ``odds_scale``, which then multiplies them,
            since annotators state only a part of what is true.
    """

    counted: Tensor

    def __init__(self, vocabulary: Vocabulary, sources: Mapping[str, dict]) -> None:
        super().__init__()
        self.sources = sources
        self.base_predicates = vocabulary.base_predicates
        shape = len(sources), len(self.base_predicates)
        self.offsets = nn.Parameter(torch.zeros(shape))
        self.register_buffer('counted', torch.full(shape, math.nan))

    def count_targets(self, source: str, columns: Tensor, targets: Tensor, weights: Tensor) -> None:
        """Set the log odds from ``targets`` [n, columns] and the pairs' ``weights`` [n]."""
        positives, negatives = (weights @ (targets == value).float() + 1 for value in (1, 0))
        log_odds = (positives / negatives).log()
        self.counted[[*self.sources].index(source), columns] = log_odds.to(self.counted)

    def get_intercepts(self, source: str) -> Tensor:
        """[base predicates]; NaN for a predicate that the source does not label."""
        index = [*self.sources].index(source)
        is_learned = bool(self.sources[source].get('learn_intercepts'))
        return self.counted[index] + is_learned * self.offsets[index]

    def get_setting(self, key: str, default: float) -> Tensor:
        """Each source's value of ``key``, [sources, 1]."""
        return self.counted.new_tensor([[cfg.get(key, default)] for cfg in self.sources.values()])

    def compile_predicates(self, predicates: Sequence[str]) -> Tensor:
        """NaN marks a predicate without an intercept."""
        if self.training:
            return self.counted.new_zeros(())
        odds = torch.stack(list(map(self.get_intercepts, self.sources))).exp()
        odds = (odds + self.get_setting('min_odds', 0)) * self.get_setting('odds_scale', 1)
        weights = self.get_setting('prior_weight', 0) * ~odds.isnan()
        means = (weights * odds.log()).nansum(dim=0) / weights.sum(dim=0)
        indices = match_predicates(predicates, self.base_predicates)
        return F.pad(means, (0, 1), value=math.nan)[indices]

    def find_text_only_predicates(self, predicates: Sequence[str]) -> Tensor:
        """[P], true for a predicate that no source with a ``bce_weight`` labels."""
        is_labeled = ((self.get_setting('bce_weight', 0) > 0) & ~self.counted.isnan()).any(dim=0)
        return ~F.pad(is_labeled, (0, 1))[match_predicates(predicates, self.base_predicates)]

    def estimate_log_frequency_ratios(self, similarities: Tensor) -> Tensor:
        """Cosines [P, base predicates] -> the nearest ones' log odds in the first source, [P].

        They are relative to the mean over that source's predicates.
        """
        is_labeled = ~self.counted[0].isnan()
        log_odds = (self.counted[0, is_labeled].exp() + self.get_setting('min_odds', 0)[0]).log()
        weights = (similarities[:, is_labeled] / NEIGHBOR_TEMPERATURE).softmax(dim=1)
        return weights @ (log_odds - log_odds.mean())

    def compute_salience(self, predicate: str) -> float:
        """The square root of the predicate's information content in the first source."""
        frequency = self._frequencies.get(canonicalize_predicate(predicate), 0)
        return math.sqrt(-math.log(min(max(frequency, MIN_SALIENCE_FREQUENCY), 0.5)))

    @cached_property
    def _frequencies(self) -> dict[str, float]:
        frequencies = F.normalize(self.counted[0].sigmoid().nan_to_num(), p=1, dim=0)
        return dict(zip(map(canonicalize_predicate, self.base_predicates), frequencies.tolist()))

    def forward(self, pairs: PairBatch, compiled: Tensor) -> Tensor:
        return compiled
