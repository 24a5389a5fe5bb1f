"""GLIP, exposing each anchor's feature for VS3."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from mmdet.models import GLIP
from mmdet.models.dense_heads.atss_vlfusion_head import DyConv
from mmdet.models.utils import VLFuse
from mmengine.structures import InstanceData
from torch import Tensor, nn
from torchvision.ops import batched_nms, box_iou

from mmrahp.models.data_preprocessors.detector import IMAGENET_MEAN, IMAGENET_STD
from mmrahp.models.detectors.base import Detections, get_input_objects
from mmrahp.models.detectors.mmdetection.common import FeatureMaps, MMDetectionAdapter
from mmrahp.models.detectors.mmdetection.memory import enable_checkpointing, enable_fused_attention
from mmrahp.models.detectors.mmdetection.name_prompt import NamePrompt
from mmrahp.models.vocabulary import Task
from mmrahp.registry import DETECTORS
from mmrahp.structures.sample import SceneGraphSample
from mmrahp.structures.vocabulary import Vocabulary

# An input box takes the features of a candidate that overlaps it by at least this IoU.
MATCH_IOU = 0.5


@dataclass
class GLIPOutputs:
    """The head's maps for each level, and the anchors' features over all levels."""

    prompt: NamePrompt
    token_logits: list[Tensor]  # [B, H * W, T]
    deltas: list[Tensor]  # [B, 4, H, W]
    centerness: list[Tensor]  # [B, 1, H, W]
    anchors: list[Tensor]  # [H * W, 4]
    features: Tensor  # [B, A, D]


def _flatten_levels(maps: Sequence[Tensor]) -> Tensor:
    """Maps [B, c, H, W] -> [B, A, c]."""
    return torch.cat([level.flatten(2) for level in maps], dim=2).transpose(1, 2)


def _upsample_bilinearly(_conv: nn.Module, _args: tuple, kwargs: dict, output: Tensor) -> Tensor:
    """Resize the coarser level's ``output`` [B, D, h, w] to the size of its ``offset`` map.

    GLIP's weights were trained with bilinear upsampling. MMDetection 3.5 upsamples by nearest
    neighbor instead, which leaves a map that already has the target size unchanged.
    """
    return F.interpolate(output, kwargs['offset'].shape[2:], mode='bilinear', align_corners=True)


def _expose_fused_maps(_tower: nn.Module, inputs: tuple[dict], outputs: dict) -> None:
    """MMDetection's head discards these maps, so return them in the caller's own text features."""
    inputs[0]['lang']['fused_maps'] = outputs['visual']


@DETECTORS.register_module()
class GLIPAdapter(MMDetectionAdapter, GLIP):
    """It also takes the arguments of MMDetection's GLIP.

    Args:
        checkpoint_activations: Recompute the fusion tower's blocks in the backward pass.
        bilinear_upsampling: Upsample as the original GLIP does. A checkpoint whose config lacks
            this key was trained with MMDetection's upsampling, so it is off by default.
    """

    open_vocabulary = True
    data_preprocessor_cfg = dict(
        MMDetectionAdapter.data_preprocessor_cfg,
        mean=IMAGENET_MEAN[::-1],
        std=IMAGENET_STD[::-1],
        rgb_to_bgr=True,
    )

    def __init__(
        self,
        checkpoint_activations: bool = True,
        bilinear_upsampling: bool = False,
        **cfg: Any,
    ) -> None:
        super().__init__(**cfg)
        fusion = self.bbox_head.head
        # mmdet fixes the widths of these blocks; deriving them lets a config reduce them.
        for index, block in enumerate(fusion.dyhead_tower):
            if isinstance(block, VLFuse):
                fusion.dyhead_tower[index] = VLFuse(
                    v_dim=fusion.feat_channels,
                    l_dim=fusion.lang_dim,
                    embed_dim=8 * fusion.feat_channels,
                )
            elif bilinear_upsampling and isinstance(block, DyConv) and block.offset is not None:
                block.dyconvs[0].register_forward_hook(_upsample_bilinearly, with_kwargs=True)
        fusion.dyhead_tower.register_forward_hook(_expose_fused_maps)
        self.prompt_tokenizer = copy.deepcopy(self.language_model.tokenizer)
        enable_fused_attention(self)
        if checkpoint_activations:
            enable_checkpointing(fusion.dyhead_tower)

    @property
    def feature_dim(self) -> int:
        return self.bbox_head.head.feat_channels

    def compile_vocabulary(self, vocabulary: Vocabulary, task: Task) -> NamePrompt:
        names = vocabulary.objects, vocabulary.base_object_ids
        return NamePrompt.build(self.language_model, self.prompt_tokenizer, *names)

    def run(self, maps: Sequence[Tensor], prompt: NamePrompt) -> GLIPOutputs:
        text_features = self.language_model([prompt.text])
        text_features = {
            key: value.expand(len(maps[0]), *value.shape[1:])
            for key, value in text_features.items()
        }
        outputs = self.bbox_head(maps, text_features)
        maps = text_features['fused_maps']
        logits, deltas, centerness = ([level.float() for level in out] for out in outputs)
        anchors = self.bbox_head.prior_generator.grid_priors(
            [level.shape[2:] for level in maps], device=maps[0].device
        )
        return GLIPOutputs(prompt, logits, deltas, centerness, anchors, _flatten_levels(maps))

    def compute_detection_losses(
        self, outputs: GLIPOutputs, samples: Sequence[SceneGraphSample]
    ) -> dict[str, Tensor]:
        head, tokens = self.bbox_head, outputs.prompt.tokens
        # mmdet takes the length of its token targets from `feat_channels`.
        head.feat_channels = tokens.shape[1]
        head.text_masks = tokens.new_ones(len(samples), tokens.shape[1])
        gt_instances = [sample.gt_instances.clone() for sample in samples]
        for gt in gt_instances:
            gt.positive_maps = tokens[gt.labels]
        metainfos = [sample.metainfo for sample in samples]
        return head.loss_by_feat(
            outputs.token_logits, outputs.deltas, outputs.centerness, gt_instances, metainfos
        )

    def assign_anchors(self, outputs: GLIPOutputs, gt: InstanceData) -> Tensor:
        """For each box of ``gt``, an anchor that ATSS assigns to it, else any anchor: [n].

        Training samples among the assigned anchors; otherwise the highest IoU decides.
        """
        # GLIP's x2 and y2 are inclusive.
        anchors = torch.cat(outputs.anchors) - outputs.anchors[0].new_tensor([0, 0, 1, 1])
        anchor_counts = [len(level) for level in outputs.anchors]
        assignment = self.bbox_head.assigner.assign(InstanceData(priors=anchors), anchor_counts, gt)
        gt_ids = torch.arange(1, len(gt) + 1, device=anchors.device)
        is_positive = assignment.gt_inds[:, None] == gt_ids
        ious = box_iou(anchors, gt.bboxes)
        priority = torch.rand_like(ious) if self.training else ious
        return torch.where(is_positive, 1 + priority, ious).argmax(dim=0)

    def decode_anchors(
        self, outputs: GLIPOutputs, image_index: int, img_shape: tuple[int, int]
    ) -> InstanceData:
        """One image's anchors, each with a box, a feature and scores for all classes.

        Returns:
            ``bboxes`` [A, 4], ``features`` [A, D], ``class_scores`` [A, C] and ``candidates``
            [A, C], which marks the top entries of each level that pass the score threshold.
        """
        scores = [
            outputs.prompt.compute_scores(level[image_index]) for level in outputs.token_logits
        ]
        candidates = []
        for level in scores:
            min_score = level.flatten().topk(min(self.test_cfg.nms_pre, level.numel())).values[-1]
            candidates.append((level >= min_score) & (level > self.test_cfg.score_thr))
        boxes = self.bbox_head.bbox_coder.decode(
            torch.cat(outputs.anchors), _flatten_levels(outputs.deltas)[image_index], img_shape
        )
        centerness = _flatten_levels(outputs.centerness)[image_index].sigmoid()
        return InstanceData(
            bboxes=boxes + boxes.new_tensor([0, 0, 1, 1]),
            features=outputs.features[image_index],
            class_scores=(torch.cat(scores) * centerness).sqrt(),
            candidates=torch.cat(candidates),
        )

    def detect(
        self, features: FeatureMaps, queries: NamePrompt, sample: SceneGraphSample, task: Task
    ) -> Detections:
        """An input box takes the candidate that overlaps it most; in PredCls, one of its class.

        A box without such a candidate takes an assigned anchor, as in training.
        """
        outputs = self.run(features.maps, queries)
        anchors = self.decode_anchors(outputs, 0, sample.img_shape)
        if task == 'sgdet':
            return Detections(self._apply_nms(anchors))
        gt = sample.gt_instances
        is_allowed = anchors.candidates.any(dim=1, keepdim=True)
        if task == 'predcls':
            is_allowed = anchors.candidates[:, gt.labels]
        ious, indices = (box_iou(anchors.bboxes, gt.bboxes).nan_to_num(0) * is_allowed).max(dim=0)
        matched = anchors[torch.where(ious >= MATCH_IOU, indices, self.assign_anchors(outputs, gt))]
        objects = get_input_objects(sample, matched.class_scores if task == 'sgcls' else None)
        objects.features = matched.features
        return Detections(objects)

    def _apply_nms(self, anchors: InstanceData) -> InstanceData:
        """The ``bboxes``, ``labels``, ``scores`` and ``features`` after per-class NMS."""
        indices, labels = anchors.candidates.nonzero(as_tuple=True)
        detections = InstanceData(
            bboxes=anchors.bboxes[indices],
            labels=labels,
            scores=anchors.class_scores[indices, labels],
            features=anchors.features[indices],
        )
        keep = batched_nms(
            detections.bboxes, detections.scores, labels, self.test_cfg.nms.iou_threshold
        )
        return detections[keep[: self.test_cfg.max_per_img]]
