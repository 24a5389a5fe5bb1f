"""Keeping the learning rate correct when the batch size or the length of a run changes."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from mmengine.config import Config

from mmrahp.utils.errors import InputError

# Without `eta_min`, these schedulers end at a learning rate of 0.
ANNEALING_SCHEDULERS = ('CosineAnnealingLR', 'PolyLR')


def get_schedule_cfg(cfg: Mapping[str, Any]) -> dict[str, Any]:
    """The options that determine the learning rate at each step, except the process count."""
    train_cfg, optim_wrapper = cfg.get('train_cfg') or {}, cfg.get('optim_wrapper') or {}
    return dict(
        length=[train_cfg.get('max_iters'), train_cfg.get('max_epochs')],
        optimizer=[optim_wrapper.get('optimizer'), optim_wrapper.get('paramwise_cfg')],
        param_scheduler=cfg.get('param_scheduler'),
        auto_scale_lr=cfg.get('auto_scale_lr'),
    )


def validate_schedule(cfg: Config) -> None:
    """Reject a schedule that reaches a learning rate of 0 before the run ends."""
    schedulers = cfg.get('param_scheduler') or []
    for scheduler in [schedulers] if isinstance(schedulers, Mapping) else schedulers:
        if scheduler.get('type') not in ANNEALING_SCHEDULERS:
            continue
        unit = 'max_epochs' if scheduler.get('by_epoch', True) else 'max_iters'
        length = cfg.train_cfg.get(unit) or 0
        end = scheduler.get('end', length)
        if end < length and not (scheduler.get('eta_min') or scheduler.get('eta_min_ratio')):
            raise InputError(
                f'{cfg.filename}: {scheduler["type"]} reaches a learning rate of 0 at end={end}, '
                f'before train_cfg.{unit}={length}; raise or remove its end'
            )


def validate_optimizer(saved: Mapping[str, Any], cfg: Config, source: str) -> None:
    """One optimizer cannot continue from another's state, nor with other parameter groups."""
    wrappers = [config.get('optim_wrapper') or {} for config in (saved, cfg)]
    signatures = {
        (w.get('optimizer', {}).get('type'), bool(w.get('paramwise_cfg'))) for w in wrappers
    }
    if len(signatures) > 1:
        raise InputError(
            f'{source}: the optimizer type or its parameter groups have changed; '
            'use this file as load_from in another --work-dir'
        )


def replay_schedulers(
    schedulers: Sequence[Any], iteration_count: int, epoch_count: int, epoch_length: int
) -> None:
    """Step new schedulers to the progress of a resumed run, in the order of a training loop."""
    if any(getattr(scheduler, 'need_val_args', False) for scheduler in schedulers):
        raise InputError(
            'the schedule has changed since the checkpoint, and a scheduler that follows a '
            'validation metric cannot be recomputed; use the checkpoint as load_from'
        )
    with warnings.catch_warnings():
        warnings.filterwarnings('ignore', 'Detected call of `scheduler.step')
        for iteration in range(1, iteration_count + 1):
            ends_epoch = iteration % epoch_length == 0 and iteration <= epoch_count * epoch_length
            for by_epoch in (False, True) if ends_epoch else (False,):
                for scheduler in schedulers:
                    if scheduler.by_epoch == by_epoch:
                        scheduler.step()
