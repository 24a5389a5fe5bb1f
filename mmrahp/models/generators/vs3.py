"""VS3 on GLIP."""

from typing import Any

import torch
from mmengine.structures import InstanceData
from torch import Tensor
from torchvision.ops import box_iou

from mmrahp.models.generators.host import Host
from mmrahp.models.relation_heads import RelationInputs
from mmrahp.models.task_modules.sampling import PairSampler
from mmrahp.registry import MODELS
from mmrahp.structures.sample import SceneGraphSample


@MODELS.register_module()
class VS3(Host):
    """Trains on pairs of ground-truth boxes, so one model serves all three tasks.

    Args:
        sampler: The arguments of :class:`PairSampler`.
        require_overlap: Test only pairs whose boxes overlap, as VS3 does.
        host: The arguments of :class:`Host`.
    """

    detector_type = 'GLIPAdapter'

    def __init__(self, sampler: dict, require_overlap: bool = True, **host: Any) -> None:
        super().__init__(**host)
        self.sampler = PairSampler(**sampler)
        self.require_overlap = require_overlap

    def select_pairs(self, objects: InstanceData) -> Tensor:
        pairs = super().select_pairs(objects)
        if not self.require_overlap:
            return pairs
        return pairs[box_iou(objects.bboxes, objects.bboxes)[pairs.unbind(1)] > 0]

    def loss(self, inputs: list[Tensor], samples: list[SceneGraphSample]) -> dict[str, Tensor]:
        vocabulary, detector = self.compile_vocabulary(self.vocabulary, self.task), self.detector
        maps = detector.extract_feat(detector.preprocess_batch(inputs, samples))
        outputs = detector.run(maps, vocabulary.queries)
        objects, sampled = [], []
        for features, sample in zip(outputs.features, samples):
            gt = sample.gt_instances
            sampled.append(self.sampler.sample_gt_pairs(sample.gt_relations, len(gt)))
            features = features[detector.assign_anchors(outputs, gt)]
            objects.append(InstanceData(bboxes=gt.bboxes, labels=gt.labels, features=features))
        pairs, labels = zip(*sampled)
        batch = self.relate(
            inputs, RelationInputs.from_samples(samples, objects, pairs, vocabulary)
        )
        targets = torch.cat(labels)
        return {
            **detector.compute_detection_losses(outputs, samples),
            **self.classifier.loss(batch, self.classifier(batch), targets),
            'loss_relatedness': self.relation_head.compute_relatedness_loss(
                batch.features, targets >= 0
            ),
        }
