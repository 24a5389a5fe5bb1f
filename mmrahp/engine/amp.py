"""Mixed-precision training on any device."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from mmengine.optim import OptimWrapper
from torch import nn

from mmrahp.encoders.precision import autocast, get_compute_dtype
from mmrahp.registry import OPTIM_WRAPPERS


@OPTIM_WRAPPERS.register_module()
class CpuAmpOptimWrapper(OptimWrapper):
    """Runs the forward pass in bfloat16 on CPUs that support it, else in float32.

    MMEngine's ``AmpOptimWrapper`` does not support the CPU. bfloat16 needs no loss scaling.
    """

    @contextmanager
    def optim_context(self, model: nn.Module) -> Iterator[None]:
        with super().optim_context(model), autocast('cpu'):
            yield


def enable_amp(optim_wrapper: dict[str, Any]) -> None:
    """Switch a config's ``optim_wrapper`` to mixed precision."""
    if torch.cuda.is_available():
        dtype = 'bfloat16' if get_compute_dtype('cuda') == torch.bfloat16 else 'float16'
        optim_wrapper.update(type='AmpOptimWrapper', dtype=dtype)
        if dtype == 'bfloat16':
            # It has float32's range, and scaling the loss would synchronize at every step.
            optim_wrapper.setdefault('loss_scale', dict(enabled=False))
    else:
        optim_wrapper.update(type='CpuAmpOptimWrapper')
