"""Normalization and padding for MMDetection's detectors."""

from collections.abc import Sequence

import torch
from mmengine.model import ImgDataPreprocessor
from torch import Tensor

from mmrahp.registry import MODELS

IMAGENET_MEAN = (123.675, 116.28, 103.53)
IMAGENET_STD = (58.395, 57.12, 57.375)


@MODELS.register_module()
class DetectorDataPreprocessor(ImgDataPreprocessor):
    """MMEngine's ``ImgDataPreprocessor``, with its arguments, applied when the detector runs.

    The model still receives RGB uint8 images, because the vision-language encoder crops them too.
    As in MMEngine, ``mean`` and ``std`` are in the channel order after ``rgb_to_bgr``.
    """

    def forward(self, data: dict, training: bool = False) -> dict:
        return self.cast_data(data)

    def preprocess_batch(self, images: Sequence[Tensor]) -> Tensor:
        """RGB uint8 images [3, H, W] -> the normalized, padded batch [B, 3, H', W']."""
        batch = super().forward(dict(inputs=list(images)))['inputs']
        # The CPU's convolutions and pooling are fastest with the channels last.
        return batch.contiguous(memory_format=torch.channels_last) if batch.is_cpu else batch
