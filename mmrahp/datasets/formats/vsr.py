"""Visual Spatial Reasoning (Liu et al., 2023): true and false statements about COCO's objects."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mmrahp.datasets.formats.base import STRUCTURE_ERRORS, merge_inline_objects
from mmrahp.datasets.formats.coco_images import (
    COCO_CLASSES,
    CocoImageReader,
    parse_image_id,
    read_coco_boxes,
)
from mmrahp.datasets.formats.registry import register_format
from mmrahp.datasets.validation import ValidationReport
from mmrahp.structures.annotation import Annotation
from mmrahp.structures.jsonl import decode_line, read_numbered_lines
from mmrahp.structures.names import split_names
from mmrahp.structures.vocabulary import Vocabulary, normalize_name
from mmrahp.utils.errors import InputError
from mmrahp.utils.outputs import JSON_LINES_SUFFIXES

# No single file has all of them, and every file must give them the same ids.
PREDICATES = split_names(
    'above, across, across from, adjacent to, against, ahead of, along, alongside, among, around, '
    'at, at the back of, at the edge of, at the left side of, at the right side of, '
    'at the side of, attached to, away from, behind, below, beneath, beside, between, beyond, by, '
    'close to, congruent, connected to, consists of, contains, detached from, down, down from, '
    'enclosed by, facing, facing away from, far away from, far from, has as a part, in, '
    'in front of, in the middle of, inside, into, left of, near, next to, off, on, on top of, '
    'opposite to, out of, outside, over, parallel to, part of, past, perpendicular to, right of, '
    'surrounding, through, touching, toward, under, with, within'
)

_TRUTH_VALUES = {'0': False, '0.0': False, 'false': False, '1': True, '1.0': True, 'true': True}


class Statement(NamedTuple):
    location: str
    image: str
    subject_label: int
    object_label: int
    predicate_id: int
    is_true: bool


@register_format('vsr')
@dataclass(kw_only=True)
class VSRReader(CocoImageReader):
    """Reads one statement per line. False statements become negative relations.

    A statement names two classes. It is skipped unless each has exactly one box in the image.

    Attributes:
        annotations: COCO's boxes: an ``instances_*.json`` file, a directory of such files or of
            YOLO label files, or a COCO root with ``annotations/`` or ``labels/``. By default
            ``coco/``, in or beside the statements' directory.
    """

    TITLE = 'VSR'
    LAYOUT = 'vsr/NAME.jsonl beside coco/annotations/, coco/train2017/ and coco/val2017/'
    SUFFIXES = JSON_LINES_SUFFIXES

    annotations: str | Path | None = None

    @classmethod
    def recognize(cls, path: Path, head: bytes) -> bool:
        keys = b'"caption"', b'"relation"', b'"label"'
        return all(key in head for key in keys) and b'"objects"' not in head

    def read_vocabulary(self) -> Vocabulary:
        return Vocabulary(COCO_CLASSES, PREDICATES)

    def entries(self, report: ValidationReport) -> Iterator[tuple[str, Any]]:
        statements_by_id = defaultdict(list)
        for line_number, line in read_numbered_lines(self.path):
            location = f'line {line_number}'
            try:
                statement = self._parse_statement(location, decode_line(line))
                statements_by_id[parse_image_id(statement.image)].append(statement)
            except STRUCTURE_ERRORS as error:
                self.report_error(location, error, report)
        instances_by_id = self._read_boxes(statements_by_id.keys()) if statements_by_id else {}
        locations_by_cause = defaultdict(list)
        for image_id, statements in statements_by_id.items():
            instances, resolved = instances_by_id.get(image_id), []
            for statement in statements:
                if cause := _find_skip_cause(statement, instances):
                    locations_by_cause[cause].append(statement.location)
                else:
                    resolved.append(statement)
            if resolved:
                yield resolved[0].location, (resolved, instances)
        report.warnings += [
            f'{self.path}, {locations[0]}: skipped, since {cause} ({len(locations):,} in all)'
            for cause, locations in locations_by_cause.items()
        ]

    def parse(self, entry: tuple[list[Statement], Annotation]) -> Annotation:
        statements, instances = entry
        truth_values: dict[tuple[int, int, int], bool] = {}
        for statement in statements:
            triplet = statement.subject_label, statement.object_label, statement.predicate_id
            if truth_values.setdefault(triplet, statement.is_true) != statement.is_true:
                raise InputError(f'{statement.location} contradicts an earlier statement')
        image, size, boxes = self.locate_image(statements[0].image), instances.size, instances.boxes
        has_normalized_boxes = not all(size)
        if has_normalized_boxes:
            size = self.require_image_size(image, 'YOLO boxes are normalized')
            boxes = boxes * (size * 2)
        endpoints = {
            label: (label, tuple(box))
            for label, box in zip(instances.labels.tolist(), boxes.tolist())
        }
        triplets = ((endpoints[s], endpoints[o], p) for s, o, p in truth_values)
        annotation = merge_inline_objects(image, size, triplets)
        is_true, relations = np.array(list(truth_values.values())), annotation.relations
        annotation.relations, annotation.negative_relations = (
            relations[is_true],
            relations[~is_true],
        )
        return self.apply_image_scale(annotation)

    def _parse_statement(self, location: str, record: dict) -> Statement:
        for key in ('image', 'caption', 'relation'):
            if not isinstance(record[key], str):
                raise InputError(f'"{key}" must be a string, not {record[key]!r:.40}')
        vocabulary, predicate = self.file_vocabulary, normalize_name(record['relation'])
        if predicate not in vocabulary.predicate_ids:
            raise InputError(f'"relation" is {record["relation"]!r}, which is not among VSR\'s 66')
        pattern = rf'the (.+?) (?:is )?{predicate} the (.+?) ?\.?'
        match = re.fullmatch(pattern, normalize_name(record['caption']))
        if match is None or not all(name in vocabulary.object_ids for name in match.groups()):
            raise InputError(
                f'"caption" must be "The SUBJECT is {predicate} the OBJECT." with two COCO '
                f'classes, not {record["caption"]!r:.100}'
            )
        is_true = _TRUTH_VALUES.get(str(record['label']).strip().lower())
        if is_true is None:
            raise InputError(f'"label" must be 0 or 1, not {record["label"]!r:.40}')
        subject_label, object_label = (vocabulary.object_ids[name] for name in match.groups())
        predicate_id = vocabulary.predicate_ids[predicate]
        image = record['image'].strip()
        return Statement(location, image, subject_label, object_label, predicate_id, is_true)

    def _read_boxes(self, image_ids: Collection[int]) -> dict[int, Annotation]:
        """Return each image's boxes: in pixels, or normalized with a ``size`` of (0, 0)."""
        root = self.find_coco_root()
        if self.annotations is not None:
            root = self.path.parent / self.annotations
            root = root if root.exists() else Path(self.annotations)
        instances_by_id = read_coco_boxes(root, image_ids, self.require_file)
        if not instances_by_id:
            raise InputError(
                f'{self.path}: {root} has no boxes for its images; set --option annotations=PATH '
                "to COCO's instances file or to a directory of YOLO labels"
            )
        return instances_by_id


def _find_skip_cause(statement: Statement, instances: Annotation | None) -> str | None:
    if instances is None:
        return "its image is not in COCO's annotations"
    labels = instances.labels.tolist()
    counts = labels.count(statement.subject_label), labels.count(statement.object_label)
    if counts != (1, 1) or statement.subject_label == statement.object_label:
        return 'its subject and object do not have exactly one box each'
    return None
