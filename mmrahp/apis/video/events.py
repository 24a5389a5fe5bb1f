"""Merge the relations of consecutive frames into events with a start and an end."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, fields
from typing import Any

from mmrahp.structures.graph import Relation, SceneGraph
from mmrahp.structures.output_formats import CsvEncoder
from mmrahp.utils.errors import InputError

# An event ends once its relation is absent from samples that span this long.
MAX_GAP_SECONDS = 1.0
# A smoothed score decays for a while after its relation ends. Those frames are not counted.
_MIN_FRAME_SCORE_RATIO = 0.5


@dataclass
class Event:
    """A relation between two tracks, from the first sampled frame that has it to the last.

    Attributes:
        image: The video's name, as in its graphs.
        start, end: In seconds.
        score: The mean score in the ``frame_count`` sampled frames that have the relation.
    """

    image: str | None
    subject: str
    subject_track_id: int
    predicate: str
    object: str
    object_track_id: int
    start: float
    end: float
    start_frame: int
    end_frame: int
    frame_count: int
    score: float

    def __str__(self) -> str:
        subject = f'{self.subject} {self.subject_track_id}'
        target = f'{self.object} {self.object_track_id}'
        return f'{subject} {self.predicate} {target}, {self.start:.1f} to {self.end:.1f} s'

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {'score': float(f'{self.score:.4g}'), 'description': str(self)}


class EventCsvEncoder(CsvEncoder):
    COLUMNS = (*(field.name for field in fields(Event)), 'description')


class EventFinder:
    """Takes graphs in order, and holds only the events that have not ended.

    Args:
        min_duration: Shorter events are dropped; in seconds.
    """

    def __init__(self, min_duration: float = 0.0) -> None:
        if not 0 <= min_duration < math.inf:
            raise InputError(f'min_duration must be 0 or more seconds, not {min_duration}')
        self._min_duration = min_duration
        self._events: dict[tuple[int, str, int], Event] = {}
        self._absent_since: dict[tuple[int, str, int], float] = {}
        self._shot: tuple[str | None, int] | None = None
        self._time = -math.inf

    def update(self, graph: SceneGraph) -> list[Event]:
        """Add a frame's graph, and return the events that are now known to have ended."""
        has_tracks = all('track_id' in item.extra for item in graph.objects)
        if not (has_tracks and {'frame', 'time'} <= graph.extra.keys()):
            raise InputError(f'{graph.image}: events need "frame", "time" and each "track_id"')
        time, shot = graph.extra['time'], (graph.image, graph.extra.get('shot', 0))
        ended = self.finish() if shot != self._shot or time < self._time else []
        self._shot, self._time = shot, time
        present = {self._extend_event(graph, r) for r in graph.relations if _is_in_frame(r)}
        self._absent_since = {
            key: self._absent_since.get(key, time) for key in self._events if key not in present
        }
        expired = [k for k, since in self._absent_since.items() if time - since >= MAX_GAP_SECONDS]
        return ended + self._end_events(expired)

    def finish(self) -> list[Event]:
        """End and return the open events."""
        return self._end_events(list(self._events))

    def _extend_event(self, graph: SceneGraph, relation: Relation) -> tuple[int, str, int]:
        subject, target = graph.objects[relation.subject], graph.objects[relation.object]
        key = subject.extra['track_id'], relation.predicate, target.extra['track_id']
        time, frame = graph.extra['time'], graph.extra['frame']
        if key not in self._events:
            self._events[key] = Event(
                graph.image, '', key[0], key[1], '', key[2], time, time, frame, frame, 0, 0.0
            )
        event = self._events[key]
        # A track's latest label has the most evidence.
        event.subject, event.object = subject.label, target.label
        event.end, event.end_frame = time, frame
        event.frame_count += 1
        event.score += ((relation.score or 0) - event.score) / event.frame_count
        return key

    def _end_events(self, keys: Iterable[tuple[int, str, int]]) -> list[Event]:
        events = [self._events.pop(key) for key in keys]
        return [item for item in events if round(item.end - item.start, 3) >= self._min_duration]


def find_events(graphs: Iterable[SceneGraph], min_duration: float = 0.0) -> Iterator[Event]:
    """Yield the events of a video's graphs, each as soon as it has ended.

    Args:
        graphs: From `predict_video`, or from `read_graphs` on the output of ``mmrahp predict``.
        min_duration: Shorter events are dropped; in seconds.
    """
    finder = EventFinder(min_duration)
    for graph in graphs:
        yield from finder.update(graph)
    yield from finder.finish()


def _is_in_frame(relation: Relation) -> bool:
    score = relation.score or 0
    return relation.extra.get('frame_score', score) >= _MIN_FRAME_SCORE_RATIO * score
