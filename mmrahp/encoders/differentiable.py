"""A frozen linear layer for prompt tuning."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from mmrahp.encoders.precision import FrozenLinear


class DifferentiableLinear(FrozenLinear):
    """A frozen linear layer that propagates gradients to its input, without saving that input."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, swish: bool = False
    ) -> None:
        super().__init__(weight, bias, dtype)
        self.swish = swish  # Not fused, because its gradient needs the pre-activation.

    @cached_property
    def transpose(self) -> FrozenLinear:
        return FrozenLinear(self.weight.to_dense().T.contiguous(), None, self.dtype)

    def forward(self, x: Tensor) -> Tensor:
        x = _LinearFunction.apply(x.to(self.dtype), self)
        return F.silu(x) if self.swish else x


class _LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, layer: DifferentiableLinear) -> Tensor:
        ctx.layer = layer
        return FrozenLinear.forward(layer, inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return ctx.layer.transpose(gradients[0]), None
