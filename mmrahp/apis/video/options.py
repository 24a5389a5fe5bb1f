"""The options that apply only to videos."""

import math
from dataclasses import dataclass

from mmrahp.utils.errors import InputError

DEFAULT_FPS = 2.0
DEFAULT_SMOOTHING_SECONDS = 0.5
MAX_FPS = 1000


@dataclass(frozen=True)
class VideoOptions:
    """See `predict_video`."""

    fps: float = DEFAULT_FPS
    smoothing: float = DEFAULT_SMOOTHING_SECONDS
    duration: float | None = None

    def __post_init__(self) -> None:
        if not 0 < self.fps <= MAX_FPS:
            raise InputError(f'fps must be above 0 and at most {MAX_FPS:,}, not {self.fps}')
        if not 0 <= self.smoothing < math.inf:
            raise InputError(f'smoothing must be 0 or more seconds, not {self.smoothing}')
        if self.duration is not None and not self.duration > 0:
            raise InputError(f'duration must be above 0 seconds, not {self.duration}')
