"""The guard through which every command writes its output files."""

import argparse
import errno
import hashlib
import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from mmrahp.utils.errors import InputError
from mmrahp.utils.files import STANDARD_OUTPUT, atomic_write, is_stream, write_json
from mmrahp.utils.output_records import OutputRecord, compute_checksum, read_record, write_records

JSON_LINES_SUFFIXES = ('.jsonl', '.ndjson')
# Suffixes that name a format. Those of `run.1`, `model.v2` and mktemp's `tmp.Xa3k9QpL2z` do not.
_FORMAT_SUFFIX = re.compile(r'\.(?!(tmp|part|out|v\d+)$)([a-z][a-z0-9]{0,7}|safetensors|7z)')


def add_overwrite_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        '--overwrite',
        action='store_true',
        help='also replace files that mmrahp did not write, or that were modified since',
    )


class OutputGuard:
    """Protects inputs, and without ``overwrite`` every file but mmrahp's own unmodified outputs.

    Example:
        >>> guard = OutputGuard(args.overwrite, inputs=[args.config, args.checkpoint])
        >>> guard.check(args.out, ['.json'])  # before the expensive work
        >>> guard.write_json(args.out, compute_metrics())

    Args:
        overwrite: Whether files without a matching record may be replaced.
        inputs: Paths that are never replaced, under any name or link. Items that name no file,
            such as None or an inline class list, are ignored.
    """

    def __init__(self, overwrite: bool = False, inputs: Iterable[str | Path | None] = ()) -> None:
        self.overwrite = overwrite
        self._inputs = list(inputs)
        self._approved: dict[str, tuple[int, ...]] = {}

    def add_inputs(self, inputs: Iterable[str | Path | None]) -> None:
        self._inputs.extend(inputs)
        vars(self).pop('_input_identities', None)

    def check(self, path: str | Path | None, suffixes: Collection[str] = ()) -> None:
        """Raise unless ``path`` may be replaced. None passes, for an option that was omitted.

        Args:
            suffixes: The valid suffixes of the output format; empty to accept any.
        """
        if path is None:
            return
        self.check_writable(path, suffixes)
        if self.overwrite or not os.path.isfile(path) or is_stream(path):
            return
        status = os.stat(path)
        version = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        if not status.st_size or self._approved.get(os.fspath(path)) == version:
            return
        record = read_record(path)
        if record is None or record.checksum != compute_checksum(path):
            cause = 'was modified after mmrahp wrote it'
            if record is None:
                cause = 'exists, and mmrahp has no record of writing it'
            raise InputError(f'{path}: {cause}; choose another path, or add --overwrite')
        self._approved[os.fspath(path)] = version

    def check_writable(self, path: str | Path, suffixes: Collection[str] = ()) -> None:
        """The part of `check` that ``overwrite`` does not skip."""
        if os.fspath(path) == STANDARD_OUTPUT:
            return
        if os.path.isdir(path):
            raise InputError(f'{path}: is a directory, but the output is a file')
        identity = _get_identity(path)
        if identity and identity in self._input_identities:
            raise InputError(f'{path}: is the input of this command, so it is never overwritten')
        suffix = Path(path).suffix.lower()
        if suffixes and suffix not in suffixes and _FORMAT_SUFFIX.fullmatch(suffix):
            raise InputError(
                f'{path}: the output is not in {suffix} format; '
                f'its name must end in {" or ".join(suffixes)}'
            )
        if not is_stream(path):
            _check_permissions(path)

    def check_directory(self, path: str | Path) -> None:
        """Raise unless ``path`` is or can become a directory. Its files need their own `check`."""
        if os.fspath(path) == STANDARD_OUTPUT:
            raise InputError('this output is a directory, so it cannot be standard output (-)')
        if os.path.isdir(path):
            return
        import mimetypes

        is_data_file = Path(path).suffix.lower() in (*JSON_LINES_SUFFIXES, '.h5')
        if os.path.exists(path) or is_data_file or any(mimetypes.guess_file_type(path)):
            raise InputError(f'{path}: names a file, but this output is a directory')

    @contextmanager
    def track(self, path: str | Path, metadata: str = '') -> Iterator[None]:
        """Check ``path``, let the body write it with `atomic_write`, and record the result."""
        self.check(path)
        yield
        if not is_stream(path):
            write_records({path: OutputRecord(compute_checksum(path), metadata)})

    @contextmanager
    def open(self, path: str | Path, mode: str = 'w', metadata: str = '') -> Iterator[IO[Any]]:
        """Like `atomic_write`, checked and recorded."""
        with self.track(path, metadata), atomic_write(path, mode) as file:
            yield file
            self.check(path)  # It may have been modified while the body ran.

    def copy_files(self, copies: Iterable[tuple[Path, Path]]) -> None:
        """Copy each small (source, target), with one transaction for all their records."""
        records: dict[str | Path, OutputRecord] = {}
        try:
            for source, target in copies:
                content = source.read_bytes()
                if target.exists():
                    self.check(target)
                with atomic_write(target, 'wb') as file:
                    file.write(content)
                records[target] = OutputRecord(hashlib.sha256(content).hexdigest())
        finally:
            write_records(records)

    def write_json(self, path: str | Path, value: Any, indent: int | None = 2) -> None:
        with self.track(path):
            write_json(path, value, indent)

    @cached_property
    def _input_identities(self) -> set[tuple[int, int] | None]:
        """Computed for the first output that exists, as a run may have 100,000 input images."""
        return {_get_identity(path) for path in self._inputs if isinstance(path, str | Path)}


def _get_identity(path: str | Path) -> tuple[int, int] | None:
    if not os.path.isfile(path):
        return None
    status = os.stat(path)
    return status.st_dev, status.st_ino


def _check_permissions(path: str | Path) -> None:
    target = Path(os.path.realpath(path))
    if os.path.islink(target):
        raise InputError(f'{path}: {os.strerror(errno.ELOOP)}')
    directory = next(parent for parent in target.parents if os.path.exists(parent))
    if not directory.is_dir():
        raise InputError(f'{path}: {directory} is not a directory')
    if not os.access(directory, os.W_OK | os.X_OK):
        raise InputError(f'{path}: the directory {directory} is read-only')
    # A rename would replace a read-only file, which the user has chosen to protect.
    if target.exists() and not os.access(target, os.W_OK):
        raise InputError(f'{path}: the file is read-only')
