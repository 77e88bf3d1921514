"""Decoded pixels in the disk cache: one entry per image, with the whole image before any crop.

An image is decoded in the same way whether or not its entry is stored, so the cache's state never changes a pixel.
"""

from __future__ import annotations

import struct
from dataclasses import dataclass

import cv2
import numpy as np
import PIL
import simplejpeg
from xxhash import xxh3_128_intdigest

from mldpfs.arrow.arrays import Bytes
from mldpfs.cache.disk import derive_cache_key
from mldpfs.images.decode import EncodedImage, Pixels
from mldpfs.images.row_origins import RowOrigins

_ENTRY_TRAILER = struct.Struct("<III")  # after the RGB pixels: height, width, and the factor of their reduction
# Another release of a codec may round differently, so it has entries of its own.
_KEY_PREFIX = ("decoded pixels 1", cv2.__version__, PIL.__version__, simplejpeg.__version__)
_ENTRY_OVERHEAD_BYTES = 4096  # a file occupies whole disk blocks
_MAX_CACHE_FRACTION = 0.9  # the entries admitted fill the budget only on average


@dataclass(slots=True)
class CachedImage:
    """An image that is decoded whole, once for all its crops.

    Attributes:
        image: The encoded image.
        min_shrink: The smallest factor by which any of its crops is reduced.
        origins: The origins of the image's batch, or None to bypass the cache.
        index: The image's index in its batch.
    """

    image: EncodedImage
    min_shrink: float
    origins: RowOrigins | None
    index: int

    def decode(self, bottom: int, shrink: float) -> tuple[Pixels, int]:
        """Return all the pixels and the factor by which they are already reduced, whatever the crop."""
        entry = self._load_entry()
        height, width, factor = _ENTRY_TRAILER.unpack(entry[-_ENTRY_TRAILER.size :].data)
        return entry[: -_ENTRY_TRAILER.size].reshape(height, width, 3), factor

    def _load_entry(self) -> Bytes:
        """Return the entry from the cache, or create it, and store it if the image is admitted."""
        image, origins = self.image, self.origins
        if origins is None:
            return self._create_entry()
        factor = image.get_reduction(self.min_shrink)
        content_hash = xxh3_128_intdigest(image.data)
        key = derive_cache_key(origins.view_identities[self.index], _KEY_PREFIX, content_hash, factor)
        size_bytes = 3 * image.width * image.height // factor**2
        # If not all images fit, the same fraction is admitted in every epoch. Admitting all would evict each entry
        # before its next use, and the encoded files with it.
        if content_hash / 2**128 * (size_bytes + _ENTRY_OVERHEAD_BYTES) < _compute_row_budget(origins):
            return origins.cache.get_or_create(key, self._create_entry)
        return self._create_entry()

    def _create_entry(self) -> Bytes:
        is_reduced = self.image.get_reduction(self.min_shrink) > 1  # otherwise the codec's accurate mode is used
        pixels, factor = self.image.decode(self.image.height, self.min_shrink if is_reduced else 1)
        height, width, channel_count = pixels.shape
        entry = np.empty(3 * height * width + _ENTRY_TRAILER.size, np.uint8)
        rgb = entry[: -_ENTRY_TRAILER.size].reshape(height, width, 3)
        if channel_count == 4:
            cv2.cvtColor(pixels, cv2.COLOR_RGBA2RGB, rgb)
        else:
            rgb[:] = pixels
        _ENTRY_TRAILER.pack_into(entry.data, rgb.size, height, width, factor)
        return entry


def _compute_row_budget(origins: RowOrigins) -> float:
    """Return the cache's bytes for each row's pixels, after reserving up to half of it for the encoded files."""
    max_bytes = origins.cache.max_bytes
    return _MAX_CACHE_FRACTION * (max_bytes - min(origins.size_bytes, max_bytes / 2)) / origins.row_count
