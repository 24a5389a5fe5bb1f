"""Encoding regions by cropping them from the image."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

BATCH_SIZE = 64
GPU_BATCH_SIZE = 512
# Bounds the temporary tensors of `resize_squares`, whatever the size of the image.
MAX_RESIZE_ELEMENTS = 2**27


def encode_each_crop(
    image: Tensor, boxes: Tensor, encode: Callable[[list[Tensor]], Tensor]
) -> Tensor:
    """Return the embeddings [n, d] of at least one box. Equal crops are encoded once.

    Args:
        image: RGB, uint8 [3, H, W].
        boxes: [n, 4] as x1, y1, x2, y2. Each is clipped to the image and keeps at least one pixel.
        encode: Maps a batch of crops to their embeddings.
    """
    regions, inverse = _find_unique_rows(torch.cat(_round_boxes(image, boxes), dim=1))
    embeddings = [
        encode([image[:, y1:y2, x1:x2] for x1, y1, x2, y2 in batch.tolist()])
        for batch in regions.split(BATCH_SIZE)
    ]
    return torch.cat(embeddings)[inverse]


def encode_center_squares(
    images: Sequence[Tensor],
    boxes: Sequence[Tensor],
    encode: Callable[[Tensor], Tensor],
    size: int,
) -> Tensor:
    """As :func:`encode_each_crop` for a GPU: the center squares of several images, in batches.

    Args:
        boxes: Each image's boxes; at least one in all.
        encode: Maps the result of :func:`resize_squares` to embeddings.
        size: The side of the resized squares.
    """
    embeddings, pending, inverses, square_count = [], [], [], 0
    for image, image_boxes in zip(images, boxes):
        if not len(image_boxes):
            continue
        start, end = _round_boxes(image, image_boxes)
        sides = (end - start).amin(dim=1, keepdim=True)
        origins = start + ((end - start - sides) / 2).round().long()
        squares, inverse = _find_unique_rows(torch.cat([origins, sides], dim=1))
        inverses.append(inverse + square_count)
        square_count += len(squares)
        step = MAX_RESIZE_ELEMENTS // (size * (3 * image.shape[1] + image.shape[2]))
        for batch in squares.split(min(max(step, 1), GPU_BATCH_SIZE)):
            pending.append(resize_squares(image, batch, size))
            if sum(map(len, pending)) >= GPU_BATCH_SIZE:
                embeddings.append(encode(torch.cat(pending)))
                pending = []
    if pending:
        embeddings.append(encode(torch.cat(pending)))
    result = torch.cat(embeddings)
    return result[torch.cat(inverses).to(result.device, non_blocking=True)]


def resize_squares(image: Tensor, squares: Tensor, size: int) -> Tensor:
    """Crop and resize with Pillow's antialiased bicubic filter, as two matrix products.

    CLIP is sensitive to single gray levels in a smooth crop: without Pillow's rounding, a feature
    changes by up to 0.1. That also rules out RoIAlign and 16-bit products.

    Args:
        image: uint8 [3, H, W].
        squares: [n, 3] as x, y and side in pixels, on the CPU.

    Returns:
        Integers in 0..255 as float32 [n, 3, size, size], on the image's device.
    """
    max_side = int(squares[:, 2].max())
    left, top, sides = squares.to(image.device, non_blocking=True).T[..., None, None]
    offsets, weights = _compute_bicubic_taps(sides, max_side, size)
    vertical, horizontal = (
        weights.new_zeros(len(squares), size, length).scatter_add_(2, origin + offsets, weights)
        for origin, length in zip((top, left), image.shape[1:])
    )
    # Pillow resizes horizontally first, and converts to uint8 after each pass.
    columns = (horizontal @ image.flatten(0, 1).float().T).round_().clamp_(0, 255)
    resized = vertical @ columns.view(len(squares), 3 * size, -1).mT
    return resized.round_().clamp_(0, 255).unflatten(2, (size, 3)).permute(0, 3, 1, 2)


def _compute_bicubic_taps(sides: Tensor, max_side: int, size: int) -> tuple[Tensor, Tensor]:
    """For ``sides`` [n, 1, 1], each output pixel's input offsets and weights, [n, size, taps]."""
    scales = sides / size
    filter_scales = scales.clamp(min=1)
    centers = torch.arange(0.5, size, device=sides.device)[:, None] * scales
    tap_count = math.ceil(4 * max(max_side / size, 1)) + 1
    offsets = (centers - 2 * filter_scales + 0.5).floor().long()
    offsets = offsets + torch.arange(tap_count, device=sides.device)
    x = ((offsets + 0.5 - centers) / filter_scales).abs().clamp(max=2)
    # Keys' cubic kernel with a = -0.5.
    weights = torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, 0.5 * (1 - x) * (x - 2) ** 2)
    clipped = offsets.clamp(min=0).minimum(sides - 1)
    weights = weights * (clipped == offsets)
    return clipped, weights / weights.sum(dim=2, keepdim=True)


def _round_boxes(image: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """The start and the exclusive end [n, 2] of each box's pixels in ``image``, on the CPU."""
    size = torch.tensor(image.shape[:0:-1])
    boxes = boxes.detach().float().cpu()
    start = boxes[:, :2].floor().long().clamp(min=0).minimum(size - 1)
    return start, boxes[:, 2:].ceil().long().minimum(size).maximum(start + 1)


def _find_unique_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """``rows.unique(dim=0, return_inverse=True)``, which is several times slower."""
    unique, inverse = np.unique(rows.numpy(), axis=0, return_inverse=True)
    return torch.from_numpy(unique), torch.from_numpy(inverse)
