"""Losses on predicate logits. Each also defines how its logits become probabilities."""

from abc import ABC, abstractmethod
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import sigmoid_focal_loss

from mmrahp.registry import LOSSES

# RAHP's reference implementation sums the focal loss over a batch's pairs, but averages the
# distillation loss. This fixes their ratio at that of a PE-NET batch of a few hundred pairs. With a
# plain mean, the distillation loss would collapse R onto the image's feature.
REFERENCE_PAIR_COUNT = 400


class PredicateLoss(nn.Module, ABC):
    """If ``background`` is true, the logits have one more, last column for "no relation"."""

    background: ClassVar[bool]

    @abstractmethod
    def forward(self, logits: Tensor, targets: Tensor, normaliser: float | None = None) -> Tensor:
        """The loss summed over pairs and divided by ``normaliser``.

        Args:
            logits: [n, p], or [n, p + 1] with a background.
            targets: [n, p] in 0..1. An unrelated pair's row is zero.
        """

    @abstractmethod
    def probabilities(self, logits: Tensor) -> Tensor:
        """Logits -> [n, p]."""


@LOSSES.register_module()
class FocalLoss(PredicateLoss):
    """Sigmoid focal loss. With ``alpha=None`` and ``gamma=0`` it is binary cross-entropy.

    Args:
        over_classes: RAHP takes the mean over predicates; SGTR+ and OvSGTR differ.
    """

    background = False

    def __init__(
        self,
        alpha: float | None = 0.25,
        gamma: float = 2.0,
        over_classes: Literal['mean', 'sum'] = 'mean',
        loss_weight: float = 1.0,
    ) -> None:
        super().__init__()
        self.alpha = -1 if alpha is None else alpha
        self.gamma = gamma
        self.over_classes = over_classes
        self.loss_weight = loss_weight

    def forward(self, logits: Tensor, targets: Tensor, normaliser: float | None = None) -> Tensor:
        """By default, the mean over pairs times ``REFERENCE_PAIR_COUNT``."""
        total = sigmoid_focal_loss(logits.float(), targets, self.alpha, self.gamma, 'sum')
        class_count = logits.shape[1] if self.over_classes == 'mean' else 1
        normaliser = normaliser or max(len(logits), 1) / REFERENCE_PAIR_COUNT
        return self.loss_weight * total / (class_count * normaliser)

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.float().sigmoid()


@LOSSES.register_module()
class CrossEntropyLoss(PredicateLoss):
    """Softmax cross-entropy with a background class. A pair's predicates share its target."""

    background = True

    def __init__(self, background_weight: float = 1.0, loss_weight: float = 1.0) -> None:
        super().__init__()
        self.background_weight = background_weight
        self.loss_weight = loss_weight

    def forward(self, logits: Tensor, targets: Tensor, normaliser: float | None = None) -> Tensor:
        """By default, the weighted mean over pairs."""
        counts = targets.sum(dim=1, keepdim=True)
        unrelated = (counts == 0) * self.background_weight
        weights = torch.cat([targets / counts.clamp(min=1), unrelated], dim=1)
        total = -(weights * F.log_softmax(logits.float(), dim=1)).sum()
        return self.loss_weight * total / (normaliser or weights.sum().clamp(min=1e-6))

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.float().softmax(dim=1)[:, :-1]
