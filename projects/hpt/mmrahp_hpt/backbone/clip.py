"""The frozen CLIP that every method shares."""

from collections.abc import Sequence
from functools import cache, cached_property

import open_clip
import torch
from torch import Tensor

from mmrahp.encoders.base import build_encoder
from mmrahp.encoders.clip import CLIP
from mmrahp.encoders.precision import get_compute_dtype, get_default_device
from mmrahp.encoders.tensor_cache import CachedRowEncoder
from mmrahp.utils.errors import InputError

from .image import ImageTower
from .text import TextTower

# Any other open_clip config key changes the blocks, the pooling or the mask.
SUPPORTED_VISION_KEYS = {'image_size', 'layers', 'width', 'patch_size', 'head_width', 'mlp_ratio'}
SUPPORTED_TEXT_KEYS = {'context_length', 'vocab_size', 'width', 'heads', 'layers'}
SUPPORTED_MODEL_KEYS = {'embed_dim', 'quick_gelu', 'vision_cfg', 'text_cfg'}


class Backbone:
    """CLIP's two encoders, ready for prompts.

    Like :class:`CLIP` it is not an ``nn.Module``, so optimizers and checkpoints omit it.

    Attributes:
        image: The image encoder, in ``dtype``.
        text: The text encoder in float32, for texts that are encoded once. A rounding error in a
            class's feature would bias every prediction.
    """

    def __init__(self, clip: CLIP, dtype: torch.dtype) -> None:
        self.clip, self.dtype, self.device = clip, dtype, clip.device
        self.precision = str(dtype).removeprefix('torch.')
        self._namespace = f'hpt-{clip.name}-{clip.pretrained}'
        self.image = ImageTower(clip.model.visual, dtype)
        self.text = TextTower(clip.model, torch.float32)
        self.logit_scale = float(clip.model.logit_scale.exp())

    def __deepcopy__(self, memo: dict) -> Backbone:
        return self

    @cached_property
    def fast_text(self) -> TextTower:
        """The text encoder in ``dtype``, for texts that are encoded at every step."""
        return self.text if self.dtype == torch.float32 else TextTower(self.clip.model, self.dtype)

    @cached_property
    def cached_image_features(self) -> CachedRowEncoder:
        """``image.encode``, cached on disk."""
        return CachedRowEncoder(f'{self._namespace}-images-{self.precision}', self.image.encode)

    @cached_property
    def _cached_hidden_states(self) -> CachedRowEncoder:
        return CachedRowEncoder(
            f'{self._namespace}-texts',
            lambda tokens: self.text.compute_hidden_states(tokens).flatten(1),
        )

    def encode_hidden_states(self, texts: Sequence[str], truncate: bool = False) -> Tensor:
        """``text.compute_hidden_states`` of unprompted texts, [n, depth, D], cached on disk.

        ``truncate`` is as in :meth:`CLIP.encode_text`.
        """
        tokens = self.clip.tokenize_texts(texts, truncate).to(self.device)
        return self._cached_hidden_states(tokens).unflatten(1, (-1, self.text.width))


def check_takes_prompts(name: str) -> None:
    """Reject an architecture that does not support prompts, before any download."""
    if name not in open_clip.list_models():
        raise InputError(f'open_clip has no model named {name!r}')
    cfg = open_clip.get_model_config(name)
    if not (
        cfg.keys() <= SUPPORTED_MODEL_KEYS
        and cfg['vision_cfg'].keys() <= SUPPORTED_VISION_KEYS
        and cfg['text_cfg'].keys() <= SUPPORTED_TEXT_KEYS
        and isinstance(cfg['vision_cfg']['layers'], int)
    ):
        raise InputError(
            f"the backbone {name} cannot take prompts: they need CLIP's plain vision transformer "
            'and causal text encoder, as in ViT-B-16-quickgelu'
        )


_build_shared_backbone = cache(Backbone)


def get_backbone(
    name: str = 'ViT-B-16-quickgelu',
    pretrained: str = 'openai',
    precision: str = 'auto',
    device: torch.device | None = None,
) -> Backbone:
    """Return this process's instance of a backbone, named as in open_clip."""
    check_takes_prompts(name)
    cfg = dict(type='CLIP', name=name, pretrained=pretrained)
    clip = build_encoder(cfg, device or get_default_device())
    return _build_shared_backbone(clip, get_compute_dtype(clip.device, precision))
