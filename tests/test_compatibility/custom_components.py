"""A user's module, written as release 0.1.0's docs/components.md describes. Do not update it."""

from torch import nn

from mmrahp.models.classifiers import PredicateClassifier, PredicateOutput
from mmrahp.models.losses import FocalLoss
from mmrahp.registry import CLASSIFIERS, LOSSES


@LOSSES.register_module()
class SmoothedFocalLoss(FocalLoss):
    def forward(self, logits, targets, normaliser=None):
        return super().forward(logits, 0.9 * targets, normaliser)


@CLASSIFIERS.register_module()
class UserLinearClassifier(PredicateClassifier):
    def __init__(self, in_channels, vocabulary):
        super().__init__(vocabulary)
        self.linear = nn.Linear(in_channels, len(vocabulary.predicates))

    def forward(self, pairs):
        return PredicateOutput(self.linear(pairs.features)[:, self.columns])
