"""Selecting the returned graph from a model's ranked triplets."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from mmrahp.encoders.base import VisionLanguageEncoder
from mmrahp.prompts.bank import canonicalize_predicate
from mmrahp.prompts.super_entities import assign_super_entities, read_super_entity_map
from mmrahp.structures.graph import UNLABELED, Relation, SceneObject
from mmrahp.structures.sample import SceneGraphSample
from mmrahp.structures.vocabulary import Vocabulary

MAX_RELATIONS = 15
# A graph with too few relations is filled from scores down to this ratio of the threshold.
RELAXED_THRESHOLD_RATIO = 0.4
# The maximum number of relations with one predicate that share a subject, or an object.
MAX_SIMILAR_RELATIONS = 3
# Two detections are duplicates from this IoU if their labels differ, and from this intersection
# over the smaller box if they are equal.
DUPLICATE_IOU = 0.7
DUPLICATE_COVERAGE = 0.8
# The minimum score of an object without a relation, at the model's own threshold.
ISOLATED_OBJECT_MIN_SCORE = 0.5


@dataclass(frozen=True)
class Selection:
    """Which relations and objects a graph keeps. A higher threshold only removes from it.

    Attributes:
        top: Keep this many relations; if None, keep the default graph.
        threshold: The minimum score beyond the first ``min_relations`` of the default graph.
        min_score: The minimum score of any relation.
        model_threshold: The threshold that applies if the user sets none.
        get_salience: A predicate's weight where relations compete in the default graph.
    """

    top: int | None = None
    threshold: float = 0.0
    min_score: float = 0.0
    predicates_per_pair: int = 1
    model_threshold: float = 0.0
    get_salience: Callable[[str], float] = lambda _: 1.0
    min_relations: int = 0

    def select_relations(
        self, ranked: Sequence[Relation], objects: Sequence[SceneObject]
    ) -> list[Relation]:
        if self.top is not None:
            relations = [r for r in ranked if (r.score or 0) >= self.min_score]
            return apply_graph_constraint(relations, self.predicates_per_pair)[: self.top]
        # The threshold applies last, so it cannot change which of two duplicates is kept.
        relations = sorted(ranked, key=lambda r: -(r.score or 0) * self.get_salience(r.predicate))
        relations = deduplicate_relations(relations, objects, self.predicates_per_pair)
        relations = [r for r in relations if (r.score or 0) >= self.min_score]
        relations.sort(key=lambda r: -(r.score or 0))
        return filter_by_score(relations, self.threshold, self.min_relations)

    def select_isolated_objects(
        self, objects: Sequence[SceneObject], relations: Sequence[Relation]
    ) -> set[int]:
        """The indices of the detections that a graph of ``relations`` has even if unrelated."""
        min_score = ISOLATED_OBJECT_MIN_SCORE
        if self.top is None and self.model_threshold:
            applied = min(self.threshold, relations[-1].score or 0) if relations else self.min_score
            # A relation's score is a product of two objects' scores.
            min_score *= math.sqrt(applied / self.model_threshold)
            min_score = min(min_score, max(applied, ISOLATED_OBJECT_MIN_SCORE))
        return {index for index, item in enumerate(objects) if (item.score or 0) >= min_score}

    def explain_empty_graph(self, ranked: Sequence[Relation]) -> str:
        if not ranked:
            return (
                'fewer than two objects of the vocabulary were detected; add the names of objects '
                'that are in the image'
            )
        if (best_score := ranked[0].score or 0) < self.min_score:
            return (
                'with this vocabulary of objects and predicates, no relation reaches the threshold '
                f'{self.min_score:.3g}; the best scores {best_score:.3g}. Lower the threshold, or '
                'add names that fit the image'
            )
        return (
            f'every relation that reaches the threshold {self.min_score:.3g} is a duplicate; lower '
            'the threshold, or request the top relations'
        )


def read_objects(
    sample: SceneGraphSample, boxes: Sequence[SceneObject] | None
) -> list[SceneObject]:
    """The detected objects, or copies of ``boxes`` whose missing labels are the predicted ones."""
    instances, names = sample.pred_instances, sample.request.vocabulary.names.objects
    array = instances.bboxes.double().cpu().numpy().clip(0, sample.ori_shape[::-1] * 2).round(1)
    rows = zip(instances.labels.tolist(), array.tolist(), instances.scores.tolist())
    predicted = [SceneObject(names[i], tuple(box), round_score(score)) for i, box, score in rows]
    if boxes is None:
        return predicted
    return [
        replace(item, label=best.label, score=best.score if item.score is None else item.score)
        if item.label == UNLABELED
        else replace(item)
        for item, best in zip(boxes, predicted, strict=True)
    ]


def read_relations(sample: SceneGraphSample, trained: Vocabulary) -> list[Relation]:
    """The ranked triplets. ``trained`` is the model's training vocabulary."""
    triplets, names = sample.pred_relations, sample.request.vocabulary.names.predicates
    columns = triplets.pairs, triplets.labels, triplets.scores, triplets.predicate_scores
    is_novel = _find_novel_predicates(names, trained)
    return [
        Relation(subject, names[i], target, round_score(score), round_score(own), is_novel[i])
        for (subject, target), i, score, own in zip(*(column.tolist() for column in columns))
    ]


@lru_cache(maxsize=8)
def _find_novel_predicates(names: tuple[str, ...], trained: Vocabulary) -> list[bool]:
    keys = set(map(canonicalize_predicate, trained.base_predicates))
    return [canonicalize_predicate(name) not in keys for name in names]


def round_score(score: float) -> float:
    """Four significant digits also keep the ranking of small scores."""
    return float(f'{score:.4g}')


def apply_graph_constraint(
    relations: Sequence[Relation], predicates_per_pair: int
) -> list[Relation]:
    """Of ranked relations, keep the first ``predicates_per_pair`` of each ordered pair."""
    counts: Counter[tuple[int, int]] = Counter()
    kept = []
    for relation in relations:
        counts[relation.subject, relation.object] += 1
        if counts[relation.subject, relation.object] <= predicates_per_pair:
            kept.append(relation)
    return kept


def deduplicate_objects(
    objects: Sequence[SceneObject], names: tuple[str, ...], encoder: VisionLanguageEncoder
) -> set[int]:
    """Cross-class NMS: the indices of the detections that do not duplicate a better one.

    A person and their coat may have one box, so it applies only within a super entity.
    """
    super_entities = get_super_entities(names, encoder)
    boxes = np.array([item.box for item in objects]).reshape(-1, 4)
    low = np.maximum(boxes[:, None, :2], boxes[:, :2])
    overlap = (np.minimum(boxes[:, None, 2:], boxes[:, 2:]) - low).clip(min=0).prod(axis=2)
    areas = overlap.diagonal().clip(min=1e-6)
    iou = overlap / (areas[:, None] + areas - overlap)
    # The IoU condition keeps a small object that lies inside a large one of its class.
    is_covered = (overlap / np.minimum(areas[:, None], areas) >= DUPLICATE_COVERAGE) & (iou >= 0.25)

    def is_duplicate(new: int, old: int) -> bool:
        first, second = objects[new].label, objects[old].label
        if first == second:
            return is_covered[new, old]
        return iou[new, old] >= DUPLICATE_IOU and super_entities[first] == super_entities[second]

    kept: set[int] = set()
    for index in sorted(range(len(objects)), key=lambda i: -(objects[i].score or 0)):
        if not any(is_duplicate(index, other) for other in kept):
            kept.add(index)
    return kept


@lru_cache(maxsize=8)
def get_super_entities(names: tuple[str, ...], encoder: VisionLanguageEncoder) -> dict[str, str]:
    return assign_super_entities(names, read_super_entity_map('coarse'), encoder)


def filter_by_score(
    relations: Sequence[Relation], threshold: float, min_count: int
) -> list[Relation]:
    """The ranked relations that reach ``threshold``, and the first ``min_count``."""
    return [r for i, r in enumerate(relations) if i < min_count or (r.score or 0) >= threshold]


def deduplicate_relations(
    relations: Sequence[Relation], objects: Sequence[SceneObject], predicates_per_pair: int = 1
) -> list[Relation]:
    """Up to ``MAX_RELATIONS`` ranked relations, without reversed pairs or repeated triplets."""
    kept: list[Relation] = []
    pairs: set[tuple[int, int]] = set()
    for new in apply_graph_constraint(relations, predicates_per_pair):
        if (new.object, new.subject) in pairs:
            continue
        pairs.add((new.subject, new.object))
        similar = [old for old in kept if old.predicate == new.predicate]
        targets = [objects[old.object].label for old in similar if old.subject == new.subject]
        subjects = [objects[old.subject].label for old in similar if old.object == new.object]
        is_repeat = objects[new.object].label in targets or objects[new.subject].label in subjects
        if not is_repeat and max(len(targets), len(subjects)) < MAX_SIMILAR_RELATIONS:
            kept.append(new)
            if len(kept) == MAX_RELATIONS:
                break
    return kept
