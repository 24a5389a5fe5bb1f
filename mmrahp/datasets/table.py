"""A whole dataset's annotations in a few flat arrays."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from mmrahp.structures.annotation import Annotation
from mmrahp.structures.vocabulary import Vocabulary


@dataclass
class AnnotationTable:
    """N images, with their B boxes and R relations concatenated in image order.

    It holds no Python object per image. Checks and filters are therefore array operations, and
    forked dataloader workers share its memory: no reference count triggers copy-on-write.

    Attributes:
        image_dir: The directory that ``images`` are relative to.
        images: [N] paths.
        locations: [N] each image's location in the annotation file, such as "line 7".
        sizes: [N, 2] width and height; 0 if unknown.
        boxes: [B, 4] x1, y1, x2, y2 in pixels.
        labels: [B] object ids.
        box_image_indices: [B] index of each box's image, ascending.
        relations: [R, 3] subject and object indices within the image, and the predicate id.
        relation_image_indices: [R] index of each relation's image, ascending.
        box_scores: [B] in predictions, NaN where a box has none; empty if no box has one.
        relation_scores: [R] likewise.
        negative_relations: [K, 3] the triplets that are known to be false, like ``relations``.
        negative_image_indices: [K] index of each one's image, ascending.
    """

    vocabulary: Vocabulary
    image_dir: str
    images: np.ndarray
    locations: np.ndarray
    sizes: np.ndarray
    boxes: np.ndarray
    labels: np.ndarray
    box_image_indices: np.ndarray
    relations: np.ndarray
    relation_image_indices: np.ndarray
    box_scores: np.ndarray = field(default_factory=lambda: np.empty(0))
    relation_scores: np.ndarray = field(default_factory=lambda: np.empty(0))
    negative_relations: np.ndarray = field(default_factory=lambda: np.empty((0, 3), np.int64))
    negative_image_indices: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))

    @classmethod
    def from_annotations(
        cls, vocabulary: Vocabulary, image_dir: str, entries: Sequence[tuple[str, Annotation]]
    ) -> AnnotationTable:
        """Concatenate (location, annotation) pairs."""
        annotations = [annotation for _, annotation in entries]
        # The empty annotation sets the shapes of an empty table.
        parts = [Annotation.from_arrays('', (0, 0), [], [], []), *annotations]
        image_indices = np.arange(len(annotations))
        return cls(
            vocabulary,
            image_dir,
            images=np.array([item.image for item in annotations], str),
            locations=np.array([location for location, _ in entries], str),
            sizes=np.array([item.size for item in annotations], np.int64).reshape(-1, 2),
            boxes=np.concatenate([part.boxes for part in parts]),
            labels=np.concatenate([part.labels for part in parts]),
            box_image_indices=image_indices.repeat([len(item.labels) for item in annotations]),
            relations=np.concatenate([part.relations for part in parts]),
            relation_image_indices=image_indices.repeat(
                [len(item.relations) for item in annotations]
            ),
            box_scores=_concatenate_scores(
                [(item.box_scores, len(item.labels)) for item in annotations]
            ),
            relation_scores=_concatenate_scores(
                [(item.scores, len(item.relations)) for item in annotations]
            ),
            negative_relations=np.concatenate([part.negative_relations for part in parts]),
            negative_image_indices=image_indices.repeat(
                [len(item.negative_relations) for item in annotations]
            ),
        )

    def __len__(self) -> int:
        return len(self.images)

    def __iter__(self) -> Iterator[Annotation]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> Annotation:
        index = range(len(self))[index]
        boxes = slice(*self.box_image_indices.searchsorted([index, index + 1]))
        relations = slice(*self.relation_image_indices.searchsorted([index, index + 1]))
        negatives = slice(*self.negative_image_indices.searchsorted([index, index + 1]))
        return Annotation(
            self.get_image_path(index),
            tuple(self.sizes[index].tolist()),
            self.boxes[boxes].copy(),
            self.labels[boxes].copy(),
            self.relations[relations].copy(),
            self.relation_scores[relations].copy() if self.relation_scores.size else None,
            self.box_scores[boxes].copy() if self.box_scores.size else None,
            self.negative_relations[negatives].copy(),
        )

    def get_image_path(self, index: int) -> str:
        return os.path.join(self.image_dir, str(self.images[index]))

    def get_box_counts(self) -> np.ndarray:
        return np.bincount(self.box_image_indices, minlength=len(self))

    def get_relation_counts(self) -> np.ndarray:
        return np.bincount(self.relation_image_indices, minlength=len(self))

    def get_negative_counts(self) -> np.ndarray:
        return np.bincount(self.negative_image_indices, minlength=len(self))

    def get_box_offsets(self) -> np.ndarray:
        """Return the index in ``boxes`` of each image's first box, shape [N]."""
        counts = self.get_box_counts()
        return counts.cumsum() - counts

    def get_relation_endpoints(self) -> np.ndarray:
        """Return the indices in ``boxes`` of each relation's subject and object, shape [R, 2]."""
        return self.relations[:, :2] + self.get_box_offsets()[self.relation_image_indices, None]

    def get_label_triplets(self) -> np.ndarray:
        """Return (subject label, object label, predicate id) per relation, shape [R, 3]."""
        return np.column_stack([self.labels[self.get_relation_endpoints()], self.relations[:, 2]])

    def select_relations(self, mask: np.ndarray) -> AnnotationTable:
        """Return the table with only the relations in ``mask`` [R]."""
        return replace(
            self,
            relations=self.relations[mask],
            relation_image_indices=self.relation_image_indices[mask],
            relation_scores=_select_scores(self.relation_scores, mask),
        )

    def filter_relations(
        self, get_mask: Callable[[AnnotationTable], np.ndarray]
    ) -> AnnotationTable:
        """Filter the relations and the negative relations by one rule.

        Args:
            get_mask: Returns the mask [R] of the ``relations`` to keep in a table.
        """
        return self._map_relations(lambda table: table.select_relations(get_mask(table)))

    def _swap_in_negatives(self) -> AnnotationTable:
        """Return a shallow copy whose ``relations`` are the negative relations."""
        return replace(
            self,
            relations=self.negative_relations,
            relation_image_indices=self.negative_image_indices,
            relation_scores=np.empty(0),
        )

    def _map_relations(
        self, transform: Callable[[AnnotationTable], AnnotationTable]
    ) -> AnnotationTable:
        """Apply a ``transform`` of ``relations`` to the negative relations as well."""
        table = transform(self)
        if len(self.negative_relations):
            negatives = transform(self._swap_in_negatives())
            table.negative_relations = negatives.relations
            table.negative_image_indices = negatives.relation_image_indices
        return table

    def select_boxes(self, mask: np.ndarray) -> AnnotationTable:
        """Return the table with only the boxes in ``mask`` [B], and the relations among them."""
        return self._map_relations(lambda table: table._apply_box_mask(mask))

    def _apply_box_mask(self, mask: np.ndarray) -> AnnotationTable:
        table = self.select_relations(mask[self.get_relation_endpoints()].all(axis=1))
        new_indices = (mask.cumsum() - 1)[table.get_relation_endpoints()]
        table = replace(
            table,
            boxes=self.boxes[mask],
            labels=self.labels[mask],
            box_image_indices=self.box_image_indices[mask],
            box_scores=_select_scores(self.box_scores, mask),
        )
        table.relations[:, :2] = (
            new_indices - table.get_box_offsets()[table.relation_image_indices, None]
        )
        return table

    def select_images(self, mask: np.ndarray) -> AnnotationTable:
        """Return the table with only the images in ``mask`` [N]."""
        new_indices = mask.cumsum() - 1
        boxes, relations = mask[self.box_image_indices], mask[self.relation_image_indices]
        negatives = mask[self.negative_image_indices]
        return replace(
            self,
            images=self.images[mask],
            locations=self.locations[mask],
            sizes=self.sizes[mask],
            boxes=self.boxes[boxes],
            labels=self.labels[boxes],
            box_image_indices=new_indices[self.box_image_indices[boxes]],
            relations=self.relations[relations],
            relation_image_indices=new_indices[self.relation_image_indices[relations]],
            box_scores=_select_scores(self.box_scores, boxes),
            relation_scores=_select_scores(self.relation_scores, relations),
            negative_relations=self.negative_relations[negatives],
            negative_image_indices=new_indices[self.negative_image_indices[negatives]],
        )

    def select_classes(
        self, object_ids: Sequence[int], predicate_ids: Sequence[int]
    ) -> AnnotationTable:
        """Return the table with only these classes, renumbered in the order given."""
        objects, predicates = self.vocabulary.objects, self.vocabulary.predicates
        labels = _invert_ids(object_ids, len(objects))[self.labels]
        relations, negatives = self.relations.copy(), self.negative_relations.copy()
        for triplets in (relations, negatives):
            triplets[:, 2] = _invert_ids(predicate_ids, len(predicates))[triplets[:, 2]]
        vocabulary = Vocabulary(
            [objects[index] for index in object_ids], [predicates[index] for index in predicate_ids]
        )
        table = replace(
            self,
            vocabulary=vocabulary,
            labels=labels,
            relations=relations,
            negative_relations=negatives,
        )
        table = table.filter_relations(lambda table: table.relations[:, 2] >= 0)
        return table.select_boxes(labels >= 0)


def _invert_ids(old_ids: Sequence[int], class_count: int) -> np.ndarray:
    """Return each old id's index in ``old_ids``, or -1, shape [class_count]."""
    new_ids = np.full(class_count, -1)
    new_ids[np.array(old_ids, np.int64)] = np.arange(len(old_ids))
    return new_ids


def _concatenate_scores(scores_and_counts: Sequence[tuple[np.ndarray | None, int]]) -> np.ndarray:
    if all(scores is None for scores, _ in scores_and_counts):
        return np.empty(0)
    return np.concatenate(
        [
            np.full(count, np.nan) if scores is None else scores
            for scores, count in scores_and_counts
        ]
    )


def _select_scores(scores: np.ndarray, mask: np.ndarray) -> np.ndarray:
    return scores[mask] if scores.size else scores
