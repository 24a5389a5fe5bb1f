"""Exponential moving averages of the scores of tracked objects and their relations."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from mmrahp.structures.graph import Relation, SceneObject

# A relation that the model no longer proposes is forgotten below this score.
_MIN_SCORE = 1e-4


class ScoreSmoother:
    """Weights are set by elapsed time, so the result does not depend on the frame rate.

    An average starts at its first value. A frame in which an object is undetected adds no value.

    Args:
        half_life: The seconds after which a score has half its weight; 0 disables smoothing.
    """

    def __init__(self, half_life: float) -> None:
        self._half_life = half_life
        # By track id, or by a pair of them: the time of the last update, and the averages.
        self._objects: dict[int, tuple[float, float]] = {}
        self._pairs: dict[tuple[int, int], tuple[float, dict[str, Relation]]] = {}

    def retain_tracks(self, track_ids: Collection[int]) -> None:
        self._objects = {key: state for key, state in self._objects.items() if key in track_ids}
        self._pairs = {
            pair: state
            for pair, state in self._pairs.items()
            if pair[0] in track_ids and pair[1] in track_ids
        }

    def smooth_objects(self, objects: Sequence[SceneObject], time: float) -> list[SceneObject]:
        """Return copies with averaged scores. Each object has a ``track_id`` in ``extra``."""
        smoothed = []
        for item in objects:
            previous_time, previous = self._objects.get(item.extra['track_id'], (None, 0.0))
            score = _interpolate(previous, item.score, self._get_weight(previous_time, time))
            self._objects[item.extra['track_id']] = time, score
            smoothed.append(replace(item, score=score))
        return smoothed

    def smooth_relations(
        self, relations: Sequence[Relation], objects: Sequence[SceneObject], time: float
    ) -> list[Relation]:
        """Return the relations among ``objects``, ranked by their averaged scores.

        An earlier relation that is not in ``relations`` scores 0 in this frame. ``extra`` gets
        the unsmoothed score as ``frame_score``.
        """
        proposals: dict[tuple[int, int], dict[str, Relation]] = defaultdict(dict)
        for relation in relations:
            proposals[relation.subject, relation.object][relation.predicate] = relation
        track_ids = [item.extra['track_id'] for item in objects]
        smoothed: list[Relation] = []
        for subject, target in itertools.permutations(range(len(objects)), 2):
            pair, current = (track_ids[subject], track_ids[target]), proposals[subject, target]
            previous_time, previous = self._pairs.get(pair, (None, {}))
            weight = self._get_weight(previous_time, time)
            averages = {}
            for predicate, relation in (previous | current).items():
                absent = Relation(subject, predicate, target)
                old, new = previous.get(predicate, absent), current.get(predicate, absent)
                score = _interpolate(old.score, new.score, weight)
                if new is not absent or score >= _MIN_SCORE:
                    probability = _interpolate(old.predicate_score, new.predicate_score, weight)
                    extra = {'frame_score': new.score or 0.0}
                    averages[predicate] = Relation(
                        subject, predicate, target, score, probability, relation.novel, extra
                    )
            self._pairs[pair] = time, averages
            smoothed += averages.values()
        return sorted(smoothed, key=lambda relation: -(relation.score or 0))

    def _get_weight(self, previous_time: float | None, time: float) -> float:
        """The weight of the new value."""
        if previous_time is None or not self._half_life:
            return 1.0
        return 1 - 0.5 ** ((time - previous_time) / self._half_life)


def _interpolate(old: float | None, new: float | None, weight: float) -> float:
    return (1 - weight) * (old or 0) + weight * (new or 0)
