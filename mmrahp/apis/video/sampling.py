"""Choose the frames that the model sees. A background thread decodes while the model runs."""

import math
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty, Queue, ShutDown
from threading import Thread

import numpy as np

from mmrahp.apis.video import motion
from mmrahp.apis.video.reader import MIN_FRAME_INTERVAL_SECONDS, Frame, VideoReader

# Cuts are detected between frames this close, however far apart the samples are.
_CUT_DETECTION_FPS = 10


@dataclass(frozen=True)
class SampledFrame:
    """A frame with the state of its shot, which is cumulative, so that samples may be dropped.

    Attributes:
        shot: The number of scene cuts before it.
        shot_start: The index of the frame at which the shot was detected.
        translation: How far the scene has moved since the shot's first sample, (x, y) in pixels.
    """

    frame: Frame
    shot: int
    shot_start: int
    translation: np.ndarray


def sample_frames(frames: Iterable[Frame], fps: float) -> Iterator[SampledFrame]:
    """Yield the first frame at or after each multiple of ``1 / fps`` seconds, without repeats."""
    shot, shot_start, translation = 0, 0, np.zeros(2)
    previous = previous_thumbnail = sampled_thumbnail = None
    for frame in frames:
        is_sampled = _crosses_tick(previous, frame, fps)
        if not (is_sampled or _crosses_tick(previous, frame, _CUT_DETECTION_FPS)):
            continue
        thumbnail = motion.create_thumbnail(frame)
        if previous and previous_thumbnail is not None:
            is_resized = frame.size != previous.size
            if is_resized or motion.is_scene_cut(previous_thumbnail, thumbnail):
                shot, shot_start, translation = shot + 1, frame.index, np.zeros(2)
                sampled_thumbnail = None
        previous, previous_thumbnail = frame, thumbnail
        if is_sampled:
            if sampled_thumbnail is not None:
                step = motion.estimate_translation(sampled_thumbnail, thumbnail)
                translation = translation + step * frame.size
            sampled_thumbnail = thumbnail
            yield SampledFrame(frame, shot, shot_start, translation)


def _crosses_tick(previous: Frame | None, frame: Frame, fps: float) -> bool:
    if previous is None:
        return True
    # Matroska rounds timestamps to milliseconds.
    first, second = ((item.time + MIN_FRAME_INTERVAL_SECONDS) * fps for item in (previous, frame))
    return math.floor(second) > math.floor(first)


def read_samples(reader: VideoReader, fps: float) -> Generator[SampledFrame]:
    """Run `sample_frames` in a thread. A live source's next sample replaces an unread one."""
    queue: Queue[SampledFrame] = Queue(1)
    errors: list[Exception] = []

    def produce_samples() -> None:
        try:
            for sample in sample_frames(reader, fps):
                if reader.is_live:
                    with suppress(Empty):
                        queue.get_nowait()
                queue.put(sample)
        except Exception as error:
            errors.append(error)
        finally:
            queue.shutdown()

    # An executor's thread would block the interpreter's exit if this generator is never closed.
    thread = Thread(target=produce_samples, daemon=True)
    thread.start()
    try:
        with suppress(ShutDown):
            while True:
                yield queue.get()
    finally:
        reader.stop()
        queue.shutdown(immediate=True)
        thread.join()
    for error in errors:
        raise error
