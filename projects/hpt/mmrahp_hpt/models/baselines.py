"""HPT's baselines: zero-shot CLIP, CoOp, CoCoOp and MaPLe."""

import copy

import torch
from torch import Tensor, nn

from mmrahp.registry import MODELS

from .base import PromptClassifier

# CoCoOp encodes every class for every image; this bounds the sequences in one forward pass.
MAX_SEQUENCES = 4096


@MODELS.register_module()
class ZeroShotCLIP(PromptClassifier):
    """Frozen CLIP with the dataset's prompt template, and no parameters."""

    def logits(self, images: Tensor) -> Tensor:
        return self.compute_zero_shot_logits(images)


@MODELS.register_module()
class CoOp(PromptClassifier):
    """Context optimization (Zhou et al., IJCV 2022): learned prompts, frozen image features."""

    def logits(self, images: Tensor) -> Tensor:
        return self.compute_logits(self.encode_frozen_images(images), self.get_class_features())


@MODELS.register_module()
class CoCoOp(PromptClassifier):
    """Conditional context optimization (Zhou et al., CVPR 2022): the image shifts the context."""

    def __init__(self, text_encoder: dict, backbone: dict | None = None, hidden: int = 32) -> None:
        super().__init__(backbone, text_encoder)
        width, embed_dim = self.backbone.text.projection.shape
        self.meta_net = nn.Sequential(
            nn.Linear(embed_dim, hidden), nn.ReLU(), nn.Linear(hidden, width)
        )

    def logits(self, images: Tensor) -> Tensor:
        group_size = max(1, MAX_SEQUENCES // len(self.template_features))
        cosines = [
            torch.einsum(
                'bd,bcd->bc', group, self.text_encoder.encode_conditioned(self.meta_net(group))
            )
            for group in self.encode_frozen_images(images).split(group_size)
        ]
        return self.backbone.logit_scale * torch.cat(cosines)


@MODELS.register_module()
class MaPLe(PromptClassifier):
    """Multi-modal prompt learning (Khattak et al., CVPR 2023).

    A block's image prompts are its text prompts through that block's own linear layer.
    """

    def __init__(self, text_encoder: dict, backbone: dict | None = None) -> None:
        super().__init__(backbone, text_encoder)
        first, deep = (
            nn.Linear(self.backbone.text.width, self.backbone.image.width) for _ in range(2)
        )
        # The reference implementation initializes all deep layers with the same weights.
        copies = [copy.deepcopy(deep) for _ in self.text_encoder.context[1:]]
        self.couplings = nn.ModuleList([first, *copies])

    def logits(self, images: Tensor) -> Tensor:
        prompts = [layer(text) for layer, text in zip(self.couplings, self.text_encoder.context)]
        tower = self.backbone.image
        return self.compute_logits(tower(tower.embed(images), prompts), self.get_class_features())
