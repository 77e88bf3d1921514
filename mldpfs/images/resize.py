"""Cropping, resizing and reorienting one image into its slot of a batch, with OpenCV."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache

import cv2
import numpy as np
from numpy.typing import NDArray

from mldpfs.images.decode import EncodedImage, Pixels
from mldpfs.images.pixel_cache import CachedImage

_MAX_UNFILTERED_STEP = 1.1  # shrinking by less than this aliases no more than a filtered resize does
_MAX_FILTERED_STEP = 4  # beyond this a plain average goes first, since the filter's cost grows with its width
_SAMPLING = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP


def disable_opencv_threads() -> None:
    """Disable OpenCV's thread pool for the process: it would compete with the threads that decode a batch."""
    if cv2.getNumThreads() > 1:
        cv2.setNumThreads(0)


def render_crop(
    image: EncodedImage | CachedImage, box: Sequence[int], reflections: Sequence[bool], out: Pixels
) -> None:
    """Fill `out` (height x width x 3, interleaved or in planes) from `box` of the stored image.

    `reflections` says whether to transpose the crop, then mirror it left to right, then top to bottom.
    """
    left, top, width, height = box
    transposed, mirrored, inverted = reflections
    out_height, out_width, _ = out.shape
    x_size, y_size = (out_height, out_width) if transposed else (out_width, out_height)
    pixels, factor = image.decode(top + height, min(width / x_size, height / y_size))
    crop = pixels[top // factor : -(-(top + height) // factor), left // factor : -(-(left + width) // factor)]

    # In pixels of `crop`: where the box begins, and the distance between two output pixels.
    x, x_step = left % factor / factor, width / factor / x_size
    y, y_step = top % factor / factor, height / factor / y_size
    if x_step > _MAX_FILTERED_STEP or y_step > _MAX_FILTERED_STEP:
        rows, columns, _ = crop.shape
        size = min(columns, x_size * 3), min(rows, y_size * 3)
        crop = np.asarray(cv2.resize(crop, size, interpolation=cv2.INTER_AREA), np.uint8)
        x, x_step = x * size[0] / columns, x_step * size[0] / columns
        y, y_step = y * size[1] / rows, y_step * size[1] / rows
    source: cv2.typing.MatLike = crop
    if x_step > _MAX_UNFILTERED_STEP or y_step > _MAX_UNFILTERED_STEP:
        kernels = _make_low_pass_kernel(round(x_step * 32)), _make_low_pass_kernel(round(y_step * 32))
        source = cv2.sepFilter2D(crop, -1, *kernels, borderType=cv2.BORDER_REPLICATE)

    in_place = out.strides[1:] == (3, 1)
    has_padding_channel = source.shape[2] == 4
    target = out if in_place and not has_padding_channel else None
    if factor == 1 and not (has_padding_channel or transposed or inverted):
        # The box is all of `source`, and on three channels this takes a third less time than `warpAffine`.
        result = cv2.resize(source, (out_width, out_height), target)
        if mirrored:
            cv2.flip(result, 1, result)
    else:
        if inverted if transposed else mirrored:
            x, x_step = x + x_size * x_step, -x_step
        if mirrored if transposed else inverted:
            y, y_step = y + y_size * y_step, -y_step
        x, y = x + x_step / 2 - 0.5, y + y_step / 2 - 0.5  # OpenCV counts from the centres of pixels
        to_source = np.array(((0, x_step, x), (y_step, 0, y)) if transposed else ((x_step, 0, x), (0, y_step, y)))
        result = cv2.warpAffine(source, to_source, (out_width, out_height), target, _SAMPLING, cv2.BORDER_REPLICATE)
    if not in_place:
        cv2.mixChannels([result], list(out.transpose(2, 0, 1)), (0, 0, 1, 1, 2, 2))
    elif has_padding_channel:
        cv2.cvtColor(result, cv2.COLOR_RGBA2RGB, out)


@cache
def _make_low_pass_kernel(step_in_32nds: int) -> NDArray[np.float32]:
    """Return the blur that, followed by linear sampling, is as wide as Pillow's and torchvision's antialiasing.

    Their triangle has a variance of step² / 6, of which linear sampling supplies 1 / 6.
    """
    variance = max((step_in_32nds / 32) ** 2 - 1, 0) / 6
    if variance <= 0.5:
        return np.array([variance / 2, 1 - variance, variance / 2], np.float32)
    sigma = math.sqrt(variance)
    return np.asarray(cv2.getGaussianKernel(2 * math.ceil(2 * sigma) + 1, sigma), np.float32)
