"""Frozen CLIP, from open_clip."""

import json
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from importlib.util import find_spec
from itertools import compress
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional as F
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as image_ops

from mmrahp.encoders.base import VisionLanguageEncoder
from mmrahp.encoders.causal_text import CausalTextEncoder
from mmrahp.encoders.clip_vision import FrozenVisionTower
from mmrahp.encoders.crops import encode_center_squares, encode_each_crop
from mmrahp.encoders.hub import resolve_model_file
from mmrahp.encoders.precision import (
    autocast,
    get_compute_dtype,
    get_detector_dtype,
    resolve_precision,
)
from mmrahp.encoders.text_cache import encode_cached_texts
from mmrahp.encoders.token_limit import check_token_limit
from mmrahp.registry import ENCODERS
from mmrahp.utils.errors import InputError

DEFAULT_NAME, DEFAULT_WEIGHTS = 'ViT-B-32-quickgelu', 'openai'
BATCH_SIZE = 64
# Of CLIP's 77 tokens, these remain for the text. Each covers at least one non-space byte.
MAX_TEXT_TOKENS = 75


@ENCODERS.register_module()
class CLIP(VisionLanguageEncoder):
    """An open_clip model, loaded on first use.

    Args:
        name: open_clip's name of the architecture. OpenAI's weights need ``-quickgelu``.
        pretrained: open_clip's name of the weights, optionally with ``@REVISION`` on the Hub.
    """

    def __init__(
        self, device: torch.device, name: str = DEFAULT_NAME, pretrained: str = DEFAULT_WEIGHTS
    ) -> None:
        super().__init__(device)
        self.name = name
        self.pretrained = pretrained
        self.cfg = dict(type='CLIP', name=name, pretrained=pretrained)
        self._vision_towers: dict[torch.dtype, FrozenVisionTower] = {}

    @cached_property
    def _model_cfg(self) -> dict[str, Any]:
        """open_clip's config of the architecture, read as a file because the import is slow."""
        spec = find_spec('open_clip')
        path = Path(str(spec and spec.origin)).parent / 'model_configs' / f'{self.name}.json'
        if path.stem != self.name or not path.is_file():
            raise InputError(f'open_clip has no model named {self.name!r}')
        return json.loads(path.read_bytes())

    @property
    def embed_dim(self) -> int:
        return self._model_cfg['embed_dim']

    @cached_property
    def _pretrained_cfg(self) -> dict[str, Any]:
        """open_clip's config of the weights: their repository and the image preprocessing."""
        import open_clip

        cfg = open_clip.get_pretrained_cfg(self.name, self.pretrained.partition('@')[0])
        if not cfg.get('hf_hub'):
            raise InputError(f'open_clip has no weights {self.pretrained!r} for {self.name!r}')
        if cfg.get('quick_gelu') and 'quickgelu' not in self.name:
            raise InputError(f'the weights {self.pretrained!r} need {self.name}-quickgelu')
        return cfg

    @cached_property
    def _weights_file(self) -> Path:
        _, separator, revision = self.pretrained.partition('@')
        repository = self._pretrained_cfg['hf_hub'].rstrip('/')
        return resolve_model_file(repository + separator + revision, 'open_clip_model.safetensors')

    @cached_property
    def model(self) -> Any:
        """open_clip's model, frozen, in float32."""
        import open_clip

        # Building draws random numbers, which must not advance the RNG of a seeded run.
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            model = open_clip.create_model(
                self.name,
                pretrained=str(self._weights_file),
                device=self.device,
                force_preprocess_cfg={key: self._pretrained_cfg[key] for key in ('mean', 'std')},
            )
        if self.device.type == 'cpu':
            # The file is memory-mapped, so the processes on a machine share one copy.
            expected = {key: (w.shape, w.dtype) for key, w in model.state_dict().items()}
            with torch.inference_mode(False):
                stored = load_file(self._weights_file).items()
                mapped = {key: w for key, w in stored if expected.get(key) == (w.shape, w.dtype)}
                model.load_state_dict(mapped, strict=False, assign=True)
        return model.eval().requires_grad_(False)

    @cached_property
    def tokenizer(self) -> Any:
        import open_clip

        self._model_cfg  # noqa: B018  Raises InputError for an unknown name.
        return open_clip.get_tokenizer(self.name)

    @cached_property
    def text_tower(self) -> Callable[[Tensor], Tensor]:
        """Token ids [n, context] -> unit features [n, d]. The image tower is not loaded for it."""
        path, config = self._weights_file, self._model_cfg
        if not CausalTextEncoder.supports(config):
            return self.stock_text_tower
        with safe_open(path, 'pt') as file:
            return CausalTextEncoder(
                lambda key: file.get_tensor(key).to(self.device, torch.float32), config
            )

    @torch.no_grad()
    def stock_text_tower(self, tokens: Tensor) -> Tensor:
        """As ``text_tower``, through open_clip's own code."""
        batches = tokens.to(self.device).split(BATCH_SIZE)
        with autocast(self.device, 'float32'):
            return torch.cat([self.model.encode_text(batch, normalize=True) for batch in batches])

    def encode_text(
        self, texts: Sequence[str], dtype: torch.dtype = torch.float32, truncate: bool = False
    ) -> Tensor:
        """Unit features [n, d] on the CPU, computed in float32 and cached on disk.

        When all the texts are cached, CLIP's weights are not loaded.

        Args:
            truncate: Truncate a text past the token limit, with a warning, instead of raising
                ``InputError``. This is for descriptions, never for prompts that hold class names.
        """
        if not texts:
            return torch.zeros(0, self.embed_dim, dtype=dtype)
        # This precedes the lookup because the cache also holds truncated texts.
        if not truncate and (long_texts := list(filter(_may_be_truncated, texts))):
            self._check_token_limit(long_texts)
        encode = partial(self._compute_text_embeddings, truncate=truncate)
        return encode_cached_texts(f'{self.name}.{self.pretrained}', texts, encode, dtype)

    def tokenize_texts(self, texts: Sequence[str], truncate: bool = False) -> Tensor:
        """Token ids [n, context] on the CPU; ``truncate`` is as in :meth:`encode_text`."""
        tokens = self.tokenizer(list(texts))
        # Truncation leaves an end token in the last column, or two of them in the row.
        is_end = tokens == self.tokenizer.eot_token_id
        candidates = compress(texts, (is_end[:, -1] | (is_end.sum(dim=1) != 1)).tolist())
        self._check_token_limit(candidates, truncate)
        return tokens

    def _check_token_limit(self, texts: Iterable[str], truncate: bool = False) -> None:
        tokenize = partial(self.tokenizer.encode, add_special_tokens=True)
        check_token_limit(texts, tokenize, self.tokenizer.context_length, 'CLIP', truncate)

    def _compute_text_embeddings(self, texts: list[str], truncate: bool) -> Tensor:
        tower = self.text_tower  # Loaded first, because it validates `pretrained`.
        return tower(self.tokenize_texts(texts, truncate))

    @torch.no_grad()
    def encode_pixels(self, pixels: Tensor, precision: str = 'auto') -> Tensor:
        """Normalized pixels [n, 3, size, size] -> unit features [n, d] in float32."""
        tower = self._get_vision_tower(self.get_image_dtype(precision))
        with autocast(self.device, precision):
            features = tower(pixels.to(self.device))
        return F.normalize(features.float(), dim=-1)

    def get_image_dtype(self, precision: str = 'auto') -> torch.dtype:
        """The dtype of the image tower's matrix products; int8 only if explicitly requested."""
        if resolve_precision(precision) != 'int8':
            return get_compute_dtype(self.device, precision)
        is_supported = FrozenVisionTower.supports(self._model_cfg)
        return get_detector_dtype(self.device, precision) if is_supported else torch.float32

    def _get_vision_tower(self, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
        is_faster = dtype == torch.int8 or self.device.type == 'cuda'
        if not (is_faster and FrozenVisionTower.supports(self._model_cfg)):
            return self.model.encode_image
        if dtype not in self._vision_towers:
            activation: Any = 'quick_gelu' if 'quickgelu' in self.name else 'gelu'
            self._vision_towers[dtype] = FrozenVisionTower(self.model.visual, activation, dtype)
        return self._vision_towers[dtype]

    @torch.no_grad()
    def encode_regions(self, image: Tensor, boxes: Tensor, precision: str = 'auto') -> Tensor:
        """Encode the center square of each box; see :func:`encode_each_crop`."""
        if not len(boxes):
            return torch.zeros(0, self.embed_dim, device=self.device)
        if self.device.type == 'cuda':
            return self._encode_regions_on_gpu([image], [boxes], precision)

        def encode(crops: list[Tensor]) -> Tensor:
            return self.encode_pixels(
                torch.stack(list(map(self.preprocess_image, crops))), precision
            )

        return encode_each_crop(image, boxes, encode)

    def encode_region_batch(self, images: Sequence[Tensor], boxes: Sequence[Tensor]) -> Tensor:
        if self.device.type == 'cuda' and any(map(len, boxes)):
            return self._encode_regions_on_gpu(images, boxes)
        return super().encode_region_batch(images, boxes)

    @torch.no_grad()
    def _encode_regions_on_gpu(
        self, images: Sequence[Tensor], boxes: Sequence[Tensor], precision: str = 'auto'
    ) -> Tensor:
        cfg = self.model.visual.preprocess_cfg
        mean, std = 255 * torch.tensor([cfg['mean'], cfg['std']])[..., None, None]
        scale, shift = torch.stack([1 / std, -mean / std]).to(self.device, non_blocking=True)

        def encode(pixels: Tensor) -> Tensor:
            return self.encode_pixels(torch.addcmul(shift, pixels, scale), precision)

        images = [image.to(self.device) for image in images]
        with torch.autocast('cuda', enabled=False):
            return encode_center_squares(images, boxes, encode, cfg['size'][0])

    def preprocess_image(self, image: Tensor) -> Tensor:
        """CLIP's center crop, resize and normalization: uint8 [3, H, W] -> [3, size, size]."""
        cfg = self.model.visual.preprocess_cfg
        # Cropping first avoids upscaling the whole of a thin region.
        square = image_ops.center_crop(image, [min(image.shape[1:])])
        resized = image_ops.resize(square, list(cfg['size']), InterpolationMode.BICUBIC)
        return image_ops.normalize(resized / 255, cfg['mean'], cfg['std'])


def _may_be_truncated(text: str) -> bool:
    """A conservative test without the tokenizer, whose import takes seconds."""
    return len(text.encode()) - text.count(' ') > MAX_TEXT_TOKENS
