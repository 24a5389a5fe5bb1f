"""The frozen transformer block of CLIP, OWL-ViT and SigLIP 2."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from mmrahp.encoders.differentiable import DifferentiableLinear
from mmrahp.encoders.int8 import RotatedInt8Linear
from mmrahp.encoders.precision import frozen_linear, matmul

# QuickGELU is x * sigmoid(1.702 x). With the gain folded into the weights it equals SiLU.
QUICK_GELU_GAIN = 1.702
ALL_TOKENS = slice(None)

Activation = Literal['quick_gelu', 'gelu', 'tanh_gelu']
Affine = tuple[Tensor, Tensor]
"""A layer's weight and bias."""


class BlockWeights(NamedTuple):
    norm1: Affine
    qkv: Affine
    out: Affine
    norm2: Affine
    up: Affine
    down: Affine

    @classmethod
    def from_open_clip(cls, get_tensor: Callable[[str], Tensor], prefix: str = '') -> Self:
        """Read the block whose keys in an open_clip state dict start with ``prefix``."""
        layers = ('ln_1.', 'attn.in_proj_', 'attn.out_proj.', 'ln_2.', 'mlp.c_fc.', 'mlp.c_proj.')
        return cls._make(
            (get_tensor(f'{prefix}{layer}weight'), get_tensor(f'{prefix}{layer}bias'))
            for layer in layers
        )


def layer_norm(x: Tensor, affine: Affine, eps: float = 1e-5) -> Tensor:
    return F.layer_norm(x, affine[0].shape, *affine, eps)


def select_tokens(values: Tensor, index: slice | Tensor) -> Tensor:
    """[b, n, ...] -> [b, q, ...]: a slice of each sequence, or one position [b] of each."""
    if isinstance(index, slice):
        return values[:, index]
    return values[torch.arange(len(values), device=values.device), index][:, None]


class FrozenBlock:
    """A pre-norm block whose matrix products run in ``dtype``. The residual stream is float32.

    Args:
        eps: The epsilon of the layer norms.
        differentiable: Propagate gradients to the input and the mask, for prompt tuning.
        rotate_int8: Use :class:`RotatedInt8Linear` if ``dtype`` is int8.
    """

    def __init__(
        self,
        weights: BlockWeights,
        num_heads: int,
        dtype: torch.dtype = torch.float32,
        activation: Activation = 'quick_gelu',
        eps: float = 1e-5,
        differentiable: bool = False,
        rotate_int8: bool = False,
    ) -> None:
        self.num_heads, self.eps = num_heads, eps
        self.norm1, self.norm2 = weights.norm1, weights.norm2
        weight, bias = weights.qkv
        self.width = width = weight.shape[1]
        self.score_scale = (width // num_heads) ** -0.5
        build_linear: Callable[..., Any] = partial(frozen_linear, dtype=dtype)
        if differentiable:
            build_linear = partial(DifferentiableLinear, dtype=dtype)
        elif rotate_int8 and dtype == torch.int8:
            build_linear = RotatedInt8Linear
        # Prompt tuning discards many outputs, and a separate layer skips their queries.
        self.query = build_linear(weight[:width], bias[:width]) if differentiable else None
        start = width if differentiable else 0
        self.projection = build_linear(weight[start:], bias[start:])
        self.out = build_linear(*weights.out)

        up, down = weights.up, weights.down
        if activation == 'quick_gelu':
            up = up[0] * QUICK_GELU_GAIN, up[1] * QUICK_GELU_GAIN
            down = down[0] / QUICK_GELU_GAIN, down[1]
        self.up = build_linear(*up, swish=activation == 'quick_gelu')
        self.down = build_linear(*down)
        self.gelu_approximation = {'gelu': 'none', 'tanh_gelu': 'tanh'}.get(activation)

    def __call__(
        self, x: Tensor, mask: Tensor | None = None, index: slice | Tensor = ALL_TOKENS
    ) -> Tensor:
        """Tokens [b, n, width] -> outputs [b, q, width].

        Args:
            mask: Added to the scaled attention logits of every head, [b or 1, n, n].
            index: The q tokens to output; see :func:`select_tokens`. All n are keys and values.
        """
        return self.compute_outputs(select_tokens(x, index), self.attend_tokens(x, mask, index))

    def attend_tokens(
        self, x: Tensor, mask: Tensor | None = None, index: slice | Tensor = ALL_TOKENS
    ) -> Tensor:
        """The concatenated outputs [b, q, width] of the attention heads."""
        query, key, value, mask = self._project_tokens(x, mask, index)
        if query.is_cpu and query.dtype == torch.bfloat16:
            # Torch's fused CPU kernel does not use AVX-512's bfloat16 instructions. Three heads of
            # a long sequence fit in the CPU cache; prompt tuning has short sequences.
            size = 3 if self.query is None else self.num_heads
            groups = zip(query.split(size, 1), key.split(size, 1), value.split(size, 1))
            outputs = [
                matmul(self._compute_weights(q, k.contiguous(), mask), v.contiguous())
                for q, k, v in groups
            ]
            return torch.cat([output.transpose(1, 2) for output in outputs], dim=2).flatten(2)
        return F.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2).flatten(2)

    def compute_outputs(self, x: Tensor, attended: Tensor) -> Tensor:
        """The layers after :meth:`attend_tokens`, which act on each token [..., width] alone."""
        x = x + self.out(attended)
        hidden = self.up(layer_norm(x, self.norm2, self.eps))
        if self.gelu_approximation:
            hidden = F.gelu(hidden, approximate=self.gelu_approximation)
        return x + self.down(hidden)

    def compute_attention(self, x: Tensor, mask: Tensor | None, index: slice | Tensor) -> Tensor:
        """The attention weights [b, heads, q, n] of a call with these arguments."""
        query, key, _, mask = self._project_tokens(x, mask, index)
        return self._compute_weights(query, key, mask)

    def _project_tokens(
        self, x: Tensor, mask: Tensor | None, index: slice | Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        x = layer_norm(x, self.norm1, self.eps)
        if self.query is None:
            query, key, value = self.projection(x).split(self.width, dim=-1)
            query = select_tokens(query, index)
        else:
            x = x.to(self.query.dtype)
            query = self.query(select_tokens(x, index))
            key, value = self.projection(x).split(self.width, dim=-1)
        query, key, value = (
            part.unflatten(2, (self.num_heads, -1)).transpose(1, 2) for part in (query, key, value)
        )
        if mask is not None:
            mask = select_tokens(mask, index)[:, None].to(query.dtype)
        return query, key, value, mask

    def _compute_weights(self, query: Tensor, key: Tensor, mask: Tensor | None) -> Tensor:
        logits = matmul(query * self.score_scale, key.mT)
        return (logits if mask is None else logits + mask).softmax(dim=-1)
