"""The disk cache of all frozen features: one SQLite file with least-recently-used eviction.

A storage failure costs time and never changes a result. A corrupt entry is a cache miss, and a
read-only or full cache is still read. diskcache does not fit, as it unpickles what it reads.
"""

import logging
import os
import re
import sqlite3
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout
from xxhash import xxh3_64_intdigest

from mmrahp.utils.errors import InputError
from mmrahp.utils.files import get_cache_dir

FILENAME = 'features.v1.sqlite'
DEFAULT_SIZE = '10GB'
LOCK_TIMEOUT_SECONDS = 120
# Access times are updated at most this often, so that repeated reads do not write.
ACCESS_RESOLUTION_SECONDS = 60
LEGACY_RETENTION_SECONDS = 7 * 86_400

# The entries of one write form a batch, which is the unit of eviction: an access time in each row
# would rewrite every page that is read. With the default page size, a 2 kB vector would fill 4 kB.
_SCHEMA = """
PRAGMA page_size = 32768;
PRAGMA auto_vacuum = FULL;
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS batches (id INTEGER PRIMARY KEY, access_time REAL);
CREATE TABLE IF NOT EXISTS entries (
    namespace INTEGER, key TEXT, batch_id INTEGER, checksum INTEGER, value BLOB,
    PRIMARY KEY (key, namespace)
);
CREATE INDEX IF NOT EXISTS batches_by_time ON batches (access_time);
CREATE INDEX IF NOT EXISTS entries_by_batch ON entries (batch_id);
PRAGMA user_version = 1;
COMMIT;
"""
_USED_BYTES = """
SELECT (page_count - freelist_count) * page_size
FROM pragma_page_count, pragma_freelist_count, pragma_page_size
"""
# The statements are fixed, so SQLITE_ERROR means that the header or the schema is corrupt.
_CORRUPTION_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
_DIGEST_FILENAME = '[0-9a-f]' * 64 + '.safetensors'
_LEGACY_PATTERNS = {
    'text': '*.v1.sqlite*',
    'hpt': '*-v[12].sqlite*',
    'patches-v1': _DIGEST_FILENAME,
    'crops-v1': f'??/{_DIGEST_FILENAME}',
}
_START_TIME = time.time()

logger = logging.getLogger(__name__)


def get_size_limit() -> int:
    """Return ``$MMRAHP_CACHE_SIZE`` in bytes."""
    value = os.environ.get('MMRAHP_CACHE_SIZE') or DEFAULT_SIZE
    if not (match := re.fullmatch(r'(\d+(?:\.\d+)?) ?([KMGT]?)B?', value.strip().upper())):
        raise InputError(f'MMRAHP_CACHE_SIZE={value!r} is not a size such as 500MB or 10GB')
    return int(float(match[1]) * 1000 ** ' KMGT'.index(match[2] or ' '))


class FeatureCache:
    """Maps strings to bytes; a context manager. Each thread or process opens its own instance.

    Args:
        namespace: Identifies the function that computes the values, with its weights and precision.
    """

    def __init__(self, namespace: str) -> None:
        self.path = get_cache_dir() / FILENAME
        self._namespace_id = (
            xxh3_64_intdigest(namespace.encode()) >> 1
        )  # SQLite's integers are signed.
        self._size_limit = get_size_limit()
        self._is_writable = self._size_limit > 0
        self._connection: sqlite3.Connection | None = None

    def __enter__(self) -> Self:
        with self._suppress_errors():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._connection = sqlite3.connect(self.path, timeout=LOCK_TIMEOUT_SECONDS)
            # The checksums detect what a power failure corrupts, so commits need no fsync.
            self._connection.executescript('PRAGMA synchronous = OFF; PRAGMA secure_delete = OFF')
            if self._connection.execute('PRAGMA user_version').fetchall() == [(0,)]:
                self._connection.executescript(_SCHEMA)
        return self

    def __exit__(self, *_: object) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def read_entries(self, keys: Sequence[str]) -> dict[str, bytes]:
        """Return the valid entries among ``keys``, of which there may be at most 998."""
        if not (self._connection and keys):
            return {}
        with self._suppress_errors():
            # A join is faster than IN, which first builds an index of the keys.
            rows = self._connection.execute(
                'SELECT key, batch_id, checksum, value '
                f'FROM (VALUES {",".join(["(?)"] * len(keys))}) CROSS JOIN entries '
                "ON key = column1 AND namespace = ? AND typeof(value) = 'blob'",
                (*keys, self._namespace_id),
            ).fetchall()
            self._update_access_times(self._connection, list({row[1] for row in rows}))
            return {
                key: value
                for key, _, checksum, value in rows
                if checksum == self._compute_checksum(key, value)
            }
        return {}

    def write_entries(self, entries: Mapping[str, bytes]) -> None:
        """Store ``entries`` in one transaction, and evict what exceeds the size limit."""
        if not (self._connection and self._is_writable):
            return
        _remove_legacy_caches(self.path.parent)
        with self._suppress_errors(keep_reading=True), self._connection as connection:
            batch = connection.execute('INSERT INTO batches VALUES (NULL, ?)', [time.time()])
            rows = (
                (self._namespace_id, key, batch.lastrowid, self._compute_checksum(key, data), data)
                for key, data in entries.items()
            )
            connection.executemany('INSERT OR REPLACE INTO entries VALUES (?, ?, ?, ?, ?)', rows)
            self._evict_batches(connection)

    @contextmanager
    def acquire_lock(self, index: int, timeout: float) -> Iterator[bool]:
        """Yield False if the namespace's lock ``index`` is still held after ``timeout`` seconds."""
        path = self.path.with_suffix('.locks') / f'{self._namespace_id:x}.{index}.lock'
        with ExitStack() as stack:
            is_acquired = True
            try:
                if self._is_writable:
                    stack.enter_context(FileLock(path, timeout))
            except Timeout:
                is_acquired = False
            except OSError, NotImplementedError:
                pass  # A read-only directory, or no flock(). Locks only prevent duplicate work.
            yield is_acquired

    def _compute_checksum(self, key: str, value: bytes) -> int:
        return xxh3_64_intdigest(value, xxh3_64_intdigest(key.encode(), self._namespace_id)) >> 1

    def _update_access_times(self, connection: sqlite3.Connection, batch_ids: list[int]) -> None:
        now = time.time()
        stale_ids = connection.execute(
            f'SELECT id FROM batches WHERE id IN ({",".join("?" * len(batch_ids))}) '
            'AND access_time < ?',
            (*batch_ids, now - ACCESS_RESOLUTION_SECONDS),
        ).fetchall()
        if stale_ids and self._is_writable:
            # A read-only cache that holds every requested entry is no cause for a warning.
            with suppress(sqlite3.OperationalError), connection:
                statement = 'UPDATE batches SET access_time = ? WHERE id = ?'
                connection.executemany(statement, ((now, *row) for row in stale_ids))

    def _evict_batches(self, connection: sqlite3.Connection) -> None:
        query = 'SELECT id, access_time >= ? FROM batches ORDER BY access_time LIMIT 1'
        while connection.execute(_USED_BYTES).fetchone()[0] > self._size_limit:
            if not (oldest := connection.execute(query, [_START_TIME]).fetchone()):
                break
            batch_id, is_recent = oldest
            connection.execute('DELETE FROM entries WHERE batch_id = ?', [batch_id])
            connection.execute('DELETE FROM batches WHERE id = ?', [batch_id])
            if is_recent:
                _warn_once(
                    f'{self.path}: the features in use exceed the limit of {self._size_limit:,} '
                    'bytes, so some may be computed again. Raise MMRAHP_CACHE_SIZE to keep them.'
                )

    @contextmanager
    def _suppress_errors(self, keep_reading: bool = False) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError, UnicodeDecodeError) as error:
            _warn_once(
                f'{self.path}: cannot store features ({error}). Results are unaffected. '
                'If this recurs, set MMRAHP_CACHE to a writable directory.'
            )
            self._is_writable = False
            # The low byte of an extended result code is its primary code. A message that quotes a
            # corrupt schema may not be UTF-8.
            code = getattr(error, 'sqlite_errorcode', 0) & 0xFF
            is_corrupt = code in _CORRUPTION_CODES or isinstance(error, UnicodeDecodeError)
            if is_corrupt or not keep_reading:
                self.__exit__()
            if is_corrupt:
                with suppress(OSError):
                    self.path.unlink()  # The next FeatureCache creates a new file.


@cache
def _remove_legacy_caches(cache_directory: Path) -> None:
    """Delete the cache files of earlier versions, unless such a version recently added to them."""
    for name, pattern in _LEGACY_PATTERNS.items():
        directory = cache_directory / name
        with suppress(OSError):
            if directory.stat().st_mtime > time.time() - LEGACY_RETENTION_SECONDS:
                continue
            # $MMRAHP_CACHE may hold the user's own files, so only matching files are deleted.
            paths = list(directory.glob(pattern))
            for path in paths:
                path.unlink(missing_ok=True)
            for parent in sorted({directory, *(path.parent for path in paths)}, reverse=True):
                parent.rmdir()


@cache
def _warn_once(message: str) -> None:
    logger.warning(message)
