"""Frozen OWL-ViT, for inference only, run directly from its weights file.

It computes what ``transformers.OwlViTForObjectDetection`` does, with fused and pre-packed
layers in the fastest native precision, without importing that library.
"""

from collections.abc import Sequence
from functools import cache, cached_property, partial
from itertools import batched
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import box_convert

from mmrahp.encoders.block import FrozenBlock, layer_norm
from mmrahp.encoders.precision import frozen_linear, get_default_device, get_detector_dtype
from mmrahp.encoders.text_cache import encode_cached_texts
from mmrahp.encoders.token_limit import check_token_limit
from mmrahp.encoders.weights import WeightsReader
from mmrahp.utils.errors import InputError

MEAN = (0.48145466, 0.4578275, 0.40821073)
STD = (0.26862954, 0.26130258, 0.27577711)
HEAD_DIM = 64
GPU_BATCH_SIZE = 8


class Patches(NamedTuple):
    """The detector's outputs for its n patches. They do not depend on the class names.

    Attributes:
        tokens: [n, token_dim].
        boxes: [n, 4] as x1, y1, x2, y2 in 0..1.
        embeddings: Unit vectors [n, embed_dim] in the text embedding space.
        shift, scale: [n, 1]. A class's logit is (cosine + shift) * scale.
    """

    tokens: Tensor
    boxes: Tensor
    embeddings: Tensor
    shift: Tensor
    scale: Tensor

    def logits(self, text_embeddings: Tensor) -> Tensor:
        """Unit text embeddings [c, embed_dim] -> class logits [n, c]."""
        return (self.embeddings @ text_embeddings.T + self.shift) * self.scale


def _build_blocks(weights: WeightsReader, dtype: torch.dtype) -> list[FrozenBlock]:
    _, width = weights.get_shape('embeddings.position_embedding.weight')
    return [FrozenBlock(block, width // HEAD_DIM, dtype) for block in weights.read_blocks()]


class _ImageTower:
    def __init__(self, model: OwlViT) -> None:
        vision = WeightsReader(model.name, 'owlvit.vision_model.', model.device)
        kernel = vision['embeddings.patch_embedding.weight']
        self.patch_size = kernel.shape[-1]
        self.embed = frozen_linear(kernel.flatten(1), None, model.dtype)
        self.class_token = vision['embeddings.class_embedding']
        positions = vision['embeddings.position_embedding.weight']
        full_grid = round((len(positions) - 1) ** 0.5)
        self.grid = model.grid or full_grid
        if not 1 <= self.grid <= full_grid:
            raise InputError(f"the detector's grid must be within 1..{full_grid}, not {self.grid}")
        # A smaller input uses the top-left positions, as padded images did in pretraining.
        corner = positions[1:].unflatten(0, (full_grid, full_grid))[: self.grid, : self.grid]
        self.positions = torch.cat([positions[:1], corner.flatten(0, 1)])
        self.box_scale = full_grid / self.grid
        self.pre_norm = vision.read_affine('pre_layernorm')
        self.post_norm = vision.read_affine('post_layernorm')
        self.blocks = _build_blocks(vision, model.dtype)

        heads = WeightsReader(model.name, '', model.device)
        dtype = model.dtype if model.dtype.is_floating_point else torch.float32
        self.head_norm = heads.read_affine('layer_norm')
        self.box_hidden = [heads.build_linear(f'box_head.dense{n}', dtype) for n in (0, 1)]
        self.box_out = heads.build_linear('box_head.dense2')
        self.embedding = heads.build_linear('class_head.dense0', dtype)
        self.shift = heads.build_linear('class_head.logit_shift')
        self.scale = heads.build_linear('class_head.logit_scale')
        # A box is an offset from its patch's bottom-right corner and the size of one patch.
        corners = torch.arange(1, self.grid + 1, device=model.device) / full_grid
        start = F.pad(torch.cartesian_prod(corners, corners).flip(1), (0, 2), value=1 / full_grid)
        self.box_bias = (start + 1e-4).log() - (1e-4 - start).log1p()
        self.mean, self.std = (
            255 * torch.tensor(values, device=model.device)[:, None, None] for values in (MEAN, STD)
        )

    def __call__(self, pixels: Tensor) -> Patches:
        """RGB in 0..255 [b, 3, side, side] -> patches with a leading batch axis."""
        size = self.patch_size
        pixels = (
            pixels.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
            .sub_(self.mean)
            .div_(self.std)
        )
        cells = pixels.reshape(-1, 3, self.grid, size, self.grid, size).permute(0, 2, 4, 1, 3, 5)
        x = self.embed(cells.flatten(3).flatten(1, 2)).float()
        x = torch.cat([self.class_token.expand(x.shape[0], 1, -1), x], dim=1) + self.positions
        x = layer_norm(x, self.pre_norm)
        for block in self.blocks:
            x = block(x)
        x = layer_norm(x, self.post_norm)
        tokens = hidden = layer_norm(x[:, 1:] * x[:, :1], self.head_norm)
        for layer in self.box_hidden:
            hidden = F.gelu(layer(hidden))
        boxes = box_convert((self.box_out(hidden) + self.box_bias).sigmoid(), 'cxcywh', 'xyxy')
        embeddings = F.normalize(self.embedding(tokens).float(), dim=-1)
        scale = F.elu(self.scale(tokens)) + 1
        boxes = (self.box_scale * boxes).clamp(0, 1)
        return Patches(tokens, boxes, embeddings, self.shift(tokens), scale)


class OwlViT:
    """OWL-ViT, loaded on first use. It is not an ``nn.Module``, so checkpoints omit it.

    Args:
        name: A Hugging Face repository, optionally with ``@REVISION``, or a directory.
        precision: The precision of the image tower; see :func:`get_detector_dtype`.
        grid: The number of patches along a side of the input, if fewer than the model's own.

    Attributes:
        batch_size: The number of images in a forward pass.
    """

    def __init__(
        self,
        name: str,
        precision: str = 'auto',
        device: torch.device | None = None,
        grid: int | None = None,
    ) -> None:
        self.name = name
        self.device = device or get_default_device()
        self.dtype = get_detector_dtype(self.device, precision)
        self.grid = grid
        self.batch_size = GPU_BATCH_SIZE if self.device.type == 'cuda' else 1

    def __deepcopy__(self, memo: dict) -> OwlViT:
        return self

    def get_dims(self) -> tuple[int, int]:
        """Return the widths of ``Patches.tokens`` and ``Patches.embeddings``; loads no weights."""
        weights = WeightsReader(self.name, 'class_head.', self.device)
        embed_dim, token_dim = weights.get_shape('dense0.weight')
        return token_dim, embed_dim

    @cached_property
    def image_tower(self) -> _ImageTower:
        return _ImageTower(self)

    def encode_image(self, image: Tensor) -> Patches:
        return self.encode_images([image])[0]

    @torch.no_grad()
    def encode_images(self, images: Sequence[Tensor], fill: bool = False) -> list[Patches]:
        """RGB, uint8 [3, H, W] each -> their patches. Each image is resized to a square.

        Args:
            fill: Pad the last batch. Rounding depends on the batch size, so this makes an image's
                result independent of how the images are batched.
        """
        results: list[Patches] = []
        for batch in batched(map(self._resize_image, images), self.batch_size, strict=False):
            padding = batch[:1] * (self.batch_size - len(batch)) * fill
            with torch.autocast(self.device.type, enabled=False):
                outputs = self.image_tower(torch.cat(batch + padding))
            results += (
                Patches(*(output[row].clone() for output in outputs)) for row in range(len(batch))
            )
        return results

    def _resize_image(self, image: Tensor) -> Tensor:
        side = self.image_tower.grid * self.image_tower.patch_size
        # On the CPU, resizing uint8 is the fast path, and equals Pillow's.
        image = image if image.is_cpu else image.float()
        pixels = F.interpolate(image[None], (side, side), mode='bicubic', antialias=True)
        return pixels.to(self.device)

    def encode_text(self, texts: Sequence[str]) -> Tensor:
        """Unit vectors [n, embed_dim] on the CPU, cached on disk.

        Raises:
            InputError: A text exceeds the model's 16 tokens, including the start and end tokens.
        """
        return encode_cached_texts(
            f'owlvit-queries.{self.name}', texts, self._compute_text_embeddings
        )

    @torch.no_grad()
    def _compute_text_embeddings(self, texts: list[str]) -> Tensor:
        from open_clip.tokenizer import _tokenizer as tokenizer  # Building another is slow.

        text = WeightsReader(self.name, 'owlvit.text_model.', self.device)
        positions = text['embeddings.position_embedding.weight']
        projection = WeightsReader(self.name, 'owlvit.', self.device)['text_projection.weight']
        tokenize = partial(tokenizer.encode, add_special_tokens=True)
        check_token_limit(texts, tokenize, len(positions), 'OWL-ViT')
        ids = tokenizer(texts, len(positions)).to(self.device)
        ends = ids.argmax(dim=1)
        length = int(ends.max()) + 1
        causal_mask = torch.full((1, length, length), -torch.inf, device=self.device).triu(1)
        with torch.autocast(self.device.type, enabled=False):
            x = text.read_rows('embeddings.token_embedding.weight', ids[:, :length])
            x += positions[:length]
            for block in _build_blocks(text, torch.float32):
                x = block(x, causal_mask)
            last = layer_norm(x[torch.arange(len(x)), ends], text.read_affine('final_layer_norm'))
            return F.normalize(last @ projection.T, dim=-1).cpu()


@cache
def get_owlvit(name: str, precision: str, device: torch.device, grid: int | None) -> OwlViT:
    """Return this process's instance of an OWL-ViT model."""
    return OwlViT(name, precision, device, grid)
