"""The runs of one method. A hash of a run's inputs names its directory and its result files."""

import copy
import hashlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from mmengine.config import Config
from mmengine.dist import get_world_size

from mmrahp.engine.experiment import ExperimentDriver
from mmrahp.engine.launch import join_process_group
from mmrahp.registry import DATASETS, MODELS

from ..language.knowledge import find_language_files

FORMAT_VERSION = 1
TRAINING_KEYS = ('train_dataloader', 'train_cfg', 'optim_wrapper', 'param_scheduler', 'load_from')


class Run(NamedTuple):
    """A finished training. A training-free method has no checkpoint."""

    cfg: Config
    checkpoint: Any


class Experiment:
    """Trains and tests one config on several datasets and seeds, on every ``torchrun`` rank.

    A dataset is specified by its overrides of the config, as in ``dict(name='dtd', subset='new')``.

    Args:
        cfg: The method's config.
        work_dir: The parent directory of all runs.
    """

    def __init__(self, cfg: Config, work_dir: str | Path) -> None:
        self.cfg, self.work_dir = copy.deepcopy(cfg), Path(work_dir)
        self.cfg.update(launcher='pytorch' if 'RANK' in os.environ else 'none', log_level='WARNING')
        self.cfg.update(val_dataloader=None, val_evaluator=None, val_cfg=None)
        join_process_group(self.cfg.launcher)
        self.method = Path(cfg.filename).stem
        self.is_trainable = cfg.train_dataloader is not None
        self._model = MODELS.build(cfg.model)
        self._driver = ExperimentDriver()

    def get_metadata(self) -> dict[str, Any]:
        """The hyperparameters that a report states."""
        cfg, backbone = self.cfg, self._model.backbone
        return dict(
            method=self.method,
            backbone=f'{backbone.clip.name} {backbone.clip.pretrained}',
            precision=backbone.precision,
            shots=cfg.train_dataloader.dataset.shots if self.is_trainable else 0,
            epochs=cfg.train_cfg.max_epochs if self.is_trainable else 0,
            test_images_per_class=cfg.test_dataloader.dataset.get('shots'),
        )

    def build_dataset(self, split: str, overrides: dict) -> Any:
        """``split`` is ``'train'`` or ``'test'``."""
        return DATASETS.build({**self.cfg[f'{split}_dataloader'].dataset, **overrides})

    def validate_datasets(self, sources: Iterable[dict], targets: Iterable[dict]) -> None:
        """Raise the errors of all training and test datasets before any training starts."""
        for split, datasets in (('train', sources if self.is_trainable else ()), ('test', targets)):
            for overrides in datasets:
                self._model.check_classes(self.build_dataset(split, overrides).classes)

    def train(self, source: dict, seed: int) -> Run:
        """Train on the dataset ``source``, unless that run has finished."""
        cfg = copy.deepcopy(self.cfg)
        name, inputs = self.method, [self.cfg.model, self._model.backbone.dtype]
        if self.is_trainable:
            source = {**source, 'seed': seed}
            name = '_'.join([name, *_get_name_parts(source), f'seed{seed}'])
            inputs += [self.cfg[key] for key in TRAINING_KEYS]
            inputs += [seed, get_world_size(), _describe_data(self.build_dataset('train', source))]
            scaling = cfg.get('auto_scale_lr') or {}
            if scaling.get('enable') and (get_world_size() > 1 or 'base_batch_size' in scaling):
                inputs.append(scaling)  # Only where it changes the learning rate.
            cfg.train_dataloader.dataset.update(source)
            cfg.randomness.seed = seed
        cfg.work_dir = str(self.work_dir / f'{name}_{_compute_hash(inputs)}')
        train_cfg = _add_progress_bar(cfg, f'train {name}')
        train_cfg.update(test_dataloader=None, test_evaluator=None, test_cfg=None)
        return Run(cfg, self._driver.train(train_cfg))

    def test(self, run: Run, target: dict) -> dict[str, Any]:
        """Return the run's ``accuracy``, the ``zero_shot`` accuracy and the count of ``images``."""
        dataset, name_parts = self.build_dataset('test', target), ['test', *_get_name_parts(target)]
        digest = _compute_hash([self.cfg.test_dataloader.dataset.view, _describe_data(dataset)])
        path = Path(run.cfg.work_dir, '_'.join([*name_parts, f'{digest}.json']))
        cfg = _add_progress_bar(run.cfg, ' '.join(name_parts))
        cfg.test_dataloader.dataset.update(target)
        return self._driver.test(cfg, path, format_version=FORMAT_VERSION, images=len(dataset))


def _add_progress_bar(cfg: Config, title: str) -> Config:
    cfg = copy.deepcopy(cfg)
    cfg.custom_hooks.append(dict(type='ProgressHook', title=title))
    return cfg


def _get_name_parts(overrides: dict) -> list[str]:
    return [overrides[key] for key in ('name', 'subset') if key in overrides]


def _describe_data(dataset: Any) -> list:
    """Values that change with the dataset's images, class names or language data."""
    classes = dataset.classes
    images = [(str(path.absolute()), path.stat().st_size, label) for path, label in dataset.samples]
    files = find_language_files(classes.language) if classes.language else ()
    language = [file.read_bytes() for file in files if file.is_file()]
    return [classes.names, classes.template, images, language]


def _compute_hash(inputs: list) -> str:
    """Existing work directories are found by this hash, so ``inputs`` must keep its layout."""
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:8]
