"""Multiplying pairs' features with a bank's prompts, in chunks."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from mmrahp.encoders.precision import FrozenLinear

MIN_PAIRS_TO_PACK = 32
# Bounds each temporary tensor on a GPU, where few large chunks are fastest.
GPU_ELEMENTS = 2**26


def list_chunks(count: int, step: int) -> list[slice]:
    """At least one slice, so that a ``count`` of 0 gives empty results of the right shape."""
    step = max(1, step)
    return [slice(start, start + step) for start in range(0, max(1, count), step)]


def select_pair_features(
    relation: Tensor, selector: Tensor, indices: slice | Tensor
) -> tuple[Tensor, Tensor]:
    """R and U at ``indices``. If they are one tensor, so are the results."""
    selected = relation[indices]
    return selected, selected if selector is relation else selector[indices]


def build_scoring_function(prompts: Tensor, pair_count: int = 0) -> Callable[[Tensor], Tensor]:
    """A function from [n, d] to the cosines [n, ...] with ``prompts`` [..., d].

    Args:
        pair_count: The total n of all calls, if no gradient is needed. From
            ``MIN_PAIRS_TO_PACK`` on, the prompts are packed into a faster layout.
    """
    flat = prompts.flatten(0, -2)
    is_packed = pair_count >= MIN_PAIRS_TO_PACK
    linear = FrozenLinear(flat, None) if is_packed else partial(F.linear, weight=flat)
    return lambda vectors: linear(vectors).unflatten(1, prompts.shape[:-1])


def gather_rows(regions: Tensor, index: Tensor) -> Tensor:
    """The rows [..., d] in float32. Those for padding are arbitrary."""
    if not len(regions):
        return regions.new_zeros(*index.shape, regions.shape[1], dtype=torch.float32)
    return F.embedding(index.clamp(min=0), regions).float()
