"""Convert images with an embedded ICC profile to sRGB, in which the models were trained."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

_MODE_BY_COLOR_SPACE = {'RGB': 'RGB', 'GRAY': 'L', 'CMYK': 'CMYK'}
_PROBE_LEVELS = (0, 16, 64, 128, 192, 255)


def get_srgb_transform(image: Image.Image) -> ImageCms.ImageCmsTransform | None:
    """Return the transform from the image's profile to sRGB.

    It is None if there is no profile, or one that is equivalent to sRGB, malformed or made for
    another color space than the image's. Browsers ignore the last two as well.
    """
    profile = image.info.get('icc_profile')
    if not profile or not isinstance(profile, bytes):
        return None
    mode = 'CMYK' if image.mode == 'CMYK' else Image.getmodebase(image.mode)
    return _build_transform(profile, 'RGB' if mode == 'P' else mode)


@lru_cache(maxsize=8)
def _build_transform(profile_bytes: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(profile_bytes))
        if _MODE_BY_COLOR_SPACE.get(profile.profile.xcolor_space.strip()) != mode:
            return None
        transform = ImageCms.buildTransform(profile, ImageCms.createProfile('sRGB'), mode, 'RGB')
    except OSError, ValueError, ImageCms.PyCMSError:
        return None
    return None if mode != 'CMYK' and _is_identity(transform, mode) else transform


def _is_identity(transform: ImageCms.ImageCmsTransform, mode: str) -> bool:
    """Compare colors, since the many sRGB profiles differ in their bytes and descriptions."""
    colors = np.stack(np.meshgrid(*[_PROBE_LEVELS] * 3), axis=-1).reshape(1, -1, 3)
    probe = Image.fromarray(colors.astype(np.uint8)).convert(mode)
    difference = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert('RGB'), int)
    return bool(np.abs(difference).max() <= 2)
