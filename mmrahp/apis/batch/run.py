"""The batch driver: decoding and drawing run in background threads, overlapping the model."""

import itertools
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from mmrahp.apis.batch import drawing
from mmrahp.apis.batch.jobs import Jobs, assign_visualization_paths
from mmrahp.apis.batch.output import OutputFile, WriteLine, open_output
from mmrahp.apis.batch.progress import print_message, show_progress
from mmrahp.apis.batch.ranks import Ranks
from mmrahp.apis.batch.resume import StoredLine, StoredOutput
from mmrahp.apis.batch.settings import METADATA_VERSION, Settings
from mmrahp.apis.batch.stages import Stages
from mmrahp.apis.model_names import get_checkpoint_path
from mmrahp.structures.output_formats import Encoder, create_encoder
from mmrahp.utils.errors import InputError
from mmrahp.utils.files import (
    STANDARD_OUTPUT,
    get_base_directory,
    is_stream,
    remove_stale_temporary_files,
)
from mmrahp.utils.outputs import OutputGuard

_DECODE_BUFFER_SIZE = 4


def predict_files(
    inputs: Sequence[Path],
    settings: Settings,
    *,
    output_path: Path | None = None,
    output_format: str | None = None,
    visualization_directory: Path | None = None,
    resume: bool = False,
    device: str | None = None,
    guard: OutputGuard | None = None,
    reader_options: Mapping[str, Any] | None = None,
) -> list[str]:
    """Write a graph for each image, in order. Under torchrun, every process calls this.

    Args:
        inputs: Images, directories, and annotation files whose boxes and labels are kept.
        settings: The model, the vocabulary and the selection options.
        output_path: The file to write; None for standard output.
        output_format: 'jsonl', 'csv' or 'graphml'; by default, as the suffix of ``output_path``.
        visualization_directory: Where to draw each graph; None for no visualizations.
        resume: Keep the graphs in ``output_path``, and append the missing ones.
        device: The model's device; None for a GPU if there is one.
        guard: Decides which existing files may be replaced.
        reader_options: How to read the annotation files, as for `read_located_graphs`.

    Returns:
        One line for each image that failed, as also printed to standard error; on rank 0 only.
    """
    output_path, guard = output_path or Path(STANDARD_OUTPUT), guard or OutputGuard()
    encoder = create_encoder(output_path, output_format)
    if resume and not encoder.is_json_lines:
        raise InputError('--resume needs JSON Lines; `mmrahp convert --to` writes other formats')
    if resume and is_stream(output_path):
        raise InputError('--resume needs --out FILE, the regular file to continue')
    if visualization_directory:
        guard.check_directory(visualization_directory)
    jobs = Jobs(inputs, visualization_directory, reader_options or {})
    checkpoint_path = get_checkpoint_path(settings.model)
    guard.add_inputs([*inputs, *jobs.image_paths, checkpoint_path, settings.bank])
    stages = Stages(settings, device, get_base_directory(output_path), guard)
    return _Run(jobs, settings, stages, guard).execute(encoder, visualization_directory, resume)


class _Run:
    """One process's part of a run. Rank 0 alone opens the output."""

    def __init__(self, jobs: Jobs, settings: Settings, stages: Stages, guard: OutputGuard) -> None:
        self._jobs, self._settings, self._stages, self._guard = jobs, settings, stages, guard
        self._ranks = Ranks()
        self._pool = ThreadPoolExecutor(2)
        self._failures: list[str] = []
        self._write_line: WriteLine
        self._stored: StoredOutput | None = None
        self._matches: list[StoredLine | None] = [None] * len(jobs.image_paths)
        self._visualizations: list[Path] = []

    def execute(
        self, encoder: Encoder, visualization_directory: Path | None, resume: bool
    ) -> list[str]:
        ranks, start_time, output_path = self._ranks, time.monotonic(), encoder.path
        with self._pool, ExitStack() as stack:
            with ranks.open_process_group():
                with ranks.synchronize_errors():
                    if ranks.rank == 0:
                        self._open_output(stack, encoder, resume)
                done = self._plan_jobs(visualization_directory)
                self._predict_pending(done)
            if self._stored and visualization_directory:
                self._draw_stored_lines(self._stored)
        written = self._visualizations + ([] if is_stream(output_path) else [output_path.resolve()])
        remove_stale_temporary_files(written, time.monotonic() - start_time)
        return self._failures

    def _open_output(self, stack: ExitStack, encoder: Encoder, resume: bool) -> None:
        path = encoder.path
        if is_stream(path) or not encoder.is_json_lines:
            self._write_line = stack.enter_context(open_output(encoder, self._guard))
            return
        self._guard.check_writable(path, encoder.SUFFIXES)
        # A large checkpoint is hashed while torch is imported.
        output = OutputFile(path, self._guard, lambda: metadata.result())
        stack.enter_context(output.lock())
        self._write_line = output.write_line
        if not (resume and output.existed):
            self._guard.check(path)
        metadata = self._pool.submit(self._settings.compute_metadata)
        if resume and output.existed:
            self._resume(output, metadata.result())

    def _resume(self, output: OutputFile, current_metadata: dict[str, Any]) -> None:
        self._stored = stored = StoredOutput(output.path)
        output.keep_prefix(stored.complete_size)
        if not stored.lines:
            return
        metadata = output.read_metadata() or {}
        if metadata:
            self._settings.check_compatible(metadata, current_metadata, output.path)
        self._matches = stored.match_jobs(self._jobs, allow_edits=not output.is_unmodified)
        if metadata.get('version') == METADATA_VERSION or self._guard.overwrite:
            return
        if not stored.is_reproducible(self._jobs, self._matches, self._stages.predict_job):
            raise InputError(
                f'{output.path}: there is no record of the model that wrote it, and the current '
                'settings do not reproduce its lines; choose another --out, or add --overwrite to '
                '--resume to append to it regardless'
            )

    def _plan_jobs(self, visualization_directory: Path | None) -> list[bool]:
        """Return for each job whether it has a line, and check the visualizations to be written."""
        ranks, images = self._ranks, self._jobs.image_paths
        other_lines = self._stored.get_other_lines(self._matches) if self._stored else []
        done, other_images, is_resumed = ranks.broadcast(
            (
                [line is not None for line in self._matches],
                [Path(line.image) for line in other_lines],
                self._stored is not None,
            )
        )
        with ranks.synchronize_errors():
            if len(done) != len(images):
                raise InputError(f'rank {ranks.rank} has {len(images)} images, rank 0 {len(done)}')
            if visualization_directory:
                self._visualizations = assign_visualization_paths(
                    images, visualization_directory, other_images
                )
            # A killed run leaves unrecorded visualizations, which are compared on redrawing.
            check = self._guard.check_writable if is_resumed else self._guard.check
            for path in ranks.shard(_select_pending(self._visualizations, done)):
                check(path)
        return done

    def _predict_pending(self, done: list[bool]) -> None:
        ranks, stages = self._ranks, self._stages
        paths = self._visualizations or itertools.repeat(None)
        jobs = (replace(job, visualization_path=path) for job, path in zip(self._jobs, paths))
        shard = ranks.shard(_select_pending(jobs, done))
        decoded = self._pool.map(stages.decode, shard, buffersize=_DECODE_BUFFER_SIZE)
        line_count, empty_count, first_reason = 0, 0, None
        with ThreadPoolExecutor(1) as drawing_pool:
            finished = drawing_pool.map(stages.finish, stages.predict(decoded), buffersize=1)
            results = ranks.gather(finished, done.count(False))
            for line, error, empty_reason in show_progress(results, done, ranks.rank == 0):
                self._report_failure(error)
                if line:
                    self._write_line(line)
                    line_count += 1
                    empty_count += empty_reason is not None
                    first_reason = first_reason or empty_reason
        # Some images of a batch have no relation to find, so the defaults are reported only if
        # they leave nothing at all.
        if first_reason and (empty_count == line_count or self._settings.threshold):
            count = f'{empty_count:,} of {line_count:,} images have no relation, such as '
            print_message(f'mmrahp: {count * (line_count > 1)}{first_reason}')

    def _draw_stored_lines(self, stored: StoredOutput) -> None:
        def draw_line(item: tuple[StoredLine, Path, Path]) -> str | None:
            line, image, path = item
            graph, data = stored.read_line(line)
            if not drawing.is_outdated(path, data):
                return None
            return drawing.write_visualization(self._guard, path, image, graph, data)

        rows = zip(self._matches, self._jobs.image_paths, self._visualizations)
        items = [(line, image, path) for line, image, path in rows if line]
        errors = map(draw_line, items)
        for error in tqdm(errors, 'Drawing', len(items), unit='image', delay=2, disable=None):
            self._report_failure(error)

    def _report_failure(self, error: str | None) -> None:
        if error:
            self._failures.append(error)
            print_message(f'mmrahp: skipped {error}')


def _select_pending[Item](items: Iterable[Item], done: list[bool]) -> Iterator[Item]:
    return itertools.compress(items, (not is_done for is_done in done))
