"""SigLIP's two towers and its attention pooling, run directly from the weights file."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from mmrahp.encoders.block import FrozenBlock, layer_norm
from mmrahp.encoders.precision import FrozenLinear
from mmrahp.encoders.weights import WeightsReader

EPS = 1e-6
# An empty box is enlarged to this fraction of a patch's side, so that it has a patch to attend to.
MIN_BOX_SIZE = 0.01

_build_block = partial(FrozenBlock, activation='tanh_gelu', eps=EPS, rotate_int8=True)


class TextTower:
    """Computes the normalized ``pooler_output`` of transformers' ``SiglipTextModel`` in float32."""

    def __init__(self, weights: WeightsReader, num_heads: int) -> None:
        self.weights = weights
        self.positions = weights['embeddings.position_embedding.weight']
        self.blocks = [_build_block(block, num_heads) for block in weights.read_blocks()]
        self.final_norm = weights.read_affine('final_layer_norm')
        self.head = weights.build_linear('head')

    def __call__(self, token_ids: Tensor) -> Tensor:
        """Padded token ids [b, context] -> unit embeddings [b, d]."""
        # The model was trained without an attention mask, so the padding cannot be dropped.
        x = self.weights.read_rows('embeddings.token_embedding.weight', token_ids) + self.positions
        for block in self.blocks[:-1]:
            x = block(x)
        x = self.blocks[-1](x, index=slice(-1, None))[:, 0]
        return F.normalize(self.head(layer_norm(x, self.final_norm, EPS)), dim=-1)


class ImageTower:
    """Computes the ``last_hidden_state`` of transformers' ``SiglipVisionModel``."""

    def __init__(self, weights: WeightsReader, num_heads: int, dtype: torch.dtype) -> None:
        kernel, bias = weights.read_affine('embeddings.patch_embedding')
        self.patch_size = kernel.shape[-1]
        self.embedding = FrozenLinear(kernel.flatten(1), bias)
        self.positions = weights['embeddings.position_embedding.weight']
        self.grid_size = round(len(self.positions) ** 0.5)
        # The first block is the most sensitive to quantization.
        first_dtype = dtype if dtype.is_floating_point else torch.float32
        self.blocks = [
            _build_block(block, num_heads, dtype if index else first_dtype)
            for index, block in enumerate(weights.read_blocks())
        ]
        self.post_norm = weights.read_affine('post_layernorm')

    def __call__(self, pixels: Tensor) -> Tensor:
        """RGB in 0..255 [b, 3, size, size] -> tokens [b, patches, d]."""
        grid, patch = self.grid_size, self.patch_size
        pixels = pixels[:, :, : grid * patch, : grid * patch].float() / 127.5 - 1
        patches = pixels.reshape(-1, 3, grid, patch, grid, patch).permute(0, 2, 4, 1, 3, 5)
        x = self.embedding(patches.flatten(3).flatten(1, 2)) + self.positions
        for block in self.blocks:
            x = block(x)
        return layer_norm(x, self.post_norm, EPS)


class RegionPooler:
    """The model's attention pooling, with each patch's log coverage added to the logits."""

    def __init__(self, weights: WeightsReader, num_heads: int) -> None:
        num_patches, width = weights.get_shape('embeddings.position_embedding.weight')
        self.grid_size = round(num_patches**0.5)
        query_weight, key_weight, value_weight = weights['head.attention.in_proj_weight'].chunk(3)
        query_bias, _, value_bias = weights['head.attention.in_proj_bias'].chunk(3)
        query = F.linear(weights['head.probe'], query_weight, query_bias).view(num_heads, 1, -1)
        # The query is constant, so it folds into the key weights. Softmax cancels the key bias.
        scale = (width // num_heads) ** -0.5
        self.logit_weight = scale * (query @ key_weight.view(num_heads, -1, width))[:, 0]
        self.value = FrozenLinear(value_weight, value_bias)
        self.out = weights.build_linear('head.attention.out_proj')
        self.norm = weights.read_affine('head.layernorm')
        self.up = weights.build_linear('head.mlp.fc1')
        self.down = weights.build_linear('head.mlp.fc2')

    def __call__(self, tokens: Tensor, boxes: Tensor) -> Tensor:
        """Tokens [patches, d] and boxes [n, 4] in 0..1 -> unit embeddings [n, d]."""
        logits = self.logit_weight @ tokens.T
        values = self.value(tokens).unflatten(1, (len(self.logit_weight), -1)).transpose(0, 1)
        attention = (logits[:, None] + self.compute_log_coverage(boxes)).softmax(dim=-1)
        x = self.out((attention @ values).transpose(0, 1).flatten(1))
        hidden = F.gelu(self.up(layer_norm(x, self.norm, EPS)), approximate='tanh')
        return F.normalize(x + self.down(hidden), dim=-1)

    def compute_log_coverage(self, boxes: Tensor) -> Tensor:
        """The logarithm [n, patches] of the fraction of each patch that each box covers."""
        size = self.grid_size
        edges = torch.arange(size, dtype=torch.float32, device=boxes.device)
        starts = (boxes[:, :2, None] * size).clamp(0, size - MIN_BOX_SIZE)
        ends = torch.maximum(boxes[:, 2:, None] * size, starts + MIN_BOX_SIZE)
        overlap = (ends.minimum(edges + 1) - starts.maximum(edges)).clamp(min=0).log()
        return (overlap[:, 1, :, None] + overlap[:, 0, None, :]).flatten(1)
