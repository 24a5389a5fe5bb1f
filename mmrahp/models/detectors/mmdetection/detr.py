"""DETR, exposing its encoder's memory and its decoder's states for SGTR+."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from mmdet.models import DETR
from mmengine.structures import InstanceData
from torch import Tensor, nn
from torchvision.models.detection import FasterRCNN_ResNet50_FPN_Weights

from mmrahp.models.detectors.base import Detections, get_input_objects
from mmrahp.models.detectors.mmdetection.common import (
    FeatureMaps,
    MMDetectionAdapter,
    denormalize_boxes,
)
from mmrahp.models.detectors.mmdetection.set_losses import MatchCosts, compute_set_losses
from mmrahp.models.vocabulary import Task
from mmrahp.registry import DETECTORS
from mmrahp.structures.sample import SceneGraphSample
from mmrahp.structures.vocabulary import Vocabulary, normalize_name


@dataclass
class DETROutputs:
    """B images, S memory positions, L decoder layers, Q queries, C classes."""

    memory: Tensor  # [B, S, D]
    memory_pos: Tensor  # [B, S, D]
    memory_mask: Tensor | None  # [B, S], true on padding
    states: Tensor  # [B, Q, D], of the last layer
    logits: Tensor  # [L, B, Q, C + 1], the background last
    boxes: Tensor  # [L, B, Q, 4], normalized (cx, cy, w, h)


def _make_contiguous(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict]:
    return args, {k: v.contiguous() if isinstance(v, Tensor) else v for k, v in kwargs.items()}


@DETECTORS.register_module()
class DETRAdapter(MMDetectionAdapter, DETR):
    def __init__(self, **cfg: Any) -> None:
        super().__init__(**cfg)
        # mmcv passes transposed batches, for which torch copies a frozen weight for each token.
        for module in self.modules():
            if isinstance(module, nn.MultiheadAttention):
                module.register_forward_pre_hook(_make_contiguous, with_kwargs=True)

    @property
    def feature_dim(self) -> int:
        return self.embed_dims

    def run(self, maps: Sequence[Tensor], samples: Sequence[SceneGraphSample]) -> DETROutputs:
        encoder_inputs, positions = self.pre_transformer(maps, samples)
        memory = self.forward_encoder(**encoder_inputs)['memory']
        decoder_inputs, _ = self.pre_decoder(memory)
        states = self.forward_decoder(**decoder_inputs, **positions)['hidden_states']
        logits, boxes = self.bbox_head(states)
        return DETROutputs(
            memory=memory,
            states=states[-1],
            logits=logits.float(),
            boxes=boxes.float(),
            **positions,
        )

    def detect(
        self, features: FeatureMaps, queries: None, sample: SceneGraphSample, task: Task
    ) -> Detections:
        """The context is the ``DETROutputs``."""
        outputs = self.run(features.get_maps(sample), [sample])
        return Detections(self.select_objects(outputs, 0, sample, task), outputs)

    def match(
        self, outputs: DETROutputs, index: int, sample: SceneGraphSample, use_labels: bool = True
    ) -> Tensor:
        """The query [m] of each ground-truth object of the image at ``index``."""
        predictions = outputs.logits[-1:, index], outputs.boxes[-1:, index]
        assigner, gt = self.bbox_head.assigner, sample.gt_instances
        return MatchCosts(assigner, *predictions, gt, sample, use_labels).assign_objects()[0]

    def select_objects(
        self, outputs: DETROutputs, index: int, sample: SceneGraphSample, task: Task
    ) -> InstanceData:
        """One image's objects, which also have ``probabilities`` [m, C] and ``boxes`` in 0..1."""
        probabilities = outputs.logits[-1, index].detach().softmax(dim=1)[:, :-1]
        states, size = outputs.states[index], probabilities.new_tensor(sample.img_shape[::-1] * 2)
        if task == 'sgdet':
            scores, labels = probabilities.max(dim=1)
            boxes = denormalize_boxes(outputs.boxes[-1, index].detach(), sample.img_shape)
            objects = InstanceData(
                bboxes=boxes.clamp(min=0).minimum(size), labels=labels, scores=scores
            )
        else:
            query_indices = self.match(outputs, index, sample, use_labels=task == 'predcls')
            probabilities, states = probabilities[query_indices], states[query_indices]
            objects = get_input_objects(sample, probabilities if task == 'sgcls' else None)
            if task == 'predcls':
                probabilities = nn.functional.one_hot(
                    objects.labels, probabilities.shape[1]
                ).float()
        objects.set_data(
            dict(boxes=objects.bboxes / size, probabilities=probabilities, features=states)
        )
        return objects

    def compute_detection_losses(
        self, outputs: DETROutputs, samples: Sequence[SceneGraphSample]
    ) -> dict[str, Tensor]:
        """The class, L1 and GIoU losses, each summed over the decoder's layers."""
        head, logits, boxes = self.bbox_head, outputs.logits, outputs.boxes
        matches = [
            MatchCosts(
                head.assigner, logits[:, i], boxes[:, i], s.gt_instances, s
            ).match_one_to_one()
            for i, s in enumerate(samples)
        ]
        return compute_set_losses(head, logits, boxes, samples, matches)


_RENAMES = [
    (r'^model\.backbone\.conv_encoder\.model\.', 'backbone.'),
    (r'^model\.input_projection\.', 'neck.convs.0.conv.'),
    (r'^model\.query_position_embeddings\.', 'query_embedding.'),
    (r'^model\.decoder\.layernorm\.', 'decoder.post_norm.'),
    (r'^model\.(encoder.*)final_layer_norm', r'\1norms.1'),
    (r'^model\.', ''),
    (r'final_layer_norm', 'norms.2'),
    (r'self_attn_layer_norm', 'norms.0'),
    (r'encoder_attn_layer_norm', 'norms.1'),
    (r'encoder_attn\.', 'cross_attn.attn.'),
    (r'self_attn\.', 'self_attn.attn.'),
    (r'\.fc1\.', '.ffn.layers.0.0.'),
    (r'\.fc2\.', '.ffn.layers.1.'),
    (r'^class_labels_classifier', 'bbox_head.fc_cls'),
    (r'^bbox_predictor\.layers\.0', 'bbox_head.reg_ffn.layers.0.0'),
    (r'^bbox_predictor\.layers\.1', 'bbox_head.reg_ffn.layers.1'),
    (r'^bbox_predictor\.layers\.2', 'bbox_head.fc_reg'),
]
# The 91 ids of COCO, as transformers' DETR checkpoints number them.
_COCO_NAMES = FasterRCNN_ResNet50_FPN_Weights.COCO_V1.meta['categories']
# Object classes of VRD and Visual Genome -> COCO's names for them.
_COCO_ALIASES = {
    'bag': 'backpack', 'ball': 'sports ball', 'bike': 'bicycle', 'desk': 'dining table',
    'hydrant': 'fire hydrant', 'luggage': 'suitcase', 'monitor': 'tv', 'phone': 'cell phone',
    'plane': 'airplane', 'plant': 'potted plant', 'racket': 'tennis racket', 'screen': 'tv',
    'ski': 'skis', 'sofa': 'couch', 'table': 'dining table',
}  # fmt: skip


def convert_transformers_weights(
    weights: Mapping[str, Tensor], vocabulary: Vocabulary
) -> dict[str, Tensor]:
    """Convert a checkpoint such as ``facebook/detr-resnet-50`` to MMDetection's keys.

    A class that is also in COCO keeps its classifier row; the others are initialized to the mean
    row. A checkpoint in any other format is returned unchanged.
    """
    if 'class_labels_classifier.weight' not in weights:
        return dict(weights)
    renamed = {}
    for key, weight in weights.items():
        for pattern, replacement in _RENAMES:
            key = re.sub(pattern, replacement, key)
        renamed[key] = weight
    for key in [key for key in renamed if '.q_proj.' in key]:
        projections = [renamed.pop(key.replace('q_proj', f'{role}_proj')) for role in 'qkv']
        renamed[key.replace('q_proj.', 'in_proj_')] = torch.cat(projections)
    for key in ('bbox_head.fc_cls.weight', 'bbox_head.fc_cls.bias'):
        if len(renamed[key]) == len(_COCO_NAMES) + 1:
            rows = dict(zip(_COCO_NAMES, renamed[key]))
            rows.update({alias: rows[name] for alias, name in _COCO_ALIASES.items()})
            mean = renamed[key][:-1].mean(dim=0)
            objects = [rows.get(normalize_name(name), mean) for name in vocabulary.objects]
            renamed[key] = torch.stack([*objects, renamed[key][-1]])
    return renamed
