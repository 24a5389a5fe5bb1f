"""An index's SQLite file. Each image is one transaction, so a killed run loses no earlier one."""

import itertools
import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mmrahp.utils.errors import InputError

FILENAME = 'index.sqlite'
FORMAT_VERSION = 1
APPLICATION_ID = int.from_bytes(b'RAHP')
LOCK_TIMEOUT_SECONDS = 600
# A chunk of summaries, converted to float32, should stay in the CPU's cache.
SUMMARIES_PER_CHUNK = 128

# Features are keyed by the file's content, so a moved or copied file is not processed again. The
# summaries have their own table, which every query reads in full.
_SCHEMA = f"""
PRAGMA page_size = 16384;
BEGIN;
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
CREATE TABLE metadata (key TEXT PRIMARY KEY, value TEXT NOT NULL) STRICT;
CREATE TABLE contents (
    id INTEGER PRIMARY KEY, checksum TEXT NOT NULL UNIQUE,
    width INTEGER NOT NULL, height INTEGER NOT NULL
) STRICT;
CREATE TABLE summaries (
    id INTEGER PRIMARY KEY REFERENCES contents ON DELETE CASCADE, data BLOB NOT NULL
) STRICT;
CREATE TABLE features (
    id INTEGER PRIMARY KEY REFERENCES contents ON DELETE CASCADE, data BLOB NOT NULL
) STRICT;
CREATE TABLE files (
    path TEXT PRIMARY KEY, size INTEGER NOT NULL, mtime_ns INTEGER NOT NULL,
    content_id INTEGER NOT NULL REFERENCES contents
) STRICT;
CREATE INDEX files_by_content ON files (content_id);
"""


class IncompatibleIndexError(InputError):
    """The file is not an index of this format and model."""


class FileRecord(NamedTuple):
    """An image file's absolute ``path``, and the version of it that was indexed."""

    path: str
    size: int
    mtime_ns: int
    checksum: str


class ContentRecord(NamedTuple):
    """An image's upright (width, height), its summary, and its compressed features."""

    size: tuple[int, int]
    summary: bytes
    features: bytes


def is_index(path: str | os.PathLike) -> bool:
    return os.path.isfile(os.path.join(path, FILENAME))


def create_store(directory: Path, metadata: Mapping[str, str]) -> None:
    """Create an empty index, in one transaction. Its file must be absent or empty."""
    with _connect(directory / FILENAME, 'rwc') as connection:
        connection.executescript(_SCHEMA)
        rows = {**metadata, 'directory': os.path.abspath(directory)}.items()
        connection.executemany('INSERT INTO metadata VALUES (?, ?)', rows)
        connection.commit()


@contextmanager
def open_store(directory: Path) -> Iterator[IndexStore]:
    if not is_index(directory):
        raise InputError(f'{directory}: not an index; create one with `mmrahp index`')
    # Unlike 'ro', this mode can roll back a killed writer's journal. It also opens read-only files.
    with _connect(directory / FILENAME, 'rw') as connection:
        yield IndexStore(directory, connection)


@contextmanager
def _connect(path: Path, mode: str) -> Iterator[sqlite3.Connection]:
    uri = f'{path.absolute().as_uri()}?mode={mode}'
    try:
        with closing(sqlite3.connect(uri, timeout=LOCK_TIMEOUT_SECONDS, uri=True)) as connection:
            connection.executescript('PRAGMA trusted_schema = OFF; PRAGMA foreign_keys = ON')
            yield connection
    except sqlite3.Error as error:
        if getattr(error, 'sqlite_errorname', '') in ('SQLITE_NOTADB', 'SQLITE_CORRUPT'):
            raise IncompatibleIndexError(f'{path}: corrupt, or not an index ({error})') from error
        raise InputError(f'{path}: {error}') from error


class IndexStore:
    """An open index, for one thread.

    Attributes:
        metadata: ``model``, ``model_checksum``, and the ``directory`` in which it was last updated.
    """

    def __init__(self, directory: Path, connection: sqlite3.Connection) -> None:
        self._directory, self._connection = os.path.abspath(directory), connection
        self.path = directory / FILENAME
        [(application_id, version)] = connection.execute(
            'SELECT * FROM pragma_application_id, pragma_user_version'
        )
        if application_id != APPLICATION_ID:
            raise IncompatibleIndexError(f'{self.path}: not an index that mmrahp wrote')
        if version != FORMAT_VERSION:
            raise IncompatibleIndexError(
                f'{self.path}: has format version {version}, but this release of mmrahp reads '
                f'version {FORMAT_VERSION}'
            )
        self.metadata: dict[str, str] = dict(connection.execute('SELECT key, value FROM metadata'))
        if missing := {'model', 'model_checksum', 'directory'} - self.metadata.keys():
            raise IncompatibleIndexError(f'{self.path}: its metadata has no {min(missing)!r}')

    def begin_snapshot(self) -> None:
        """Make all further reads see one state of the index, while a writer waits."""
        self._connection.execute('BEGIN')

    def count_files(self) -> int:
        return self._connection.execute('SELECT count(*) FROM files').fetchone()[0]

    def list_files(self) -> list[FileRecord]:
        statement = (
            'SELECT path, size, mtime_ns, checksum FROM files JOIN contents ON id = content_id'
        )
        return list(map(FileRecord._make, self._connection.execute(statement)))

    def list_checksums(self) -> set[str]:
        return {value for (value,) in self._connection.execute('SELECT checksum FROM contents')}

    def list_content_ids(self) -> list[int]:
        """The contents in the order of :meth:`read_summaries`."""
        return [i for (i,) in self._connection.execute('SELECT id FROM contents ORDER BY id')]

    def read_summaries(self, dtype: np.dtype) -> Iterator[np.ndarray]:
        """Yield all summaries in chunks, so that memory does not grow with the index."""
        rows = self._connection.execute('SELECT data FROM summaries ORDER BY id')
        for chunk in itertools.batched(rows, SUMMARIES_PER_CHUNK, strict=False):
            data = bytearray().join(summary for (summary,) in chunk)
            if len(data) != len(chunk) * dtype.itemsize:
                raise InputError(f'{self.path}: corrupt; a summary has the wrong size')
            yield np.frombuffer(data, dtype)

    def read_features(self, content_id: int) -> tuple[tuple[int, int], bytes]:
        """An image's (width, height) and compressed features."""
        statement = 'SELECT width, height, data FROM contents JOIN features USING (id) WHERE id = ?'
        if not (row := self._connection.execute(statement, [content_id]).fetchone()):
            raise InputError(f'{self.path}: corrupt; image {content_id} has no features')
        return row[:2], row[2]

    def list_paths(self, content_id: int) -> list[str]:
        """The present paths of the files with this content."""
        statement = 'SELECT path, size FROM files WHERE content_id = ?'
        return [
            self._locate_file(*row) for row in self._connection.execute(statement, [content_id])
        ]

    def write_file(self, file: FileRecord, content: ContentRecord | None) -> None:
        """Add or update ``file``. ``content`` may be None if its checksum is already stored."""
        execute = self._connection.execute
        with self._connection:
            if content:
                statement = 'INSERT OR IGNORE INTO contents VALUES (NULL, ?, ?, ?) RETURNING id'
                for (content_id,) in execute(statement, (file.checksum, *content.size)).fetchall():
                    execute('INSERT INTO summaries VALUES (?, ?)', (content_id, content.summary))
                    execute('INSERT INTO features VALUES (?, ?)', (content_id, content.features))
            execute('REPLACE INTO files SELECT ?, ?, ?, id FROM contents WHERE checksum = ?', file)

    def remove_files(self, paths: Iterable[str]) -> None:
        """Remove ``paths``, and every content that no file has."""
        execute = self._connection.execute
        with self._connection:
            for path in paths:
                execute('DELETE FROM files WHERE path = ?', [path])
            execute('DELETE FROM contents WHERE id NOT IN (SELECT content_id FROM files)')

    def update_paths(self) -> None:
        """After the index has moved, store its directory and the present path of each file."""
        if self.metadata['directory'] == self._directory:
            return
        execute = self._connection.execute
        with self._connection:
            rows = execute('DELETE FROM files RETURNING *').fetchall()
            for path, size, *values in rows:
                row = self._locate_file(path, size), size, *values
                execute('REPLACE INTO files VALUES (?, ?, ?, ?)', row)
            execute("UPDATE metadata SET value = ? WHERE key = 'directory'", [self._directory])
        self.metadata['directory'] = self._directory

    def _locate_file(self, path: str, size: int) -> str:
        """Where a file of ``size`` bytes has moved together with the index, or else ``path``."""
        with suppress(OSError, ValueError):  # Windows has no relative path between drives.
            relative_path = os.path.relpath(path, self.metadata['directory'])
            moved_path = os.path.normpath(os.path.join(self._directory, relative_path))
            if os.path.getsize(moved_path) == size:
                return moved_path
        return path
