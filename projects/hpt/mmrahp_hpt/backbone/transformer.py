"""Prompt injection, the same for both encoders and every method."""

from collections.abc import Callable, Iterator, Sequence

import torch
from open_clip.transformer import QuickGELU, Transformer
from torch import Tensor, nn

from mmrahp.encoders.block import ALL_TOKENS, BlockWeights, FrozenBlock

BlockBiasFunction = Callable[[int], Tensor | None]


def get_no_bias(block: int) -> None:
    """Leave attention unmasked."""


class PromptedTransformer(nn.Module):
    """CLIP's frozen blocks with prompt tokens that are replaced before each of the first few.

    Prompts always follow the input tokens. Attention is permutation-equivariant, so a causal
    encoder sets their position through its bias. A prompt that the next block replaces only
    supplies keys and values; the last prompts propagate through the remaining blocks.
    """

    def __init__(self, transformer: Transformer, dtype: torch.dtype) -> None:
        super().__init__()
        self.blocks = [
            FrozenBlock(
                BlockWeights.from_open_clip(block.get_parameter),
                block.attn.num_heads,
                dtype,
                'quick_gelu' if isinstance(block.mlp.gelu, QuickGELU) else 'gelu',
                differentiable=True,
            )
            for block in transformer.resblocks
        ]

    @property
    def depth(self) -> int:
        return len(self.blocks)

    def iterate_block_inputs(
        self, tokens: Tensor, prompts: Sequence[Tensor] = (), bias: BlockBiasFunction = get_no_bias
    ) -> Iterator[Tensor]:
        """Yield the input of each block, [S, L + P, D]. The last block is left to the caller.

        Args:
            tokens: [S, L, D].
            prompts: For each of the first blocks, [P, D] or [S, P, D].
            bias: Returns a block's attention bias, [S, L + P, L + P].
        """
        input_index = slice(tokens.shape[1])
        for index, block in enumerate(self.blocks):
            if index < len(prompts):
                tokens = torch.cat([tokens, prompts[index].expand(len(tokens), -1, -1)], dim=1)
            yield tokens
            if index + 1 < self.depth:
                is_replaced = index + 1 < len(prompts)
                tokens = block(tokens, bias(index), input_index if is_replaced else ALL_TOKENS)

    def forward(
        self,
        tokens: Tensor,
        readout: slice | Tensor,
        prompts: Sequence[Tensor] = (),
        bias: BlockBiasFunction = get_no_bias,
    ) -> Tensor:
        """The final state [S, D] of each sequence's ``readout`` token."""
        for inputs in self.iterate_block_inputs(tokens, prompts, bias):
            tokens = inputs
        return self.blocks[-1](tokens, bias(self.depth - 1), readout)[:, 0]
