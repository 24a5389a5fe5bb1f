"""PE-NET on Faster R-CNN."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from mmengine.structures import InstanceData
from torch import Tensor, nn
from torchvision.ops import box_iou

from mmrahp.models.classifiers.native import PrototypeClassifier
from mmrahp.models.generators.host import Host, copy_missing_weights
from mmrahp.models.relation_heads import RelationInputs
from mmrahp.models.relation_heads.pe_net import (
    LabelRefiner,
    assign_labels_greedily,
    compute_word_vectors,
)
from mmrahp.models.task_modules.ranking import rank_triplets
from mmrahp.models.task_modules.relation_nms import apply_relation_nms
from mmrahp.models.task_modules.sampling import PairSampler
from mmrahp.models.vocabulary import Task
from mmrahp.registry import MODELS
from mmrahp.structures.sample import SceneGraphSample
from mmrahp.utils.cuda_graphs import CudaGraphCache

MATCH_IOU = 0.5


@MODELS.register_module()
class PENet(Host):
    """The detector is trained beforehand and frozen. Each task trains its own model.

    One trained for PredCls has no label refiner, and takes the detector's labels when it is
    given no boxes.

    Args:
        sampler: The arguments of :class:`PairSampler`.
        relation_nms_iou: The IoU threshold of the relation NMS in PredCls and SGCls, or None. It
            changes the graph-constrained metrics only, as in the original evaluator.
        host: The arguments of :class:`Host`.
    """

    detector_type = 'FasterRCNNAdapter'

    def __init__(self, sampler: dict, relation_nms_iou: float | None = 0.6, **host: Any) -> None:
        super().__init__(**host)
        self.relation_nms_iou = relation_nms_iou
        self.sampler = PairSampler(**sampler)
        self.backbone_graphs = CudaGraphCache()
        self.refiner = None
        if self.task != 'predcls':
            self.refiner = LabelRefiner(len(self.vocabulary.objects), self.relation_head.box_dim)
        if isinstance(self.classifier, PrototypeClassifier):
            # A bound method, so that the layers are not registered twice.
            self.classifier.project = self.relation_head.project.forward

    @property
    def unused_detector_parts(self) -> tuple[str, ...]:
        """The submodules that the task never runs, so that ``load_from`` need not supply them."""
        return {'predcls': ('rpn_head', 'roi_head'), 'sgcls': ('rpn_head',)}.get(self.task, ())

    def get_head_arguments(self) -> dict[str, Any]:
        roi_head = self.detector.roi_head
        return super().get_head_arguments() | dict(
            num_objects=len(self.vocabulary.objects),
            channels=roi_head.bbox_roi_extractor.out_channels,
            levels=roi_head.bbox_roi_extractor.num_inputs,
            box_dim=roi_head.bbox_head.fc_out_channels,
        )

    def init_weights(self) -> None:
        super().init_weights()
        vectors = compute_word_vectors([*self.vocabulary.objects, 'background'], self.encoder.cfg)
        self.relation_head.words.weight.data.copy_(vectors[:-1])
        if self.refiner is not None:
            self.refiner.words.weight.data.copy_(vectors)

    def adapt_pretrained(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        weights = super().adapt_pretrained(weights)
        for target in ('relation_head.box_fcs.', 'relation_head.union_fcs.'):
            copy_missing_weights(weights, 'detector.roi_head.bbox_head.shared_fcs.', target)
        return weights

    def loss(self, inputs: list[Tensor], samples: list[SceneGraphSample]) -> dict[str, Tensor]:
        vocabulary, detector = self.compile_vocabulary(self.vocabulary, self.task), self.detector
        maps = self._extract_maps(detector.preprocess_batch(inputs, samples))
        objects = detector.detect_batch(maps, samples, self.task, add_gt_proposals=self.training)
        self._refine_objects(objects, samples, self.task)
        pairs, targets, labels = zip(*map(self._sample_pairs, objects, samples))
        context = partial(detector.pool_all_levels, maps)
        head_inputs = RelationInputs.from_samples(samples, objects, pairs, vocabulary, context)
        batch = self.relate(inputs, head_inputs)
        losses = self.classifier.loss(batch, self.classifier(batch), torch.cat(targets))
        if self.task != 'predcls':
            logits = torch.cat([item.logits for item in objects])
            total = F.cross_entropy(logits, torch.cat(labels), reduction='sum')
            losses['loss_labels'] = total / max(len(logits), 1)
        return losses

    def _extract_maps(self, images: Tensor) -> Sequence[Tensor]:
        """The detector's feature maps in training, from a CUDA graph if its layers are frozen."""
        layers = nn.Sequential(self.detector.backbone, self.detector.neck)
        if any(layer.training for layer in layers):
            return self.detector.extract_feat(images)
        return self.backbone_graphs.run(layers, self.detector.extract_feat, images)

    def predict_relations(
        self, image: Tensor, sample: SceneGraphSample, inputs: RelationInputs
    ) -> None:
        [objects], [pairs], task = inputs.objects, inputs.pairs, self.get_request(sample).task
        self._refine_objects([objects], [sample], task)
        batch = self.relate([image], inputs)
        if task == 'sgdet':
            objects.bboxes = objects.class_bboxes[torch.arange(len(objects)), objects.labels]
            batch.boxes = objects.bboxes[pairs]
        self.classify(sample, objects, pairs, batch)

    def add_prediction(
        self, sample: SceneGraphSample, objects: InstanceData, pairs: Tensor, probabilities: Tensor
    ) -> SceneGraphSample:
        """With input boxes, also add ``constrained_relations``, from which R and mR are scored."""
        super().add_prediction(sample, objects, pairs, probabilities)
        request = self.get_request(sample)
        if request.task != 'sgdet' and self.relation_nms_iou is not None:
            instances = sample.pred_instances
            kept_probabilities = apply_relation_nms(
                pairs, probabilities, instances.bboxes, instances.labels, self.relation_nms_iou
            )
            sample.constrained_relations = rank_triplets(
                pairs, kept_probabilities, instances.scores, request.top
            )
        return sample

    def _refine_objects(
        self, objects: Sequence[InstanceData], samples: Sequence[SceneGraphSample], task: Task
    ) -> None:
        """Give the objects the head's ``features`` and, except in PredCls, refined labels."""
        counts = list(map(len, objects))
        features = self.relation_head.compute_box_features(
            torch.cat([item.roi_features for item in objects])
        )
        for item, image_features in zip(objects, features.split(counts)):
            item.features = image_features
        if task == 'predcls':
            return
        logits = torch.cat([item.logits for item in objects])
        if self.refiner is not None:
            boxes = [
                item.bboxes / item.bboxes.new_tensor(sample.img_shape[::-1] * 2)
                for item, sample in zip(objects, samples)
            ]
            logits = self.refiner(features, logits, torch.cat(boxes))
        for item, image_logits in zip(objects, logits.split(counts)):
            scores = image_logits.detach().softmax(dim=1)[:, :-1]
            is_greedy = task == 'sgdet' and not self.training
            item.labels = (
                assign_labels_greedily(scores, item.class_bboxes) if is_greedy else scores.argmax(1)
            )
            item.logits, item.scores = image_logits, scores.gather(1, item.labels[:, None])[:, 0]

    def _sample_pairs(
        self, objects: InstanceData, sample: SceneGraphSample
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The training pairs [n, 2], their predicates [n], and each object's target label [m]."""
        gt, background = sample.gt_instances, len(self.vocabulary.objects)
        if self.task != 'sgdet':
            return *self.sampler.sample_gt_pairs(sample.gt_relations, len(gt)), gt.labels
        # The last row is the background's. It is the maximum where no box reaches MATCH_IOU.
        ious = F.pad(box_iou(gt.bboxes, objects.proposals), (0, 0, 0, 1), value=MATCH_IOU)
        labels = F.pad(gt.labels, (0, 1), value=background)[ious.nan_to_num(0).argmax(dim=0)]
        ious = box_iou(gt.bboxes, objects.bboxes)
        match_scores = torch.where((ious > MATCH_IOU) & (gt.labels[:, None] == labels), ious, 0)
        return *self.sampler(sample.gt_relations, match_scores, labels != background), labels
