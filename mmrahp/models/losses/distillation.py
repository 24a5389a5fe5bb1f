"""RAHP's Eq. 9."""

from torch import Tensor, nn

from mmrahp.registry import LOSSES


@LOSSES.register_module()
class DistillationLoss(nn.Module):
    """The mean absolute difference between R and the encoder's feature V, both unit [n, d]."""

    def __init__(self, loss_weight: float = 20.0) -> None:
        super().__init__()
        self.loss_weight = loss_weight

    def forward(self, relation: Tensor, teacher: Tensor) -> Tensor:
        return self.loss_weight * (relation - teacher).abs().sum() / max(relation.numel(), 1)
