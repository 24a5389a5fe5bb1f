"""``custom_prediction.json``, which Scene-Graph-Benchmark.pytorch writes for a user's images."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mmrahp.datasets.formats.base import EntryReader
from mmrahp.datasets.formats.image_paths import find_image
from mmrahp.datasets.formats.json_files import iter_json_items
from mmrahp.datasets.formats.registry import register_format
from mmrahp.datasets.validation import ValidationReport
from mmrahp.structures.annotation import Annotation
from mmrahp.structures.photos import orient_boxes
from mmrahp.structures.vocabulary import Vocabulary
from mmrahp.utils.errors import InputError

INFO_FILE = 'custom_data_info.json'


@register_format('custom-prediction')
@dataclass(kw_only=True)
class CustomPredictionReader(EntryReader):
    """Reads predictions whose boxes refer to the resized image, before any EXIF rotation.

    A relation's score is the product of the subject's, the predicate's and the object's, by which
    the benchmark ranks.

    Attributes:
        min_size: The run's ``INPUT.MIN_SIZE_TEST``.
        max_size: Its ``INPUT.MAX_SIZE_TEST``.
        top_k: Besides each pair's best predicate, keep the triplets that can be among an image's
            ``top_k`` best when a pair may have several.
    """

    TITLE = 'Scene-Graph-Benchmark predictions'
    LAYOUT = f'custom_prediction.json and {INFO_FILE} in one directory'
    JSON_KEY = rb'bbox_labels"|rel_pairs"'
    EVALUATION_OPTIONS = {'top_k': 100}

    min_size: int = 600
    max_size: int = 1000
    top_k: int = 0

    def __post_init__(self) -> None:
        for name, minimum in (('min_size', 1), ('max_size', 1), ('top_k', 0)):
            if type(value := getattr(self, name)) is not int or value < minimum:
                raise InputError(f'{name} must be an integer of at least {minimum}, not {value!r}')

    def get_default_image_dir(self) -> Path:
        return self.path.parent

    def read_vocabulary(self) -> Vocabulary:
        path = self.path.with_name(INFO_FILE)
        info = self.load_json(path)
        with self.wrap_structure_errors(path):
            self._image_paths = info['idx_to_files']
            return Vocabulary(info['ind_to_classes'], info['ind_to_predicates'])

    def entries(self, report: ValidationReport) -> Iterator[tuple[str, Any]]:
        return ((f'image {key}', (key, value)) for key, value in iter_json_items(self.path))

    def parse(self, entry: tuple[str, dict]) -> Annotation:
        key, prediction = entry
        if not 0 <= int(key) < len(self._image_paths):
            raise InputError(f'{INFO_FILE} lists only {len(self._image_paths)} images')
        image = self._locate_image(self._image_paths[int(key)])
        size = self.require_image_size(image, 'the boxes refer to the resized image')
        box_scores = np.array(prediction['bbox_scores'], np.float64)
        return Annotation.from_arrays(
            image,
            size,
            self._restore_boxes(prediction['bbox'], image, size),
            prediction['bbox_labels'],
            *self._rank_relations(prediction, box_scores),
            box_scores,
        )

    def _locate_image(self, reference: str) -> str:
        """The path is absolute, or relative to the directory in which the benchmark ran."""
        if image := find_image(reference, self.image_directory):
            return image
        if self.image_dir is None and os.path.isfile(reference):
            return os.path.abspath(reference)
        return os.path.basename(reference.replace('\\', '/'))

    def _restore_boxes(self, stored_boxes: list, image: str, size: tuple[int, int]) -> np.ndarray:
        """Return boxes [n, 4] in pixels of the upright image of ``size``."""
        path = os.path.join(self.image_directory, image)
        # The benchmark ignores EXIF. Orienting a probe box shows whether the axes are swapped.
        boxes = np.array([[0, 0, 1, 0], *stored_boxes], np.float64)
        is_transposed = os.path.isfile(path) and np.ptp(orient_boxes(boxes[:1], path)[0, 1::2]) > 0
        resized = self._compute_resized_size(*(size[::-1] if is_transposed else size))
        boxes = boxes[1:]
        if (boxes[:, 2:] > np.add(resized, 1)).any():
            raise InputError(
                f'the boxes exceed {resized[0]}x{resized[1]}, the size to which {image} is resized '
                f'at min_size={self.min_size} and max_size={self.max_size}; set the values of '
                'the run with --option'
            )
        boxes /= resized * 2
        return (orient_boxes(boxes, path) if os.path.isfile(path) else boxes) * (size * 2)

    def _compute_resized_size(self, width: int, height: int) -> tuple[int, int]:
        short_side, long_side = sorted((width, height))
        new_short = self.min_size
        if long_side / short_side * new_short > self.max_size:
            new_short = round(self.max_size * short_side / long_side)
        new_long = int(new_short * long_side / short_side)
        return (new_short, new_long) if width < height else (new_long, new_short)

    def _rank_relations(
        self, prediction: dict, box_scores: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return relations [m, 3] and their scores [m], by descending score."""
        predicates = np.array(prediction['rel_labels'], np.int64)
        pairs = np.array(prediction['rel_pairs'], np.int64).reshape(len(predicates), 2)
        pair_scores = box_scores[pairs].prod(axis=1)
        scores = pair_scores * np.array(prediction['rel_scores'], np.float64).reshape(len(pairs))
        if self.top_k and prediction.get('rel_all_scores'):
            other_scores = pair_scores[:, None] * np.array(prediction['rel_all_scores'], np.float64)
            other_scores[:, 0] = other_scores[np.arange(len(pairs)), predicates] = -np.inf
            rows, other_predicates = _select_candidates(other_scores, self.top_k)
            pairs = np.concatenate([pairs, pairs[rows]])
            predicates = np.concatenate([predicates, other_predicates])
            scores = np.concatenate([scores, other_scores[rows, other_predicates]])
        order = np.argsort(-scores, kind='stable')
        return np.column_stack([pairs, predicates])[order], scores[order]


def _select_candidates(scores: np.ndarray, count: int) -> tuple[np.ndarray, ...]:
    """Index the finite ``scores`` [pairs, predicates] that a ranking of ``count`` can reach.

    These are the best overall, and the best among the pairs' maxima, since Open Images' protocol
    admits two predicates per pair.
    """
    flat_scores = scores.ravel()
    maxima = np.arange(len(scores)) * scores.shape[1] + scores.argmax(axis=1)
    indices = np.union1d(
        np.argpartition(-flat_scores, min(count, scores.size) - 1)[:count],
        maxima[np.argsort(-flat_scores[maxima], kind='stable')[:count]],
    )
    return np.unravel_index(indices[np.isfinite(flat_scores[indices])], scores.shape)
