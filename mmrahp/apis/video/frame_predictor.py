"""Predict one sampled frame after another: detect, track, smooth, then select."""

from collections.abc import Sequence
from dataclasses import replace

from mmrahp.apis import postprocessing
from mmrahp.apis.batch.settings import Settings
from mmrahp.apis.inferencer import CANDIDATE_COUNT, ImageFeatures, SceneGraphInferencer
from mmrahp.apis.video.sampling import SampledFrame
from mmrahp.apis.video.smoothing import ScoreSmoother
from mmrahp.apis.video.tracking import ObjectTracker
from mmrahp.structures.graph import Relation, SceneGraph, SceneObject, reindex_graph


class _AllCandidates(postprocessing.Selection):
    """Keeps every triplet and every detection that is not a duplicate."""

    def select_relations(
        self, ranked: Sequence[Relation], objects: Sequence[SceneObject]
    ) -> list[Relation]:
        return list(ranked)

    def select_isolated_objects(
        self, objects: Sequence[SceneObject], relations: Sequence[Relation]
    ) -> set[int]:
        return set(range(len(objects)))


class FramePredictor:
    """Holds the tracks and the smoothed scores of one video.

    Relations are selected after smoothing. Selecting first would make every relation near the
    threshold flicker.
    """

    def __init__(
        self, inferencer: SceneGraphInferencer, settings: Settings, half_life: float
    ) -> None:
        self._inferencer, self._settings = inferencer, settings
        settings.validate_filter(inferencer)
        self._selection = inferencer.build_selection(
            settings.get_unfiltered_top(), settings.threshold, settings.predicates_per_pair
        )
        names = tuple(settings.objects or inferencer.vocabulary.objects)
        super_entities = postprocessing.get_super_entities(names, inferencer.model.encoder)
        self._tracker = ObjectTracker(super_entities)
        self._smoother = ScoreSmoother(half_life)
        self._shot = 0

    def predict(self, sample: SampledFrame) -> SceneGraph:
        frame, settings = sample.frame, self._settings
        features = self._inferencer.look(frame.to_image())
        candidates = self._predict_candidates(features)
        detections, objects, relations = self._track_objects(candidates, sample)
        objects = self._smoother.smooth_objects(objects, frame.time)
        ranked = self._smoother.smooth_relations(relations, objects, frame.time)

        selected = [
            replace(
                r,
                score=_round(r.score),
                predicate_score=_round(r.predicate_score),
                extra={**r.extra},
            )
            for r in self._selection.select_relations(ranked, objects)
        ]
        if settings.explain:
            # The evidence is keyed by the detected labels, which may differ from the tracks'.
            shown = settings.relation_filter.select_relations(selected, objects)[: settings.top]
            detected = replace(candidates, objects=detections, relations=shown)
            settings.add_region_prompts(self._inferencer, features, detected)
        objects = [replace(item, score=_round(item.score)) for item in objects]
        isolated = self._selection.select_isolated_objects(objects, selected)
        # No pixels or features stay attached, so a long video's graphs can be kept in a list.
        graph = SceneGraph(
            None,
            *frame.size,
            *reindex_graph(objects, selected, isolated),
            extra=dict(frame=frame.index, time=round(frame.time, 3), shot=sample.shot),
            empty_reason=None if selected else self._selection.explain_empty_graph(ranked),
        )
        return settings.relation_filter.apply(graph, settings.top)

    def _predict_candidates(self, features: ImageFeatures) -> SceneGraph:
        inferencer, settings = self._inferencer, self._settings
        sample = inferencer.forward(
            features,
            settings.objects,
            settings.predicates,
            top=max(self._selection.top or 0, CANDIDATE_COUNT),
            predicates_per_pair=settings.predicates_per_pair,
        )
        return inferencer.postprocess(features, sample, None, _AllCandidates())

    def _track_objects(
        self, candidates: SceneGraph, sample: SampledFrame
    ) -> tuple[list[SceneObject], list[SceneObject], list[Relation]]:
        """Return the tracked objects as detected, then with their tracks, and their relations."""
        if sample.shot != self._shot:
            self._shot = sample.shot
            self._tracker.end_tracks()
        # Detectors' scores differ in scale, so a track starts where an image's graph has an object.
        selected = self._selection.select_relations(candidates.relations, candidates.objects)
        isolated = self._selection.select_isolated_objects(candidates.objects, selected)
        confident_indices = isolated.union(
            *((relation.subject, relation.object) for relation in selected)
        )
        frame = sample.frame
        tracks = self._tracker.update(
            candidates.objects, confident_indices, frame.time, frame.size, sample.translation
        )
        self._smoother.retain_tracks(self._tracker.get_active_ids())
        relations = [r for r in candidates.relations if r.subject in tracks and r.object in tracks]
        detections, relations = reindex_graph(candidates.objects, relations, set(tracks))
        objects = [
            replace(item, label=track.label, extra={'track_id': track.id})
            for item, track in zip(detections, tracks.values(), strict=True)
        ]
        return detections, objects, relations


def _round(score: float | None) -> float:
    return postprocessing.round_score(score or 0)
