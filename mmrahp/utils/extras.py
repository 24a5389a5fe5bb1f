"""Importing optional dependencies."""

from collections.abc import Iterator
from contextlib import contextmanager

from mmrahp.utils.errors import InputError


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Turn a missing module into an ``InputError`` with the command that installs ``extra``."""
    try:
        yield
    except ModuleNotFoundError as error:
        command = 'make install' if extra == 'hosts' else f'pip install ".[{extra}]"'
        raise InputError(
            f'this needs {error.name}: run `{command}` in the project directory'
        ) from error
    except ImportError as error:
        if 'libGL' not in str(error):
            raise
        raise InputError(
            'the installed OpenCV needs libGL, which this system lacks: run `make install`, or '
            '`pip install --force-reinstall --no-deps -r requirements/train.txt`'
        ) from error
