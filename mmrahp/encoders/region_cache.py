"""Region embeddings on disk, for runs that encode the same boxes again."""

from functools import partial

import torch
from torch import Tensor

from mmrahp.encoders.base import VisionLanguageEncoder
from mmrahp.encoders.precision import get_detector_dtype, resolve_precision
from mmrahp.encoders.tensor_cache import CachedRowEncoder, hash_image


def encode_cached_regions(encoder: VisionLanguageEncoder, image: Tensor, boxes: Tensor) -> Tensor:
    """``encoder.encode_regions(image, boxes)``, rounded to float16. Each box is encoded once."""
    if not len(boxes):
        return encoder.encode_regions(image, boxes)
    # Together these determine the dtype of any encoder that follows $MMRAHP_PRECISION.
    precision = resolve_precision('auto'), get_detector_dtype(encoder.device)
    namespace = repr(('regions', encoder.cfg, precision, hash_image(image)))
    encode = CachedRowEncoder(namespace, partial(encoder.encode_regions, image), torch.float16)
    return encode(boxes.detach().float()).to(encoder.device, torch.float32)
