"""The pipeline transforms, from a dataset's data info to a model's input.

Each takes and returns a dict with these keys:

- ``img``: the RGB PIL image, once loaded; ``img_shape``: its (height, width).
- ``bboxes`` [n, 4] in the frame of ``img``, ``labels`` [n], ``ori_bboxes`` [n, 4] as annotated.
- ``relations`` [m, 3]: subject index, object index and predicate id.
- ``negative_relations`` [k, 3], optional: triplets labeled as false, in the same form.
- ``vocabulary``, and the keys of ``META_KEYS``.
"""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from mmengine.logging import print_log
from mmengine.structures import InstanceData
from PIL import Image

from mmrahp.registry import TRANSFORMS
from mmrahp.structures.photos import load_image
from mmrahp.structures.sample import SceneGraphSample
from mmrahp.structures.vocabulary import normalize_name
from mmrahp.utils.errors import InputError

Results = dict[str, Any]

META_KEYS = ('img_id', 'img_path', 'ori_shape', 'img_shape', 'scale_factor', 'flip', 'ori_bboxes')

_NO_RELATIONS = np.empty((0, 3), np.int64)
_OPPOSITE_DIRECTION = {'left': 'right', 'right': 'left', '左': '右', '右': '左'}
_DIRECTION_PATTERN = re.compile('|'.join(_OPPOSITE_DIRECTION))


@TRANSFORMS.register_module()
@dataclass
class LoadPhoto:
    """Decode the image. If its annotated size is wrong, scale the boxes to the long side."""

    def __call__(self, results: Results) -> Results:
        results['img'] = image = load_image(results['img_path'])
        shape = (image.height, image.width)
        if shape != results['ori_shape']:
            height, width = results['ori_shape']
            print_log(
                f'{results["img_path"]} is {image.width}x{image.height}, but annotated as '
                f'{width}x{height}; its boxes are scaled to fit',
                'current',
                logging.WARNING,
            )
            for key in ('bboxes', 'ori_bboxes'):
                results[key] = results[key] * max(shape) / max(height, width)
            results['ori_shape'] = results['img_shape'] = shape
        return results


@TRANSFORMS.register_module()
@dataclass
class Resize:
    """Resize the image and its boxes.

    Attributes:
        short_side: The shorter side's target length, or a list from which each call samples one.
        max_side: The maximum length of the longer side.
        size: An exact (width, height) instead of those two, which changes the aspect ratio.
    """

    short_side: int | Sequence[int] | None = None
    max_side: int | None = None
    size: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        if bool(self.size) == bool(self.short_side or self.max_side):
            raise InputError(f'Resize takes either size, or short_side and max_side; got {self}')

    def __call__(self, results: Results) -> Results:
        height, width = results['img_shape']
        new_width, new_height = self.size or self._compute_size(width, height)
        if 'img' in results:
            results['img'] = results['img'].resize(
                (new_width, new_height), Image.Resampling.BILINEAR
            )
        x_scale, y_scale = new_width / width, new_height / height
        previous_x, previous_y = results['scale_factor']
        results['scale_factor'] = (previous_x * x_scale, previous_y * y_scale)
        results['bboxes'] = results['bboxes'] * [x_scale, y_scale, x_scale, y_scale]
        results['img_shape'] = (new_height, new_width)
        return results

    def _compute_size(self, width: int, height: int) -> tuple[int, int]:
        short_side = np.random.choice(np.ravel(self.short_side)) if self.short_side else np.inf
        scale = min(short_side / min(width, height), (self.max_side or np.inf) / max(width, height))
        return max(round(width * scale), 1), max(round(height * scale), 1)


@TRANSFORMS.register_module()
@dataclass
class RandomFlip:
    """Flip the image horizontally, and swap classes such as "left of" and "right of".

    An image is not flipped if one of its classes is directional and has no base counterpart. A
    negative relation without a counterpart is dropped.
    """

    prob: float = 0.5

    def __call__(self, results: Results) -> Results:
        if np.random.rand() >= self.prob:
            return results
        vocabulary, relations = results['vocabulary'], results['relations']
        labels = _get_flipped_ids(vocabulary.objects, vocabulary.novel_objects)[results['labels']]
        flipped_ids = _get_flipped_ids(vocabulary.predicates, vocabulary.novel_predicates)
        predicates = flipped_ids[relations[:, 2]]
        if (labels < 0).any() or (predicates < 0).any():
            return results
        if 'img' in results:
            results['img'] = results['img'].transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        results['bboxes'][:, [0, 2]] = results['img_shape'][1] - results['bboxes'][:, [2, 0]]
        results['labels'], relations[:, 2] = labels, predicates
        negatives = results.get('negative_relations', _NO_RELATIONS)
        negatives = np.column_stack([negatives[:, :2], flipped_ids[negatives[:, 2]]])
        results['negative_relations'] = negatives[negatives[:, 2] >= 0]
        results['flip'] = not results['flip']
        return results


@lru_cache(maxsize=16)
def _get_flipped_ids(class_names: tuple[str, ...], novel_names: tuple[str, ...]) -> np.ndarray:
    """Each class's id after a flip; -1 if the flipped class is novel or does not exist."""
    ids = {
        normalize_name(name): index
        for index, name in enumerate(class_names)
        if name not in novel_names
    }
    flipped_names = (
        _DIRECTION_PATTERN.sub(lambda match: _OPPOSITE_DIRECTION[match[0]], normalize_name(name))
        for name in class_names
    )
    return np.array([ids.get(name, -1) for name in flipped_names], np.int64)


@TRANSFORMS.register_module()
@dataclass
class RandomCrop:
    """Crop a random region that keeps at least one relation.

    Attributes:
        min_side: The minimum ratio of each side of the crop to that of the image.
        min_visible: An object with a smaller visible area ratio is dropped, with its relations.
        tries: The number of regions to sample before leaving the image uncropped.
    """

    prob: float = 0.5
    min_side: float = 0.6
    min_visible: float = 0.3
    tries: int = 10

    def __call__(self, results: Results) -> Results:
        if np.random.rand() >= self.prob:
            return results
        image_size = np.array(results['img_shape'][::-1])
        boxes, relations = _clip_boxes(results['bboxes'], image_size), results['relations']
        for _ in range(self.tries):
            size = np.ceil(image_size * np.random.uniform(self.min_side, 1, 2)).astype(int)
            origin = np.random.randint(image_size - size + 1)
            cropped_boxes = (boxes - np.tile(origin, 2)).clip(0, np.tile(size, 2))
            is_visible = _compute_areas(cropped_boxes) > self.min_visible * _compute_areas(boxes)
            kept_relations = _select_relations(relations, is_visible)
            if not len(kept_relations):
                continue
            negatives = results.get('negative_relations', _NO_RELATIONS)
            if 'img' in results:
                results['img'] = results['img'].crop((*origin.tolist(), *(origin + size).tolist()))
            results.update(
                img_shape=(int(size[1]), int(size[0])),
                bboxes=cropped_boxes[is_visible],
                ori_bboxes=results['ori_bboxes'][is_visible],
                labels=results['labels'][is_visible],
                relations=kept_relations,
                negative_relations=_select_relations(negatives, is_visible),
            )
            break
        return results


@TRANSFORMS.register_module()
@dataclass
class ColorJitter:
    """Randomly change the image's colors with torchvision's transform of this name.

    Attributes:
        brightness: The factor is sampled from [1 - brightness, 1 + brightness], and likewise for
            ``contrast`` and ``saturation``.
        hue: The shift is sampled from [-hue, hue], where 0.5 is half the color circle.
        prob: The probability of changing an image.
    """

    brightness: float = 0.2
    contrast: float = 0.2
    saturation: float = 0.2
    hue: float = 0.05
    prob: float = 0.5

    def __post_init__(self) -> None:
        from torchvision import transforms  # Slow to import, and no other transform needs it.

        try:
            self._jitter = transforms.ColorJitter(
                self.brightness, self.contrast, self.saturation, self.hue
            )
        except (TypeError, ValueError) as error:
            raise InputError(f'{self}: {error}') from error

    def __call__(self, results: Results) -> Results:
        if 'img' in results and np.random.rand() < self.prob:
            results['img'] = self._jitter(results['img'])
        return results


@TRANSFORMS.register_module()
@dataclass
class OnePredicatePerPair:
    """Keep one randomly sampled relation of each ordered pair: the "duplicate filter"."""

    def __call__(self, results: Results) -> Results:
        shuffled = np.random.permutation(results['relations'])
        _, first_indices = np.unique(shuffled[:, :2], axis=0, return_index=True)
        results['relations'] = shuffled[first_indices]
        return results


@TRANSFORMS.register_module()
@dataclass
class PackSceneGraph:
    """Return ``inputs``, uint8 RGB [3, H, W] or None without an image, and ``data_samples``.

    The sample has ``gt_instances``, ``gt_relations`` and ``gt_negative_relations``.
    """

    def __call__(self, results: Results) -> Results:
        sample = SceneGraphSample(metainfo={key: results[key] for key in META_KEYS})
        boxes = _clip_boxes(results['bboxes'], np.array(results['img_shape'][::-1]))
        sample.gt_instances = InstanceData(
            bboxes=torch.from_numpy(boxes).float(), labels=torch.from_numpy(results['labels'])
        )
        sample.gt_relations = _pack_relations(results['relations'])
        sample.gt_negative_relations = _pack_relations(
            results.get('negative_relations', _NO_RELATIONS)
        )
        inputs = None
        if 'img' in results:
            inputs = torch.from_numpy(np.array(results['img'])).permute(2, 0, 1).contiguous()
        return {'inputs': inputs, 'data_samples': sample}


def _pack_relations(relations: np.ndarray) -> InstanceData:
    tensor = torch.from_numpy(relations)
    return InstanceData(pairs=tensor[:, :2].contiguous(), labels=tensor[:, 2].contiguous())


def _select_relations(relations: np.ndarray, object_mask: np.ndarray) -> np.ndarray:
    """The relations [m, 3] between the objects in ``object_mask``, reindexed to those objects."""
    selected = relations[object_mask[relations[:, :2]].all(axis=1)]
    selected[:, :2] = (object_mask.cumsum() - 1)[selected[:, :2]]
    return selected


def _clip_boxes(boxes: np.ndarray, size: np.ndarray) -> np.ndarray:
    """Clip boxes to ``size`` (width, height). Sides stay >= 1, as losses take their log."""
    low = boxes[:, :2].clip(0, size - 1)
    return np.hstack([low, boxes[:, 2:].clip(low + 1, size)])


def _compute_areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
