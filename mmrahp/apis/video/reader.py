"""Decode a video source into frames with increasing timestamps."""

import errno
import os
import ssl
import sys
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image

from mmrahp.apis.video.containers import is_mp4_without_index, is_truncated
from mmrahp.apis.video.sources import VideoSource
from mmrahp.utils.errors import InputError
from mmrahp.utils.extras import require_extra

with require_extra('video'):
    import av
    import av.device

NETWORK_TIMEOUT_SECONDS = 10.0
MIN_FRAME_INTERVAL_SECONDS = 0.001
# A larger backward step is a clock reset, as in concatenated transport streams.
_MAX_TIMESTAMP_JITTER_SECONDS = 0.5
# A file whose packets end this much before its declared duration is truncated.
_DURATION_TOLERANCE_SECONDS = 0.5
_TLS_SCHEMES = ('https', 'rtmps', 'rtsps')
# By the signs of the display matrix's linear part, which maps (x, y) to (ax + cy, bx + dy).
_TRANSPOSES = {
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
}


@dataclass(frozen=True)
class Frame:
    """A decoded frame, whose conversion to RGB is deferred.

    Attributes:
        index: Counts the decoded frames from 0.
        time: Seconds since the first frame.
        size: (width, height) as displayed: upright, with square pixels.
        orientation: The signs (a, b, c, d) of the display matrix.
    """

    index: int
    time: float
    size: tuple[int, int]
    orientation: tuple[int, int, int, int]
    pixels: av.VideoFrame

    def to_image(self, size: tuple[int, int] | None = None) -> Image.Image:
        """Return the upright RGB image, resized to (width, height) ``size`` if that is set."""
        width, height = (size or self.size)[:: -1 if self.orientation[1] else 1]
        array = self.pixels.to_ndarray(
            width=width,
            height=height,
            format='rgb24',
            interpolation='AREA',
            src_color_range=self.pixels.color_range,
            threads=1,
        )
        image, transpose = Image.fromarray(array), _TRANSPOSES.get(self.orientation)
        return image if transpose is None else image.transpose(transpose)


class VideoReader:
    """Iterates once over a source's frames. A damaged source yields the frames that decode.

    Args:
        duration: Stop after this many seconds of video.

    Attributes:
        is_live: Whether the source produces frames in real time and has no known end.
        declared_duration: The seconds that the container declares; 0 if it declares none.
        frame_rate: The nominal frames per second.
        error: After the iteration, why frames are missing; None if none are.
    """

    def __init__(self, source: VideoSource, duration: float | None = None) -> None:
        self.source, self._duration = source, duration
        self.error: str | None = None
        self._is_stopped = False
        self._container = container = _open_container(source)
        streams = [
            stream
            for stream in container.streams.video
            if not stream.disposition & av.stream.Disposition.attached_pic
        ]
        if not streams or streams[0].codec_context is None:
            self.close()
            cause = 'its video codec is not supported' if streams else 'has no video stream'
            raise InputError(f'{source.name}: {cause}')
        self.declared_duration = (container.duration or 0) / av.time_base
        best = container.streams.best('video')
        self._stream: Any = best if best in streams else streams[0]
        self.frame_rate = float(self._stream.guessed_rate or 25)
        # The size of an HLS or DASH source is that of its playlist.
        has_size = (container.size or 0) > 0 and container.format.name not in ('hls', 'dash')
        is_endless = source.kind == 'url' and not container.duration and not has_size
        self.is_live = source.kind == 'camera' or is_endless
        # Frame threading delays the output by one frame for each thread.
        self._stream.codec_context.thread_type = 'SLICE' if self.is_live else 'AUTO'

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._container.close()

    def stop(self) -> None:
        """End the iteration at the next packet. Any thread may call this."""
        self._is_stopped = True

    def __iter__(self) -> Iterator[Frame]:
        frame, frames = None, self._drop_partial_frame(self._decode_packets())
        aspect_ratio = float(self._stream.sample_aspect_ratio or 1)
        for index, (seconds, pixels) in enumerate(self._assign_times(frames)):
            if self._duration is not None and seconds >= self._duration:
                return
            orientation = _read_orientation(pixels)
            width, height = max(round(pixels.width * aspect_ratio), 1), pixels.height
            size = (height, width) if orientation[1] else (width, height)
            yield (frame := Frame(index, seconds, size, orientation, pixels))
        if frame is None and not self._is_stopped:
            raise InputError(f'{self.source.name}: {self.error or "is empty"}; no frame decodes')
        if frame and self.error:
            self.error = f'{self.source.name}: {self.error}; read up to {frame.time:.1f} s'

    def _decode_packets(self) -> Iterator[av.VideoFrame]:
        container, stream = self._container, self._stream
        end_time, corrupt_count = 0.0, 0
        try:
            # A file's declared duration covers its audio too, so those packets are demuxed.
            for packet in container.demux() if container.duration else container.demux(stream):
                if self._is_stopped:
                    return
                if packet.pts is not None and packet.time_base:
                    packet_end = (packet.pts + (packet.duration or 0)) * float(packet.time_base)
                    end_time = max(end_time, packet_end)
                if packet.stream is stream and packet.size:
                    frames = self._decode_packet(packet)
                    corrupt_count += frames is None or packet.is_corrupt
                    yield from frames or ()
        except av.FFmpegError as error:
            self.error = f'reading failed: {_describe_error(error)}'
        yield from self._decode_packet(None) or ()
        declared = self.declared_duration
        is_declared = container.duration_estimation_method == 'stream'
        if is_declared and end_time < declared - _DURATION_TOLERANCE_SECONDS:
            self.error = self.error or f'is truncated: its header declares {declared:.1f} s'
        if self.source.is_regular_file and is_truncated(self.source.location):
            self.error = self.error or 'is truncated: it is smaller than its container declares'
        # A live stream normally starts and ends within a group of pictures.
        if corrupt_count and not self.is_live:
            self.error = self.error or f'has corrupt or truncated packets ({corrupt_count:,})'

    def _decode_packet(self, packet: Any) -> list[av.VideoFrame] | None:
        """Return None for a corrupt packet. A ``packet`` of None flushes the decoder."""
        try:
            return self._stream.decode(packet)
        except av.FFmpegError:
            return None

    def _drop_partial_frame(self, frames: Iterator[av.VideoFrame]) -> Iterator[av.VideoFrame]:
        """A truncated last frame decodes, with its missing part filled in by the decoder."""
        damaged: list[av.VideoFrame] = []
        for pixels in frames:
            yield from damaged
            damaged = [pixels] if pixels.is_corrupt else []
            if not damaged:
                yield pixels
        if damaged and not self.is_live:
            self.error = self.error or 'its last frame is truncated'

    def _assign_times(
        self, frames: Iterator[av.VideoFrame]
    ) -> Iterator[tuple[float, av.VideoFrame]]:
        # For formats without timestamps, such as a camera's Motion JPEG, FFmpeg assumes 25 fps.
        has_timestamps = not self._container.format.flags & av.format.Flags.no_timestamps.value
        interval = 1 / self.frame_rate
        origin, previous = None, -interval
        for pixels in frames:
            seconds = previous + interval
            timestamp = pixels.best_effort_timestamp
            clock = None if timestamp is None else timestamp * float(self._stream.time_base)
            if self.is_live and not has_timestamps:
                clock = time.monotonic()
            if clock is not None:
                if origin is None or clock - origin < previous - _MAX_TIMESTAMP_JITTER_SECONDS:
                    origin = clock - seconds
                else:
                    seconds = max(clock - origin, previous + MIN_FRAME_INTERVAL_SECONDS)
            yield (previous := seconds), pixels


def _open_container(source: VideoSource) -> Any:
    try:
        if source.kind == 'camera':
            return _open_camera(int(source.location))
        if source.kind == 'file':
            # A playlist that is named like a video must not open network connections.
            return av.open(Path(source.location), options=dict(protocol_whitelist='file'))
        options = dict(rtsp_flags='prefer_tcp', tls_verify='1', live_start_index='-1')
        if certificates := ssl.get_default_verify_paths().cafile:
            options['ca_file'] = certificates
        # A URL may redirect to another protocol, so every URL gets the options of all of them.
        with warnings.catch_warnings(action='ignore', category=av.error.UnusedOptionWarning):
            return av.open(
                source.location, container_options=options, timeout=NETWORK_TIMEOUT_SECONDS
            )
    except av.FFmpegError as error:
        cause = _describe_error(error)
        if error.errno == errno.EIO and source.name.partition('://')[0] in _TLS_SCHEMES:
            cause += '; if its certificate is self-signed, set SSL_CERT_FILE to that certificate'
        elif error.errno == errno.EISDIR:
            cause = 'is a directory, which is searched only for images; name its video files'
        elif source.is_regular_file and isinstance(error, av.InvalidDataError | av.EOFError):
            cause = _describe_invalid_file(source.location)
    # Raised outside the handler: PyAV's exception holds the URL, with its credentials.
    raise InputError(f'{source.name}: {cause}')


def _open_camera(index: int) -> Any:
    if sys.platform == 'darwin':
        return av.open(str(index), format='avfoundation', options=dict(framerate='30'))
    if sys.platform == 'win32':
        devices = av.device.enumerate_input_devices('dshow')
        names = [device.name for device in devices if 'video' in device.media_types]
        if index >= len(names):
            raise InputError(f'camera://{index}: this system has {len(names)} cameras')
        return av.open(f'video={names[index]}', format='dshow')
    return av.open(f'/dev/video{index}', format='v4l2')


def _describe_error(error: av.FFmpegError) -> str:
    if isinstance(error, av.ExitError):
        return f'no data for {NETWORK_TIMEOUT_SECONDS:g} s'
    return str(error.strerror)


def _describe_invalid_file(path: str) -> str:
    if not os.path.getsize(path):
        return 'the file is empty'
    if is_mp4_without_index(path):
        return (
            'is truncated before its index (moov box), without which no frame decodes; its '
            'recording or copy is incomplete. Copy it again, or rebuild the index with a repair '
            'tool such as untrunc'
        )
    return 'is truncated in its header' if is_truncated(path) else 'not a video in a known format'


def _read_orientation(pixels: av.VideoFrame) -> tuple[int, int, int, int]:
    """The display matrix, which may also mirror, rounded to a multiple of 90 degrees."""
    side_data = pixels.side_data.get('DISPLAYMATRIX')
    if side_data is None:
        return 1, 0, 0, 1
    a, b, c, d = np.frombuffer(bytes(side_data), np.int32)[[0, 1, 3, 4]].tolist()
    signs = np.sign((a, 0, 0, d) if abs(a) >= abs(b) else (0, b, c, 0))
    return tuple(signs.tolist())
