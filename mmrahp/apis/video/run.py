"""The driver of `mmrahp predict` for videos."""

import math
import os
import re
import signal
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import cache
from pathlib import Path

import orjson

from mmrahp.apis.batch.jobs import assign_visualization_paths
from mmrahp.apis.batch.output import WriteLine, open_output
from mmrahp.apis.batch.progress import create_progress_bar, print_message
from mmrahp.apis.batch.ranks import Ranks
from mmrahp.apis.batch.settings import Settings
from mmrahp.apis.model_names import get_checkpoint_path
from mmrahp.apis.video.events import Event, EventCsvEncoder, EventFinder
from mmrahp.apis.video.options import VideoOptions
from mmrahp.apis.video.reader import VideoReader
from mmrahp.apis.video.sources import VideoSource
from mmrahp.structures.graph import SceneGraph
from mmrahp.structures.jsonl import format_image_path, serialize_graph
from mmrahp.structures.output_formats import Encoder
from mmrahp.utils.errors import InputError
from mmrahp.utils.files import get_base_directory, is_stream
from mmrahp.utils.outputs import OutputGuard

_VISUALIZATION_SUFFIX = '.graph.mp4'


def predict_videos(
    sources: Sequence[VideoSource],
    settings: Settings,
    options: VideoOptions,
    *,
    encoder: Encoder,
    events_path: Path | None,
    min_event_duration: float,
    visualization_path: Path | None,
    device: str | None,
    guard: OutputGuard,
) -> list[str]:
    """Write the graphs and the events of each source in turn, as soon as they are ready.

    Args:
        encoder: The path and the format of the graphs.
        visualization_path: A directory for the annotated videos, or the MP4 file of one source.

    Returns:
        A line for each source that was skipped or damaged, as also printed to standard error.
    """
    if Ranks().world_size > 1:
        raise InputError('tracking is sequential, so a video cannot be sharded; run one process')
    if len(sources) > 1 and any(source.kind != 'file' for source in sources):
        raise InputError('a camera or a URL must be the only input')
    finder = EventFinder(min_event_duration)
    paths = [source.location for source in sources if source.kind == 'file']
    guard.add_inputs([*paths, get_checkpoint_path(settings.model), settings.bank])
    video_paths = _assign_video_paths(sources, visualization_path, guard)
    _validate_distinct_outputs([encoder.path, events_path, *video_paths])
    failures: list[str] = []

    def report_failure(message: str) -> None:
        failures.append(message)
        print_message(f'mmrahp: {message}')

    load_inferencer = cache(lambda: settings.load_inferencer(device))
    with _interrupt_on_termination(), ExitStack() as stack:
        write_graph = stack.enter_context(open_output(encoder, guard))
        event_writer = _EventWriter(stack, events_path, guard)
        for source, video_path in zip(sources, video_paths):
            try:
                sample_count = _estimate_sample_count(source, options)
            except InputError as error:
                if len(sources) == 1:
                    raise
                report_failure(f'skipped {error}')
                continue
            from mmrahp.apis.video.inference import generate_graphs  # It imports torch.

            output = guard.open(video_path, 'wb') if video_path else None
            graphs = generate_graphs(
                source, load_inferencer(), settings, options, output, report_failure
            )
            with closing(graphs):
                progress = create_progress_bar(graphs, 'frame', total=sample_count)
                _write_results(progress, write_graph, encoder.path, finder, event_writer)
    return failures


class _EventWriter:
    """Writes events as JSON Lines or, by the suffix of ``path``, as CSV; nowhere if it is None."""

    def __init__(self, stack: ExitStack, path: Path | None, guard: OutputGuard) -> None:
        self._write_line: WriteLine | None = None
        if path:
            encoder = EventCsvEncoder(path) if path.suffix.lower() == '.csv' else Encoder(path)
            self._write_line = stack.enter_context(open_output(encoder, guard))
            self._base_directory = get_base_directory(path)

    def write_events(self, events: Iterable[Event]) -> None:
        if self._write_line is None:
            return
        self._write_line('')  # Replaces an earlier run's events, even if this run has none.
        for event in events:
            record = event.to_dict()
            record['image'] = format_image_path(record['image'], self._base_directory)
            self._write_line(orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE).decode())


def _write_results(
    graphs: Iterable[SceneGraph],
    write_line: WriteLine,
    output_path: Path,
    finder: EventFinder,
    event_writer: _EventWriter,
) -> None:
    base_directory = get_base_directory(output_path)
    graph, has_relations = None, False
    try:
        for graph in graphs:
            write_line(serialize_graph(graph, base_directory))
            event_writer.write_events(finder.update(graph))
            has_relations |= bool(graph.relations)
    finally:
        if events := finder.finish():
            event_writer.write_events(events)
    if graph and not has_relations:
        print_message(f'mmrahp: {graph.image}: no frame has a relation: {graph.empty_reason}')


def _estimate_sample_count(source: VideoSource, options: VideoOptions) -> int | None:
    """Probe a file, which also reports an unreadable one before the model loads."""
    if source.kind != 'file' or is_stream(source.location):
        return None  # It can be opened only once.
    with VideoReader(source) as reader:
        next(iter(reader))
        seconds = min(reader.declared_duration, options.duration or math.inf)
    return math.ceil(seconds * min(options.fps, reader.frame_rate)) or None


def _assign_video_paths(
    sources: Sequence[VideoSource], path: Path | None, guard: OutputGuard
) -> Sequence[Path | None]:
    if path is None:
        return [None] * len(sources)
    if path.suffix.lower() == '.mp4' and not path.is_dir():
        if len(sources) > 1:
            raise InputError(f'{path}: --draw needs a directory for {len(sources)} videos')
        video_paths = [path]
    else:
        guard.check_directory(path)
        names = [s.name if s.kind == 'file' else re.sub(r'\W+', '-', s.name) for s in sources]
        video_paths = assign_visualization_paths(
            list(map(Path, names)), path, suffix=_VISUALIZATION_SUFFIX
        )
    for video_path in video_paths:
        if is_stream(video_path):
            raise InputError(f'{video_path}: an MP4 file cannot be written to a pipe or a device')
        guard.check(video_path)
    return video_paths


def _validate_distinct_outputs(paths: Iterable[Path | None]) -> None:
    real_paths: set[str] = set()
    for path in filter(None, paths):
        if (real_path := os.path.realpath(path)) in real_paths:
            raise InputError(f'{path}: two outputs have this path; set --out and --events apart')
        real_paths.add(real_path)


@contextmanager
def _interrupt_on_termination() -> Iterator[None]:
    """Treat SIGTERM, with which a service is stopped, as Ctrl-C, which completes the outputs."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
