"""Running a checkpoint's detector as it was trained.

Weights match by shape under a wrong stride, box convention, input normalization or class order, and
then give wrong results. So all of those come from the checkpoint, not from the host's config.
"""

import logging
from collections.abc import Iterator, Mapping, MutableMapping
from pathlib import Path
from typing import Any

import torch
from mmengine.logging import print_log
from torch import Tensor, nn

from mmrahp.engine.checkpoint import to_plain
from mmrahp.engine.trust import validate_components
from mmrahp.structures.vocabulary import normalize_name
from mmrahp.utils.errors import InputError

#: Keys of a detector's config that belong to a run, so the config's values take precedence. They
#: include those that name files, since an untrusted checkpoint must not choose what is opened.
RUN_KEYS = {
    'train_cfg', 'test_cfg', 'loss_cls', 'loss_bbox', 'loss_iou', 'loss_centerness',
    'sync_cls_avg_factor', 'denoise', 'dn_cfg', 'dropout', 'ffn_drop', 'drop_path_rate',
    'frozen_stages', 'norm_eval', 'requires_grad', 'with_cp', 'num_cp', 'use_checkpoint',
    'checkpoint_activations',
    'init_cfg', 'pretrained', 'name', 'lang_model_name',
}  # fmt: skip
#: Keys of ``data_preprocessor`` that the detector's weights depend on.
NORMALIZATION_KEYS = {'mean', 'std', 'rgb_to_bgr'}
#: The subset of these keys in a detector's config identifies its architecture.
ARCHITECTURE_KEYS = {'rpn_head', 'encoder', 'language_model'}
#: The layers whose rows are classes, with the background last, in Faster R-CNN and DETR.
CLASS_LAYERS = ('detector.roi_head.bbox_head.fc_cls', 'detector.bbox_head.fc_cls')
#: Faster R-CNN's box layer, with four rows for each class.
BOX_LAYER = 'detector.roi_head.bbox_head.fc_reg'
#: The bias of a class that is never detected; finite in float16.
DISABLED_LOGIT = -1e4


def adopt_detector(
    model_cfg: MutableMapping[str, Any], checkpoint: Mapping[str, Any], source: str | Path
) -> str | None:
    """Give ``model_cfg`` the detector that ``checkpoint`` describes, if it describes one.

    Returns:
        A log message that lists the changed keys, or None if there are none.
    """
    stored, current = _get_stored_detector(checkpoint), to_plain(model_cfg.get('detector'))
    if stored is None or not isinstance(current, dict):
        return None
    preprocessor = to_plain(model_cfg.get('data_preprocessor') or {})
    adopted_preprocessor = {
        **(checkpoint['config']['model'].get('data_preprocessor') or {}),
        **{key: value for key, value in preprocessor.items() if key not in NORMALIZATION_KEYS},
    }
    normalization_changes = [
        *_list_differences(adopted_preprocessor, preprocessor, '.data_preprocessor')
    ]
    if ARCHITECTURE_KEYS & stored.keys() != ARCHITECTURE_KEYS & current.keys():
        # Only the backbone's weights can match.
        if normalization_changes:
            raise InputError(
                f"{source}: it holds another type of detector than the config's, with another "
                'input normalization'
            )
        return None
    adopted = _merge_run_keys(stored, current)
    if 'type' in current:  # The config's choice of detector class always holds.
        adopted['type'] = current['type']
    if not (changed := [*_list_differences(adopted, current), *normalization_changes]):
        return None
    stored_preprocessor = checkpoint['config']['model'].get('data_preprocessor')
    validate_components(
        dict(detector=_merge_run_keys(stored, {}), data=stored_preprocessor), source
    )
    model_cfg['detector'] = adopted
    if adopted_preprocessor:
        model_cfg['data_preprocessor'] = adopted_preprocessor
    else:
        model_cfg.pop('data_preprocessor', None)
    if any(key.startswith(('backbone', 'data_preprocessor')) for key in changed):
        model_cfg['backbone_weights'] = None
    return f'model.detector follows {source} in: {", ".join(changed)}'


def _get_stored_detector(checkpoint: Mapping[str, Any]) -> Mapping[str, Any] | None:
    if 'format_version' not in checkpoint:
        return None
    detector = checkpoint.get('config', {}).get('model', {}).get('detector')
    return detector if isinstance(detector, Mapping) else None


def _merge_run_keys(stored: Any, current: Any) -> Any:
    """``stored``, with the ``RUN_KEYS`` of ``current`` in place of its own, at any depth."""
    if not isinstance(stored, Mapping):
        return stored
    current = current if isinstance(current, Mapping) else {}
    return {
        key: current[key] if key in RUN_KEYS else _merge_run_keys(stored[key], current.get(key))
        for key in {**current, **stored}
        if key in (current if key in RUN_KEYS else stored)
    }


def _list_differences(adopted: Any, current: Any, path: str = '') -> Iterator[str]:
    if isinstance(adopted, Mapping) and isinstance(current, Mapping):
        for key in {**current, **adopted}:
            yield from _list_differences(adopted.get(key), current.get(key), f'{path}.{key}')
    elif isinstance(adopted, list | tuple) and isinstance(current, list | tuple):
        # A .safetensors header stores tuples as lists.
        if list(adopted) != list(current):
            yield path[1:]
    elif adopted != current:
        yield path[1:]


def align_detector_classes(
    model: Any, checkpoint: Mapping[str, Any], source: str | Path
) -> dict[str, Tensor]:
    """The checkpoint's weights, with the detector's class rows in the order of ``model``'s names.

    A class that the checkpoint lacks starts from the mean row if the layer trains. If the layer is
    frozen, the class can never be detected, which only PredCls allows.
    """
    weights = dict(checkpoint['state_dict'])
    modules = dict(model.named_modules())
    layer = next((n for n in CLASS_LAYERS if n in modules and f'{n}.bias' in weights), None)
    if layer is None or _get_stored_detector(checkpoint) is None:
        return weights
    stored = [normalize_name(name) for name in checkpoint['vocabulary']['objects']]
    expected = [normalize_name(name) for name in model.vocabulary.objects]
    if stored == expected:
        return weights
    stored_ids = {name: index for index, name in enumerate(stored)}
    class_ids = torch.tensor([stored_ids.get(name, -1) for name in expected])
    is_frozen = not modules[layer].bias.requires_grad
    if missing := [name for name in expected if name not in stored_ids]:
        _report_missing_classes(model, missing, is_frozen, source)
    for parameter, disabled in (('weight', 0.0), ('bias', DISABLED_LOGIT)):
        foreground, background = weights[f'{layer}.{parameter}'].split([len(stored), 1])
        fill = torch.full_like(background, disabled) if is_frozen else foreground.mean(0, True)
        weights[f'{layer}.{parameter}'] = torch.cat(
            [torch.cat([foreground, fill])[class_ids], background]
        )
        deltas = weights.get(f'{BOX_LAYER}.{parameter}')
        if deltas is not None and len(deltas) == 4 * len(stored):
            deltas = deltas.unflatten(0, (-1, 4))
            deltas = torch.cat([deltas, deltas.mean(0, True)])[class_ids]
            weights[f'{BOX_LAYER}.{parameter}'] = deltas.flatten(0, 1)
    return weights


def _report_missing_classes(
    model: nn.Module, missing: list[str], is_frozen: bool, source: str | Path
) -> None:
    cause = (
        f"{source}: its detector lacks {len(missing)} of the dataset's object classes, "
        f'such as {missing[0]!r}'
    )
    task = getattr(model, 'task', None)
    if is_frozen and task != 'predcls':
        raise InputError(
            f'{cause}, and it is frozen, so model.task={task} could never predict them; '
            'train a detector on this dataset'
        )
    effect = (
        'PredCls needs none, but they will never be detected'
        if is_frozen
        else 'their rows start from the mean row'
    )
    print_log(f'{cause}; {effect}', 'current', logging.WARNING)
