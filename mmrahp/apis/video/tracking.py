"""Give detections persistent identities, with Norfair adapted to low and uneven frame rates.

At a few frames per second an object often moves by more than its width. So boxes are compensated
for the camera's translation, and enlarged before their IoU is taken (buffered IoU).
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torchvision.ops import box_iou

from mmrahp.structures.graph import SceneObject
from mmrahp.utils.extras import require_extra

with require_extra('video'):
    from norfair import Detection, Tracker
    from norfair.distances import Distance
    from norfair.filter import FilterPyKalmanFilterFactory

LOST_TRACK_SECONDS = 2.0
# A longer interval counts as this long, so that a track survives two misses at any frame rate.
_MAX_STEP_SECONDS = 1.0
# Each side of a box moves out by these ratios of the box's mean side and the frame's long side.
_BOX_BUFFER_RATIO = 0.5
_FRAME_BUFFER_RATIO = 0.02
# The minimum buffered IoU of a match: in general, and for a weak detection or another label.
_MIN_IOU, _MIN_STRICT_IOU = 0.15, 0.5
# Added to 1 - IoU, so that confident detections of the same label and recent tracks match first.
_LABEL_COST, _WEAK_COST, _COST_PER_LOST_SECOND = 0.25, 0.1, 0.05
_NO_MATCH = 10.0
# Kalman variances, relative to a measurement's: of the initial velocity (per second), and of the
# changes of position and velocity in one second.
_INITIAL_VELOCITY_VARIANCE = 20.0
_PROCESS_VARIANCES = np.diag([1.0] * 4 + [2.0] * 4)
_TIME_DERIVATIVE = np.eye(8, k=4)
# Norfair ends a track after a number of frames. This disables that in favor of a time limit.
_HIT_COUNT = 10**9


@dataclass
class Track:
    """One object over time.

    Attributes:
        lost_seconds: The time since its last detection.
        label_scores: The summed detection scores of each label that it had.
    """

    id: int
    lost_seconds: float = 0.0
    label_scores: dict[str, float] = field(default_factory=lambda: defaultdict(float))

    @property
    def label(self) -> str:
        return max(self.label_scores, key=self.label_scores.__getitem__)


class _Observation(NamedTuple):
    """What a Norfair detection carries besides its box."""

    object_index: int
    label: str
    is_confident: bool


class ObjectTracker(Distance):
    """Tracks the objects of one video. Ids count from 1, and are never reused.

    Args:
        super_entities: Each label's super entity. Only within one may a track change its label,
            so a person is never swapped with their coat.
    """

    def __init__(self, super_entities: Mapping[str, str]) -> None:
        self._super_entities = super_entities
        self._ids = itertools.count(1)
        self._tracker: Any = Tracker(
            'iou',
            _NO_MATCH,
            hit_counter_max=_HIT_COUNT,
            initialization_delay=0,
            filter_factory=FilterPyKalmanFilterFactory(R=1, P=_INITIAL_VELOCITY_VARIANCE),
            past_detections_length=0,
        )
        self._tracker.distance_function = self  # The constructor takes only pairwise functions.
        self._tracks: dict[int, Track] = {}  # by Norfair's id
        self._previous_time = 0.0
        self._frame_side = 0

    def get_active_ids(self) -> set[int]:
        return {track.id for track in self._tracks.values()}

    def end_tracks(self) -> None:
        self._tracker.tracked_objects, self._tracks = [], {}

    def update(
        self,
        objects: Sequence[SceneObject],
        confident_indices: Collection[int],
        time: float,
        frame_size: tuple[int, int],
        translation: Sequence[float] | np.ndarray = (0, 0),
    ) -> dict[int, Track]:
        """Return the tracks of one frame's ``objects``, by ascending index.

        Args:
            confident_indices: The objects that may start a track. The others only continue one.
            translation: The scene's cumulative movement (x, y) in pixels.
        """
        interval, self._previous_time = time - self._previous_time, time
        self._frame_side = max(frame_size)
        # Norfair's filter steps by one frame, whatever time has passed.
        for tracked in self._tracker.tracked_objects:
            tracked.filter.F = np.eye(8) + interval * _TIME_DERIVATIVE
            tracked.filter.Q = interval * _PROCESS_VARIANCES
            self._tracks[tracked.id].lost_seconds += min(interval, _MAX_STEP_SECONDS)
        detections = [
            Detection(
                np.reshape(item.box, (2, 2)) - np.array(translation, float),
                data=_Observation(index, item.label, index in confident_indices),
            )
            for index, item in enumerate(objects)
        ]
        matches, active = {}, []
        for tracked in self._tracker.update(detections, period=_HIT_COUNT):
            index, label, is_confident = tracked.last_detection.data
            if tracked.id not in self._tracks and is_confident:
                self._tracks[tracked.id] = Track(next(self._ids))
            if (track := self._tracks.get(tracked.id)) is None:
                continue
            if tracked.last_detection.age == tracked.age:
                track.lost_seconds, matches[index] = 0, track
                track.label_scores[label] += objects[index].score or 0
            if track.lost_seconds <= LOST_TRACK_SECONDS:
                active.append(tracked)
        self._tracker.tracked_objects = active
        self._tracks = {tracked.id: self._tracks[tracked.id] for tracked in active}
        return dict(sorted(matches.items()))

    def get_distances(self, objects: Any, candidates: Any) -> np.ndarray:
        """Norfair's callback: the cost [detections, tracks] of each match, lowest taken first."""
        if not objects:
            return np.zeros((len(candidates), 0))
        ious = box_iou(
            self._buffer_boxes([detection.points for detection in candidates]),
            self._buffer_boxes([tracked.estimate for tracked in objects]),
        ).numpy()
        tracks = [self._tracks[tracked.id] for tracked in objects]
        labels = [detection.data.label for detection in candidates], [t.label for t in tracks]
        groups = [[self._super_entities[label] for label in names] for names in labels]
        is_other_label, is_other_group = (np.c_[a] != np.array(b) for a, b in (labels, groups))
        is_weak = np.c_[[not detection.data.is_confident for detection in candidates]]
        costs = 1 - ious + _LABEL_COST * is_other_label + _WEAK_COST * is_weak
        costs += _COST_PER_LOST_SECOND * np.array([track.lost_seconds for track in tracks])
        min_ious = np.where(is_other_label | is_weak, _MIN_STRICT_IOU, _MIN_IOU)
        return np.where((ious < min_ious) | is_other_group, _NO_MATCH, costs)

    def _buffer_boxes(self, corners: Sequence[np.ndarray]) -> torch.Tensor:
        """n corner pairs [2, 2] -> enlarged boxes [n, 4]. An extrapolated box may be inverted."""
        boxes = np.sort(corners, axis=1).reshape(-1, 4)
        sides = np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(axis=1, keepdims=True))
        margins = _BOX_BUFFER_RATIO * sides + _FRAME_BUFFER_RATIO * self._frame_side
        return torch.from_numpy(boxes + margins * (-1, -1, 1, 1))
