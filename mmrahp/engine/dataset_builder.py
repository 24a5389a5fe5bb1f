"""Build a config's dataset without a Runner, for the analysis tools."""

from typing import Any

import mmengine.dataset  # noqa: F401  # Registers ConcatDataset and the other wrappers.
from mmengine.config import Config
from mmengine.registry import DefaultScope

from mmrahp.registry import DATASETS
from mmrahp.utils.errors import InputError


def build_scene_graph_dataset(cfg: Config, split: str) -> Any:
    """The dataset of ``cfg``'s dataloader for ``split``: 'train', 'val' or 'test'."""
    key = f'{split}_dataloader'
    if not cfg.get(key):
        raise InputError(f'{cfg.filename}: has no {key}')
    try:
        with DefaultScope.overwrite_default_scope('mmrahp'):
            dataset = DATASETS.build(cfg[key]['dataset'])
    except (KeyError, TypeError) as error:
        raise InputError(f'{cfg.filename}: {key}.dataset cannot be built: {error}') from error
    if 'vocabulary' not in getattr(dataset, 'metainfo', ()):
        raise InputError(f'{cfg.filename}: {key}.dataset is not a scene-graph dataset')
    return dataset
