"""CLIP's vision transformer in frozen blocks, for many crops: on a GPU, or in int8 on a CPU."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from mmrahp.encoders.block import Activation, BlockWeights, FrozenBlock

# Larger batches push the activations out of the CPU cache.
CPU_BATCH_SIZE = 16
# cuDNN's attention is omitted because it builds a new plan for each batch size.
GPU_ATTENTION_BACKENDS = [
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]


class FrozenVisionTower:
    """Computes open_clip's ``encode_image``; see :meth:`supports`.

    Args:
        visual: open_clip's ``VisionTransformer``, whose other layers run in float32.
        activation: The activation of its MLPs.
        dtype: Of the blocks' matrix products.
    """

    def __init__(self, visual: Any, activation: Activation, dtype: torch.dtype) -> None:
        self.visual = visual
        self.blocks = [
            FrozenBlock(
                BlockWeights.from_open_clip(block.get_parameter),
                block.attn.num_heads,
                dtype,
                activation,
            )
            for block in visual.transformer.resblocks
        ]

    @staticmethod
    def supports(config: dict[str, Any]) -> bool:
        """Whether an open_clip config has the original CLIP's vision transformer."""
        vision = config['vision_cfg']
        is_plain = set(vision) == {'image_size', 'layers', 'width', 'patch_size'}
        return is_plain and isinstance(vision['layers'], int)

    def __call__(self, pixels: Tensor) -> Tensor:
        """Normalized pixels [n, 3, size, size] -> features [n, d]."""
        if pixels.is_cpu:
            return torch.cat([self._encode_batch(batch) for batch in pixels.split(CPU_BATCH_SIZE)])
        with sdpa_kernel(GPU_ATTENTION_BACKENDS), torch.autocast('cuda', enabled=False):
            return self._encode_batch(pixels)

    def _embed_patches(self, pixels: Tensor) -> Tensor:
        """[n, 3, size, size] -> [n, patches, width]."""
        if pixels.is_cpu:
            return self.visual.conv1(pixels).flatten(2).mT
        # On a GPU, a convolution would need a cuDNN plan for each batch size, and round to TF32.
        size = self.visual.patch_size[0]
        patches = pixels.unfold(2, size, size).unfold(3, size, size).permute(0, 2, 3, 1, 4, 5)
        return patches.flatten(3).flatten(1, 2) @ self.visual.conv1.weight.flatten(1).T

    def _encode_batch(self, pixels: Tensor) -> Tensor:
        visual, patches = self.visual, self._embed_patches(pixels)
        x = torch.cat([visual.class_embedding.expand(len(patches), 1, -1), patches], dim=1)
        x = visual.ln_pre(x + visual.positional_embedding)
        for block in self.blocks[:-1]:
            x = block(x)
        class_tokens = self.blocks[-1](x, index=slice(1))[:, 0]
        return visual.ln_post(class_tokens) @ visual.proj
