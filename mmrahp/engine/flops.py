"""Count floating-point operations at torch's dispatcher.

MMEngine's ``get_model_complexity_info`` traces the module tree, which the frozen networks are not
part of.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode


def count_flops(function: Callable[[], Any]) -> dict[str, int]:
    """The FLOPs of matrix products, convolutions and attention in ``function()``, by operator.

    A multiply-add counts as two.
    """
    formulas = {}
    if torch.backends.mkldnn.is_available():
        operators = torch.ops.mkldnn._linear_pointwise, torch.ops.onednn.qlinear_pointwise
        formulas = dict.fromkeys(operators, _count_linear_flops)
    # The fast path fuses a whole transformer layer into one operator, which has no formula.
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.no_grad(), FlopCounterMode(display=False, custom_mapping=formulas) as counter:
            function()
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)
    counts = counter.get_flop_counts().get('Global', {})
    return {str(operator): count for operator, count in counts.items()}


def _count_linear_flops(input_shape: Sequence[int], *args: Any, **kwargs: Any) -> int:
    return 2 * math.prod(input_shape) * kwargs['out_shape'][-1]
