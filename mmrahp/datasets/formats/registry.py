"""The registry of file formats. MMEngine's is not used, since importing it takes seconds."""

import pkgutil
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mmrahp.datasets.formats.base import Reader

_readers: dict[str, type[Reader]] = {}


def register_format[T: Reader](name: str) -> Callable[[type[T]], type[T]]:
    """Return a class decorator that makes a reader available as ``--from NAME``."""

    def register(reader: type[T]) -> type[T]:
        if (existing := _readers.setdefault(name, reader)) is not reader:
            raise ValueError(f'the format {name!r} is already registered by {existing.__module__}')
        return reader

    return register


def get_readers() -> dict[str, type[Reader]]:
    """Return the readers by format name; those from outside this package come first."""
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        import_module(f'{__package__}.{module.name}')

    def get_sort_key(name: str) -> tuple[bool, str]:
        return _readers[name].__module__.startswith(f'{__package__}.'), name

    return {name: _readers[name] for name in sorted(_readers, key=get_sort_key)}
