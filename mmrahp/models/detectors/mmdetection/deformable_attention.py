"""Multi-scale deformable attention as Triton kernels, for mmcv without its compiled operators.

mmcv's fallback stores every sampled vector, 16 times the size of the output. Shapes: B images,
S positions of all levels, Q queries, H heads of C channels, L levels and P points.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

# Each program handles this many (image, query, head) rows.
BLOCK_ROWS = 32


# By default, Triton compiles again for sizes with another divisibility by 16.
@triton.jit(do_not_specialize=['row_count', 'query_count', 'position_count'])
def _attend_kernel(  # type: ignore[no-untyped-def]
    values,
    shapes,
    locations,
    weights,
    outputs,
    value_gradients,
    location_gradients,
    weight_gradients,
    row_count,
    query_count,
    position_count,
    HEADS: tl.constexpr,
    CHANNELS: tl.constexpr,
    LEVELS: tl.constexpr,
    POINTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BACKWARD: tl.constexpr,
):
    """Write ``outputs``; or, if ``BACKWARD``, read it as their gradient and write the others."""
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    channels = tl.arange(0, BLOCK_CHANNELS)[None, :]
    is_row = rows < row_count
    is_element = is_row[:, None] & (channels < CHANNELS)
    output_pointers = outputs + rows[:, None] * CHANNELS + channels
    if BACKWARD:
        output = tl.load(output_pointers, is_element, 0.0).to(tl.float32)
    else:
        output = tl.zeros((BLOCK_ROWS, BLOCK_CHANNELS), tl.float32)
    level_start = rows // (query_count * HEADS) * position_count
    for level in tl.static_range(LEVELS):
        height = tl.load(shapes + 2 * level).to(tl.int32)
        width = tl.load(shapes + 2 * level + 1).to(tl.int32)
        for point in range(POINTS):
            samples = (rows * LEVELS + level) * POINTS + point
            weight = tl.load(weights + samples, is_row, 0.0)
            # As `grid_sample` without aligned corners. The clamp keeps the integers in range.
            x = tl.clamp(tl.load(locations + 2 * samples, is_row, 0.0) * width - 0.5, -2.0, 1e6)
            y = tl.load(locations + 2 * samples + 1, is_row, 0.0) * height - 0.5
            y = tl.clamp(y, -2.0, 1e6)
            left, top = tl.floor(x), tl.floor(y)
            weight_gradient = tl.zeros((BLOCK_ROWS,), tl.float32)
            x_gradient = tl.zeros((BLOCK_ROWS,), tl.float32)
            y_gradient = tl.zeros((BLOCK_ROWS,), tl.float32)
            for dy in tl.static_range(2):
                for dx in tl.static_range(2):
                    column, line = left.to(tl.int32) + dx, top.to(tl.int32) + dy
                    x_weight = (1 - dx) + (2 * dx - 1) * (x - left)
                    y_weight = (1 - dy) + (2 * dy - 1) * (y - top)
                    is_inside = (column >= 0) & (column < width) & (line >= 0) & (line < height)
                    mask = is_element & is_inside[:, None]
                    vectors = (level_start + line * width + column) * HEADS + rows % HEADS
                    offsets = vectors[:, None] * CHANNELS + channels
                    value = tl.load(values + offsets, mask, 0.0).to(tl.float32)
                    scale = (weight * x_weight * y_weight)[:, None]
                    if BACKWARD:
                        tl.atomic_add(value_gradients + offsets, scale * output, mask, 'relaxed')
                        product = tl.sum(value * output, 1)
                        weight_gradient += product * x_weight * y_weight
                        x_gradient += product * (2 * dx - 1) * y_weight
                        y_gradient += product * (2 * dy - 1) * x_weight
                    else:
                        output += scale * value
            if BACKWARD:
                tl.store(weight_gradients + samples, weight_gradient, is_row)
                tl.store(location_gradients + 2 * samples, x_gradient * weight * width, is_row)
                tl.store(location_gradients + 2 * samples + 1, y_gradient * weight * height, is_row)
        level_start += height * width
    if not BACKWARD:
        tl.store(output_pointers, output, is_element)


def _launch_kernel(
    inputs: tuple[Tensor, ...], outputs: Tensor, gradients: tuple[Tensor, ...] | None = None
) -> None:
    values, _, _, weights = inputs
    _, position_count, head_count, channel_count = values.shape
    row_count = weights.shape[:3].numel()
    with torch.cuda.device_of(values):
        _attend_kernel[(triton.cdiv(row_count, BLOCK_ROWS),)](
            *inputs,
            outputs,
            *(gradients or [outputs] * 3),
            row_count,
            weights.shape[1],
            position_count,
            head_count,
            channel_count,
            *weights.shape[3:],
            BLOCK_ROWS,
            triton.next_power_of_2(channel_count),
            gradients is not None,
            enable_fp_fusion=True,
        )


class _DeformableAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        values, _, _, weights = inputs
        outputs = values.new_empty(*weights.shape[:2], values.shape[2:].numel())
        _launch_kernel(inputs, outputs)
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        values, _, locations, weights = inputs = ctx.saved_tensors
        value_gradients = torch.zeros_like(values, dtype=torch.float32)
        others = torch.empty_like(locations), torch.empty_like(weights)
        _launch_kernel(inputs, output_gradients.contiguous(), (value_gradients, *others))
        return value_gradients.to(values.dtype), None, *others


def attend_deformably(values: Tensor, shapes: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
    """The weighted sums [B, Q, H * C] of bilinear samples, accumulated in float32.

    Args:
        values: [B, S, H, C].
        shapes: Each level's height and width, [L, 2].
        locations: [B, Q, H, L, P, 2] as x and y, where 0..1 spans a level.
        weights: [B, Q, H, L, P].
    """
    inputs = values, shapes, locations.float(), weights.float()
    return _DeformableAttention.apply(*(tensor.contiguous() for tensor in inputs))
