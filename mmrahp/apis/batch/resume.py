"""Match the lines of an existing output with the jobs of a resumed run."""

import hashlib
import math
import os
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import orjson

from mmrahp.apis.batch.jobs import Job
from mmrahp.structures.graph import UNLABELED, SceneGraph, SceneObject
from mmrahp.structures.jsonl import MAX_LINE_LENGTH, parse_line
from mmrahp.utils.errors import InputError

# Lines that are predicted again when the settings are lost. Any one suffices, as others may have
# been corrected by hand.
MAX_VERIFIED_LINES = 3
# A different thread count changes the fourth digit of a score.
SCORE_TOLERANCE = 5e-3

_LINE_PREFIX = b'{"image"'
# The most specific first, so that a line is assigned to the job that it matches best.
_JOB_TYPES = ('labeled', 'partly labeled', 'unlabeled', 'detected')


@dataclass(slots=True)
class StoredLine:
    """A complete line of the output: its number from 1, byte offset, and normalized image path."""

    number: int
    offset: int
    image: str


class StoredOutput:
    """An index of an output's complete lines. Reading it changes nothing in the file.

    Attributes:
        complete_size: The file's size without a partially written last line.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.lines: list[StoredLine] = []
        self.complete_size = 0
        self._get_real_directory = lru_cache(maxsize=None)(os.path.realpath)
        self._line_indices: dict[tuple, deque[int]] = defaultdict(deque)
        self._image_sizes: dict[str, tuple[int, int]] = {}
        with path.open('rb') as file:
            for number, data in enumerate(iter(lambda: file.readline(MAX_LINE_LENGTH), b''), 1):
                if _is_truncated(data):
                    break
                if graph := self._parse(data, number):
                    self._add_line(graph, number)
                self.complete_size += len(data)

    def read_line(self, line: StoredLine) -> tuple[SceneGraph, bytes]:
        with self.path.open('rb') as file:
            file.seek(line.offset)
            data = file.readline()
        graph = self._parse(data, line.number)
        if graph is None:
            raise InputError(f'{self.path}: was modified during the run')
        return graph, data

    def match_jobs(self, jobs: Iterable[Job], allow_edits: bool) -> list[StoredLine | None]:
        """Return each job's line, or None. An image may occur in several jobs, with other boxes.

        Args:
            allow_edits: Whether a line that matches no job exactly may be the corrected result of a
                job with the same image and extra keys.
        """
        keys, extras = [], []
        for job in jobs:
            keys.append(self._get_job_key(job))
            extras.append(job.input_graph.extra if job.input_graph else None)
        matches: list[StoredLine | None] = [None] * len(keys)
        unmatched = dict(enumerate(self.lines))
        for index in sorted(range(len(keys)), key=lambda i: _JOB_TYPES.index(keys[i][0])):
            candidates = self._line_indices.get(keys[index])
            while candidates and not matches[index]:
                matches[index] = unmatched.pop(candidates.popleft(), None)

        edited: dict[str, list[tuple[StoredLine, dict]]] = defaultdict(list)
        pending_images = {key[1] for key, match in zip(keys, matches) if not match}
        for line in unmatched.values() if allow_edits else ():
            if line.image in pending_images:
                edited[line.image].append((line, self.read_line(line)[0].extra))
        for index, (key, extra) in enumerate(zip(keys, extras)):
            remaining = [] if matches[index] else edited.get(key[1], [])
            for edited_index, (line, line_extra) in enumerate(remaining):
                if (extra or {}).items() <= line_extra.items():
                    matches[index] = line
                    del remaining[edited_index]
                    break
        return matches

    def is_reproducible(
        self,
        jobs: Iterable[Job],
        matches: Sequence[StoredLine | None],
        predict: Callable[[Job], SceneGraph | None],
    ) -> bool:
        """Whether the current settings give a stored line again; ``predict`` is None on failure."""
        mismatch_count, has_only_empty_lines = 0, True
        verified_empty = False
        for job, line in self._pair_lines_with_jobs(jobs, matches):
            stored = self.read_line(line)[0]
            if any(relation.score is None for relation in stored.relations):
                has_only_empty_lines = False
                continue
            # A line without relations says little about the model, so one is enough.
            if (verified_empty and not stored.relations) or (graph := predict(job)) is None:
                continue
            if not _are_equivalent(stored, graph):
                mismatch_count += 1
                if mismatch_count == MAX_VERIFIED_LINES:
                    break
            elif stored.relations:
                return True
            else:
                verified_empty = True
        return verified_empty and has_only_empty_lines and not mismatch_count

    def _pair_lines_with_jobs(
        self, jobs: Iterable[Job], matches: Sequence[StoredLine | None]
    ) -> Iterator[tuple[Job, StoredLine]]:
        yield from ((job, line) for job, line in zip(jobs, matches) if line)
        yield from ((Job(Path(line.image)), line) for line in self.get_other_lines(matches))

    def get_other_lines(self, matches: Sequence[StoredLine | None]) -> list[StoredLine]:
        """The lines of inputs that this run lacks."""
        matched_numbers = {line.number for line in matches if line}
        return [line for line in self.lines if line.number not in matched_numbers]

    def _parse(self, data: bytes, number: int) -> SceneGraph | None:
        try:
            text = data.decode('utf-8-sig').strip()
            return parse_line(text, self.path.parent) if text else None
        except (InputError, UnicodeDecodeError) as error:
            cause = error if isinstance(error, InputError) else 'not UTF-8 text'
            raise InputError(f'{self.path}, line {number}: cannot be resumed: {cause}') from None

    def _add_line(self, graph: SceneGraph, number: int) -> None:
        image = self._normalize_path(graph.image or '')
        keys = [
            (job_type, image, _hash_inputs(graph.objects, graph.extra, job_type == 'labeled'))
            for job_type in ('labeled', 'partly labeled')
        ]
        if all(item.score is not None for item in graph.objects):
            keys.append(('unlabeled', *keys[-1][1:]))
            if not graph.extra:
                keys.append(('detected', image, b''))
        for key in keys:
            self._line_indices[key].append(len(self.lines))
        self._image_sizes[image] = graph.width, graph.height
        self.lines.append(StoredLine(number, self.complete_size, image))

    def _get_job_key(self, job: Job) -> tuple[str, str, bytes]:
        image = self._normalize_path(str(job.image_path))
        if job.input_graph is None:
            return 'detected', image, b''
        label_count = sum(item.label != UNLABELED for item in job.input_graph.objects)
        job_type = 'partly labeled' if label_count else 'unlabeled'
        if label_count == len(job.input_graph.objects):
            job_type = 'labeled'
        # A line holds the boxes after clipping. A job whose boxes are rejected has no line.
        with suppress(InputError):
            if size := self._image_sizes.get(image):
                objects = job.get_clipped_objects(size) or []
                digest = _hash_inputs(objects, job.input_graph.extra, job_type == 'labeled')
                return job_type, image, digest
        return job_type, image, b''

    def _normalize_path(self, image: str) -> str:
        """One spelling for a job's path and for that path after `parse_line` has read it back."""
        directory, name = os.path.split(image.replace('\\', '/').strip())
        return os.path.join(self._get_real_directory(directory), name.strip())


def _hash_inputs(objects: Sequence[SceneObject], extra: dict[str, Any], with_labels: bool) -> bytes:
    """A digest of what a line carries over from its input."""
    rows = [[item.label * with_labels, [*map(float, item.box)], item.extra] for item in objects]
    return hashlib.sha256(orjson.dumps([rows, extra], option=orjson.OPT_SORT_KEYS)).digest()


def _is_truncated(data: bytes) -> bool:
    """Whether this is the start of a line whose write was interrupted, not a mistyped line."""
    if data.endswith(b'\n') or len(data) == MAX_LINE_LENGTH:
        return False
    data = data.rstrip(b'\0')  # A power failure can leave the last block zeroed.
    if not _LINE_PREFIX.startswith(data[: len(_LINE_PREFIX)]):
        return False
    try:
        orjson.loads(data.decode(errors='ignore'))
    except orjson.JSONDecodeError as error:
        return not data or error.msg == 'unexpected end of data'
    return False


def _are_equivalent(stored: SceneGraph, predicted: SceneGraph) -> bool:
    if sorted(stored.triplets()) != sorted(predicted.triplets()):
        return False
    return all(
        math.isclose(old.score or 0, new.score or 0, rel_tol=SCORE_TOLERANCE)
        and old.extra.keys() == new.extra.keys()
        for old, new in zip(stored.relations, predicted.relations)
    )
