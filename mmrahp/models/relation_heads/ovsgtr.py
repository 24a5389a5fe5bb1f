"""OvSGTR's relation feature (Chen et al., ECCV 2024)."""

import torch
from torch import Tensor
from torchvision.ops import MLP

from mmrahp.models.relation_heads.base import RelationHead, RelationInputs
from mmrahp.registry import RELATION_HEADS


@RELATION_HEADS.register_module()
class OvSGTRHead(RelationHead):
    """An MLP over a subject's query, an object's query and the image's relation token."""

    def __init__(self, in_channels: int, hidden: int = 2048) -> None:
        super().__init__()
        self.out_dim = in_channels
        self.mlp = MLP(3 * in_channels, [hidden, in_channels])

    def forward(self, inputs: RelationInputs) -> Tensor:
        tokens = inputs.context.relation_token[inputs.get_image_ids()]
        return self.mlp(torch.cat([inputs.gather('features').flatten(1), tokens], dim=1))
