"""Frozen SigLIP 2, without importing transformers. Each tower is loaded on its first use."""

import json
from collections.abc import Sequence
from functools import cached_property, partial
from itertools import batched
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn import functional as F

from mmrahp.encoders.base import VisionLanguageEncoder
from mmrahp.encoders.crops import encode_each_crop
from mmrahp.encoders.hub import resolve_model_file
from mmrahp.encoders.precision import get_detector_dtype
from mmrahp.encoders.precomputed import read_precomputed_texts
from mmrahp.encoders.siglip_towers import ImageTower, RegionPooler, TextTower
from mmrahp.encoders.tensor_cache import compute_cached_tensors
from mmrahp.encoders.text_cache import encode_cached_texts
from mmrahp.encoders.token_limit import check_token_limit
from mmrahp.encoders.weights import WeightsReader
from mmrahp.registry import ENCODERS
from mmrahp.utils.errors import InputError

PAD_TOKEN_ID = 0
CPU_TEXT_BATCH_SIZE = 8
TEXT_CHUNK_SIZE = 128
GPU_IMAGE_BATCH_SIZE = 32
REGION_BATCH_SIZE = 256
# config.json omits the values that equal transformers' defaults.
_TOWER_DEFAULTS = dict(num_attention_heads=12, image_size=224)


@ENCODERS.register_module()
class SigLIP2(VisionLanguageEncoder):
    """A fixed-resolution SigLIP 2 model.

    Args:
        name: A Hugging Face repository, optionally with ``@REVISION``, or a directory.
        regions: How ``encode_regions`` works. ``'pool'`` runs the image tower once and pools its
            tokens for each box; ``'crop'`` runs it on each box.
        precision: The precision of the image tower; see :func:`get_detector_dtype`.
    """

    def __init__(
        self,
        device: torch.device,
        name: str = 'google/siglip2-base-patch16-224',
        regions: str = 'pool',
        precision: str = 'auto',
    ) -> None:
        if regions not in ('pool', 'crop'):
            raise InputError(f"SigLIP2's regions must be 'pool' or 'crop', not {regions!r}")
        super().__init__(device)
        self.name, self.regions = name, regions
        self.dtype = get_detector_dtype(device, precision)
        self.cfg = dict(type='SigLIP2', name=name, regions=regions, precision=precision)

    @cached_property
    def embed_dim(self) -> int:
        return self._open_weights('vision').get_shape('head.probe')[-1]

    def encode_text(
        self, texts: Sequence[str], dtype: torch.dtype = torch.float32, truncate: bool = False
    ) -> Tensor:
        if not texts:
            return torch.zeros(0, self.embed_dim, dtype=dtype)
        # A separate namespace keeps a truncated text from being a cache hit for truncate=False.
        namespace = repr(('siglip2-texts', self.name, truncate))
        encode = partial(self._compute_text_embeddings, truncate=truncate)
        texts = [text.lower() for text in texts]  # As in pretraining.
        known = read_precomputed_texts(self.name)
        if missing := [text for text in texts if text not in known]:
            embeddings = encode_cached_texts(namespace, missing, encode, dtype, TEXT_CHUNK_SIZE)
            if len(missing) == len(texts):
                return embeddings
            known = known | dict(zip(missing, embeddings))
        return torch.stack([known[text].to(dtype) for text in texts])

    def encode_regions(self, image: Tensor, boxes: Tensor) -> Tensor:
        if not len(boxes):
            return torch.zeros(0, self.embed_dim, device=self.device)
        if self.regions == 'crop':
            return encode_each_crop(image, boxes, self.encode_images)
        size = torch.tensor(image.shape[:0:-1], device=boxes.device).repeat(2)
        return self.pool_regions(self.extract_tokens([image])[0], boxes / size)

    def encode_images(self, images: Sequence[Tensor]) -> Tensor:
        box = torch.tensor([[0.0, 0, 1, 1]])
        return torch.cat([self.pool_regions(tokens, box) for tokens in self.extract_tokens(images)])

    @torch.no_grad()
    def extract_tokens(self, images: Sequence[Tensor]) -> Tensor:
        """RGB uint8 images [3, H, W], each resized to a square -> float32 [b, patches, d]."""
        batch_size = GPU_IMAGE_BATCH_SIZE if self.device.type == 'cuda' else 1
        batches = batched(map(self._resize_image, images), batch_size, strict=False)
        with torch.autocast(self.device.type, enabled=False):
            return torch.cat([self._image_tower(torch.cat(batch)) for batch in batches])

    @torch.no_grad()
    def pool_regions(self, tokens: Tensor, boxes: Tensor) -> Tensor:
        """Unit embeddings [n, d] of regions, in float32. Equal boxes are pooled once.

        To trace this for ONNX, use an instance that has only run with oneDNN disabled.

        Args:
            tokens: One image's output of :meth:`extract_tokens`, [patches, d].
            boxes: [n, 4] as x1, y1, x2, y2 in 0..1.
        """
        pool = partial(self._pooler, tokens.to(self.device, torch.float32))
        boxes = boxes.to(self.device, torch.float32)
        with torch.autocast(self.device.type, enabled=False):
            if torch.jit.is_tracing():  # A trace would fix the number of batches.
                return pool(boxes)
            boxes, inverse = boxes.unique(dim=0, return_inverse=True)
            return torch.cat([pool(batch) for batch in boxes.split(REGION_BATCH_SIZE)])[inverse]

    @torch.no_grad()
    def average_tokens(self, tokens: Tensor, boxes: Tensor) -> Tensor:
        """As :meth:`pool_regions`, but the mean [n, d] of the tokens, weighted by coverage."""
        with torch.autocast(self.device.type, enabled=False):
            return self._pooler.compute_log_coverage(boxes.float()).softmax(dim=1) @ tokens

    @torch.no_grad()
    def _compute_text_embeddings(self, texts: list[str], truncate: bool) -> Tensor:
        length, _ = self._open_weights('text').get_shape('embeddings.position_embedding.weight')
        sequences = {text: self._tokenizer.encode(text).ids for text in texts}
        check_token_limit(texts, sequences.__getitem__, length, 'SigLIP 2', truncate)
        token_ids = torch.full((len(texts), length), PAD_TOKEN_ID)
        for row, (*content_ids, end_id) in zip(token_ids, map(sequences.__getitem__, texts)):
            sequence = [*content_ids[: length - 1], end_id]
            row[: len(sequence)] = torch.tensor(sequence)
        batch_size = TEXT_CHUNK_SIZE if self.device.type == 'cuda' else CPU_TEXT_BATCH_SIZE
        with torch.autocast(self.device.type, enabled=False):
            return torch.cat([self._text_tower(batch) for batch in token_ids.split(batch_size)])

    def _resize_image(self, image: Tensor) -> Tensor:
        size = self._get_tower_cfg('vision')['image_size']
        image = image if image.is_cpu else image.float()  # Only the CPU resizes uint8.
        pixels = F.interpolate(image[None], (size, size), mode='bilinear', antialias=True)
        return pixels.to(self.device)

    def _open_weights(self, tower: str) -> WeightsReader:
        self._get_tower_cfg(tower)  # Rejects another architecture before its weights download.
        return WeightsReader(self.name, f'{tower}_model.', self.device)

    def _get_tower_cfg(self, tower: str) -> dict[str, Any]:
        return _TOWER_DEFAULTS | self._model_cfg.get(f'{tower}_config', {})

    @cached_property
    def _model_cfg(self) -> dict[str, Any]:
        path = resolve_model_file(self.name, 'config.json')
        try:
            cfg = json.loads(path.read_bytes())
        except ValueError as error:
            raise InputError(f'{path}: invalid JSON ({error})') from error
        if (model_type := cfg.get('model_type')) != 'siglip':
            raise InputError(
                f"{path}: model_type is {model_type!r}; a fixed-resolution SigLIP 2 has 'siglip'"
            )
        return cfg

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        path = resolve_model_file(self.name, 'tokenizer.json')
        try:
            tokenizer = Tokenizer.from_file(str(path))
        except Exception as error:  # The library has no exception class.
            raise InputError(f'{path}: invalid tokenizer file ({error})') from error
        if tokenizer.token_to_id('<eos>') is None:  # SigLIP 1 has the same model_type.
            raise InputError(f"{path}: not SigLIP 2's tokenizer; it has no <eos> token")
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer

    @cached_property
    def _text_tower(self) -> TextTower:
        num_heads = self._get_tower_cfg('text')['num_attention_heads']
        return TextTower(self._open_weights('text'), num_heads)

    @cached_property
    def _image_tower(self) -> ImageTower:
        num_heads = self._get_tower_cfg('vision')['num_attention_heads']
        return ImageTower(self._open_weights('vision'), num_heads, self.dtype)

    @cached_property
    def _pooler(self) -> RegionPooler:
        num_heads = self._get_tower_cfg('vision')['num_attention_heads']
        return RegionPooler(self._open_weights('vision'), num_heads)


def extract_cached_tokens(encoder: SigLIP2, image: Tensor) -> Tensor:
    """``encoder.extract_tokens([image])[0]``, [patches, d], rounded to float16 and cached."""
    namespace = repr(('siglip2-tokens', encoder.name, encoder.dtype))
    tensors = compute_cached_tensors(
        namespace, image, lambda: dict(tokens=encoder.extract_tokens([image])[0].half())
    )
    return tensors['tokens'].to(encoder.device, torch.float32)
