"""CLIP's image encoder, with or without prompts."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from open_clip.transformer import VisionTransformer
from torch import Tensor, nn

from mmrahp.encoders.precision import FrozenLinear
from mmrahp.utils.errors import InputError

from .transformer import PromptedTransformer

# Larger batches push the activations out of the CPU cache.
CPU_BATCH_SIZE = 8


class ImageTower(nn.Module):
    """A frozen vision transformer. One :meth:`embed` serves passes with and without prompts."""

    def __init__(self, visual: VisionTransformer, dtype: torch.dtype) -> None:
        super().__init__()
        self.image_size, self.patch_size = visual.image_size[0], visual.patch_size[0]
        self.width = len(visual.class_embedding)
        self.mean, self.std = (
            255 * visual.proj.new_tensor(visual.preprocess_cfg[key]).view(3, 1, 1)
            for key in ('mean', 'std')
        )
        self.class_token, self.positions = visual.class_embedding, visual.positional_embedding
        self.projection = visual.proj
        # Rounding here would double the error on low-contrast images, for a negligible speedup.
        self.patches = FrozenLinear(visual.conv1.weight.flatten(1), None, torch.float32)
        self.first_norm, self.last_norm = visual.ln_pre, visual.ln_post
        self.transformer = PromptedTransformer(visual.transformer, dtype)

    def embed(self, images: Tensor) -> Tensor:
        """Turn uint8 RGB images [B, 3, H, W] into the tokens [B, L, D] that enter block 1."""
        if images.shape[-1] != self.image_size:
            raise InputError(
                f'the backbone needs images of {self.image_size} px, not {images.shape[-1]}: '
                "set `size` in the datasets' transforms"
            )
        pixels = (images - self.mean) / self.std
        size = self.patch_size
        patches = pixels.unfold(2, size, size).unfold(3, size, size).permute(0, 2, 3, 1, 4, 5)
        tokens = self.patches(patches.flatten(3).flatten(1, 2))
        tokens = torch.cat([self.class_token.expand(len(tokens), 1, -1), tokens], dim=1)
        return self.first_norm(tokens + self.positions)

    def forward(self, tokens: Tensor, prompts: Sequence[Tensor] = ()) -> Tensor:
        """Unit features [B, d] of embedded images, with prompts [P, D] for the first blocks."""
        if len(prompts):
            prompts = [self.first_norm(prompts[0]), *prompts[1:]]
        batches = tokens.split(CPU_BATCH_SIZE) if tokens.is_cpu else [tokens]
        states = torch.cat([self.transformer(batch, slice(1), prompts) for batch in batches])
        return F.normalize(self.last_norm(states) @ self.projection, dim=-1)

    def encode(self, images: Tensor) -> Tensor:
        """Unprompted CLIP's unit features [B, d] of uint8 RGB images [B, 3, H, W]."""
        return self(self.embed(images))
