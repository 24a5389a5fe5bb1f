"""Checkpoints that hold only tensors and plain values, so that loading one runs no code.

A checkpoint is a dict with ``format_version``, ``config``, ``vocabulary`` (or None) and
``state_dict``. One written during training also has what a resume needs. It is a ``.pth`` file
or, with the weights alone, a ``.safetensors`` file.

Weights that can be downloaded again by name are omitted. A model either keeps them outside its
module tree, as with CLIP, or names their source as ``external_weights``; see that module.
"""

import json
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from mmrahp.engine.external_weights import restore_external_weights, strip_external_weights
from mmrahp.engine.legacy_format import is_legacy_file, read_legacy_file
from mmrahp.engine.migrations import migrate_checkpoint
from mmrahp.engine.trust import iterate_nested_cfgs, validate_components
from mmrahp.registry import MODELS
from mmrahp.utils.errors import InputError
from mmrahp.utils.files import atomic_write, read_text
from mmrahp.utils.resources import list_builtin_models

FORMAT_VERSION = 3
HEADER_KEYS = ('format_version', 'config', 'vocabulary', 'published')
#: A key that only one project's checkpoints have -> its script in tools/model_converters.
CONVERTER_SCRIPTS = {
    'roi_heads.box.predictor.cls_score.weight': 'tang_faster_rcnn.py',
    'backbone.stem.conv1.norm.weight': 'sgtr_detr.py',
    'rln_embed.weight': 'ovsgtr.py',
}


def to_plain(value: Any) -> Any:
    """Convert configs and NumPy values to the types that ``weights_only=True`` accepts."""
    if isinstance(value, Mapping):
        return {to_plain(key): to_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [to_plain(item) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, Tensor):
        return value.detach().cpu()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    # A class given as `type` is registered under its name.
    return value.__name__ if isinstance(value, type) else str(value)


def write_checkpoint(path: str | Path, checkpoint: Mapping[str, Any]) -> None:
    checkpoint = to_plain({**strip_external_weights(checkpoint), 'format_version': FORMAT_VERSION})
    with atomic_write(path, 'wb') as file:
        if Path(path).suffix == '.safetensors':
            header = {key: checkpoint[key] for key in HEADER_KEYS if key in checkpoint}
            weights = {key: w.contiguous() for key, w in checkpoint['state_dict'].items()}
            file.write(safetensors.torch.save(weights, {'mmrahp': json.dumps(header)}))
        else:
            torch.save(checkpoint, file)


def read_weights_file(path: str | Path) -> dict[str, Any]:
    """Read any toolbox's checkpoint, or a builtin model, as a dict with a ``state_dict``."""
    path = list_builtin_models().get(str(path), path)
    content = read_tensor_file(path)
    if 'state_dict' in content:
        return migrate_checkpoint(restore_external_weights(content, path))
    weights = unwrap_weights(content)
    if script := find_converter(weights):
        raise InputError(
            f'{path}: convert it first, with `python tools/model_converters/{script} {path}`'
        )
    return {'state_dict': weights}


def unwrap_weights(content: Mapping[str, Any]) -> dict[str, Any]:
    """The state dict, which may be nested under ``model`` and have DDP's ``module.`` prefix."""
    weights = content['model'] if isinstance(content.get('model'), Mapping) else content
    return {str(key).removeprefix('module.'): weight for key, weight in weights.items()}


def find_converter(weights: Mapping[str, Any]) -> str | None:
    return next((script for key, script in CONVERTER_SCRIPTS.items() if key in weights), None)


def read_tensor_file(path: str | Path) -> dict[str, Any]:
    """Read the dict in a ``.pth`` or ``.safetensors`` file, without running any code of it."""
    if not Path(path).is_file():
        names = ', '.join(list_builtin_models())
        raise InputError(f'{path}: no such checkpoint file or builtin model ({names})')
    try:
        if Path(path).suffix == '.safetensors':
            with safetensors.safe_open(path, 'pt') as file:
                header = json.loads((file.metadata() or {}).get('mmrahp', '{}'))
            content = {**header, 'state_dict': safetensors.torch.load_file(path)}
        elif is_legacy_file(path):
            # NumPy's values hold bytes, which that format's pickles build with `encode`.
            stubs = {name: stub for stub, name in _list_pickle_stubs()}
            content = read_legacy_file(path, {**stubs, '_codecs.encode': _Discarded})
        elif zipfile.is_zipfile(path):
            with torch.serialization.safe_globals(_list_pickle_stubs()):
                content = torch.load(path, map_location='cpu', weights_only=True)
        else:
            raise ValueError('neither a zip archive nor the legacy format')
    except pickle.UnpicklingError as error:
        raise InputError(
            f'{path}: not a checkpoint of plain tensors; it is not loaded, as that could run code'
        ) from error
    except Exception as error:  # A damaged file can fail in any way inside either reader.
        raise InputError(f'{path}: not a checkpoint, or a truncated one') from error
    if not isinstance(content, dict):
        raise InputError(f'{path}: not a checkpoint')
    return content


class _Discarded:
    """A stub for a pickled object, which discards its arguments and state."""

    def __init__(self, *args: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def _list_pickle_stubs() -> list:
    """MMDetection's checkpoints pickle their training logs beside the weights."""
    names = [
        'mmengine.logging.history_buffer.HistoryBuffer',
        'builtins.getattr',
        'numpy.dtype',
        'numpy.ndarray',
        *(
            f'numpy.{c}.multiarray.{n}'
            for c in ('core', '_core')
            for n in ('_reconstruct', 'scalar')
        ),
    ]
    # OvSGTR saves its arguments, which its converter reads.
    return [(SimpleNamespace, 'argparse.Namespace'), *((_Discarded, name) for name in names)]


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    """Read a checkpoint that this toolbox wrote."""
    checkpoint = read_weights_file(path)
    version = checkpoint.get('format_version')
    if not isinstance(version, int) or not {'config', 'vocabulary'} <= checkpoint.keys():
        raise InputError(f'{path}: not an mmrahp checkpoint: it has no config or format version')
    if version > FORMAT_VERSION:
        raise InputError(f'{path}: checkpoint format {version} needs a newer mmrahp')
    return checkpoint


def find_incompatible_keys(
    expected: Mapping[str, Tensor], actual: Mapping[str, Tensor]
) -> dict[str, list[str]]:
    """The keys that are missing, unexpected or of another shape, by those causes."""
    groups = {
        'missing': [key for key in expected if key not in actual],
        'unexpected': [key for key in actual if key not in expected],
        'of another shape': [
            k for k in actual if k in expected and actual[k].shape != expected[k].shape
        ],
    }
    return {cause: keys for cause, keys in groups.items() if keys}


def format_incompatible_keys(groups: Mapping[str, list[str]], limit: int) -> str:
    return '; '.join(
        f'{len(keys)} {cause} ({", ".join(keys[:limit])}{", ..." * (len(keys) > limit)})'
        for cause, keys in groups.items()
    )


def load_strict_weights(
    model: nn.Module, weights: Mapping[str, Tensor], source: str | Path
) -> None:
    """Load weights that must match the model exactly."""
    if groups := find_incompatible_keys(model.state_dict(), weights):
        raise InputError(
            f'{source}: the weights do not match the config: {format_incompatible_keys(groups, 3)}'
        )
    model.load_state_dict(weights)


def load_model(path: str | Path, bank: str | Path | None = None) -> Any:
    """Build the model that a checkpoint describes, in evaluation mode, with its ``cfg``.

    Args:
        bank: The current path of the prompt bank file that it was trained with, if any.
    """
    checkpoint = read_checkpoint(path)
    model_cfg = checkpoint['config']['model']
    if 'vocabulary' in model_cfg:
        model_cfg['vocabulary'] = checkpoint['vocabulary']
    for cfg in iterate_nested_cfgs(model_cfg) if bank else ():
        if cfg.get('type') == 'FilePromptBank' and not Path(cfg['path']).is_file():
            cfg['path'] = bank
    validate_components(model_cfg, path)
    try:
        model = MODELS.build({**model_cfg, '_scope_': 'mmrahp'})
    except (KeyError, TypeError) as error:
        raise InputError(f'{path}: its config cannot be built: {error}') from error
    load_strict_weights(model, checkpoint['state_dict'], path)
    model.cfg = checkpoint['config']
    return model.eval()


def find_last_checkpoint(work_dir: str | Path) -> Path | None:
    """The latest checkpoint in ``work_dir``, by file name, since the directory may have moved."""
    marker = Path(work_dir, 'last_checkpoint')
    return marker.with_name(Path(read_text(marker).strip()).name) if marker.is_file() else None
