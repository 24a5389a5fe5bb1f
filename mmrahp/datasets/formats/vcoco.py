"""V-COCO (Gupta and Malik, 2015), as converted to box pairs by Frederic Zhang."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from mmrahp.datasets.formats.base import merge_inline_objects
from mmrahp.datasets.formats.coco_images import CocoImageReader
from mmrahp.datasets.formats.registry import register_format
from mmrahp.datasets.validation import ValidationReport
from mmrahp.structures.annotation import Annotation
from mmrahp.structures.vocabulary import Vocabulary, normalize_name
from mmrahp.utils.errors import InputError

# Predicates become prompts, so each "VERB ROLE" gets the name that a caption would use.
PREDICATES_BY_VERB = {
    'hold obj': 'holding', 'sit instr': 'sitting on', 'ride instr': 'riding',
    'look obj': 'looking at', 'hit instr': 'hitting with', 'hit obj': 'hitting',
    'eat obj': 'eating', 'eat instr': 'eating with', 'jump instr': 'jumping with',
    'lay instr': 'lying on', 'talk_on_phone instr': 'talking on', 'carry obj': 'carrying',
    'throw obj': 'throwing', 'catch obj': 'catching', 'cut instr': 'cutting with',
    'cut obj': 'cutting', 'work_on_computer instr': 'working on', 'ski instr': 'skiing on',
    'surf instr': 'surfing on', 'skateboard instr': 'skateboarding on',
    'drink instr': 'drinking from', 'kick obj': 'kicking', 'read obj': 'reading',
    'snowboard instr': 'snowboarding on',
}  # fmt: skip


@register_format('vcoco')
@dataclass(kw_only=True)
class VCOCOReader(CocoImageReader):
    """Reads ``instances_vcoco_*.json``, or the ``*_size.json`` variant that has the image sizes.

    Every verb is annotated for each subject, so its other triplets are negative relations.
    """

    TITLE = 'V-COCO'
    LAYOUT = 'vcoco/instances_vcoco_NAME.json beside coco/train2017/ and coco/val2017/'

    @classmethod
    def recognize(cls, path: Path, head: bytes) -> bool:
        return b'"boxes_h"' in head or b'"role_object_id"' in head

    def read_vocabulary(self) -> Vocabulary:
        document = self._document
        if isinstance(document, list):
            raise InputError(
                f"{self.path}: V-COCO's original files hold no boxes; use "
                'instances_vcoco_NAME.json from the repository fredzzhang/vcoco'
            )
        verbs = document['classes' if 'classes' in document else 'verbs']
        predicates = {normalize_name(verb): name for verb, name in PREDICATES_BY_VERB.items()}
        # HICO-DET has the same layout, but its unannotated triplets are not known to be false.
        for verb in (verb for verb in verbs if normalize_name(verb) not in predicates):
            raise InputError(f"{self.path}: {verb!r} is not among V-COCO's 24 verbs")
        objects = list(map(normalize_name, document['objects']))
        self._person_id = objects.index('person')
        return Vocabulary(
            ['__background__' if name == 'background' else name for name in objects],
            [predicates[normalize_name(verb)] for verb in verbs],
        )

    def entries(self, report: ValidationReport) -> Iterator[tuple[str, Any]]:
        items = self._document['annotations']
        file_names = self._document.get('filenames') or [item['file_name'] for item in items]
        sizes = self._document.get('size') or [(0, 0)] * len(items)
        if not len(items) == len(file_names) == len(sizes):
            raise InputError(
                f'{self.path}: "annotations", "filenames" and "size" must have equal lengths, '
                f'not {len(items):,}, {len(file_names):,} and {len(sizes):,}'
            )
        for index, entry in enumerate(zip(items, file_names, sizes)):
            yield f'annotations[{index}]', entry

    def parse(self, entry: tuple[dict, str, tuple[int, int]]) -> Annotation:
        item, file_name, size = entry
        id_keys = ('objects', 'actions') if 'actions' in item else ('object', 'verb')
        keys = 'boxes_h', 'boxes_o', *id_keys
        if len({len(item[key]) for key in keys}) > 1:
            lengths = ', '.join(f'"{key}" has {len(item[key])}' for key in keys)
            raise InputError(f'its lists must have equal lengths, but {lengths}')
        triplets = (
            ((self._person_id, tuple(person_box)), (int(label), tuple(object_box)), verb_id)
            for person_box, object_box, label, verb_id in zip(*(item[key] for key in keys))
        )
        annotation = merge_inline_objects(self.locate_image(file_name), size, triplets)
        verb_count = len(self.file_vocabulary.predicates)
        annotation.negative_relations = _list_negatives(annotation, verb_count)
        return self.apply_image_scale(annotation)

    @cached_property
    def _document(self) -> Any:
        return self.load_json(self.path)


def _list_negatives(annotation: Annotation, verb_count: int) -> np.ndarray:
    """Return the unannotated triplets [k, 3] from each subject to every other box."""
    box_count, relations = len(annotation.labels), annotation.relations
    is_negative = np.zeros((box_count, box_count, verb_count), bool)
    is_negative[relations[:, 0]] = True
    is_negative[np.diag_indices(box_count)] = False
    # `check_annotations` reports the verb ids that are out of range.
    is_negative[tuple(relations[np.isin(relations[:, 2], range(verb_count))].T)] = False
    return np.argwhere(is_negative)
