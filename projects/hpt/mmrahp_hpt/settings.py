"""Finding and reading the project's configs."""

from pathlib import Path
from typing import Any

from mmengine.config import Config

from mmrahp.engine.arguments import read_config
from mmrahp.utils.errors import InputError

PACKAGE = Path(__file__).resolve().parent


def configs_dir() -> Path:
    """The config directory: inside the installed package, or beside it in a checkout."""
    installed = PACKAGE / 'configs'
    return installed if installed.is_dir() else PACKAGE.parent / 'configs'


def load_method_config(method: str, group: str, overrides: dict[str, Any] | None = None) -> Config:
    """Read ``configs/<group>/<method>.py``, or the file ``method``, and apply ``overrides``."""
    directory = configs_dir() / group
    path = Path(method) if method.endswith('.py') else directory / f'{method.lower()}.py'
    if not path.is_file():
        methods = ', '.join(sorted(file.stem for file in directory.glob('*.py')))
        raise InputError(f'the method {method!r} is neither a config file nor one of {methods}')
    return read_config(path, overrides or {})
