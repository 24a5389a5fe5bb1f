"""Matrix products in int8, for x86 CPUs without bfloat16."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# AVX2 adds two products in 16 bits, which full 8-bit weights would overflow: 2 * 255 * 63 < 2**15.
WEIGHT_LIMIT = 63
INPUT_LIMIT = 255
ROTATION_SIZE = 32


def has_int8() -> bool:
    """Whether oneDNN's integer product is available and faster than float32's."""
    onednn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    return bool(onednn) and torch.backends.cpu.get_cpu_capability() in ('AVX2', 'AVX512')


class Int8Linear(nn.Module):
    """A linear layer for inference on the CPU, from float32 to float32.

    Each token is quantized with its own range: a few tokens of a vision transformer are far larger
    than the rest, so a shared range would leave the others few levels.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, swish: bool = False) -> None:
        super().__init__()
        self.swish = swish
        self.scales = weight.abs().amax(dim=1).clamp(min=1e-12) / WEIGHT_LIMIT
        quantized = (weight / self.scales[:, None]).round_().to(torch.int8)
        self.packed = torch.ops.onednn.qlinear_prepack(quantized, None)
        self.zero_points = torch.zeros(len(weight), dtype=torch.long)
        bias = torch.zeros(len(weight)) if bias is None else bias
        # The output terms that are multiplied by a token's minimum and by 1.
        self.offsets = torch.stack([quantized.sum(dim=1) * self.scales, bias])

    def forward(self, x: Tensor) -> Tensor:
        """[..., in] -> [..., out]."""
        rows = x.flatten(0, -2)
        minimum = rows.amin(dim=1, keepdim=True)
        step = (rows.amax(dim=1, keepdim=True) - minimum).clamp_(min=1e-12) / INPUT_LIMIT
        # The cast truncates, so half a step is added first.
        quantized = (rows - (minimum - step / 2)).div_(step).to(torch.uint8)
        out = torch.ops.onednn.qlinear_pointwise(
            quantized, 1.0, 0, self.packed, self.scales, self.zero_points, None,
            1.0, 0, torch.float32, 'none', [], '',
        )  # fmt: skip
        out.mul_(step).addmm_(F.pad(minimum, (0, 1), value=1.0), self.offsets)
        return (F.silu(out, inplace=True) if self.swish else out).unflatten(0, x.shape[:-1])


class RotatedInt8Linear(Int8Linear):
    """An :class:`Int8Linear` for inputs with outlier channels, which needs no calibration data.

    The same orthogonal Hadamard matrix rotates each group of input channels and of weight columns.
    That leaves the product unchanged and spreads an outlier over its group, as in QuaRot.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, swish: bool = False) -> None:
        rotation = torch.ones(1, 1)
        while len(rotation) < math.gcd(ROTATION_SIZE, weight.shape[1]):
            rotation = torch.kron(torch.tensor([[1, 1], [1, -1]]) / math.sqrt(2), rotation)
        super().__init__(
            (weight.reshape(-1, len(rotation)) @ rotation).view_as(weight), bias, swish
        )
        self.rotation = rotation

    def forward(self, x: Tensor) -> Tensor:
        return super().forward((x.reshape(-1, len(self.rotation)) @ self.rotation).view(x.shape))
