"""Validating the inferencer's arguments, and converting them to the model's input."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.structures import InstanceData
from torch import Tensor

from mmrahp.apis.limits import MAX_BOXES, MAX_TOP, MAX_TRIPLETS
from mmrahp.models.generators.base import SceneGraphGenerator
from mmrahp.models.vocabulary import Task
from mmrahp.structures.graph import SceneObject, get_task, is_outside_image
from mmrahp.structures.jsonl import parse_graph
from mmrahp.structures.names import clean_names, read_names
from mmrahp.structures.sample import SceneGraphSample
from mmrahp.structures.vocabulary import Vocabulary, normalize_name
from mmrahp.utils.errors import InputError

Names = str | Path | Sequence[str]
#: Objects, their JSON Lines records, or unlabeled boxes [n, 4].
Boxes = Sequence[SceneObject | Mapping[str, Any] | Sequence[float]] | np.ndarray | Tensor
TASK_INPUTS = {
    'predcls': 'labeled boxes (PredCls)',
    'sgcls': 'unlabeled boxes (SGCls)',
    'sgdet': 'an image alone (SGDet)',
}


def parse_boxes(boxes: Boxes | None) -> list[SceneObject] | None:
    """Any form of one image's input boxes -> its objects."""
    if boxes is None:
        return None
    items = _to_builtin(boxes)
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise InputError(
            f'boxes must be a list of objects or an N x 4 array, not a {type(boxes).__name__}'
        )
    items = list(items)
    if all(isinstance(item, SceneObject) for item in items):
        return items
    records = (item.to_dict() if isinstance(item, SceneObject) else item for item in items)
    objects = [_to_builtin(r if isinstance(r, Mapping) else dict(box=r)) for r in records]
    try:
        return parse_graph(dict(objects=objects), require_labels=False).objects
    except InputError as error:
        raise InputError(str(error).replace('objects[', 'boxes[', 1)) from None


def _to_builtin(value: Any) -> Any:
    """Replace arrays, tensors and their scalars by lists and numbers, at any depth."""
    if isinstance(value, Mapping):
        return {key: _to_builtin(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_to_builtin, value))
    return value.tolist() if isinstance(value, np.ndarray | np.generic | Tensor) else value


def validate_task(model: SceneGraphGenerator, task: Task) -> None:
    if task not in model.supported_tasks:
        alternatives = ' or '.join(TASK_INPUTS[name] for name in model.supported_tasks)
        raise InputError(
            f'a {type(model).__name__} model cannot predict from {TASK_INPUTS[task]}; '
            f'it needs {alternatives}'
        )


def validate_object_names(model: SceneGraphGenerator, names: Iterable[str]) -> None:
    if not model.open_objects:
        trained = model.trained_vocabulary.object_ids
        if unknown := [name for name in names if normalize_name(name) not in trained]:
            raise InputError(f'this model was not trained on the object {min(unknown)!r}')


def validate_options(top: int | None, threshold: float | None, predicates_per_pair: int) -> None:
    if top is not None and not 1 <= top <= MAX_TOP:
        raise InputError(f'top must be within 1..{MAX_TOP:,}, not {top}')
    if threshold is not None and not 0 <= threshold <= 1:
        raise InputError(f'threshold must be within 0..1, not {threshold}')
    if predicates_per_pair < 1:
        raise InputError(f'predicates_per_pair must be at least 1, not {predicates_per_pair}')


def resolve_vocabulary(
    model: SceneGraphGenerator,
    defaults: Vocabulary,
    objects: Names | None,
    predicates: Names | None,
    boxes: Sequence[SceneObject] | None,
) -> Vocabulary:
    """The names of one call. In PredCls, the objects include the input labels."""
    if len(boxes or ()) > MAX_BOXES:
        raise InputError(f'{len(boxes or ()):,} boxes are more than {MAX_BOXES}, the limit')
    trained = model.trained_vocabulary
    objects = defaults.objects if objects is None else read_names(objects)
    if boxes is not None and get_task(boxes) == 'predcls':
        if not all(normalize_name(item.label) for item in boxes):
            raise InputError('boxes: an object has an empty label')
        listed = trained
        if model.independent_objects:
            # The default vocabulary is compiled once; a short list is cheap to compile each time.
            is_default = all(normalize_name(b.label) in defaults.object_ids for b in boxes)
            listed = defaults if is_default else Vocabulary((), ())
        unknown = {b.label for b in boxes if normalize_name(b.label) not in listed.object_ids}
        validate_object_names(model, unknown)
        objects = [*listed.objects, *(clean_names(sorted(unknown), 'labels') if unknown else ())]
    predicates = defaults.predicates if predicates is None else read_names(predicates)
    novel = set(map(normalize_name, trained.novel_predicates))
    return Vocabulary(
        objects, predicates, (), [p for p in predicates if normalize_name(p) in novel]
    )


def build_sample(
    image: Tensor,
    size: tuple[int, int],
    vocabulary: Vocabulary,
    boxes: Sequence[SceneObject] | None,
) -> SceneGraphSample:
    """The sample of ``image`` [3, H, W], resized from (width, height) ``size``."""
    shape = tuple(image.shape[1:])
    scale = (shape[1] / size[0], shape[0] / size[1])
    meta = dict(ori_shape=size[::-1], img_shape=shape, scale_factor=scale, flip=False)
    sample = SceneGraphSample(metainfo=meta)
    if boxes is not None:
        _validate_boxes(boxes, size, len(vocabulary.predicates))
        array = np.array([item.box for item in boxes], float).reshape(-1, 4).clip(0, size * 2)
        is_labeled = get_task(boxes) == 'predcls'
        labels = [
            vocabulary.object_ids[normalize_name(b.label)] if is_labeled else 0 for b in boxes
        ]
        scores = [1 if item.score is None else item.score for item in boxes]
        sample.set_metainfo(dict(ori_bboxes=array))
        sample.gt_instances = InstanceData(
            bboxes=torch.tensor(array * (scale * 2), dtype=torch.float32, device=image.device),
            labels=torch.tensor(labels, dtype=torch.long, device=image.device),
            scores=torch.tensor(scores, dtype=torch.float32, device=image.device),
        )
    return sample


def _validate_boxes(
    objects: Sequence[SceneObject], size: tuple[int, int], predicate_count: int
) -> None:
    if len(objects) ** 2 * predicate_count > MAX_TRIPLETS:
        raise InputError(
            f'{len(objects)} boxes and {predicate_count:,} predicates make more than '
            f'{MAX_TRIPLETS:,} triplets, the limit'
        )
    for index, item in enumerate(objects):
        box = item.box
        is_finite = len(box) == 4 and all(map(math.isfinite, box))
        if not is_finite or box[0] > box[2] or box[1] > box[3]:
            raise InputError(f'object {index} ({item.label}): {list(box)} is not [x1, y1, x2, y2]')
        if is_outside_image(box, size):
            raise InputError(
                f'object {index} ({item.label}): {list(box)} is entirely outside the image, '
                f'which is {size[0]}x{size[1]}'
            )
        if item.score is not None and not 0 <= item.score <= 1:
            raise InputError(
                f'object {index} ({item.label}): score {item.score} is not within 0..1'
            )
