"""The interface of frozen vision-language encoders, such as CLIP and SigLIP 2."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, Self

import torch
from torch import Tensor, nn

from mmrahp.registry import ENCODERS

DEFAULT_ENCODER = dict(type='CLIP')


class VisionLanguageEncoder(ABC):
    """Maps texts, images and regions to unit vectors in one space.

    It is not an ``nn.Module``, so it stays out of optimizers, DDP buckets and checkpoints. A
    subclass loads its weights on first use. Create instances with :func:`build_encoder`.
    """

    #: The config that :func:`build_encoder` was given.
    cfg: Mapping[str, Any]

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def __deepcopy__(self, memo: dict) -> Self:
        return self

    def to(self, device: torch.device | str) -> VisionLanguageEncoder:
        """Return the shared instance of this encoder on ``device``. This one does not move."""
        return self if torch.device(device) == self.device else build_encoder(self.cfg, device)

    @property
    @abstractmethod
    def embed_dim(self) -> int:
        """The width d of all embeddings. Reading it must not load the weights."""

    @abstractmethod
    def encode_text(
        self, texts: Sequence[str], dtype: torch.dtype = torch.float32, truncate: bool = False
    ) -> Tensor:
        """Unit embeddings [n, d] on the CPU.

        Args:
            truncate: Truncate a text past the token limit instead of raising ``InputError``.
        """

    @abstractmethod
    def encode_regions(self, image: Tensor, boxes: Tensor) -> Tensor:
        """Unit embeddings [n, d] of regions, in float32 on ``self.device``.

        Args:
            image: RGB, uint8 [3, H, W].
            boxes: [n, 4] as x1, y1, x2, y2 in pixels; n may be 0.
        """

    def encode_region_batch(self, images: Sequence[Tensor], boxes: Sequence[Tensor]) -> Tensor:
        """:meth:`encode_regions` of each image with its boxes, concatenated."""
        return torch.cat(list(map(self.encode_regions, images, boxes)))

    def encode_images(self, images: Sequence[Tensor]) -> Tensor:
        """RGB uint8 images [3, H, W] -> unit embeddings [n, d]."""
        boxes = [torch.tensor([[0, 0, image.shape[2], image.shape[1]]]) for image in images]
        return self.encode_region_batch(images, boxes)


def build_encoder(
    cfg: Mapping[str, Any] | None = None, device: torch.device | str = 'cpu'
) -> VisionLanguageEncoder:
    """Return this process's instance of an encoder config; ``DEFAULT_ENCODER`` for None."""
    key = json.dumps({**DEFAULT_ENCODER, **(cfg or {})}, sort_keys=True)
    return _build_shared_encoder(key, torch.device(device))


@cache
def _build_shared_encoder(key: str, device: torch.device) -> VisionLanguageEncoder:
    encoder = ENCODERS.build(json.loads(key), default_args=dict(device=device))
    encoder.cfg = json.loads(key)
    return encoder


class EncoderModule(nn.Module):
    """A module whose ``encoder`` follows it to another device."""

    encoder: VisionLanguageEncoder

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # `to`, `cuda` and `cpu` reach a submodule only through this method.
        self.encoder = self.encoder.to(fn(torch.empty(0, device=self.encoder.device)).device)
        return super()._apply(fn, recurse)
