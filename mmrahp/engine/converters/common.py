"""The steps that every converter takes: read, rename, validate."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from torch import Tensor

from mmrahp.datasets.formats.open_images import OpenImagesReader
from mmrahp.engine import checkpoint as checkpoints
from mmrahp.engine.converters import vg150
from mmrahp.engine.converters.command import OPEN_IMAGES_CLASS_COUNT
from mmrahp.registry import MODELS
from mmrahp.structures.vocabulary import Vocabulary
from mmrahp.utils.errors import InputError
from mmrahp.utils.files import get_data_dir
from mmrahp.utils.resources import configs_dir

#: (pattern, replacement) pairs, applied in order.
Renames = Sequence[tuple[str, str]]

#: The feed-forward network of DETR's layers and of their descendants.
FFN_RENAMES = [(r'\.linear1\.', '.ffn.layers.0.0.'), (r'\.linear2\.', '.ffn.layers.1.')]


def read_reference_checkpoint(
    path: str | Path, script: str
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The float32 weights of a file that the converter ``script`` handles, and the whole file."""
    content = checkpoints.read_tensor_file(path)
    if 'format_version' in content:
        raise InputError(f'{path}: already an mmrahp checkpoint; use it as load_from')
    weights = checkpoints.unwrap_weights(content)
    if (actual := checkpoints.find_converter(weights)) != script:
        hint = f'use {actual}' if actual else 'docs/checkpoints.md lists the supported ones'
        raise InputError(f'{path}: not a checkpoint that {script} converts; {hint}')
    for key, weight in weights.items():
        if not isinstance(weight, Tensor) or not weight.isfinite().all():
            raise InputError(f'{path}: {key} is not a tensor of finite values')
    # Mixed precision leaves some buffers in float16.
    return {k: w.float() if w.is_floating_point() else w for k, w in weights.items()}, content


def load_base_config(name: str, *overrides: Mapping[str, Any]) -> Config:
    """The config ``name`` under configs/, with each of ``overrides`` merged in."""
    cfg = Config.fromfile(configs_dir() / name)
    for options in overrides:
        cfg.merge_from_dict(dict(options))
    return cfg


def get_object_names(
    class_count: int, objects: Sequence[str] | None, path: str | Path
) -> Sequence[str]:
    """A detector's class names. The files store none, so the count identifies the dataset."""
    if objects is None and class_count == len(vg150.OBJECTS):
        return vg150.OBJECTS
    annotations = get_data_dir() / 'oiv6/annotations'
    if objects is None and class_count == OPEN_IMAGES_CLASS_COUNT and annotations.is_dir():
        objects = OpenImagesReader(path=annotations / 'vrd-train-anno.json').vocabulary.objects
    if objects is None or len(objects) != class_count:
        raise InputError(
            f'{path}: it has {class_count} object classes; give --objects with that many names, '
            'in the order of their ids and without the background'
        )
    return objects


def rename_key(key: str, renames: Renames) -> str:
    for pattern, replacement in renames:
        key = re.sub(pattern, replacement, key)
    return key


def move_background_last(weight: Tensor) -> Tensor:
    return weight.roll(-1, dims=0)


def build_checkpoint(
    config: Mapping[str, Any],
    vocabulary: Vocabulary,
    weights: Mapping[str, Tensor],
    renames: Renames,
    path: str | Path,
) -> dict[str, Any]:
    """Rename ``weights``, which must then be exactly those of the model in ``config``."""
    state_dict: dict[str, Tensor] = {}
    original_keys: dict[str, str] = {}
    for key, weight in weights.items():
        new_key = rename_key(key, renames)
        # A module that is registered twice is saved twice.
        if not torch.equal(state_dict.setdefault(new_key, weight), weight):
            raise InputError(f'{path}: {key} differs from its alias {original_keys[new_key]}')
        original_keys[new_key] = key
    model_cfg = {**config['model'], 'vocabulary': vocabulary.to_dict()}
    try:
        expected = MODELS.build({**model_cfg, '_scope_': 'mmrahp'}).state_dict()
    except (KeyError, TypeError, AssertionError) as error:
        raise InputError(f'--cfg-options: the model cannot be built: {error}') from error
    # Frozen batch norms have no counter.
    counters = {k: w for k, w in expected.items() if k.endswith('.num_batches_tracked')}
    state_dict = {**counters, **state_dict}
    if groups := checkpoints.find_incompatible_keys(expected, state_dict):
        groups = {name: [original_keys.get(k, k) for k in keys] for name, keys in groups.items()}
        raise InputError(
            f'{path}: its weights do not match the architecture: '
            f'{checkpoints.format_incompatible_keys(groups, 3)}'
        )
    return dict(
        config={**config, 'model': model_cfg},
        vocabulary=vocabulary.to_dict(),
        # Cloned, since a slice would be saved with its whole storage, and aliases would share one.
        state_dict={key: state_dict[key].clone() for key in expected},
    )
