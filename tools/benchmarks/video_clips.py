"""Generate clips in which real images move along known paths. The video tests use this too."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import IO, Any

import av
import numpy as np
from PIL import Image

_TIME_BASE = Fraction(1, 90_000)


@dataclass(frozen=True)
class Layer:
    """An image whose top left corner starts at ``origin``; ``velocity`` is in pixels a second."""

    image: Image.Image
    origin: tuple[float, float] = (0, 0)
    velocity: tuple[float, float] = (0, 0)

    def get_position(self, time: float) -> np.ndarray:
        return (np.array(self.origin) + time * np.array(self.velocity)).round().astype(int)


def render_frame(layers: Sequence[Layer], size: tuple[int, int], time: float) -> Image.Image:
    frame = Image.new('RGB', size, 'gray')
    for layer in layers:
        frame.paste(layer.image, tuple(layer.get_position(time).tolist()))
    return frame


def write_clip(
    file: Path | IO[bytes],
    frames: Iterable[tuple[float, Image.Image]],
    *,
    container_format: str | None = None,
    container_options: dict[str, str] | None = None,
    display_rotation: tuple[int, bool] = (0, False),
    sample_aspect_ratio: int = 1,
) -> None:
    """Encode (seconds, image) pairs as H.264.

    Args:
        display_rotation: The degrees counterclockwise by which a player rotates the frames, and
            whether it then mirrors them.
    """
    with av.open(file, 'w', container_format, container_options=container_options) as container:
        options = dict(preset='ultrafast', tune='zerolatency', g='50')
        stream: Any = container.add_stream('libx264', options=options)
        context = stream.codec_context
        context.time_base, context.sample_aspect_ratio = _TIME_BASE, sample_aspect_ratio
        if any(display_rotation):
            stream.set_display_rotation(*display_rotation)
        for index, (time, image) in enumerate(frames):
            if index == 0:
                context.width, context.height = image.size
            frame = av.VideoFrame.from_image(image)
            frame.pts, frame.time_base = round(time / _TIME_BASE), _TIME_BASE
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
