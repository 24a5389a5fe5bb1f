"""Learned context vectors before the class name: the text encoder of CoOp, CoCoOp and MaPLe."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from mmrahp.registry import MODELS
from mmrahp.utils.errors import InputError

from ..backbone.clip import Backbone
from ..backbone.text import Sequences
from ..language.knowledge import ClassSet, Description
from ..language.sequences import SequenceFormat
from .base import create_prompts


@MODELS.register_module()
class ContextTextEncoder(nn.Module):
    """Encodes "context NAME." with a context that all classes share.

    Args:
        backbone: The frozen CLIP.
        length: The number of learned vectors.
        words: Its first ``length`` tokens initialize the vectors; any others are a frozen prefix.
        depth: The number of blocks with their own learned vectors.
    """

    def __init__(
        self, backbone: Backbone, length: int = 16, words: str = '', depth: int = 1
    ) -> None:
        super().__init__()
        self.backbone = backbone
        tower, tokenizer = backbone.text, backbone.clip.tokenizer
        if length < 1 or not 1 <= depth <= tower.transformer.depth:
            raise InputError(
                f'length must be at least 1 and depth 1 to {tower.transformer.depth}, '
                f'got length={length} and depth={depth}'
            )
        ids = tokenizer.encode(words)
        if 0 < len(ids) < length:
            raise InputError(f'words={words!r} has {len(ids)} tokens, fewer than length={length}')
        self.frozen_prefix = tokenizer.decode(ids[length:])
        self.format = SequenceFormat(length, entities=False, attributes=False)
        self.context = create_prompts(depth, length, tower.width)
        if ids:
            self.context.data[0] = tower.embeddings[ids[:length]]

    def tokenize(self, classes: ClassSet) -> Sequences:
        names = [self.frozen_prefix + name for name in classes.names]
        graphs = [Description('')] * len(names)
        return replace(self.format.build(self.backbone.clip.tokenizer, names, graphs), counts=None)

    def set_classes(self, classes: ClassSet) -> None:
        self.sequences = self.tokenize(classes).to(self.backbone.device)

    def forward(self) -> Tensor:
        """Unit features [C, d]."""
        tower = self.backbone.fast_text if self.training else self.backbone.text
        return tower(self.sequences, self.context[:, None])

    def encode_conditioned(self, shifts: Tensor) -> Tensor:
        """Unit features [B, C, d], with each of ``shifts`` [B, D] added to the whole context."""
        class_count = len(self.sequences)
        class_indices = torch.arange(class_count, device=shifts.device).repeat(len(shifts))
        prompts = self.context[:, None] + shifts.repeat_interleave(class_count, dim=0)[:, None]
        features = self.backbone.fast_text(self.sequences[class_indices], prompts)
        return features.unflatten(0, (-1, class_count))
