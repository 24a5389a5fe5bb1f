"""Parsing ``--cfg-options``, and applying it so that no override is silently ignored."""

import argparse
import re
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any

from mmrahp.utils.errors import InputError

if TYPE_CHECKING:  # Importing MMEngine would slow down `--help`.
    from mmengine.config import Config

# The top-level keys that the Runner and the tools read.
TOP_LEVEL_KEYS = {
    'activation_checkpointing', 'allow_random_frozen_weights', 'auto_scale_lr', 'compile',
    'custom_hooks', 'custom_imports', 'data_preprocessor', 'default_hooks', 'default_scope',
    'efficient_conv_bn_eval', 'env_cfg', 'experiment_name', 'find_unused_parameters', 'load_from',
    'log_level', 'log_processor', 'model', 'model_wrapper_cfg', 'optim_wrapper', 'param_scheduler',
    'randomness', 'resume', 'sweep', 'sync_bn', 'teacher', 'visualizer', 'work_dir',
    *(f'{split}_{part}' for split in ('train', 'val', 'test') for part in ('cfg', 'dataloader')),
    'val_evaluator', 'test_evaluator',
}  # fmt: skip
# Sections that accept any key without an error. Everywhere else, a constructor rejects a typo.
SECTION_KEYS = {
    'auto_scale_lr': 'enable base_batch_size',
    'custom_imports': 'imports allow_failed_imports',
    'default_hooks.checkpoint': 'type priority interval by_epoch save_optimizer out_dir rule '
    'save_param_scheduler max_keep_ckpts save_last save_best greater_keys less_keys '
    'file_client_args filename_tmpl backend_args published_keys save_begin',
    'env_cfg': 'cudnn_benchmark mp_cfg dist_cfg resource_limit',
    'optim_wrapper.clip_grad': 'type max_norm norm_type clip_value error_if_nonfinite foreach',
    'optim_wrapper.paramwise_cfg': 'custom_keys bias_lr_mult bias_decay_mult norm_decay_mult '
    'dwconv_decay_mult flat_decay_mult dcn_offset_lr_mult bypass_duplicate',
    'sweep': 'key values labels seeds',
}
# MMDetection reads these as plain dicts, so only the keys that the config file has are known.
PLAIN_SECTIONS = re.compile(r'model\.detector\.(train|test)_cfg\b')
CLOSING_BRACKETS = {'[': ']', '(': ')'}


def add_cfg_options_argument(parser: argparse.ArgumentParser, example: str) -> None:
    """Add the repeatable ``--cfg-options``, whose value is a list of (key, value) pairs."""
    parser.add_argument(
        '--cfg-options',
        nargs='+',
        action='extend',
        type=parse_override,
        default=[],
        metavar='KEY=VALUE',
        help=f'override keys of the config, as in {example}',
    )


def parse_override(text: str) -> tuple[str, Any]:
    """Parse ``KEY=VALUE``, as the ``type`` of an argparse option."""
    key, separator, value = text.partition('=')
    if not separator or not key.strip():
        raise argparse.ArgumentTypeError(
            f'{text!r} is not KEY=VALUE; put quotes around an option that contains a space'
        )
    return key.strip(), parse_value(value)


def parse_value(text: str) -> Any:
    """Parse as MMEngine's ``DictAction`` does, but keep the spaces inside a value."""
    text = text.strip().strip('\'"')
    items = _split_items(text)
    if len(items) > 1:
        return [parse_value(item) for item in items if item.strip()]
    if text and CLOSING_BRACKETS.get(text[0]) == text[-1]:
        values = [parse_value(item) for item in _split_items(text[1:-1]) if item.strip()]
        return values if text[0] == '[' else tuple(values)
    for number_type in (int, float):
        try:
            return number_type(text)
        except ValueError:
            continue
    return None if text == 'None' else {'true': True, 'false': False}.get(text.lower(), text)


def _split_items(text: str) -> list[str]:
    """Split at the commas outside brackets."""
    items, depth = [''], 0
    for character in text:
        depth += (character in '[(') - (character in '])')
        if character == ',' and depth == 0:
            items.append('')
        else:
            items[-1] += character
    if depth:
        raise argparse.ArgumentTypeError(f'{text!r} has unbalanced brackets')
    return items


def apply_overrides(cfg: Config, overrides: Mapping[str, Any]) -> None:
    """Merge dotted keys into ``cfg``.

    Raises:
        InputError: A key is unknown, or nothing would read it.
    """
    for key in overrides:
        _validate_key(cfg, key)
    try:
        cfg.merge_from_dict(dict(overrides))
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f'{cfg.filename}: cannot override {", ".join(overrides)}: {error}'
        ) from error
    validate_sections(cfg)
    selected = _get_nested(cfg, 'model.classifier')
    for key in overrides:
        match = re.match(r'model\.classifiers\.([^.]+)', key)
        if match and match[1] != selected and _get_nested(cfg, 'sweep') is None:
            raise InputError(f'{key} has no effect, since model.classifier is {selected!r}')


def validate_sections(cfg: Config) -> None:
    """Reject unknown keys in ``SECTION_KEYS``, unless a custom class reads that section."""
    has_custom_constructor = _get_nested(cfg, 'optim_wrapper.constructor') is not None
    for path, keys in SECTION_KEYS.items():
        section = _get_nested(cfg, path)
        if not isinstance(section, Mapping) or (has_custom_constructor and 'paramwise' in path):
            continue
        if path.endswith('checkpoint') and section.get('type') not in (None, 'CheckpointHook'):
            continue
        for key in section:
            _require_known_key(cfg, f'{path}.', key, keys.split())


def _validate_key(cfg: Config, key: str) -> None:
    parts = key.split('.')
    if parts[0].endswith('_pipeline') and parts[0] in cfg:
        loader = parts[0].replace('_pipeline', '_dataloader')
        raise InputError(
            f'{key} has no effect, since the dataset holds a copy of {parts[0]}; '
            f'set {".".join([loader, "dataset.pipeline", *parts[1:]])}'
        )
    _require_known_key(cfg, '', parts[0], {*TOP_LEVEL_KEYS, *cfg.keys()})
    for depth in range(1, len(parts)):
        path = '.'.join(parts[:depth])
        section = _get_nested(cfg, path)
        is_plain = isinstance(section, Mapping) and 'type' not in section
        if is_plain and PLAIN_SECTIONS.match(path):
            _require_known_key(cfg, f'{path}.', parts[depth], section)


def _require_known_key(cfg: Config, prefix: str, key: str, known_keys: Collection[str]) -> None:
    if key not in known_keys:
        matches = get_close_matches(key, known_keys, n=1)
        hint = f'; did you mean {prefix}{matches[0]}?' if matches else ''
        raise InputError(f'{prefix}{key}: {cfg.filename} has no such setting{hint}')


def _get_nested(cfg: Config, path: str) -> Any:
    value: Any = cfg
    for part in path.split('.'):
        value = value.get(part) if hasattr(value, 'get') else None
    return value
