"""Score a file of predictions against a file of ground truth, each in any format."""

import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from mmrahp.datasets.formats.graphs import IMAGE_OPTIONS, read_located_graphs
from mmrahp.evaluation.coverage import RankingCoverage
from mmrahp.evaluation.pairing import ImageIndex
from mmrahp.evaluation.report import Report
from mmrahp.evaluation.samples import CONSTRAINED_KEY
from mmrahp.evaluation.scorer import ImageResult, Scorer
from mmrahp.evaluation.zero_shot import ZeroShotFilter
from mmrahp.structures.annotation import Annotation, NameIds
from mmrahp.structures.graph import SceneGraph
from mmrahp.structures.jsonl import parse_graph
from mmrahp.structures.names import read_names
from mmrahp.structures.splits import Split, apply_split
from mmrahp.structures.vocabulary import Vocabulary, normalize_name
from mmrahp.utils.errors import InputError

logger = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Protocol:
    """The evaluation settings. ``task`` and ``open_images`` are as in `Scorer`.

    Attributes:
        predicates: The predicates that mR averages over; by default those of the ground truth.
        objects: The object classes in id order, for a ``zero_shot`` list of ids.
        novel: The novel predicates: a published split's name, or a list.
        novel_objects: The same for object classes.
        train: The training set. A triplet that it lacks is zero-shot.
        zero_shot: A fixed list of the zero-shot triplets, instead of ``train``.
        reader_options: The ground truth's options for `read_located_graphs`.
    """

    predicates: str | Path | Sequence[str] | None = None
    objects: str | Path | Sequence[str] | None = None
    novel: Split | None = None
    novel_objects: Split | None = None
    train: str | Path | None = None
    zero_shot: str | Path | None = None
    task: str | None = None
    open_images: bool = False
    reader_options: Mapping[str, Any] | None = None


def evaluate_files(
    ground_truth: str | Path, predictions: str | Path, protocol: Protocol | None = None
) -> Report:
    """Score the predictions, streaming them. An image without a prediction has zero recall.

    Raises:
        InputError: A file is malformed, or no prediction matches a ground-truth image.
    """
    return _FileEvaluator(ground_truth, protocol or Protocol()).evaluate(predictions)


def convert_prediction(
    graph: SceneGraph, objects: NameIds, predicates: NameIds
) -> tuple[Annotation, Annotation | None]:
    """The ``prediction`` and ``constrained`` arguments of `Scorer.match` for one graph."""
    prediction = Annotation.from_graph(graph, objects, predicates)
    scores = [relation.score for relation in graph.relations]
    if 0 < scores.count(None) < len(scores):
        raise InputError('"score" must be set on every relation, or on none')
    if scores and None not in scores:
        prediction.scores = np.array(scores, np.float64)
    if CONSTRAINED_KEY not in graph.extra:
        return prediction, None
    record = graph.to_dict()
    record['relations'] = record.pop(CONSTRAINED_KEY)
    return prediction, convert_prediction(parse_graph(record), objects, predicates)[0]


class _PathMatch(NamedTuple):
    """A scored prediction, and the number of path components that it shares with its image."""

    depth: float
    location: str
    result: ImageResult


class _FileEvaluator:
    """Holds the ground truth, and one id for each class name in any of the files."""

    def __init__(self, path: str | Path, protocol: Protocol) -> None:
        self.gt_path = path
        self.reader_options = protocol.reader_options or {}
        self.predicate_source = '--predicates' if protocol.predicates else 'the ground truth'
        self.objects = NameIds(read_names(protocol.objects) if protocol.objects else ())
        requested = read_names(protocol.predicates) if protocol.predicates else []
        self.predicates = NameIds(requested)
        self.ground_truths: list[Annotation] = []
        locations, negatives = [], []
        for location, graph in _read_graphs(path, self.reader_options):
            locations.append(location)
            # Negatives get their ids last, so that they add no predicate to the mean of mR.
            negatives.append(graph.negative_relations)
            graph.negative_relations = []
            self.ground_truths.append(Annotation.from_graph(graph, self.objects, self.predicates))
        if not any(len(image.relations) for image in self.ground_truths):
            raise InputError(f'{path}: the ground truth contains no relation')
        self.index = ImageIndex([image.image for image in self.ground_truths])
        for first, second in self.index.find_duplicates()[:1]:
            raise InputError(
                f'{path}, {locations[second]}: {self.ground_truths[first].image} is also on '
                f'{locations[first]}'
            )
        if requested:
            self._validate_predicates(requested)
        vocabulary = Vocabulary(self.objects.names, requested or self.predicates.names)
        for image, relations in zip(self.ground_truths, negatives):
            if rows := [(r.subject, r.object, self.predicates[r.predicate]) for r in relations]:
                image.negative_relations = np.array(rows)
        self.scorer = Scorer(
            apply_split(vocabulary, protocol.novel, protocol.novel_objects),
            protocol.task,
            protocol.open_images,
            self._load_zero_shot(protocol),
            use_negatives=any(negatives),
        )

    def evaluate(self, path: str | Path) -> Report:
        matches: dict[int, _PathMatch] = {}
        unmatched_images, resized_locations, prediction_count = [], [], 0
        pred_labels: set[int] = set()
        pred_predicates: set[int] = set()
        coverage = RankingCoverage()
        graphs = _read_graphs(path, self.reader_options, predictions=True)
        for location, graph in tqdm(graphs, 'Scoring', unit=' images', delay=2, disable=None):
            prediction_count += 1
            try:
                prediction, constrained = convert_prediction(graph, self.objects, self.predicates)
                pred_labels.update(prediction.labels.tolist())
                pred_predicates.update(prediction.relations[:, 2].tolist())
                if (match := self.index.find_image(prediction.image)) is None:
                    unmatched_images.append(prediction.image)
                    continue
                index, depth = match
                ground_truth, previous = self.ground_truths[index], matches.get(index)
                if previous and previous.depth == depth:
                    raise InputError(f'{previous.location} also matches {ground_truth.image}')
                if not previous or previous.depth < depth:
                    result = self.scorer.match(ground_truth, prediction, constrained)
                    matches[index] = _PathMatch(depth, location, result)
                    coverage.add_prediction(prediction)
            except InputError as error:
                raise InputError(f'{path}, {location}: {error}') from None
            if len({prediction.size, ground_truth.size} - {(0, 0)}) > 1:
                resized_locations.append(location)
        if not prediction_count:
            raise InputError(f'{path}: contains no predictions')
        if not matches:
            raise InputError(
                f'{path}: no prediction matches a ground-truth image: it has '
                f'{unmatched_images[0]}, and {self.gt_path} has {self.ground_truths[0].image}'
            )
        self._warn_of_images(path, set(matches), prediction_count - len(matches), resized_locations)
        triplets = np.concatenate([image.get_label_triplets() for image in self.ground_truths])
        _warn_of_spelling(path, self.objects.names, triplets[:, :2], pred_labels)
        _warn_of_spelling(path, self.predicates.names, triplets[:, 2], pred_predicates)
        empty = Annotation.from_arrays('', (0, 0), [], [], [])
        report = self.scorer.report(
            [
                matches[index].result if index in matches else self.scorer.match(image, empty)
                for index, image in enumerate(self.ground_truths)
            ]
        )
        report.predicate_source = self.predicate_source
        coverage.restrict_report(report)
        return report

    def _validate_predicates(self, requested: list[str]) -> None:
        if not any((image.relations[:, 2] < len(requested)).any() for image in self.ground_truths):
            raise InputError(f'{self.gt_path}: contains none of the predicates in --predicates')
        if unlisted := self.predicates.names[len(requested) :]:
            logger.warning(
                'These ground-truth predicates are not in --predicates, so they count in R but '
                'not in mR: %s',
                ', '.join(unlisted),
            )

    def _load_zero_shot(self, protocol: Protocol) -> ZeroShotFilter | None:
        if protocol.zero_shot:
            vocabulary = Vocabulary(self.objects.names, self.predicates.names)
            allow_ids = bool(protocol.objects and protocol.predicates)
            return ZeroShotFilter.from_file(protocol.zero_shot, vocabulary, allow_ids)
        if not protocol.train:
            return None
        options = {key: self.reader_options.get(key) for key in IMAGE_OPTIONS}
        if os.path.realpath(protocol.train) == os.path.realpath(self.gt_path):
            # One file holds both subsets, and reading all of it would leave nothing unseen.
            options = dict(self.reader_options)
            options['subset'] = options.get('subset') and 'train'
        seen_triplets = [
            Annotation.from_graph(graph, self.objects, self.predicates).get_label_triplets()
            for _, graph in _read_graphs(protocol.train, options)
        ]
        if not any(map(len, seen_triplets)):
            raise InputError(f'{protocol.train}: contains no relation')
        return ZeroShotFilter(np.concatenate(seen_triplets), are_seen=True)

    def _warn_of_images(
        self, path: str | Path, matched: set[int], unmatched_count: int, resized: list[str]
    ) -> None:
        missing = [
            image.image
            for index, image in enumerate(self.ground_truths)
            if index not in matched and len(image.relations)
        ]
        if missing:
            logger.warning(
                '%s: has no prediction for %d ground-truth images, such as %s; they count as zero',
                *(path, len(missing), missing[0]),
            )
        if unmatched_count:
            logger.warning(
                '%s: ignored %d images that are not in the ground truth', path, unmatched_count
            )
        if resized:
            logger.warning(
                '%s: %d images differ in size from the ground truth, first on %s; '
                'their boxes are not rescaled',
                *(path, len(resized), resized[0]),
            )


def _read_graphs(
    path: str | Path, options: Mapping[str, Any], predictions: bool = False
) -> Iterator[tuple[str, SceneGraph]]:
    for location, graph in read_located_graphs(path, options, predictions=predictions):
        if not graph.image:
            raise InputError(f'{path}, {location}: "image" is missing')
        yield location, graph


def _warn_of_spelling(
    path: str | Path, class_names: list[str], gt_labels: np.ndarray, pred_ids: set[int]
) -> None:
    """Warn if low recall would result from the spelling of class names, not from the model."""

    def strip_punctuation(index: int) -> str:
        return re.sub(r'\W', '', normalize_name(class_names[index]))

    gt_ids = set(np.unique(gt_labels).tolist())
    gt_names = {strip_punctuation(index): class_names[index] for index in gt_ids}
    if pred_ids and not pred_ids & gt_ids:
        logger.warning(
            '%s: no predicted class name (such as %r) is in the ground truth (which has %r)',
            *(path, class_names[min(pred_ids)], class_names[min(gt_ids)]),
        )
    elif similar := [i for i in sorted(pred_ids - gt_ids) if strip_punctuation(i) in gt_names]:
        pairs = (
            f'{class_names[i]!r} is not {gt_names[strip_punctuation(i)]!r}' for i in similar[:5]
        )
        logger.warning('%s: class names differ from the ground truth: %s', path, '; '.join(pairs))
