"""MMEngine's Runner, with safe checkpoints, CPU process groups and the dataset's vocabulary."""

import copy
import multiprocessing
import re
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.config import Config
from mmengine.dist import master_only
from mmengine.logging import MMLogger
from mmengine.model import is_model_wrapper
from mmengine.registry import DefaultScope
from torch import nn
from torch.utils.data import DataLoader

from mmrahp.engine import checkpoint as checkpoints
from mmrahp.engine import schedule
from mmrahp.engine.adoption import adopt_detector
from mmrahp.engine.launch import (
    configure_workers,
    join_process_group,
    prepare_model,
    wrap_distributed,
)
from mmrahp.engine.leakage import get_trained_names, validate_novel_names
from mmrahp.engine.optimizer_groups import merge_groups_during_step
from mmrahp.engine.overrides import validate_sections
from mmrahp.engine.pretrained import Pretrained
from mmrahp.registry import DATASETS
from mmrahp.utils.errors import InputError
from mmrahp.utils.extras import require_extra
from mmrahp.utils.files import atomic_write

with require_extra('train'):
    from mmengine import runner  # It imports OpenCV.

# CheckpointHook's keys in the message hub, which a resume restores.
HOOK_STATE_KEYS = ('keep_ckpt_ids', 'best_score', 'best_ckpt')
# MMEngine warns of classes that its own hooks use, and of each frozen weight.
IGNORED_LOGS = re.compile('^"(FileClient|HardDiskBackend)"|skipped since its requires_grad=False')


class Runner(runner.Runner):
    """Trains and tests a config. Build it with :meth:`for_training` or :meth:`for_testing`."""

    _has_loaded: bool
    _pretrained: Pretrained | None = None
    #: The names that ``load_from`` was trained on, which every checkpoint of the run records.
    _pretrained_names: dict[str, list[str]] | None = None
    _resume_path: str | Path | None = None
    _resumed_checkpoint: dict[str, Any] | None = None

    @classmethod
    def for_training(cls, cfg: Config) -> Runner:
        """A model whose config says ``vocabulary=None`` gets that of the training set."""
        cfg = copy.deepcopy(cfg)
        if not cfg.get('train_cfg'):
            raise InputError(f'{cfg.filename}: it has no train_cfg; run tools/test.py on it')
        validate_sections(cfg)
        schedule.validate_schedule(cfg)
        if cfg.model.get('vocabulary', {}) is None:
            cfg.model.vocabulary = get_dataset_vocabulary(cfg.train_dataloader.dataset)
            validation = cfg.get('val_dataloader')
            if validation and get_dataset_vocabulary(validation.dataset) != cfg.model.vocabulary:
                raise InputError(
                    f'{cfg.filename}: the training and validation sets differ in their names, '
                    'the order of those, or the split'
                )
        return cls.from_cfg(cfg)

    @classmethod
    def for_testing(cls, cfg: Config, checkpoint: str | Path | None) -> Runner:
        """The checkpoint must match the config exactly; a training-free model needs none."""
        cfg = copy.deepcopy(cfg)
        cfg.load_from, cfg.resume = None, False
        # A checkpoint's weights are the averaged ones already.
        cfg.custom_hooks = [h for h in cfg.get('custom_hooks') or () if h['type'] != 'EMAHook']
        saved = checkpoints.read_checkpoint(checkpoint) if checkpoint else None
        message = saved and adopt_detector(cfg.model, saved, str(checkpoint))
        test_vocabulary = None
        if cfg.model.get('vocabulary', {}) is None:
            test_vocabulary = get_dataset_vocabulary(cfg.test_dataloader.dataset)
            if saved and saved['vocabulary'] is None:
                raise InputError(f'{checkpoint}: not the checkpoint of a scene-graph model')
            if saved:
                validate_novel_names(saved, test_vocabulary, str(checkpoint))
            cfg.model.vocabulary = saved['vocabulary'] if saved else test_vocabulary
        instance = cls.from_cfg(cfg)
        if message:
            instance.logger.info(message)
        if saved:
            instance._restore_weights(saved, str(checkpoint))
        elif any(weight.requires_grad for weight in instance.model.parameters()):
            raise InputError(f'{cfg.filename}: this model is trained, so it needs a checkpoint')
        if test_vocabulary:
            instance.unwrapped_model.set_vocabulary(test_vocabulary)
        return instance

    @classmethod
    def from_cfg(cls, cfg: Config) -> Runner:
        """The checkpoint to start from is read first, since it describes the detector."""
        cfg = copy.deepcopy(cfg)
        resumed = pretrained = message = None
        path = cfg.get('resume')
        if path and not isinstance(path, str):
            path = checkpoints.find_last_checkpoint(cfg.work_dir)
        if path:
            resumed = checkpoints.read_checkpoint(path)
            message = adopt_detector(cfg.model, resumed, path)
            if 'backbone_weights' in cfg.model:
                cfg.model.backbone_weights = resumed['config']['model'].get('backbone_weights')
        elif cfg.get('load_from'):
            pretrained = Pretrained.from_cfg(cfg)
            message = adopt_detector(cfg.model, pretrained.checkpoint, pretrained.source)
        with _report_build_errors(cfg, 'the run'):
            instance = super().from_cfg(cfg)
        instance._resume_path, instance._resumed_checkpoint = path, resumed
        instance._pretrained = pretrained
        if message:
            instance.logger.info(message)
        return instance

    @property
    def unwrapped_model(self) -> Any:
        return self.model.module if is_model_wrapper(self.model) else self.model

    def setup_env(self, env_cfg: dict) -> None:
        join_process_group(self.launcher)
        # Any progress bar fixes Python's default method, and MMEngine would warn as it changes it.
        multiprocessing.set_start_method(None, force=True)
        super().setup_env(env_cfg)
        # cuDNN's attention builds a plan for each new shape, and image sizes rarely repeat.
        torch.backends.cuda.enable_cudnn_sdp(False)

    @staticmethod
    def build_dataloader(dataloader: DataLoader | dict, *args: Any, **kwargs: Any) -> DataLoader:
        if isinstance(dataloader, dict):
            dataloader = configure_workers(dataloader)
        return runner.Runner.build_dataloader(dataloader, *args, **kwargs)

    def build_logger(self, *args: Any, **kwargs: Any) -> MMLogger:
        logger = super().build_logger(*args, **kwargs)
        logger.addFilter(lambda record: not IGNORED_LOGS.search(str(record.msg)))
        return logger

    def build_model(self, model: nn.Module | dict) -> nn.Module:
        with _report_build_errors(self.cfg, 'the model'):
            return super().build_model(model)

    def build_train_loop(self, loop: Any) -> Any:
        with _report_build_errors(self.cfg, 'train_cfg or train_dataloader'):
            return super().build_train_loop(loop)

    def build_val_loop(self, loop: Any) -> Any:
        with _report_build_errors(self.cfg, 'val_cfg, val_dataloader or val_evaluator'):
            return super().build_val_loop(loop)

    def build_test_loop(self, loop: Any) -> Any:
        with _report_build_errors(self.cfg, 'test_cfg, test_dataloader or test_evaluator'):
            return super().build_test_loop(loop)

    def build_optim_wrapper(self, optim_wrapper: Any) -> Any:
        with _report_build_errors(self.cfg, 'optim_wrapper'):
            wrapper = super().build_optim_wrapper(optim_wrapper)
        # A resumed run passes the built wrapper again, whose hooks must not be registered twice.
        if wrapper is not optim_wrapper and (optimizer := getattr(wrapper, 'optimizer', None)):
            merge_groups_during_step(optimizer)
        return wrapper

    def build_param_scheduler(self, scheduler: Any) -> Any:
        with _report_build_errors(self.cfg, 'param_scheduler'):
            return super().build_param_scheduler(scheduler)

    def wrap_model(self, model_wrapper_cfg: dict | None, model: nn.Module) -> nn.Module:
        """As MMEngine's, which assumes one GPU for each process, and picks MPS where it exists."""
        if model_wrapper_cfg and self.distributed:
            return super().wrap_model(model_wrapper_cfg, model)
        model = prepare_model(model, self.cfg.get('sync_bn'), self.distributed)
        find_unused_parameters = self.cfg.get('find_unused_parameters', False)
        return wrap_distributed(model, find_unused_parameters) if self.distributed else model

    def scale_lr(self, optim_wrapper: Any, auto_scale_lr: dict | None = None) -> None:
        """As MMEngine's, but gradient accumulation counts toward the batch size.

        Without ``base_batch_size``, the config's learning rate is that of one process.
        """
        if not (auto_scale_lr or {}).get('enable'):
            return
        total = self._get_total_batch_size()
        base = auto_scale_lr.get('base_batch_size', total // self.world_size)  # type: ignore[union-attr]
        if total == base:
            return
        for group in optim_wrapper.param_groups:
            group['lr'] *= total / base
        self.logger.warning(
            f'auto_scale_lr: the total batch size is {total}, and the config is for {base}, so the '
            f'learning rate is scaled by {total / base:g}. For the same run as the config, set '
            f'train_dataloader.batch_size so that the total is {base}.'
        )

    def _get_total_batch_size(self) -> int:
        accumulation = self.cfg.get('optim_wrapper', {}).get('accumulative_counts', 1)
        return self.cfg.train_dataloader.get('batch_size', 1) * accumulation * self.world_size

    def load_or_resume(self) -> None:
        """Resume if there is something to resume from, else start from ``load_from``."""
        if self._has_loaded:
            return
        if self._resumed_checkpoint:
            self.resume(str(self._resume_path))
        elif self._pretrained:
            self._pretrained.load_into(self.unwrapped_model, self.logger)
            self._pretrained_names = get_trained_names(self._pretrained.checkpoint)
        elif self.cfg.model.get('backbone_weights', True) is None:
            self.logger.warning(
                'Without load_from or backbone_weights, the backbone starts random.'
            )
        self._pretrained = self._resumed_checkpoint = None
        self._has_loaded = True
        if self.rank:
            # One seed gave all ranks the same weights and sampler. Augmentation must differ.
            runner.set_random_seed(
                int(np.random.SeedSequence([self.seed, self.rank]).generate_state(1)[0])
            )

    def resume(self, filename: str, *args: Any, **kwargs: Any) -> None:
        """If the schedule's config has changed, the learning rate follows the new one."""
        saved = self._resumed_checkpoint or checkpoints.read_checkpoint(filename)
        self._resumed_checkpoint = saved
        total = self._get_total_batch_size()
        if saved.get('meta', {}).get('total_batch_size', total) == total and (
            schedule.get_schedule_cfg(saved['config'])
            == checkpoints.to_plain(schedule.get_schedule_cfg(self.cfg))
        ):
            return super().resume(filename, *args, **kwargs)
        schedule.validate_optimizer(saved['config'], self.cfg, filename)
        groups = [{**group} for group in self.optim_wrapper.param_groups]
        super().resume(filename, resume_param_scheduler=False)
        for group, configured in zip(self.optim_wrapper.param_groups, groups):
            group.update(configured)
        epoch_length = len(self.train_dataloader)
        schedule.replay_schedulers(self.param_schedulers or (), self.iter, self.epoch, epoch_length)
        self.logger.info(f'The schedule has changed; lr is now {self.optim_wrapper.get_lr()}')

    def load_checkpoint(self, filename: str, map_location: Any = 'cpu') -> dict:
        """Load an mmrahp checkpoint strictly, and return the fields that ``resume`` reads."""
        saved = self._resumed_checkpoint or checkpoints.read_checkpoint(filename)
        if saved['vocabulary'] != self._get_vocabulary():
            raise InputError(f'{filename}: it was trained on another vocabulary or split')
        if self._resume and 'optimizer' not in saved:
            raise InputError(f'{filename}: it has no optimizer state; use it as load_from')
        if self._resume and saved['config']['model'] != checkpoints.to_plain(self.cfg.model):
            raise InputError(
                f"{filename}: the model's config has changed; start a new run in another "
                '--work-dir, with this file as load_from if you want its weights'
            )
        self._restore_weights(saved, filename)
        self._pretrained_names = saved['config'].get('pretrained_names')
        for state in saved.get('param_schedulers', ()):
            if 'milestones' in state:
                state['milestones'] = Counter(state['milestones'])
        # Only these keys pass: MMEngine would execute a `config` among them.
        meta = {key: saved.get('meta', {}).get(key) for key in ('epoch', 'iter', 'seed')}
        meta['dataset_meta'] = getattr(self.train_dataloader.dataset, 'metainfo', None)
        hook_state = saved.get('hook_state', {})
        hub = dict(log_scalars={}, runtime_info=hook_state, resumed_keys={})
        return {**saved, 'meta': meta, 'message_hub': hub}

    def _restore_weights(self, saved: dict, source: str) -> None:
        self.call_hook('after_load_checkpoint', checkpoint=saved)
        checkpoints.load_strict_weights(self.unwrapped_model, saved['state_dict'], source)
        self._has_loaded = True
        self.logger.info(f'Loaded the checkpoint {source}')

    @master_only
    def save_checkpoint(
        self,
        out_dir: str,
        filename: str,
        file_client_args: dict | None = None,
        save_optimizer: bool = True,
        save_param_scheduler: bool = True,
        meta: dict | None = None,
        by_epoch: bool = True,
        backend_args: dict | None = None,
    ) -> None:
        """Write a checkpoint of plain values, atomically. The signature is MMEngine's."""
        progress = dict(epoch=self.epoch + by_epoch, iter=self.iter + (not by_epoch))
        info = self.message_hub.runtime_info
        content = dict(
            config={**self.cfg.to_dict(), 'pretrained_names': self._pretrained_names},
            vocabulary=self._get_vocabulary(),
            state_dict=self.unwrapped_model.state_dict(),
            published=getattr(self.unwrapped_model, 'external_weights', None),
            meta={
                **progress,
                'seed': self.seed,
                'total_batch_size': self._get_total_batch_size(),
                **(meta or {}),
            },
            hook_state={key: info[key] for key in HOOK_STATE_KEYS if key in info},
        )
        if save_optimizer:
            content['optimizer'] = self.optim_wrapper.state_dict()
        if save_param_scheduler and self.param_schedulers:
            content['param_schedulers'] = [s.state_dict() for s in self.param_schedulers]
        self.call_hook('before_save_checkpoint', checkpoint=content)
        checkpoints.write_checkpoint(Path(out_dir, filename), content)

    def _get_vocabulary(self) -> dict | None:
        return checkpoints.to_plain(self.cfg.model.get('vocabulary'))


@contextmanager
def _report_build_errors(cfg: Config, section: str) -> Iterator[None]:
    """Report an unknown component or argument in one line, and write the traceback to a log."""
    try:
        yield
    except (KeyError, TypeError) as error:
        log = Path(cfg.work_dir, 'error.log')
        with atomic_write(log) as file:
            file.write(traceback.format_exc())
        raise InputError(
            f'{cfg.filename}: {section} cannot be built: {error} (the traceback is in {log})'
        ) from error


def get_dataset_vocabulary(dataset: dict) -> dict:
    """The vocabulary of a dataset's config, which all datasets inside a wrapper must share."""
    if inner := dataset.get('dataset') or dataset.get('datasets'):
        first, *others = map(get_dataset_vocabulary, [inner] if isinstance(inner, dict) else inner)
        if any(other != first for other in others):
            raise InputError(f'the datasets of {dataset["type"]} differ in their names or split')
        return first
    with DefaultScope.overwrite_default_scope('mmrahp'):
        return DATASETS.build({**dataset, 'lazy_init': True}).metainfo['vocabulary']
