"""The output of a run: locked against other runs, and written line by line."""

import hashlib
import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from mmrahp.structures.output_formats import Encoder
from mmrahp.utils.errors import InputError
from mmrahp.utils.files import atomic_write, is_stream, name_write_errors, read_json, write_json
from mmrahp.utils.output_records import OutputRecord, read_record, write_records
from mmrahp.utils.outputs import OutputGuard

type WriteLine = Callable[[str], None]


@contextmanager
def open_output(encoder: Encoder, guard: OutputGuard) -> Iterator[WriteLine]:
    """Open an output that cannot be resumed, to transcode JSON lines into it.

    An existing file is replaced at the first call, for which an empty line suffices. The footer
    is written even if the run is interrupted.
    """
    path, is_started = encoder.path, False
    guard.check_writable(path, encoder.SUFFIXES)
    with ExitStack() as stack:
        if is_stream(path):
            write_text = stack.enter_context(open_stream(path))
        else:
            output = OutputFile(path, guard)
            stack.enter_context(output.lock())
            guard.check(path)
            write_text = output.write_line

        def write_line(line: str) -> None:
            nonlocal is_started
            if not is_started:
                write_text(encoder.header)
                is_started = True
            if line:
                write_text(encoder.encode_line(line))

        try:
            yield write_line
        finally:
            if is_started and encoder.footer:
                write_text(encoder.footer)


@contextmanager
def open_stream(path: str | Path) -> Iterator[WriteLine]:
    """Write lines to standard output, a FIFO or a device, each as soon as it is ready."""
    with atomic_write(path, 'wb') as stream:

        def write_line(line: str) -> None:
            stream.write(line.encode())
            stream.flush()

        yield write_line


class OutputFile:
    """A regular file that is valid up to its last newline, whenever the process is killed.

    Its content changes only once the first line is ready. The run's settings are kept in the
    output record, and until the run ends also in a hidden file beside the output, which a job that
    restarts on another machine can read.

    Args:
        get_metadata: Returns the run's settings as JSON values; none if it cannot be resumed.

    Attributes:
        existed: Whether the file existed before this run.
        is_unmodified: Whether its content is exactly what mmrahp wrote. Only then is the result
            recorded as mmrahp's, so corrections stay protected after a resume.
    """

    def __init__(
        self, path: Path, guard: OutputGuard, get_metadata: Callable[[], dict[str, Any]] = dict
    ) -> None:
        self.path = path
        self.existed = path.exists()
        self.is_unmodified = True
        self._guard = guard
        self._get_metadata = get_metadata
        self._target = Path(os.path.realpath(path))
        self._metadata_path = self._target.with_name(f'.{self._target.name}.resume')
        self._metadata_json: str | None = None
        self._checksum = hashlib.sha256()
        self._kept_size: int | None = None
        self._resumed_size = 0
        self._is_used = False
        self._file: IO[bytes]

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Open and lock the file. The lock is released when the process exits."""
        self._target.parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            self._file = stack.enter_context(open(self.path, 'a+b', buffering=0))
            if not _try_lock(self._file) or not self._is_current():
                raise InputError(f'{self.path}: another run is writing to it')
            stack.callback(self._remove_if_unused)
            yield
            if self._metadata_json is not None or self._kept_size:
                self._start_writing()
                self._metadata_path.unlink(missing_ok=True)

    def read_metadata(self) -> dict[str, Any] | None:
        """The settings of the run that wrote the file; None if they are lost."""
        with suppress(InputError):
            if isinstance(metadata := read_json(self._metadata_path), dict):
                return metadata
        record = read_record(self.path)
        return json.loads(record.metadata) if record and record.metadata else None

    def keep_prefix(self, size: int) -> None:
        """Append after the first ``size`` bytes, instead of replacing the file."""
        self._kept_size, record = size, read_record(self.path)
        self._resumed_size = os.fstat(self._file.fileno()).st_size
        self._file.seek(0)
        while chunk := self._file.read(min(size - self._file.tell(), 1 << 20)):
            self._checksum.update(chunk)
        is_recorded = record is not None and record.checksum == self._checksum.hexdigest()
        self.is_unmodified = is_recorded or not size

    def write_line(self, line: str) -> None:
        self._start_writing()
        self._append(line.encode())
        self._is_used = True

    def _start_writing(self) -> None:
        if self._metadata_json is not None:
            return
        metadata = self._get_metadata()
        if self._kept_size is None:
            self._guard.check(self.path)  # It may have been modified while the model loaded.
        elif os.fstat(self._file.fileno()).st_size != self._resumed_size:
            raise InputError(f'{self.path}: was modified during the run; resume it again')
        # Truncated first, so that no kill leaves old lines under the new settings.
        self._file.truncate(self._kept_size or 0)
        if metadata:
            write_json(self._metadata_path, metadata)
        else:
            self._metadata_path.unlink(missing_ok=True)
        self._metadata_json = json.dumps(metadata)
        if self._kept_size:
            self._file.seek(-1, os.SEEK_END)
            self._append(b'' if self._file.read(1) == b'\n' else b'\n')

    def _append(self, data: bytes) -> None:
        if not self._is_current():
            raise InputError(f'{self.path}: was replaced or deleted during the run')
        remaining = data
        with name_write_errors(self.path):
            while remaining:
                remaining = remaining[self._file.write(remaining) :]
        self._checksum.update(data)
        checksum = self._checksum.hexdigest() if self.is_unmodified else ''
        write_records({self.path: OutputRecord(checksum, self._metadata_json or '')})

    def _is_current(self) -> bool:
        """Whether the path still names the open file."""
        return self.path.exists() and os.path.samestat(
            self.path.stat(), os.fstat(self._file.fileno())
        )

    def _remove_if_unused(self) -> None:
        if (
            not (self.existed or self._is_used)
            and self._is_current()
            and not self.path.stat().st_size
        ):
            self._target.unlink()
            self._metadata_path.unlink(missing_ok=True)


def _try_lock(file: IO[bytes]) -> bool:
    if sys.platform != 'win32':
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # Any other error means that the file system has no locks.
            return not isinstance(error, BlockingIOError)
    return True
