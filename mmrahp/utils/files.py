"""Reading and writing files, and locating the data and cache directories."""

import errno
import io
import json
import os
import re
import stat
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from mmrahp.utils.errors import InputError

STANDARD_OUTPUT = '-'

_TEMPORARY_NAME = re.compile(r'\.[0-9a-f]{32}\.partial')
_DESCRIPTOR_DIRECTORY = re.compile(r'/dev/fd|/proc/\d+/fd')
_CAPACITY_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_MAX_SYMLINK_DEPTH = 40


def get_data_dir() -> Path:
    """The root directory of the datasets: ``$MMRAHP_DATA``, or ``data``."""
    return Path(os.environ.get('MMRAHP_DATA') or 'data').expanduser()


def get_cache_dir() -> Path:
    """The cache directory: ``$MMRAHP_CACHE``, or the platform's default."""
    import platformdirs  # `mmrahp --help` imports this module.

    return Path(
        os.environ.get('MMRAHP_CACHE') or platformdirs.user_cache_dir('mmrahp')
    ).expanduser()


def is_stream(path: str | Path) -> bool:
    """Whether ``path`` is ``-``, a FIFO, a device or an open descriptor such as /dev/stdout."""
    path = os.fspath(path)
    if path == STANDARD_OUTPUT:
        return True
    with suppress(OSError):
        mode = os.stat(path).st_mode
        if not stat.S_ISREG(mode):
            return not stat.S_ISDIR(mode)
        # The shell may have redirected the descriptor to a regular file.
        for _ in range(_MAX_SYMLINK_DEPTH):
            directory = os.path.realpath(os.path.dirname(path))
            if _DESCRIPTOR_DIRECTORY.fullmatch(directory):
                return True
            path = os.path.join(directory, os.readlink(path))
    return False


def get_base_directory(path: str | Path) -> Path | None:
    """The directory that relative paths in an output file start from; None for a stream.

    A symbolic link to another directory has none either: the file can be read from both.
    """
    parent = Path(path).parent
    if is_stream(path) or os.path.dirname(os.path.realpath(path)) != os.path.realpath(parent):
        return None
    return parent


@contextmanager
def name_write_errors(path: str | Path) -> Iterator[None]:
    """Add ``path`` to a full-disk error, which the operating system reports without a file name."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        # torch.save raises a RuntimeError while it handles the OSError.
        cause = error if isinstance(error, OSError) else error.__context__
        if isinstance(cause, OSError) and cause.errno in _CAPACITY_ERRORS and not cause.filename:
            name = 'standard output' if os.fspath(path) == STANDARD_OUTPUT else os.fspath(path)
            raise OSError(cause.errno, cause.strerror, name) from error
        raise


@contextmanager
def atomic_write(path: str | Path, mode: str = 'w') -> Iterator[IO[Any]]:
    """Open a file that replaces ``path`` only once it is complete, and keeps its permissions.

    A symbolic link's target is replaced. A stream (see `is_stream`) is written directly.
    """
    with name_write_errors(path), (_open_stream if is_stream(path) else _open_atomic)(path) as file:
        if 'b' in mode:
            yield file
            return
        text = io.TextIOWrapper(file, encoding='utf-8', write_through=True)
        try:
            yield text
        finally:
            if not text.closed:
                text.detach()  # Otherwise its finalizer closes `file`.


@contextmanager
def _open_stream(path: str | Path) -> Iterator[IO[bytes]]:
    if os.fspath(path) != STANDARD_OUTPUT:
        with open(path, 'ab') as file:  # Truncating /dev/stdout would undo the shell's `>>`.
            yield file
        return
    sys.stdout.flush()
    yield sys.stdout.buffer
    sys.stdout.buffer.flush()


@contextmanager
def _open_atomic(path: str | Path) -> Iterator[IO[bytes]]:
    target = Path(os.path.realpath(path))
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(f'.{os.urandom(16).hex()}.partial')
    try:
        descriptor = _open_unnamed_file(target.parent)
        with open(temporary if descriptor is None else descriptor, 'w+b') as file:
            _copy_permissions(target, file.fileno())
            yield file
            file.flush()
            if descriptor is not None:
                source = f'/proc/self/fd/{descriptor}'
                with suppress(FileExistsError):  # A link cannot replace a file.
                    os.link(source, target, follow_symlinks=True)
                    return
                os.link(source, temporary, follow_symlinks=True)
        temporary.replace(target)
    except OSError as error:
        if {str(temporary), str(target)} & {str(error.filename), str(error.filename2)}:
            raise OSError(error.errno, error.strerror, os.fspath(path)) from error
        raise
    finally:
        with suppress(OSError):
            temporary.unlink()


def _open_unnamed_file(directory: Path) -> int | None:
    """Open a file that a killed process cannot leave behind; None without O_TMPFILE support."""
    if sys.platform == 'linux' and os.path.isdir('/proc/self/fd'):
        with suppress(OSError):
            return os.open(directory, os.O_TMPFILE | os.O_RDWR, 0o666)
    return None


def _copy_permissions(source: Path, descriptor: int) -> None:
    with suppress(FileNotFoundError):
        status = source.stat()
        if sys.platform != 'win32':
            for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
                with suppress(OSError):  # Only root may set any owner or group.
                    os.fchown(descriptor, owner, group)
        with suppress(OSError):  # FAT and some network mounts have no modes.
            os.fchmod(descriptor, stat.S_IMODE(status.st_mode))


def remove_stale_temporary_files(paths: Iterable[Path], min_age_seconds: float) -> None:
    """Delete the temporary files that `atomic_write` in a killed process left beside ``paths``."""
    for directory in {path.parent for path in paths}:
        with suppress(OSError):
            for name in filter(_TEMPORARY_NAME.fullmatch, os.listdir(directory)):
                if time.time() - (directory / name).stat().st_mtime > min_age_seconds:
                    (directory / name).unlink()


def read_text(path: str | Path) -> str:
    """Read a UTF-8 file, with or without a byte-order mark."""
    try:
        return Path(path).read_text(encoding='utf-8-sig')
    except OSError as error:
        raise InputError(f'{path}: {error.strerror}') from error
    except UnicodeDecodeError as error:
        raise InputError(f'{path}: not UTF-8 text; save it as UTF-8') from error


def read_json(path: str | Path) -> Any:
    import orjson

    try:
        return orjson.loads(read_text(path))
    except orjson.JSONDecodeError as error:
        raise InputError(f'{path}, line {error.lineno}: not valid JSON: {error.msg}') from error


def write_json(path: str | Path, value: Any, indent: int | None = 2) -> None:
    with atomic_write(path) as file:
        file.write(json.dumps(value, indent=indent, ensure_ascii=False) + '\n')
