"""Scoring a query on one image's features, as both direct and indexed search do."""

import heapq
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmrahp.apis import postprocessing
from mmrahp.apis.inferencer import ImageFeatures, SceneGraphInferencer
from mmrahp.apis.inputs import build_sample
from mmrahp.apis.search.query import Query
from mmrahp.models.classifiers import PairBatch
from mmrahp.models.generators.two_stage import TwoStageGenerator
from mmrahp.models.task_modules.ranking import rank_triplets
from mmrahp.models.vocabulary import CompiledVocabulary, PredictionRequest
from mmrahp.structures.graph import Relation, SceneGraph, SceneObject, reindex_graph
from mmrahp.structures.names import clean_names
from mmrahp.structures.sample import SceneGraphSample
from mmrahp.structures.vocabulary import Vocabulary, normalize_name
from mmrahp.utils.errors import InputError
from mmrahp.visualization import draw_graph

# The cost of an image is quadratic in the number of objects that are related.
MAX_OBJECTS = 8
MAX_OBJECTS_WITH_WILDCARD = 10
# Scales a detection's priority for each better one with its label, so a crowd displaces nothing.
REPEATED_LABEL_WEIGHT = 0.7
# A detection is related only from this score, and from this ratio of its role's best score.
MIN_OBJECT_SCORE = 0.01
MIN_OBJECT_SCORE_RATIO = 0.15
# A hit's graph holds the triplets from this ratio of its best score.
MIN_TRIPLET_SCORE_RATIO = 0.5
# They are selected from this many top-ranked ones.
CANDIDATE_COUNT = 30

type ModelLike = str | Path | SceneGraphInferencer | None


class ScoredPairs(NamedTuple):
    """Object indices ``pairs`` [n, 2], their ``batch``, and ``probabilities`` [n, predicates]."""

    pairs: Tensor
    batch: PairBatch
    probabilities: Tensor


def load_inferencer(model: ModelLike, device: str | None) -> SceneGraphInferencer:
    if not isinstance(model, SceneGraphInferencer):
        return SceneGraphInferencer(model, device, repeatable=True)
    if model.detector:
        raise InputError("search uses the model's own detector, so the inferencer must have none")
    return model


@torch.no_grad()
def relate_objects(
    model: Any, scene: ImageFeatures, vocabulary: CompiledVocabulary, objects: Sequence[SceneObject]
) -> SceneGraphSample:
    """Score each predicate of ``vocabulary`` for the pairs of ``objects``, as in PredCls."""
    sample = build_sample(scene.image, scene.size, vocabulary.names, objects)
    sample.request = PredictionRequest(vocabulary, 'predcls', top=1, keep_scored_pairs=True)
    sample.features = scene.features
    return model.predict([scene.image], [sample])[0]


def read_scored_pairs(model: Any, sample: SceneGraphSample) -> ScoredPairs:
    pairs, batch, output = sample.scored_pairs
    return ScoredPairs(pairs.cpu(), batch, model.classifier.probabilities(output).cpu())


def select_hits(graphs: Iterable[SceneGraph], top: int, threshold: float) -> list[SceneGraph]:
    """The ``top`` best graphs whose score reaches ``threshold``. Ties are ordered by path."""
    hits = (graph for graph in graphs if graph.extra['score'] >= threshold)
    return heapq.nsmallest(top, hits, key=lambda hit: (-hit.extra['score'], hit.image or ''))


class QueryScorer:
    """Detects a query's names, and scores its predicate between the best detections.

    Attributes:
        vocabulary: The query's names. A wildcard adds the default ones, which then come first.
        role_ids: The subject's and the object's id in it; None for a wildcard.
    """

    @torch.no_grad()
    def __init__(self, model: Any, query: Query) -> None:
        if not isinstance(model, TwoStageGenerator) or not model.open_objects:
            raise InputError(
                'search needs a two-stage model with an open-vocabulary detector, such as the '
                f'default one, not a {type(model).__name__}'
            )
        self.model, self.query = model, query
        names = [name for name in (query.subject, query.object) if name]
        objects = clean_names(names if len(names) == 2 else [*model.default_objects, *names])
        predicates = [query.predicate] if query.predicate else model.default_predicates
        vocabulary = Vocabulary(objects, predicates)
        self.vocabulary = model.compile_vocabulary(vocabulary, 'sgdet')
        self.role_ids = [
            None if name is None else vocabulary.object_ids[normalize_name(name)]
            for name in (query.subject, query.object)
        ]
        self._role_labels = [set(objects if i is None else [objects[i]]) for i in self.role_ids]

    def score_image(self, scene: ImageFeatures) -> SceneGraph:
        """The graph of the matching triplets, with the best one's score as ``extra['score']``."""
        objects = self._select_objects(self.detect_objects(scene))
        relations = self._rank_relations(scene, objects) if len(objects) > 1 else []
        return SceneGraph(
            str(scene.source) if isinstance(scene.source, Path) else None,
            *scene.size,
            *reindex_graph(objects, relations, set()),
            extra={'score': relations[0].score if relations else 0.0},
            renderer=partial(draw_graph, scene.source),
        )

    @torch.no_grad()
    def detect_objects(self, scene: ImageFeatures) -> list[SceneObject]:
        """The detections of the vocabulary's names, best first."""
        sample = build_sample(scene.image, scene.size, self.vocabulary.names, None)
        sample.request = request = PredictionRequest(self.vocabulary, 'sgdet')
        instances = self.model.detect(scene.image, scene.features, sample, request).objects
        scale = instances.bboxes.new_tensor(sample.scale_factor).repeat(2)
        instances.bboxes = instances.bboxes / scale
        sample.pred_instances = instances
        detections = postprocessing.read_objects(sample, None)
        nonempty = (o for o in detections if o.box[0] < o.box[2] and o.box[1] < o.box[3])
        return sorted(nonempty, key=lambda item: -(item.score or 0))

    def _select_objects(self, detections: list[SceneObject]) -> list[SceneObject]:
        """The best candidates for the subject and the object; none if either has no candidate."""
        subjects, targets = (_prioritize_candidates(detections, c) for c in self._role_labels)
        if not (subjects and targets):
            return []
        count = MAX_OBJECTS_WITH_WILDCARD if None in self.role_ids else MAX_OBJECTS
        priorities = {i: max(subjects.get(i, 0), targets.get(i, 0)) for i in subjects | targets}
        return [detections[i] for i in heapq.nlargest(count, priorities, priorities.__getitem__)]

    def _rank_relations(self, scene: ImageFeatures, objects: list[SceneObject]) -> list[Relation]:
        sample = relate_objects(self.model, scene, self.vocabulary, objects)
        pairs, _, probabilities = read_scored_pairs(self.model, sample)
        is_subject, is_target = (
            torch.tensor([item.label in labels for item in objects]) for labels in self._role_labels
        )
        mask = is_subject[pairs[:, 0]] & is_target[pairs[:, 1]]
        object_scores = torch.tensor([item.score for item in objects])
        sample.pred_relations = rank_triplets(
            pairs[mask], probabilities[mask], object_scores, CANDIDATE_COUNT
        )
        ranked = postprocessing.read_relations(sample, self.model.trained_vocabulary)
        relations: list[Relation] = []
        for relation in postprocessing.apply_graph_constraint(ranked, 1):
            min_score = MIN_TRIPLET_SCORE_RATIO * (relations[0].score or 0) if relations else 0
            if (relation.score or 0) <= min_score:
                break
            if not self._has_duplicate_object([*relations, relation], objects):
                relations.append(relation)
        return relations

    def _has_duplicate_object(self, relations: list[Relation], objects: list[SceneObject]) -> bool:
        """Whether ``relations`` use two detections of one object."""
        used = [objects[i] for i in {i for r in relations for i in (r.subject, r.object)}]
        names, encoder = tuple(self.vocabulary.names.objects), self.model.encoder
        return len(postprocessing.deduplicate_objects(used, names, encoder)) < len(used)


def _prioritize_candidates(detections: list[SceneObject], labels: set[str]) -> dict[int, float]:
    """The priority of each of ``detections`` that may fill a role; 1 for the best one."""
    scores = {i: item.score or 0 for i, item in enumerate(detections) if item.label in labels}
    best_score = max(scores.values(), default=0)
    counts: Counter[str] = Counter()
    priorities = {}
    for index, score in scores.items():
        if score >= max(MIN_OBJECT_SCORE, MIN_OBJECT_SCORE_RATIO * best_score):
            label = detections[index].label
            priorities[index] = score / best_score * REPEATED_LABEL_WEIGHT ** counts[label]
            counts[label] += 1
    return priorities
