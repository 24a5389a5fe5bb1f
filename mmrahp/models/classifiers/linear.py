"""The closed-set linear classifier."""

from torch import Tensor, nn

from mmrahp.models.classifiers.base import (
    DISABLED_LOGIT,
    INITIAL_BIAS,
    PairBatch,
    PredicateClassifier,
    PredicateOutput,
)
from mmrahp.registry import CLASSIFIERS
from mmrahp.structures.vocabulary import Vocabulary


@CLASSIFIERS.register_module()
class LinearClassifier(PredicateClassifier):
    """One weight vector for each base predicate. A novel predicate has the probability 0."""

    def __init__(self, in_channels: int, vocabulary: Vocabulary, loss: dict | None = None) -> None:
        super().__init__(vocabulary, loss or dict(type='CrossEntropyLoss'))
        self.base_count = len(vocabulary.base_predicate_ids)
        self.linear = nn.Linear(in_channels, self.base_count + self.predicate_loss.background)
        if not self.predicate_loss.background:
            nn.init.constant_(self.linear.bias, INITIAL_BIAS)

    def compute_base_logits(self, pairs: PairBatch) -> Tensor:
        """The logits [n, base predicates], then any background."""
        return self.linear(pairs.features)

    def forward(self, pairs: PairBatch) -> PredicateOutput:
        logits = nn.functional.pad(self.compute_base_logits(pairs), (0, 1), value=DISABLED_LOGIT)
        base_ids = {index: i for i, index in enumerate(self.vocabulary.base_predicate_ids)}
        columns = [base_ids.get(index, -1) for index in self.columns]
        background = [self.base_count] * self.predicate_loss.background
        return PredicateOutput(logits[:, columns + background])
