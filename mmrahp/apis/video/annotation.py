"""Write an annotated copy of a video as H.264 in MP4."""

import itertools
from collections.abc import Iterable
from fractions import Fraction
from typing import IO, Any

import numpy as np
from PIL import Image

from mmrahp.apis.video.reader import Frame
from mmrahp.apis.video.sampling import SampledFrame
from mmrahp.structures.graph import SceneGraph
from mmrahp.utils.extras import require_extra
from mmrahp.visualization.overlay import PANEL_WIDTH, draw_relation_panel, draw_tracks
from mmrahp.visualization.tags import scale_boxes

with require_extra('video'):
    import av

# The range of a frame's long side. Small videos are enlarged, so that their labels fit.
_MIN_SIDE, _MAX_SIDE = 640, 1280
_MIN_HEIGHT = 64
_TIME_BASE = Fraction(1, 90_000)
_BT601 = 6  # AVCOL_SPC_SMPTE170M


class AnnotatedVideoWriter:
    """Encodes frames at their own timestamps, each with the graph of the latest sample.

    Args:
        file: A seekable binary file.
        frames: All frames of the source, from a second reader, so that none is buffered while
            the model runs. Boxes are interpolated between samples. If it is empty, only the
            samples are written.
    """

    def __init__(self, file: IO[bytes], frames: Iterable[Frame] = ()) -> None:
        self._container = av.open(file, 'w', format='mp4')
        self._frames = iter(frames)
        self._stream: Any = None
        self._previous: SceneGraph | None = None
        self._panel: Image.Image
        self.frame_count = 0

    def add_sample(self, sample: SampledFrame, graph: SceneGraph) -> None:
        """Write the frames since the previous sample, and this one."""
        if self._previous is None:
            self._add_stream(sample.frame.size)
        previous, panel = self._previous, draw_relation_panel(graph, self._size[1])
        for frame in itertools.takewhile(lambda f: f.index < sample.frame.index, self._frames):
            if previous and (
                previous.extra['shot'] == sample.shot or frame.index < sample.shot_start
            ):
                self._write_frame(frame, previous, self._panel, graph)
            else:
                self._write_frame(frame, graph, panel)
        self._write_frame(sample.frame, graph, panel)
        self._previous, self._panel = graph, panel

    def add_remaining_frames(self) -> None:
        if self._previous:
            for frame in self._frames:
                self._write_frame(frame, self._previous, self._panel)

    def close(self) -> None:
        if self._stream is not None:
            self._container.mux(self._stream.encode(None))
        self._container.close()

    def _add_stream(self, size: tuple[int, int]) -> None:
        scale = np.clip(max(size), _MIN_SIDE, _MAX_SIDE) / max(size)
        width, height = (2 * max(round(side * scale / 2), 1) for side in size)  # for 4:2:0 chroma
        # With B-frames, FFmpeg's MP4 muxer derives a wrong duration from variable frame intervals.
        self._stream = stream = self._container.add_stream(
            'libx264', options=dict(preset='veryfast', bf='0')
        )
        context = stream.codec_context
        context.width, context.height = width + PANEL_WIDTH, max(height, _MIN_HEIGHT)
        context.pix_fmt, context.colorspace, context.time_base = 'yuv420p', _BT601, _TIME_BASE
        self._size = context.width, context.height

    def _write_frame(
        self,
        frame: Frame,
        graph: SceneGraph,
        panel: Image.Image,
        following: SceneGraph | None = None,
    ) -> None:
        width, height = self._size[0] - PANEL_WIDTH, self._size[1]
        scale = min(width / frame.size[0], height / frame.size[1])
        size = max(round(frame.size[0] * scale), 1), max(round(frame.size[1] * scale), 1)
        image = Image.new('RGB', (width, height))
        image.paste(frame.to_image(size))
        boxes = _interpolate_boxes(graph, following, frame.time)
        draw_tracks(image, graph, scale_boxes(boxes, frame.size, (size[0] - 1, size[1] - 1)))
        canvas = Image.new('RGB', self._size)
        canvas.paste(image)
        canvas.paste(panel, (width, 0))
        pixels = av.VideoFrame.from_image(canvas)
        pixels.pts, pixels.time_base = round(frame.time / _TIME_BASE), _TIME_BASE
        self._container.mux(self._stream.encode(pixels))
        self.frame_count += 1


def _interpolate_boxes(graph: SceneGraph, following: SceneGraph | None, time: float) -> list[Any]:
    """The boxes of ``graph`` at ``time``. One whose track is not in ``following`` stays still."""
    if following is None:
        return [item.box for item in graph.objects]
    start, end = graph.extra['time'], following.extra['time']
    weight = (time - start) / (end - start) if end > start else 0
    targets = {item.extra['track_id']: item.box for item in following.objects}
    return [
        item.box + weight * np.subtract(targets.get(item.extra['track_id'], item.box), item.box)
        for item in graph.objects
    ]
