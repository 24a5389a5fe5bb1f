"""The frozen detector's output on disk, so that training runs it once for each image."""

from torch import Tensor

from mmrahp.encoders.owlvit import OwlViT, Patches
from mmrahp.encoders.tensor_cache import compute_cached_tensors


def cached_patches(detector: OwlViT, image: Tensor) -> Patches:
    """``detector.encode_image(image)``, with tokens and embeddings rounded to float16."""

    def compute_patches() -> dict[str, Tensor]:
        patches = detector.encode_image(image)
        rounded = dict(tokens=patches.tokens.half(), embeddings=patches.embeddings.half())
        return patches._asdict() | rounded

    namespace = repr(('patches', detector.name, detector.dtype, detector.grid))
    tensors = compute_cached_tensors(namespace, image, compute_patches)
    return Patches(**{name: value.to(detector.device).float() for name, value in tensors.items()})
