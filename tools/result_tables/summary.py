"""A model's summary table, on V-COCO, VSR and VRD."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from result_tables.evaluation import NAMES_DIRECTORY, Evaluation, concatenate_examples
from result_tables.object_names import match_detections

from mmrahp.apis.inferencer import SceneGraphInferencer
from mmrahp.apis.limits import MAX_TOP
from mmrahp.datasets.formats.coco_images import COCO_CLASSES, parse_image_id
from mmrahp.datasets.formats.vcoco import VCOCOReader
from mmrahp.datasets.validation import ValidationReport
from mmrahp.evaluation.classification import (
    compute_calibration_error,
    compute_classification_metrics,
)
from mmrahp.evaluation.scorer import ImageResult
from mmrahp.models.classifiers.priors import match_predicates
from mmrahp.structures.annotation import Annotation, NameIds
from mmrahp.structures.jsonl import read_graphs
from mmrahp.structures.names import read_names
from mmrahp.structures.photos import read_image_size
from mmrahp.structures.splits import apply_split
from mmrahp.structures.vocabulary import Vocabulary
from mmrahp.utils.errors import InputError
from mmrahp.utils.files import read_json

SUMMARY_HEADER = ('data', 'images', 'setting', 'result, in percent')
PERSON_NAMES = ('man', 'woman', 'child')
# Nearly all triplets are false and score near 0, which hides the error of the returned ones.
CALIBRATION_MIN_SCORE = 0.1
RECALL_COLUMNS = {'R@50': 'R@50', 'mR@50': 'mR_occurring@50'}
SPLIT_COLUMNS = {
    'base R@50': 'base/R@50',
    'novel R@50': 'novel/R@50',
    'novel mR@50': 'novel/mR_occurring@50',
}
VERB_COLUMNS = {'verb AUC': 'verb_AUC', 'mAP': 'mAP'}
Rows = Iterator[tuple[str, int, str, str]]


@dataclass
class SummaryTable:
    """The method ``iterate_NAME_rows`` computes the rows that ``--rows NAME`` selects.

    Attributes:
        data_root: Holds ``vcoco/``, ``vsr/`` and ``vrd/``, each with ``val.jsonl`` and
            ``predicates.json``, and ``vrd/objects.json``.
        vcoco_annotations, vcoco_images: V-COCO's training labels, and the full-size images.
        coco_root: Holds COCO's boxes.
        limit: Use only each test set's first images.
    """

    inferencer: SceneGraphInferencer
    data_root: Path
    vcoco_annotations: Path
    vcoco_images: Path
    coco_root: Path
    limit: int | None = None

    def iterate_vcoco_rows(self) -> Rows:
        evaluation = self._load_validation_set('vcoco')
        results = _match_all_triplets(evaluation)
        examples, prefix = concatenate_examples(results), ('V-COCO', len(results))
        metrics = evaluation.compute_metrics(results)
        yield *prefix, 'input boxes', _format_metrics(metrics, VERB_COLUMNS)
        yield *prefix, 'calibration', _format_calibration(examples)
        predicates = evaluation.vocabulary.predicates
        if untrained := self._list_untrained(predicates):
            is_untrained = np.isin(examples['triplet'][:, 2], [*map(predicates.index, untrained)])
            metrics = compute_classification_metrics(examples[is_untrained])[0]
            setting = f'untrained verbs: {", ".join(untrained)}'
            yield *prefix, setting, _format_metrics(metrics, VERB_COLUMNS)

    def iterate_shuffled_rows(self) -> Rows:
        evaluation = self._load_validation_set('vcoco')
        results = _match_all_triplets(evaluation, shuffle_images=True)
        result = _format_metrics(evaluation.compute_metrics(results), VERB_COLUMNS)
        yield 'V-COCO', len(results), 'input boxes, shuffled images', result

    def iterate_vsr_rows(self) -> Rows:
        evaluation = self._load_validation_set('vsr')
        results = _match_all_triplets(evaluation)
        result = _format_metrics(evaluation.compute_metrics(results), dict(mAUC='mAUC'))
        yield 'VSR', len(results), 'input boxes', result
        yield 'VSR', len(results), 'calibration', _format_calibration(concatenate_examples(results))

    def iterate_predcls_rows(self) -> Rows:
        evaluation = replace(self._vrd, vocabulary=apply_split(self._vrd.vocabulary, 'vrd', None))
        metrics, prefix = evaluation.compute_recall('predcls'), self._describe_vrd()
        yield *prefix, 'PredCls', _format_metrics(metrics, RECALL_COLUMNS)
        novel = evaluation.vocabulary.novel_predicates
        setting = f'PredCls, {len(self._list_untrained(novel))} of {len(novel)} novel untrained'
        yield *prefix, setting, _format_metrics(metrics, SPLIT_COLUMNS)

    def iterate_reworded_rows(self) -> Rows:
        result = _format_metrics(self._vrd.reword_names().compute_recall('predcls'), RECALL_COLUMNS)
        yield *self._describe_vrd(), 'PredCls, reworded names', result

    def iterate_sgdet_rows(self) -> Rows:
        result = _format_metrics(self._vrd.compute_recall('sgdet'), RECALL_COLUMNS)
        yield *self._describe_vrd(), "SGDet, VRD's names", result

    def iterate_pixels_rows(self) -> Rows:
        evaluation = self._load_held_out_images()
        others = [name for name in COCO_CLASSES if name != 'person']
        for setting, objects in (
            ("default graph, V-COCO's names", COCO_CLASSES),
            (f'the same, "{", ".join(PERSON_NAMES)}" for "person"', [*PERSON_NAMES, *others]),
        ):
            graphs = list(evaluation.predict_graphs('sgdet', objects=objects))
            for item in (item for graph in graphs for item in graph.objects):
                item.label = 'person' if item.label in PERSON_NAMES else item.label
            # A default graph has fewer than 20 relations, so ngR@20 counts all of them.
            recall = evaluation.compute_metrics(evaluation.match_graphs(graphs))['ngR@20']
            size = np.mean([len(graph.relations) for graph in graphs])
            result = f'recall {recall:.1f} ({size:.1f} relations per image)'
            yield 'V-COCO, full size', len(graphs), setting, result

    def iterate_names_rows(self) -> Rows:
        paths = [annotation.image for annotation in self._load_held_out_images().ground_truth]
        results = zip(*match_detections(self.inferencer, paths, self.coco_root))
        for names, examples in zip(("COCO's", 'held-out'), map(np.concatenate, results)):
            is_correct = examples['is_positive'] & (examples['score'] >= CALIBRATION_MIN_SCORE)
            result = (
                f'{_format_calibration(examples)}, of which {is_correct.sum():,} are correct, '
                f'with a mean score of {examples["score"][is_correct].mean():.2f}'
            )
            yield 'COCO, full size', len(paths), f'detector, {names} names', result

    @cached_property
    def _vrd(self) -> Evaluation:
        return self._load_validation_set('vrd', self.data_root / 'vrd' / 'objects.json')

    def _describe_vrd(self) -> tuple[str, int]:
        return 'VRD', len(self._vrd.ground_truth)

    def _list_untrained(self, predicates: Sequence[str]) -> list[str]:
        trained = self.inferencer.model.trained_vocabulary.base_predicates
        return [
            p for p, index in zip(predicates, match_predicates(predicates, trained)) if index < 0
        ]

    def _load_validation_set(self, name: str, objects_path: Path | None = None) -> Evaluation:
        path = self.data_root / name / 'val.jsonl'
        graphs = list(read_graphs(path))[: self.limit]
        objects = NameIds(read_names(objects_path) if objects_path else ())
        predicates = NameIds(read_names(path.with_name('predicates.json')), 'predicates.json')
        ground_truth = [Annotation.from_graph(graph, objects, predicates) for graph in graphs]
        vocabulary = Vocabulary(objects.names, predicates.names)
        return Evaluation(self.inferencer, ground_truth, vocabulary)

    def _load_held_out_images(self) -> Evaluation:
        """V-COCO's training images that have a relation, and that no source includes."""
        image_ids = set(read_json(NAMES_DIRECTORY / 'vcoco_held_out_images.json'))
        reader = VCOCOReader(path=self.vcoco_annotations, image_dir=self.vcoco_images)
        annotations = [
            replace(item, image=str(self.vcoco_images / item.image))
            for item in reader.read(ValidationReport())
            if parse_image_id(item.image) in image_ids and len(item.relations)
        ][: self.limit]
        for item in annotations:
            if (size := read_image_size(item.image)) != item.size:
                raise InputError(f'{item.image}: its size is {size}, not the annotated {item.size}')
        return Evaluation(self.inferencer, annotations, reader.vocabulary)


def _match_all_triplets(evaluation: Evaluation, shuffle_images: bool = False) -> list[ImageResult]:
    options = dict(top=MAX_TOP, predicates_per_pair=len(evaluation.vocabulary.predicates))
    return evaluation.match_graphs(evaluation.predict_graphs('predcls', shuffle_images, **options))


def _format_metrics(metrics: Mapping[str, float], columns: Mapping[str, str]) -> str:
    return ', '.join(f'{title} {metrics.get(key, np.nan):.1f}' for title, key in columns.items())


def _format_calibration(examples: np.ndarray) -> str:
    confident = examples[examples['score'] >= CALIBRATION_MIN_SCORE]
    overall, returned = map(compute_calibration_error, (examples, confident))
    return (
        f'ECE {overall:.2f}; {returned:.1f} for the {len(confident):,} scores from '
        f'{CALIBRATION_MIN_SCORE}'
    )
