"""Text embeddings on disk, so that each text is encoded once for each model."""

import zlib
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextvars import ContextVar

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from mmrahp.utils.feature_cache import LOCK_TIMEOUT_SECONDS, FeatureCache

READ_CHUNK_SIZE = 900
NUM_LOCKS = 16
# A scheduler that pauses threads sets this to False: the holder of a lock may be paused.
WAIT_FOR_LOCKS = ContextVar('WAIT_FOR_LOCKS', default=True)

Encode = Callable[[list[str]], Tensor]
Batch = tuple[list[str], Tensor]
"""Texts and their embeddings [n, d]."""


def encode_cached_texts(
    namespace: str,
    texts: Sequence[str],
    encode: Encode,
    dtype: torch.dtype = torch.float32,
    chunk_size: int = READ_CHUNK_SIZE,
) -> Tensor:
    """Return the embeddings [n, d] of at least one text, on the CPU. They are stored in float32.

    Args:
        namespace: Identifies the encoder's weights.
        encode: Texts -> embeddings [n, d]. It is called only for texts that are not cached.
        chunk_size: Texts per query and per commit. Encoding them should take only seconds, as an
            interruption loses that work and other processes wait for it.
    """
    last_rows = dict(zip(texts, range(len(texts))))
    result = None
    with FeatureCache(namespace) as cache:
        # Sorted texts share their prefixes when encoded, and are adjacent when read.
        for batch, vectors in _iterate_batches(cache, sorted(last_rows), encode, chunk_size):
            if result is None:
                result = torch.empty(len(texts), vectors.shape[1], dtype=dtype)
            rows = np.fromiter(map(last_rows.__getitem__, batch), np.int64, len(batch))
            result.index_copy_(0, torch.from_numpy(rows), vectors.to(dtype))
    if result is None:
        raise ValueError('texts is empty')
    if len(last_rows) < len(texts):
        duplicates = [row for row, text in enumerate(texts) if row != last_rows[text]]
        result[duplicates] = result[[last_rows[texts[row]] for row in duplicates]]
    return result


def _iterate_batches(
    cache: FeatureCache, texts: list[str], encode: Encode, chunk_size: int
) -> Iterator[Batch]:
    """Read or encode ``texts``. Processes that request the same texts divide the chunks."""
    # Chunks and their locks depend on `texts` alone, so they are the same in every process.
    pending: deque[tuple[int, list[str]]] = deque()
    for index, start in enumerate(range(0, len(texts), chunk_size)):
        if missing := (yield from _read_batch(cache, texts[start : start + chunk_size])):
            pending.append(((zlib.crc32(texts[0].encode()) + index) % NUM_LOCKS, missing))
    if not pending:
        return
    cached_count = len(texts) - sum(len(chunk) for _, chunk in pending)
    skipped_count = 0
    with tqdm(
        desc='Encoding prompts', total=len(texts), initial=cached_count, unit=' texts', delay=2
    ) as progress:
        while pending:
            must_wait = skipped_count == len(pending)
            lock_index, chunk = pending.popleft()
            timeout = LOCK_TIMEOUT_SECONDS if must_wait and WAIT_FOR_LOCKS.get() else 0
            with cache.acquire_lock(lock_index, timeout) as is_acquired:
                # After a timeout the chunk is encoded anyway: the holder may be suspended.
                if not (is_acquired or must_wait):
                    pending.append((lock_index, chunk))
                    skipped_count += 1
                    continue
                # Another process may have stored it since the first read.
                if missing := (yield from _read_batch(cache, chunk)):
                    vectors = encode(missing).float().cpu()
                    cache.write_entries({t: v.tobytes() for t, v in zip(missing, vectors.numpy())})
                    yield missing, vectors
            skipped_count = 0
            progress.update(len(chunk))


def _read_batch(cache: FeatureCache, texts: list[str]) -> Generator[Batch, None, list[str]]:
    """Yield the cached texts, and return the others."""
    if entries := cache.read_entries(texts):
        values = torch.frombuffer(bytearray().join(entries.values()), dtype=torch.float32)
        yield list(entries), values.view(len(entries), -1)
    return [] if len(entries) == len(texts) else [text for text in texts if text not in entries]
