"""The names that `--model` and `--detector` take, resolved without importing torch."""

import json
from pathlib import Path
from typing import Any

from mmrahp.utils.output_records import compute_checksum
from mmrahp.utils.resources import list_builtin_models

DEFAULT_MODEL = 'siglip_corpus'
LIGHT_MODEL = 'owlvit_vrd'
# The light model on an input of 576 pixels, not 768.
FAST_MODEL, FAST_GRID = 'fast', 18


def resolve_model_name(model: str | Path | None) -> str:
    """The builtin name or the path of the weights that ``model`` selects."""
    return LIGHT_MODEL if model == FAST_MODEL else str(model or DEFAULT_MODEL)


def get_checkpoint_path(model: str | None) -> Path:
    """The file that holds the weights of a builtin model's name or of a path."""
    name = resolve_model_name(model)
    return list_builtin_models().get(name, Path(name))


def read_builtin_model_cfg(name: str) -> dict[str, Any]:
    """A builtin model's ``model`` config, from its file's header."""
    from safetensors import safe_open

    with safe_open(get_checkpoint_path(name), 'numpy') as file:
        return json.loads(file.metadata()['mmrahp'])['config']['model']


def compute_detector_identity(detector: str) -> str:
    """The checksums of a local detector's files; for one on the Hub, its name and revision."""
    from mmrahp.encoders.hub import find_local_file, parse_model_name

    if not (config_path := find_local_file(detector, 'config.json')):
        return '@'.join(parse_model_name(detector))
    paths = sorted(config_path.parent.iterdir())
    suffixes = '.json', '.txt', '.safetensors', '.bin'
    return ' '.join(compute_checksum(path) for path in paths if path.suffix in suffixes)
