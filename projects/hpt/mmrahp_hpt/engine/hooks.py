"""Runner hooks for prompt tuning."""

from typing import Any

import numpy as np
import torch
from mmengine.hooks import Hook
from tqdm import tqdm

from mmrahp.engine.runner import Runner
from mmrahp.registry import HOOKS


@HOOKS.register_module()
class ClassSetHook(Hook):
    """Sets the model's classes to those of the current dataset, and saves the training classes."""

    def before_train(self, runner: Runner) -> None:
        # Report invalid validation and test classes before training starts.
        for split in ('val', 'test'):
            if runner.cfg.get(f'{split}_dataloader'):
                classes = getattr(runner, f'{split}_dataloader').dataset.classes
                runner.unwrapped_model.check_classes(classes)

    def _before_epoch(self, runner: Runner, mode: str = 'train') -> None:
        runner.unwrapped_model.cache_images = True
        runner.unwrapped_model.set_classes(getattr(runner, f'{mode}_dataloader').dataset.classes)

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        classes = runner.train_dataloader.dataset.classes
        checkpoint['classes'] = dict(
            names=classes.names, template=classes.template, described=classes.language is not None
        )


@HOOKS.register_module()
class EpochSeedHook(Hook):
    """Reseeds torch at each epoch, so that a resumed run equals an uninterrupted one."""

    def before_train_epoch(self, runner: Runner) -> None:
        entropy = np.random.SeedSequence([runner.seed, runner.epoch, runner.rank])
        torch.manual_seed(int(entropy.generate_state(1)[0]))


@HOOKS.register_module()
class ProgressHook(Hook):
    """Shows a progress bar on standard error."""

    def __init__(self, title: str) -> None:
        self.title = title

    def before_train(self, runner: Runner) -> None:
        self._open_bar(runner, runner.max_iters, runner.iter)

    def before_test(self, runner: Runner) -> None:
        self._open_bar(runner, len(runner.test_dataloader), 0)

    def _after_iter(
        self,
        runner: Runner,
        batch_idx: int,
        data_batch: Any = None,
        outputs: Any = None,
        mode: str = 'train',
    ) -> None:
        if mode == 'train':
            self.bar.set_postfix(loss=f'{outputs["loss"].item():.3f}', refresh=False)
        self.bar.update()

    def after_run(self, runner: Runner) -> None:
        self.bar.close()

    def _open_bar(self, runner: Runner, total: int, initial: int) -> None:
        self.bar = tqdm(
            desc=self.title, total=total, initial=initial, unit='batch', disable=runner.rank > 0
        )
