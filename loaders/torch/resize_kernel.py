"""A Triton kernel that crops, resizes and reflects a batch of images of different sizes in one launch."""

import torch
import triton
import triton.language as tl

_BLOCK_PIXELS = 256


def resize_crops(parameters: torch.Tensor, output: torch.Tensor) -> None:
    """Fill images of `output` (N x height x width x 3, with any strides) with antialiased bilinear crops.

    Each int64 row of `parameters` describes one image: its index in `output`, the address of its RGB pixels, the
    bytes between two of its rows, the box (left, top, width, height), and the three reflections of `render_crop`.
    """
    _, height, width, _ = output.shape
    grid = (len(parameters) * triton.cdiv(height * width, _BLOCK_PIXELS),)
    _resize_block[grid](
        parameters, parameters.stride(0), output, height, width, *output.stride(), BLOCK_PIXELS=_BLOCK_PIXELS
    )


@triton.jit  # type: ignore[untyped-decorator]
def _resize_block(  # type: ignore[no-untyped-def]
    parameters,
    parameter_count,
    output,
    output_height,
    output_width,
    image_stride,
    row_stride,
    column_stride,
    channel_stride,
    BLOCK_PIXELS: tl.constexpr,
):
    """Compute `BLOCK_PIXELS` consecutive output pixels of one image, with Pillow's triangle filter."""
    block_count = tl.cdiv(output_height * output_width, BLOCK_PIXELS)
    row = parameters + tl.program_id(0) // block_count * parameter_count
    image_index, source, source_stride = tl.load(row), tl.load(row + 1).to(tl.pointer_type(tl.uint8)), tl.load(row + 2)
    left, top = tl.load(row + 3).to(tl.int32), tl.load(row + 4).to(tl.int32)
    width, height = tl.load(row + 5).to(tl.int32), tl.load(row + 6).to(tl.int32)
    transposed, mirrored, inverted = tl.load(row + 7) != 0, tl.load(row + 8) != 0, tl.load(row + 9) != 0

    pixel = tl.program_id(0) % block_count * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)
    output_y, output_x = pixel // output_width, pixel % output_width
    upright_x = tl.where(mirrored, output_width - 1 - output_x, output_x)
    upright_y = tl.where(inverted, output_height - 1 - output_y, output_y)
    x_step = width / tl.where(transposed, output_height, output_width)
    y_step = height / tl.where(transposed, output_width, output_height)
    center_x = (tl.where(transposed, upright_y, upright_x) + 0.5) * x_step - 0.5
    center_y = (tl.where(transposed, upright_x, upright_y) + 0.5) * y_step - 0.5
    x_radius, y_radius = tl.maximum(x_step, 1.0), tl.maximum(y_step, 1.0)
    first_x, first_y = tl.floor(center_x - x_radius).to(tl.int32) + 1, tl.floor(center_y - y_radius).to(tl.int32) + 1

    red = tl.zeros([BLOCK_PIXELS], tl.float32)
    green = tl.zeros([BLOCK_PIXELS], tl.float32)
    blue = tl.zeros([BLOCK_PIXELS], tl.float32)
    total_weight = tl.zeros([BLOCK_PIXELS], tl.float32)
    for y_offset in range(tl.ceil(2 * y_radius).to(tl.int32)):
        y = first_y + y_offset
        y_weight = tl.maximum(1 - tl.abs(y - center_y) / y_radius, 0.0)
        source_row = source + (top + tl.minimum(tl.maximum(y, 0), height - 1)) * source_stride
        for x_offset in range(tl.ceil(2 * x_radius).to(tl.int32)):
            x = first_x + x_offset
            weight = y_weight * tl.maximum(1 - tl.abs(x - center_x) / x_radius, 0.0)
            sample = source_row + 3 * (left + tl.minimum(tl.maximum(x, 0), width - 1))
            red += weight * tl.load(sample).to(tl.float32)
            green += weight * tl.load(sample + 1).to(tl.float32)
            blue += weight * tl.load(sample + 2).to(tl.float32)
            total_weight += weight

    target = output + image_index * image_stride + output_y * row_stride + output_x * column_stride
    is_inside = output_y < output_height
    tl.store(target, (red / total_weight + 0.5).to(tl.uint8), is_inside)
    tl.store(target + channel_stride, (green / total_weight + 0.5).to(tl.uint8), is_inside)
    tl.store(target + 2 * channel_stride, (blue / total_weight + 0.5).to(tl.uint8), is_inside)
