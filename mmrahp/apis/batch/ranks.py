"""Sharding a run across the processes that torchrun started."""

import itertools
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from mmrahp.utils.errors import InputError

_GATHER_CHUNK_SIZE = 4  # results per rank in one collective call


class Ranks:
    """Collective operations. A single process never imports torch.distributed.

    Results are sent to rank 0, so nodes need no shared file system for the output.
    """

    def __init__(self) -> None:
        # Job schedulers set WORLD_SIZE too, for independent processes.
        is_launched = 'TORCHELASTIC_RUN_ID' in os.environ
        self.world_size = int(os.environ['WORLD_SIZE']) if is_launched else 1
        self.rank = int(os.environ['RANK']) if is_launched else 0

    @contextmanager
    def open_process_group(self) -> Iterator[None]:
        if self.world_size == 1:
            yield
            return
        from mmrahp.engine.launch import join_process_group, leave_process_group

        join_process_group('pytorch')
        try:
            yield
        finally:
            leave_process_group()

    @contextmanager
    def synchronize_errors(self) -> Iterator[None]:
        """Wait for every rank's body, and raise the first input or file error on all ranks."""
        if self.world_size == 1:
            yield
            return
        from torch import distributed

        errors: list[Exception | None] = [None] * self.world_size
        local_error = None
        try:
            yield
        except (InputError, OSError) as error:
            local_error = error
        distributed.all_gather_object(errors, local_error)
        for first_error in filter(None, errors):
            raise first_error

    def broadcast[Item](self, value: Item) -> Item:
        """Return rank 0's value on every rank."""
        if self.world_size == 1:
            return value
        from torch import distributed

        objects = [value]
        distributed.broadcast_object_list(objects)
        return objects[0]

    def shard[Item](self, items: Iterable[Item]) -> Iterator[Item]:
        """Return this rank's items, assigned round-robin."""
        return itertools.islice(items, self.rank, None, self.world_size)

    def gather[Item](self, results: Iterator[Item], total: int) -> Iterator[Item]:
        """Invert `shard`: rank 0 yields all `total` results in order. Every rank must iterate."""
        if self.world_size == 1:
            yield from results
            return
        from torch import distributed

        for start in range(0, total, _GATHER_CHUNK_SIZE * self.world_size):
            gathered: list[Any] | None = [None] * self.world_size if self.rank == 0 else None
            distributed.gather_object(list(itertools.islice(results, _GATHER_CHUNK_SIZE)), gathered)
            if gathered:
                for index in range(min(_GATHER_CHUNK_SIZE * self.world_size, total - start)):
                    yield gathered[index % self.world_size][index // self.world_size]
