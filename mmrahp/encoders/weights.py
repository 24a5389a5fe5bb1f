"""Building frozen layers from a weights file in the layout of transformers."""

from collections.abc import Iterator

import torch
from safetensors import safe_open
from torch import Tensor, nn

from mmrahp.encoders.block import Affine, BlockWeights
from mmrahp.encoders.hub import WEIGHTS_FILENAME, resolve_model_file
from mmrahp.encoders.precision import frozen_linear


class WeightsReader:
    """Reads, on demand, the tensors of the model ``name`` whose keys start with ``prefix``."""

    def __init__(self, name: str, prefix: str, device: torch.device) -> None:
        self.file = safe_open(resolve_model_file(name, WEIGHTS_FILENAME), 'pt')
        self.prefix = prefix
        self.device = device

    def __getitem__(self, key: str) -> Tensor:
        return self.file.get_tensor(self.prefix + key).to(self.device, torch.float32)

    def get_shape(self, key: str) -> list[int]:
        return self.file.get_slice(self.prefix + key).get_shape()

    def read_rows(self, key: str, indices: Tensor) -> Tensor:
        """``self[key][indices]``. The file is memory-mapped, so the other rows are not read."""
        return self.file.get_tensor(self.prefix + key)[indices.cpu()].to(self.device, torch.float32)

    def read_affine(self, layer: str) -> Affine:
        return self[f'{layer}.weight'], self[f'{layer}.bias']

    def build_linear(self, layer: str, dtype: torch.dtype = torch.float32) -> nn.Module:
        return frozen_linear(*self.read_affine(layer), dtype)

    def read_blocks(self) -> Iterator[BlockWeights]:
        """Iterate over the weights of each of ``encoder.layers``."""
        prefix = f'{self.prefix}encoder.layers.'
        keys = filter(lambda key: key.startswith(prefix), self.file.keys())
        depth = len({key.removeprefix(prefix).partition('.')[0] for key in keys})
        return (self._read_block(f'encoder.layers.{index}.') for index in range(depth))

    def _read_block(self, layer: str) -> BlockWeights:
        weight, bias = zip(*(self.read_affine(f'{layer}self_attn.{role}_proj') for role in 'qkv'))
        return BlockWeights(
            norm1=self.read_affine(f'{layer}layer_norm1'),
            qkv=(torch.cat(weight), torch.cat(bias)),
            out=self.read_affine(f'{layer}self_attn.out_proj'),
            norm2=self.read_affine(f'{layer}layer_norm2'),
            up=self.read_affine(f'{layer}mlp.fc1'),
            down=self.read_affine(f'{layer}mlp.fc2'),
        )
