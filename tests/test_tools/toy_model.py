"""A model with only MMEngine's interface, so the tools run without pretrained weights."""

import torch
from mmengine.model import BaseModel
from mmengine.structures import InstanceData
from torch import nn

from mmrahp.encoders.precision import frozen_linear
from mmrahp.registry import MODELS

PREDICATE_COUNT = 5


@MODELS.register_module(force=True)
class ToyModel(BaseModel):
    """Gives each triplet of the ground-truth objects a pseudo-random score."""

    def __init__(self, trainable=False, constrained=False, cache_features=True):
        super().__init__()
        self.head = nn.Linear(16, 4).requires_grad_(trainable)
        # A list keeps it out of the module tree, like the frozen encoders.
        self.frozen = [frozen_linear(torch.ones(16, 8), None, torch.float32)]
        self.constrained, self.cache_features = constrained, cache_features

    def forward(self, inputs, data_samples, mode='tensor'):
        if mode == 'loss':
            return {'loss': self.head(torch.ones(16)).square().sum()}
        self.head(torch.ones(10, 16) if self.cache_features else self.frozen[0](torch.ones(10, 8)))
        for sample in data_samples:
            labels = sample.gt_instances.labels
            sample.pred_instances = InstanceData(
                bboxes=torch.tensor(sample.ori_bboxes),
                labels=labels,
                scores=torch.ones(len(labels)),
            )
            pairs = (1 - torch.eye(len(labels))).nonzero()
            generator = torch.Generator().manual_seed(sample.img_id)
            sample.pred_relations = InstanceData(
                pairs=pairs.repeat_interleave(PREDICATE_COUNT, dim=0),
                labels=torch.arange(PREDICATE_COUNT).repeat(len(pairs)),
                scores=torch.rand(len(pairs) * PREDICATE_COUNT, generator=generator),
            )
            if self.constrained:
                sample.constrained_relations = sample.pred_relations[1::PREDICATE_COUNT]
        return data_samples
