"""Choosing the device, the precision and the fastest native matrix product."""

import os

import torch
from torch import Tensor, nn

from mmrahp.encoders.int8 import Int8Linear, has_int8
from mmrahp.utils.errors import InputError

DTYPES = {name: getattr(torch, name) for name in ('float32', 'bfloat16', 'float16', 'int8')}


def get_default_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device('cuda', int(os.environ.get('LOCAL_RANK', 0)))
    return torch.device('cpu')


def has_native_bfloat16() -> bool:
    """Whether this CPU multiplies in bfloat16; emulating it is hundreds of times slower."""
    features = torch.cpu.get_capabilities()
    has_instructions = any(features.get(name) for name in ('avx512_bf16', 'amx_bf16', 'bf16'))
    # The second test respects ONEDNN_MAX_CPU_ISA.
    return has_instructions and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def resolve_precision(precision: str) -> str:
    """Replace ``'auto'`` with ``$MMRAHP_PRECISION`` if that is set."""
    return os.environ.get('MMRAHP_PRECISION', 'auto') if precision == 'auto' else precision


def get_detector_dtype(device: torch.device | str, precision: str = 'auto') -> torch.dtype:
    """The dtype of the matrix products in OWL-ViT's and SigLIP 2's image towers.

    ``'auto'`` takes ``$MMRAHP_PRECISION`` if it is set, else the fastest native dtype.
    """
    device_type = torch.device(device).type
    precision = resolve_precision(precision)
    if precision == 'int8' and (device_type != 'cpu' or not has_int8()):
        raise InputError(f"precision 'int8' needs an x86 CPU with AVX2 (device is {device_type!r})")
    if precision in DTYPES:
        return DTYPES[precision]
    if precision != 'auto':
        raise InputError(f'precision {precision!r} is not one of auto, {", ".join(DTYPES)}')
    if device_type == 'cuda':
        return torch.bfloat16 if torch.cuda.is_bf16_supported(False) else torch.float16
    if device_type != 'cpu':
        return torch.float32
    if has_native_bfloat16():
        return torch.bfloat16
    return torch.int8 if has_int8() else torch.float32


def get_compute_dtype(device: torch.device | str, precision: str = 'auto') -> torch.dtype:
    """The dtype for all other networks: :func:`get_detector_dtype`, with float32 for int8."""
    dtype = get_detector_dtype(device, precision)
    return dtype if dtype.is_floating_point else torch.float32


def autocast(device: torch.device | str, precision: str = 'auto') -> torch.autocast:
    """Mixed precision in :func:`get_compute_dtype`; disabled if that is float32."""
    dtype = get_compute_dtype(device, precision)
    mixed = dtype != torch.float32
    return torch.autocast(torch.device(device).type, dtype if mixed else None, enabled=mixed)


def kernel_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """The dtype of the kernel for a product in ``dtype``. On a CPU, only native bfloat16 is kept.

    Float32 emulates the others. 16-bit hardware also accumulates in float32, so rounding the
    operands and the result to ``dtype`` gives an equivalent error.
    """
    if device.type == 'cuda' or (dtype == torch.bfloat16 and has_native_bfloat16()):
        return dtype
    return torch.float32


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """``left @ right``, through :func:`kernel_dtype`."""
    kernel = kernel_dtype(left.device, left.dtype)
    return (left.to(kernel) @ right.to(kernel)).to(left.dtype)


class FrozenLinear(nn.Module):
    """A linear layer for inference only, in one dtype, without gradients.

    On the CPU its weight is pre-packed for oneDNN, which on AMD CPUs multiplies
    float32 twice as fast as torch's default, and the activation is fused.
    """

    weight: Tensor
    bias: Tensor | None

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        dtype: torch.dtype = torch.float32,
        swish: bool = False,
    ) -> None:
        super().__init__()
        self.dtype, self.kernel = dtype, kernel_dtype(weight.device, dtype)
        self.activation = 'swish' if swish else 'none'
        has_onednn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
        self.packed = weight.is_cpu and bool(has_onednn)
        weight = self._round_values(weight)
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight) if self.packed else weight
        self.bias = None if bias is None else self._round_values(bias)

    def _round_values(self, values: Tensor) -> Tensor:
        return values.detach().to(self.dtype).to(self.kernel)

    def forward(self, x: Tensor) -> Tensor:
        """[..., in] -> [..., out], in the layer's dtype."""
        x = self._round_values(x)
        if self.packed:
            return torch.ops.mkldnn._linear_pointwise(
                x, self.weight, self.bias, self.activation, [], ''
            ).to(self.dtype)
        x = nn.functional.linear(x, self.weight, self.bias).to(self.dtype)
        return nn.functional.silu(x) if self.activation == 'swish' else x


def frozen_linear(
    weight: Tensor, bias: Tensor | None, dtype: torch.dtype, swish: bool = False
) -> FrozenLinear | Int8Linear:
    """Build the linear layer for a dtype from :func:`get_detector_dtype`."""
    if dtype == torch.int8:
        return Int8Linear(weight, bias, swish)
    return FrozenLinear(weight, bias, dtype, swish)
