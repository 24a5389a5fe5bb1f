"""Lossy compression of an image's features, from 3.6 MB to under 250 kB.

Each channel is quantized with a step proportional to its standard deviation in the image, and
Zstandard's entropy coder stores the integers. A Gaussian has the highest entropy for its variance,
so the step bounds the size.
"""

from compression import zstd

import safetensors.torch
import torch
from torch import Tensor

from mmrahp.encoders.owlvit import Patches
from mmrahp.models.generators.region import RegionFeatures

# Most of the detector's 576 patches are background for every name.
KEPT_PATCH_COUNT = 144
# Copies of one synthetic patch replace the rest. The detector needs a square total.
RESTORED_PATCH_COUNT = 196
# Quantization steps for each standard deviation. 8 steps cost 5 bits a value, and 4 cost 4 bits.
ENCODER_TOKEN_STEPS = 8
PATCH_EMBEDDING_STEPS = 12
PATCH_TOKEN_STEPS = 4
MAX_DECOMPRESSED_BYTES = 2**24

_ZSTD_OPTIONS: dict[int, int] = {
    zstd.CompressionParameter.checksum_flag: 1,
    # The integers have no repeats, and a search for short matches only adds bytes and time.
    zstd.CompressionParameter.compression_level: 1,
    zstd.CompressionParameter.min_match: 7,
}


def compress_features(features: RegionFeatures, objectness: Tensor) -> bytes:
    """Serialize ``features``, keeping the patches with the highest ``objectness`` [patches]."""
    patches = Patches(*(values.float().cpu() for values in features.detector))
    kept = objectness.cpu().argsort(descending=True)[:KEPT_PATCH_COUNT]
    tensors = {
        **_quantize('encoder', features.tokens.float().cpu(), ENCODER_TOKEN_STEPS),
        **_quantize('embeddings', patches.embeddings[kept], PATCH_EMBEDDING_STEPS),
        **_quantize('tokens', patches.tokens[kept], PATCH_TOKEN_STEPS),
        'boxes': patches.boxes[kept],
        'shift': patches.shift[kept],
        'scale': patches.scale[kept],
    }
    background = _build_background_patch(patches, kept)
    tensors |= {f'background.{name}': values for name, values in background._asdict().items()}
    return zstd.compress(safetensors.torch.save(tensors), options=_ZSTD_OPTIONS)


def decompress_features(data: bytes, device: torch.device) -> RegionFeatures:
    """Invert `compress_features`. The detector's features have `RESTORED_PATCH_COUNT` rows.

    Raises:
        ValueError: ``data`` is corrupt.
    """
    try:
        content = zstd.ZstdDecompressor().decompress(data, MAX_DECOMPRESSED_BYTES)
        tensors = {k: v.to(device) for k, v in safetensors.torch.load(content).items()}
        for name in ('encoder', 'embeddings', 'tokens'):
            mean, step = tensors[f'{name}.statistics'].float()
            tensors[name] = torch.addcmul(mean, tensors[name].float(), step)
        count = RESTORED_PATCH_COUNT - len(tensors['boxes'])
        patches = (
            torch.cat([tensors[name], tensors[f'background.{name}'].expand(count, -1)])
            for name in Patches._fields
        )
        return RegionFeatures(tensors['encoder'], Patches(*patches))
    except (zstd.ZstdError, safetensors.SafetensorError, KeyError, TypeError) as error:
        raise ValueError(str(error)) from error


def _quantize(name: str, values: Tensor, steps: int) -> dict[str, Tensor]:
    """``values`` [n, d] -> int8 codes [n, d], and each channel's mean and step [2, d]."""
    deviation, mean = torch.std_mean(values, dim=0, correction=0)
    statistics = torch.stack([mean, (deviation / steps).clamp(min=1e-6)]).half()
    codes = ((values - statistics[0]) / statistics[1]).round().clamp(-127, 127)
    return {name: codes.to(torch.int8), f'{name}.statistics': statistics}


def _build_background_patch(patches: Patches, kept: Tensor) -> Patches:
    """A patch with an empty box, whose copies give the kept patches the mean logit of all.

    The calibrated detector reads each name's mean logit. A logit is linear in the scaled embedding
    and shift, so one patch serves every name.
    """
    weights = torch.full((1, len(patches.boxes)), RESTORED_PATCH_COUNT / len(patches.boxes))
    weights[0, kept] -= 1
    weights /= RESTORED_PATCH_COUNT - len(kept)
    return Patches(
        tokens=patches.tokens.mean(dim=0, keepdim=True),
        boxes=torch.zeros(1, 4),
        embeddings=weights @ (patches.embeddings * patches.scale),
        shift=weights @ (patches.shift * patches.scale),
        scale=torch.ones(1, 1),
    )
