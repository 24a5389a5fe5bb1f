"""From a video source to a stream of scene graphs."""

import logging
import os
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from pathlib import Path
from typing import IO, Any

from mmrahp.apis.batch.settings import Settings
from mmrahp.apis.filtering import FilterNames
from mmrahp.apis.inferencer import SceneGraphInferencer
from mmrahp.apis.inputs import Names
from mmrahp.apis.video.annotation import AnnotatedVideoWriter
from mmrahp.apis.video.frame_predictor import FramePredictor
from mmrahp.apis.video.options import DEFAULT_FPS, DEFAULT_SMOOTHING_SECONDS, VideoOptions
from mmrahp.apis.video.reader import VideoReader
from mmrahp.apis.video.sampling import read_samples
from mmrahp.apis.video.sources import VideoSource, parse_source
from mmrahp.structures.graph import SceneGraph
from mmrahp.structures.names import read_names
from mmrahp.utils.files import atomic_write
from mmrahp.utils.outputs import OutputGuard

logger = logging.getLogger(__name__)

type OutputOpener = AbstractContextManager[IO[Any]]


def predict_video(
    source: str | int | os.PathLike,
    inferencer: SceneGraphInferencer | None = None,
    *,
    objects: Names | None = None,
    predicates: Names | None = None,
    top: int | None = None,
    threshold: float | None = None,
    predicates_per_pair: int = 1,
    explain: bool = False,
    filter_subject: FilterNames = None,
    filter_predicate: FilterNames = None,
    filter_object: FilterNames = None,
    fps: float = DEFAULT_FPS,
    smoothing: float = DEFAULT_SMOOTHING_SECONDS,
    duration: float | None = None,
    draw: str | os.PathLike | None = None,
    on_error: Callable[[str], None] = logger.warning,
) -> Generator[SceneGraph]:
    """Yield a graph for each sampled frame. The source is opened when the iteration starts.

    A graph's ``extra`` has ``frame``, ``time`` and ``shot``, and each object's has ``track_id``.
    The arguments from ``objects`` to ``predicates_per_pair`` are those of
    `SceneGraphInferencer.describe`, and the filters those of `filter_graph`.

    Args:
        source: A file, a camera's index or a stream URL.
        inferencer: The model; the default one if None.
        explain: Add ``region_prompts`` to each relation's ``extra``.
        fps: The frames to sample per second of video.
        smoothing: The half-life of the scores' moving average in seconds; 0 disables it.
        duration: Stop after this many seconds of video.
        draw: An MP4 file for the annotated video, which is complete once the generator ends or
            is closed.
        on_error: Receives a message if the source is truncated, damaged or stalls.
    """
    name_lists = objects, predicates, filter_subject, filter_predicate, filter_object
    keys = 'objects', 'predicates', 'filter_subject', 'filter_predicate', 'filter_object'
    names: dict[str, Any] = {k: read_names(v) for k, v in zip(keys, name_lists) if v is not None}
    settings = Settings(
        top=top,
        threshold=threshold,
        predicates_per_pair=predicates_per_pair,
        explain=explain,
        **names,
    )
    video, options = parse_source(source), VideoOptions(fps, smoothing, duration)
    if draw is not None:
        OutputGuard(inputs=[video.location]).check_writable(Path(draw), ['.mp4'])
    output = None if draw is None else atomic_write(Path(draw), 'wb')
    return generate_graphs(
        video, inferencer or SceneGraphInferencer(), settings, options, output, on_error
    )


def generate_graphs(
    source: VideoSource,
    inferencer: SceneGraphInferencer,
    settings: Settings,
    options: VideoOptions,
    video_output: OutputOpener | None,
    on_error: Callable[[str], None],
) -> Generator[SceneGraph]:
    """`predict_video` with parsed arguments. ``video_output`` opens the annotated video's file."""
    predictor = FramePredictor(inferencer, settings, options.smoothing)
    with ExitStack() as stack:
        reader = stack.enter_context(VideoReader(source, options.duration))
        writer = video_output and stack.enter_context(_open_writer(video_output, source, options))
        samples = stack.enter_context(closing(read_samples(reader, options.fps)))
        try:
            for sample in samples:
                graph = predictor.predict(sample)
                graph.image = source.name
                if writer:
                    writer.add_sample(sample, graph)
                yield graph
            if writer:
                writer.add_remaining_frames()
        except GeneratorExit, KeyboardInterrupt:
            # That is how a live source ends, so the annotated video is kept.
            if writer and writer.frame_count:
                stack.close()
            raise
    if reader.error:
        on_error(reader.error)


@contextmanager
def _open_writer(
    output: OutputOpener, source: VideoSource, options: VideoOptions
) -> Iterator[AnnotatedVideoWriter]:
    with output as file, ExitStack() as stack:
        frames: Any = ()
        if source.is_regular_file:  # Any other source can be read only once.
            frames = stack.enter_context(VideoReader(source, options.duration))
        yield stack.enter_context(closing(AnnotatedVideoWriter(file, frames)))
