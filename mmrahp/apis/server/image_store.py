"""Uploaded images and their features, kept so that a new vocabulary needs no backbone pass."""

import asyncio
import hashlib
import io
from dataclasses import dataclass
from functools import partial
from typing import BinaryIO

from fastapi.concurrency import run_in_threadpool
from PIL import Image

from mmrahp.apis.inferencer import ImageFeatures, SceneGraphInferencer
from mmrahp.apis.server.lru_store import LruStore
from mmrahp.apis.server.scheduler import Scheduler
from mmrahp.structures.photos import MIN_SIDE, decode_image

MAX_PREVIEW_SIDE = 1600


@dataclass(frozen=True)
class UploadedImage:
    """An image's ``features``, its full (width, height), and an upright JPEG ``preview``."""

    id: str
    features: ImageFeatures
    size: tuple[int, int]
    preview: bytes


class ImageStore(LruStore[UploadedImage]):
    """Images and their features, keyed by the SHA-256 of the file."""

    def __init__(
        self, inferencer: SceneGraphInferencer, scheduler: Scheduler, capacity: int
    ) -> None:
        super().__init__(capacity, 'unknown or evicted scene id; upload the image again')
        self._inferencer, self._scheduler = inferencer, scheduler
        self._extraction_lock = asyncio.Lock()  # One full-size image in memory at a time.

    async def add(self, file: BinaryIO) -> UploadedImage:
        """Extract an image file's features, unless the same content is stored."""
        digest = await run_in_threadpool(hashlib.file_digest, file, 'sha256')  # type: ignore[arg-type]
        image_id = digest.hexdigest()
        if image_id not in self:
            async with self._extraction_lock:
                if image_id not in self:
                    extract = partial(self._extract_features, image_id, file)
                    self.put(image_id, await self._scheduler.run(extract))
        return self.get(image_id)

    def _extract_features(self, image_id: str, file: BinaryIO) -> UploadedImage:
        file.seek(0)
        decoded = decode_image(file.read(), MIN_SIDE)
        features = self._inferencer.look(decoded)
        return UploadedImage(image_id, features, decoded.size, encode_preview(decoded.image))


def encode_preview(image: Image.Image) -> bytes:
    """Return ``image`` as JPEG, downscaled to at most ``MAX_PREVIEW_SIDE`` pixels on a side."""
    preview, jpeg = image.copy(), io.BytesIO()
    preview.thumbnail((MAX_PREVIEW_SIDE, MAX_PREVIEW_SIDE))
    preview.save(jpeg, 'JPEG', quality=90)
    return jpeg.getvalue()
