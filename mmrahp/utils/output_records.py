"""The record of which files commands wrote: a checksum for each real path, in the cache.

A record that is lost, corrupt or unwritable only makes `OutputGuard` reject more files, so no
error here ends a command.
"""

import hashlib
import os
import sqlite3
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

from mmrahp.utils.files import get_cache_dir

MAX_RECORDS = 1_000_000
_LOCK_TIMEOUT_SECONDS = 10
_SCHEMA = 'CREATE TABLE IF NOT EXISTS outputs (path BLOB UNIQUE, checksum TEXT, metadata TEXT)'


class OutputRecord(NamedTuple):
    """The SHA-256 of a file as it was written, and what its writer needs to resume it."""

    checksum: str
    metadata: str = ''


def compute_checksum(path: str | Path) -> str:
    with open(path, 'rb') as file:
        return hashlib.file_digest(file, 'sha256').hexdigest()


def read_record(path: str | Path) -> OutputRecord | None:
    def select(connection: sqlite3.Connection) -> list[Any]:
        statement = 'SELECT checksum, metadata FROM outputs WHERE path = ?'
        return connection.execute(statement, [_encode_path(path)]).fetchall()

    rows = _run_transaction(select)
    return OutputRecord(*rows[0]) if rows else None


def write_records(records: Mapping[str | Path, OutputRecord]) -> None:
    def insert(connection: sqlite3.Connection) -> None:
        rows = ((_encode_path(path), *record) for path, record in records.items())
        connection.executemany('INSERT OR REPLACE INTO outputs VALUES (?, ?, ?)', rows)
        statement = 'DELETE FROM outputs WHERE rowid <= last_insert_rowid() - ?'
        connection.execute(statement, [MAX_RECORDS])

    _run_transaction(insert)


def _encode_path(path: str | Path) -> bytes:
    return os.fsencode(os.path.realpath(path))


def _run_transaction[Result](body: Callable[[sqlite3.Connection], Result]) -> Result | None:
    database = get_cache_dir() / 'outputs.sqlite'
    for _ in range(2):
        try:
            database.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(database, timeout=_LOCK_TIMEOUT_SECONDS)) as connection:
                connection.execute('PRAGMA synchronous = OFF')
                with connection:
                    connection.execute(_SCHEMA)
                    return body(connection)
        except OSError, sqlite3.OperationalError:  # read-only, full or locked
            break
        except sqlite3.DatabaseError:  # corrupt
            with suppress(OSError):
                database.unlink()
    return None
