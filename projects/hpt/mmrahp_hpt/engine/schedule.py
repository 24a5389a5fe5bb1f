"""The learning-rate schedule of CoOp and its successors."""

import math

from mmengine.optim import OptimWrapper
from mmengine.optim.scheduler import _ParamScheduler
from mmengine.registry import PARAM_SCHEDULERS


@PARAM_SCHEDULERS.register_module()
class WarmupCosineLR(_ParamScheduler):
    """One epoch at ``warmup_lr``, then a cosine decay over ``end`` epochs.

    The cosine starts at epoch 1, so the rate never reaches zero. The Runner sets ``end``.
    """

    def __init__(
        self, optimizer: OptimWrapper, end: int, warmup_lr: float = 1e-5, epoch_length: int = 0
    ) -> None:
        # The Runner passes `epoch_length` to every scheduler; this one counts epochs.
        self.warmup_lr = warmup_lr
        super().__init__(optimizer, 'lr', end=end)

    def _get_value(self) -> list[float]:
        if self.last_step == 0:
            return [self.warmup_lr for _ in self.base_values]
        factor = (1 + math.cos(math.pi * (self.last_step - 1) / self.end)) / 2
        return [factor * rate for rate in self.base_values]
