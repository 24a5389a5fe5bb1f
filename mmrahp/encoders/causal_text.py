"""CLIP's text tower with shared prefixes and no padding.

The tower is causal: a token's state depends only on the tokens before it. So texts are packed into
prefix trees, and each node is computed once, attending to its ancestors.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from mmrahp.encoders.block import BlockWeights, FrozenBlock, layer_norm

# Attention is quadratic in the size of a tree, and each additional tree repeats the prefix.
TREE_NODES = 192
CPU_BATCH_SIZE, GPU_BATCH_SIZE = 4, 64

_SUPPORTED_CFG_KEYS = {'context_length', 'vocab_size', 'width', 'heads', 'layers'}


@dataclass
class PrefixTree:
    """Token sequences as nodes in depth-first order.

    Attributes:
        tokens, depths: Each node's token, and its position in the text.
        ends: Node i is an ancestor of the nodes in ``range(i, ends[i])``.
        leaves: The last node of each sequence, in the order of ``add_sequence``.
    """

    tokens: list[int] = field(default_factory=list)
    depths: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)
    leaves: list[int] = field(default_factory=list)
    _path: list[int] = field(default_factory=list)

    def add_sequence(self, sequence: Sequence[int], capacity: int) -> bool:
        """Add a branch, or return False if a non-empty tree would exceed ``capacity`` nodes."""
        shared = 0
        for node, token in zip(self._path, sequence):
            if self.tokens[node] != token:
                break
            shared += 1
        start = len(self.tokens)
        end = start + len(sequence) - shared
        if start and end > capacity:
            return False
        self.tokens += sequence[shared:]
        self.depths += range(shared, len(sequence))
        self.ends += [end] * (end - start)
        for node in self._path[:shared]:
            self.ends[node] = end
        self._path[shared:] = range(start, end)
        self.leaves.append(self._path[-1])
        return True


def build_trees(sequences: Sequence[Sequence[int]], capacity: int) -> Iterator[PrefixTree]:
    """Pack sequences into trees of at most ``capacity`` nodes. Sorted ones share the most."""
    tree = PrefixTree()
    for sequence in sequences:
        if not tree.add_sequence(sequence, capacity):
            yield tree
            tree = PrefixTree()
            tree.add_sequence(sequence, capacity)
    if tree.leaves:
        yield tree


class CausalTextEncoder:
    """Computes what open_clip's ``encode_text`` does, from the same weights.

    Args:
        get_tensor: Returns the float32 tensor of a key in open_clip's state dict.
        config: open_clip's config of the model; see :meth:`supports`.
        dtype: The dtype of the matrix products.
    """

    def __init__(
        self,
        get_tensor: Callable[[str], Tensor],
        config: dict[str, Any],
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self.blocks = [
            FrozenBlock(
                BlockWeights.from_open_clip(get_tensor, f'transformer.resblocks.{layer}.'),
                config['text_cfg']['heads'],
                dtype,
                'quick_gelu' if config.get('quick_gelu') else 'gelu',
            )
            for layer in range(config['text_cfg']['layers'])
        ]
        self.token_embedding = get_tensor('token_embedding.weight')
        self.position_embedding = get_tensor('positional_embedding')
        self.final_norm = get_tensor('ln_final.weight'), get_tensor('ln_final.bias')
        self.projection = get_tensor('text_projection')

    @staticmethod
    def supports(config: dict[str, Any]) -> bool:
        """Whether an open_clip config has the original CLIP's text tower."""
        return not config.get('custom_text') and set(config['text_cfg']) == _SUPPORTED_CFG_KEYS

    @torch.no_grad()
    def __call__(self, tokens: Tensor) -> Tensor:
        """Padded token ids [n, context] -> unit features [n, d] in float32."""
        # CLIP reads its feature at the end-of-text token, which has the highest id.
        lengths = (tokens.argmax(dim=1) + 1).tolist()
        sequences = [row[:length] for row, length in zip(tokens.tolist(), lengths)]
        order = sorted(range(len(sequences)), key=sequences.__getitem__)
        trees = build_trees([sequences[index] for index in order], TREE_NODES)
        features = self.projection.new_empty(len(order), self.projection.shape[1])
        start, batch_size = 0, CPU_BATCH_SIZE if features.is_cpu else GPU_BATCH_SIZE
        with torch.autocast(features.device.type, enabled=False):
            while batch := list(islice(trees, batch_size)):
                encoded = self._encode_trees(batch)
                features[order[start : start + len(encoded)]] = encoded
                start += len(encoded)
        return features

    def _encode_trees(self, trees: list[PrefixTree]) -> Tensor:
        device = self.token_embedding.device
        size = max(len(tree.tokens) for tree in trees)
        rows = [
            [
                column + [0] * (size - len(column))
                for column in (tree.tokens, tree.depths, tree.ends)
            ]
            for tree in trees
        ]
        tokens, depths, ends = torch.tensor(rows, device=device).unbind(1)
        nodes = torch.arange(size, device=device)
        ends = ends.maximum(nodes + 1)  # A padding node attends only to itself.
        is_ancestor = (nodes[:, None] >= nodes) & (nodes[:, None] < ends[:, None, :])
        mask = torch.where(is_ancestor, 0.0, -torch.inf)
        leaves = [row * size + leaf for row, tree in enumerate(trees) for leaf in tree.leaves]

        x = self.token_embedding[tokens] + self.position_embedding[depths]
        *blocks, last_block = self.blocks
        for block in blocks:
            x = block(x, mask)
        attended = last_block.attend_tokens(x, mask)
        index = torch.tensor(leaves, device=device)
        x = last_block.compute_outputs(x.flatten(0, 1)[index], attended.flatten(0, 1)[index])
        return F.normalize(layer_norm(x, self.final_norm) @ self.projection, dim=-1)
