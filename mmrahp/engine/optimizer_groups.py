"""Stepping an optimizer's equal parameter groups together."""

from typing import Any

from torch import optim

# Their update of a parameter does not depend on the others in its group.
ELEMENTWISE_OPTIMIZERS = (optim.SGD, optim.Adam, optim.AdamW)


def merge_groups_during_step(optimizer: optim.Optimizer) -> None:
    """Make ``step`` see one group for each distinct set of options.

    With ``paramwise_cfg``, MMEngine gives every parameter its own group, and torch launches its
    multi-tensor kernels for each group. Schedulers and checkpoints still see the original groups.
    """
    if type(optimizer) not in ELEMENTWISE_OPTIMIZERS:
        return
    original_groups: list[list[dict]] = []

    def merge_groups(optimizer: optim.Optimizer, *_: Any) -> None:
        options: list[dict] = []
        parameters: list[list] = []
        for group in optimizer.param_groups:
            if (group_options := {**group, 'params': None}) not in options:
                options.append(group_options)
                parameters.append([])
            parameters[options.index(group_options)] += group['params']
        original_groups.append(optimizer.param_groups)
        optimizer.param_groups = [{**o, 'params': p} for o, p in zip(options, parameters)]

    def restore_groups(optimizer: optim.Optimizer, *_: Any) -> None:
        optimizer.param_groups = original_groups.pop()

    optimizer.register_step_pre_hook(merge_groups)
    optimizer.register_step_post_hook(restore_groups)
