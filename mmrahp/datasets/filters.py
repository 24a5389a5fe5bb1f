"""Filters that are applied to the annotations for training."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from mmrahp.datasets.table import AnnotationTable
from mmrahp.structures.vocabulary import normalize_name


def remove_novel_labels(
    table: AnnotationTable, substitute_classes: Mapping[str, Sequence[str]]
) -> AnnotationTable:
    """Remove the relations with a novel predicate, and the boxes of a novel class.

    A box whose class has ``substitute_classes`` is relabeled as one of them, at random.
    """
    vocabulary, labels = table.vocabulary, table.labels.copy()
    ids, base_ids = vocabulary.object_ids, vocabulary.base_object_ids
    rng = np.random.default_rng(0)  # Every process must sample the same labels.
    for novel_name in map(normalize_name, vocabulary.novel_objects):
        if choices := [
            ids[name]
            for name in substitute_classes.get(novel_name, ())
            if ids.get(name) in base_ids
        ]:
            box_indices = np.flatnonzero(table.labels == ids[novel_name])
            labels[box_indices] = rng.choice(choices, len(box_indices))
    table = replace(table, labels=labels).select_boxes(np.isin(labels, base_ids))
    return table.filter_relations(
        lambda table: np.isin(table.relations[:, 2], vocabulary.base_predicate_ids)
    )


def remove_self_relations(table: AnnotationTable) -> AnnotationTable:
    """Remove relations from an object to itself: models score only pairs of distinct objects."""
    return table.filter_relations(lambda table: table.relations[:, 0] != table.relations[:, 1])


def select_overlapping_relations(table: AnnotationTable) -> AnnotationTable:
    """Keep the relations whose two boxes overlap or touch.

    The reference implementations test ``IoU > 0`` with inclusive corners, on integer coordinates
    at a long side of 1024. This is the same test at any scale.
    """
    return table.filter_relations(_get_overlap_mask)


def _get_overlap_mask(table: AnnotationTable) -> np.ndarray:
    boxes = table.boxes[table.get_relation_endpoints()]
    intersection_sizes = boxes[:, :, 2:].min(axis=1) - boxes[:, :, :2].max(axis=1)
    return (intersection_sizes >= 0).all(axis=1)
