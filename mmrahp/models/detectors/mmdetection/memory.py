"""Reducing the activation memory of GLIP and Grounding DINO without changing their results.

Both functions bind a ``functools.partial`` to ``forward``. That keeps the state-dict keys, and
``copy.deepcopy`` rebinds it to the copy, which the EMA model and OvSGTR's teacher rely on.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from mmdet.models.utils.vlfuse_helper import BiMultiHeadAttention
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


def enable_checkpointing(blocks: Iterable[nn.Module]) -> None:
    """Recompute each block's activations in the backward pass instead of storing them.

    MMDetection's and MMEngine's own options are reentrant. That variant fails under DDP with
    ``find_unused_parameters``, and computes no gradient for a block whose inputs are frozen.
    """
    for block in blocks:
        block.forward = partial(_run_checkpointed, block.forward)


def _run_checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # `checkpoint` restores the RNG state only of devices that it finds in positional arguments.
    return checkpoint(_call_with_copies, forward, args, kwargs, use_reentrant=False)


def _call_with_copies(forward: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
    """GLIP's blocks write into their input dicts, which the recomputation must read unchanged."""
    return forward(*map(_copy_dicts, args), **_copy_dicts(kwargs))


def _copy_dicts(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _copy_dicts(item) for key, item in value.items()}


def enable_fused_attention(detector: nn.Module) -> None:
    """Run every image-text fusion layer through ``scaled_dot_product_attention``.

    MMDetection stores about ten [B, heads, positions, tokens] tensors for each layer, of up to
    3 GB each. The fused kernels store none.
    """
    for module in detector.modules():
        if isinstance(module, BiMultiHeadAttention):
            module.forward = partial(_attend_bidirectionally, module)


def _attend_bidirectionally(
    layer: Any,
    vision: Tensor,
    lang: Tensor,
    attention_mask_v: Tensor | None = None,
    attention_mask_l: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The updates of ``vision`` [B, S, Dv] and ``lang`` [B, T, Dl]; the signature is mmdet's.

    Args:
        attention_mask_v: [B, S], true at padding.
        attention_mask_l: [B, T], zero at padding.
    """

    def split_heads(features: Tensor) -> Tensor:
        return features.unflatten(2, (layer.num_heads, -1)).transpose(1, 2)

    def attend(queries: Tensor, keys: Tensor, values: Tensor, is_valid: Tensor | None) -> Tensor:
        mask = None if is_valid is None else is_valid[:, None, None]
        dropout = layer.dropout if layer.training else 0.0
        attended = F.scaled_dot_product_attention(queries, keys, split_heads(values), mask, dropout)
        return attended.transpose(1, 2).flatten(2)

    positions, tokens = split_heads(layer.v_proj(vision)), split_heads(layer.l_proj(lang))
    valid_positions = None if attention_mask_v is None else ~attention_mask_v
    valid_tokens = None if attention_mask_l is None else attention_mask_l != 0
    return (
        layer.out_v_proj(attend(positions, tokens, layer.values_l_proj(lang), valid_tokens)),
        layer.out_l_proj(attend(tokens, positions, layer.values_v_proj(vision), valid_positions)),
    )
