"""The ``--import`` option, which registers a user's components before a checkpoint is loaded."""

import argparse
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from mmrahp.utils.errors import InputError


def add_import_argument(parser: argparse.ArgumentParser) -> None:
    """Add ``--import MODULE``. Parsing imports the module, so every torchrun rank does too."""
    parser.add_argument(
        '--import',
        action=_ImportAction,
        dest='imports',
        default=[],
        metavar='MODULE',
        help='import a module that registers custom components: a dotted name or a .py file '
        '(repeatable)',
    )


class _ImportAction(argparse.Action):
    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, value: Any, *_: Any
    ) -> None:
        try:
            import_user_module(value)
        except InputError as error:
            parser.exit(2, f'{parser.prog}: error: {error}\n')
        namespace.imports = [*namespace.imports, value]


def import_user_module(module: str) -> None:
    """Import a ``.py`` file, or a dotted name with the current directory on ``sys.path``."""
    path = Path(module).absolute() if module.endswith('.py') else None
    if path and not path.is_file():
        raise InputError(f'--import {module}: no such file')
    # The entry stays, so that spawned data loader workers can unpickle the module's classes.
    directory = str(path.parent if path else Path.cwd())
    if directory not in sys.path:
        sys.path.insert(0, directory)
    try:
        imported = import_module(path.stem if path else module)
    except Exception as error:
        cause = ' '.join(str(error).split())
        raise InputError(f'--import {module}: {type(error).__name__}: {cause}') from error
    if path and Path(getattr(imported, '__file__', None) or '').resolve() != path.resolve():
        raise InputError(f'--import {module}: another module is named {path.stem!r}; rename it')
