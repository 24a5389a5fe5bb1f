"""Transforms from an image source to CLIP's input, uint8 RGB [3, size, size]."""

from PIL import Image
from torch import Tensor
from torchvision import transforms
from torchvision.transforms import functional as image_ops

from mmrahp.registry import TRANSFORMS
from mmrahp.structures.photos import ImageSource, decode_image

BICUBIC = transforms.InterpolationMode.BICUBIC
# The decoder downscales an image to a short side of at least `DECODE_FACTOR * size`. That affects
# only the largest benchmark images, and saves most of the time on high-resolution images.
DECODE_FACTOR = 4
MAX_ASPECT_RATIO = 20


def _decode_source(source: ImageSource, size: int) -> Image.Image:
    return decode_image(source, min_side=DECODE_FACTOR * size).image


@TRANSFORMS.register_module()
class CenterView:
    """Resizes the short side to ``size`` and crops the center."""

    def __init__(self, size: int = 224) -> None:
        self.size = size

    def __call__(self, source: ImageSource) -> Tensor:
        image = _decode_source(source, self.size)
        if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
            # Resizing such an image before cropping it could allocate gigabytes.
            image = image_ops.center_crop(image, min(image.size))
        image = image_ops.resize(image, self.size, BICUBIC)
        return image_ops.pil_to_tensor(image_ops.center_crop(image, self.size))


@TRANSFORMS.register_module()
class RandomView:
    """A random resized crop with an area ratio of at least ``min_area``, and a random flip."""

    def __init__(self, size: int = 224, min_area: float = 0.08) -> None:
        self.size = size
        self.augment = transforms.Compose(
            [
                transforms.RandomResizedCrop(size, (min_area, 1), interpolation=BICUBIC),
                transforms.RandomHorizontalFlip(),
                transforms.PILToTensor(),
            ]
        )

    def __call__(self, source: ImageSource) -> Tensor:
        return self.augment(_decode_source(source, self.size))
