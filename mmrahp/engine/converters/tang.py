"""The Faster R-CNN of Scene-Graph-Benchmark (Tang et al., CVPR 2020)."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mmrahp.engine.converters import common
from mmrahp.structures.vocabulary import Vocabulary
from mmrahp.utils.errors import InputError

PREDICTOR = 'roi_heads.box.predictor'
BATCH_NORM_EPSILON = 1e-5
RENAMES = [
    (r'^backbone\.body\.(stem\.)?', 'detector.backbone.'),
    *(
        (rf'^backbone\.fpn\.fpn_{original}{level + 1}\.', f'detector.neck.{name}.{level}.conv.')
        for original, name in (('inner', 'lateral_convs'), ('layer', 'fpn_convs'))
        for level in range(4)
    ),
    (r'^rpn\.head\.conv\.', 'detector.rpn_head.rpn_conv.'),
    (r'^rpn\.head\.cls_logits\.', 'detector.rpn_head.rpn_cls.'),
    (r'^rpn\.head\.bbox_pred\.', 'detector.rpn_head.rpn_reg.'),
    (r'^roi_heads\.box\.', 'detector.roi_head.bbox_head.'),
    (r'\.feature_extractor\.fc6\.', '.shared_fcs.0.'),
    (r'\.feature_extractor\.fc7\.', '.shared_fcs.1.'),
    (r'\.predictor\.cls_score\.', '.fc_cls.'),
    (r'\.predictor\.bbox_pred\.', '.fc_reg.'),
]


def convert_checkpoint(
    path: str | Path, cfg_options: Mapping[str, Any], objects: Sequence[str] | None = None
) -> dict[str, Any]:
    weights, _ = common.read_reference_checkpoint(path, 'tang_faster_rcnn.py')
    model_type = {'model.type': 'DetectorOnly', 'model.kind': 'faster_rcnn'}
    cfg = common.load_base_config('_base_/models/faster_rcnn_x101.py', model_type, cfg_options)
    class_count = len(weights[f'{PREDICTOR}.cls_score.weight']) - 1
    vocabulary = Vocabulary(common.get_object_names(class_count, objects, path), ())
    _move_anchors_to_config(weights, cfg.model.detector.rpn_head.anchor_generator)
    for key, weight in list(weights.items()):
        if key.startswith(f'{PREDICTOR}.cls_score.'):
            weights[key] = common.move_background_last(weight)
        elif key.startswith(f'{PREDICTOR}.bbox_pred.'):
            weights[key] = weight[4:]  # The background's box is never used.
        elif key.endswith('.running_var'):
            _compensate_epsilon(weights, key.removesuffix('.running_var'), path)
    return common.build_checkpoint(cfg.to_dict(), vocabulary, weights, RENAMES, path)


def _move_anchors_to_config(weights: dict[str, Tensor], generator_cfg: Any) -> None:
    """The original keeps its anchors as buffers, so those of the file override any config's."""
    keys = [f'rpn.anchor_generator.cell_anchors.{i}' for i in range(len(generator_cfg.strides))]
    shape = (len(generator_cfg.sizes[0]), 4)
    if all(key in weights and weights[key].shape == shape for key in keys):
        anchors = torch.stack([weights.pop(key) for key in keys])
        generator_cfg.sizes = (anchors[..., 2:] - anchors[..., :2] + 1).tolist()


def _compensate_epsilon(weights: dict[str, Tensor], layer: str, path: str | Path) -> None:
    """The original's frozen batch norm divides by sqrt(variance), with no epsilon."""
    variance, scale = weights[f'{layer}.running_var'], weights.get(f'{layer}.weight')
    if not (variance > 0).all():
        raise InputError(f'{path}: {layer}.running_var is not positive')
    # Otherwise `build_checkpoint` reports the key.
    if scale is not None and scale.shape == variance.shape:
        weights[f'{layer}.weight'] = scale * (1 + BATCH_NORM_EPSILON / variance).sqrt()
