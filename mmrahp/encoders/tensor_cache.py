"""Caching functions of tensors in the feature cache, under a hash of their input."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import safetensors.torch
import torch
from torch import Tensor

from mmrahp.utils.feature_cache import FeatureCache

ROWS_PER_COMMIT = 512


def hash_image(image: Tensor) -> str:
    digest = hashlib.sha256(repr((image.shape, image.dtype)).encode())
    digest.update(image.cpu().contiguous().numpy().data)
    return digest.hexdigest()


def compute_cached_tensors(
    namespace: str, image: Tensor, compute: Callable[[], Mapping[str, Tensor]]
) -> dict[str, Tensor]:
    """Return on the CPU the tensors of ``image``, calling ``compute`` on a cache miss."""
    key = hash_image(image)
    with FeatureCache(namespace) as cache:
        if entries := cache.read_entries([key]):
            return safetensors.torch.load(entries[key])
        tensors = {name: tensor.cpu().contiguous() for name, tensor in compute().items()}
        cache.write_entries({key: safetensors.torch.save(tensors)})
    return tensors


@dataclass
class CachedRowEncoder:
    """Calls ``encode`` only on the distinct rows of its input that are not cached.

    Attributes:
        namespace: Identifies ``encode``, with its weights and precision.
        encode: Maps inputs [n, ...] to features [n, d].
        dtype: The dtype in which features are stored and returned.
    """

    namespace: str
    encode: Callable[[Tensor], Tensor]
    dtype: torch.dtype = torch.float32

    def __call__(self, inputs: Tensor) -> Tensor:
        """At least one input [n, ...] -> features [n, d] on the same device."""
        data = bytearray()
        with FeatureCache(self.namespace) as cache:
            for chunk in inputs.split(ROWS_PER_COMMIT):
                keys = [hashlib.sha256(row.tobytes()).hexdigest() for row in chunk.cpu().numpy()]
                entries = cache.read_entries(keys)
                if missing := {key: row for row, key in enumerate(keys) if key not in entries}:
                    features = self.encode(chunk[list(missing.values())]).to('cpu', self.dtype)
                    computed = {key: row.tobytes() for key, row in zip(missing, features.numpy())}
                    cache.write_entries(computed)
                    entries |= computed
                data += b''.join(entries[key] for key in keys)
        return torch.frombuffer(data, dtype=self.dtype).view(len(inputs), -1).to(inputs.device)
