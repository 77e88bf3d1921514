"""Decoding images to RGB pixels, no further than each crop needs.

`open_image` reads only the header. Ordinary JPEGs and PNGs then go to codecs that release the GIL. Pillow decodes all
other files, and those that a fast codec rejects without proving them corrupt. Bad input raises ValueError.
"""

from __future__ import annotations

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

Encoded = bytes | memoryview
Pixels = NDArray[np.uint8]  # height x width x 3, or x 4 with an unused last channel

# Pillow knows more, but some of those start other programs (EPS) or are seldom audited.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")

_PNG_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_PNG_CHUNK_HEADER = struct.Struct(">I4s")
_PNG_HEADER_BYTES = 33  # the signature and the IHDR chunk
_PNG_METADATA_CHUNKS = (b"eXIf", b"tEXt", b"zTXt", b"iTXt")
# The keys of Pillow's `Image.info` from which it reads an orientation.
_ORIENTATION_KEYS = ("exif", "Raw profile type exif", "xmp", "XML:com.adobe.xmp")
_JPEG_METADATA_PREFIXES = {"exif": b"Exif\0\0", "xmp": b"http://ns.adobe.com/xap/1.0/\0"}
# JPEG markers, from table B.1 of ITU-T T.81.
_BASELINE, _PROGRESSIVE, _SCAN, _RESTART_INTERVAL, _EXIF = 0xC0, 0xC2, 0xDA, 0xDD, 0xE1
_MARKER = struct.Struct(">BBH")
_FRAME = struct.Struct(">BHHB")
# libjpeg has no error codes for a file whose missing pixels it would invent. Pillow ignores most of these warnings.
_JPEG_CORRUPTION_MESSAGES = ("Premature end", "premature end", "bad Huffman code", "instead of RST")
_JPEG_UNREAD_TAIL_MESSAGE = "extraneous bytes before marker 0xd9"


@dataclass(slots=True)
class EncodedImage:
    """An image whose header has been read. The width and height are those stored, before any EXIF orientation."""

    data: Encoded
    width: int
    height: int
    metadata: dict[str, Any] | None = None  # EXIF and XMP, under `_ORIENTATION_KEYS`

    def read_orientation(self) -> int:
        """Return the EXIF orientation, 1 to 8, or else that in XMP. Corrupt metadata counts as upright."""
        if not self.metadata:
            return 1
        blank_image = Image.Image()  # `getexif` of an opened PNG would decode its pixels
        blank_image.info.update(self.metadata.items())
        try:
            value = blank_image.getexif().get(ExifTags.Base.Orientation)
        except (SyntaxError, TypeError, ValueError, OSError, struct.error):
            return 1
        return value if isinstance(value, int) and 1 <= value <= 8 else 1

    def get_reduction(self, shrink: float) -> int:
        """Return the factor by which `decode` usually reduces the pixels for this `shrink`."""
        return 1

    def decode(self, bottom: int, shrink: float) -> tuple[Pixels, int]:
        """Return the pixels and the factor by which they are already reduced.

        The caller will read only the rows above `bottom`, and reduce them `shrink` times.
        """
        with _open_with_pillow(self.data) as image:
            # Pillow scales a PGM of more than 8 bits to 16, and holds it in 32-bit integers.
            if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PPM", "PNG")):
                # Pillow's own conversion would clip these to white
                return np.dstack([(np.asarray(image) >> 8).astype(np.uint8)] * 3), 1
            if image.mode in ("I", "F"):
                raise ValueError("its samples are 32-bit numbers, with no fixed range to map to 0..255")
            image.info.pop("transparency", None)
            return np.asarray(image if image.mode == "RGB" else image.convert("RGB")), 1


class PlainPng(EncodedImage):
    """A PNG with no chunk before its pixels. About other chunks, OpenCV's libpng prints warnings to stderr."""

    __slots__ = ()

    def decode(self, bottom: int, shrink: float) -> tuple[Pixels, int]:
        pixels = cv2.imdecode(np.frombuffer(self.data, np.uint8), cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION)
        return super().decode(bottom, shrink) if pixels is None else (np.asarray(pixels, np.uint8), 1)


@dataclass(slots=True)
class Jpeg(EncodedImage):
    """An 8-bit grey or colour JPEG."""

    height_offset: int = 0  # where the frame header stores the height
    is_single_scan: bool = False  # the pixels are coded top to bottom, with no marker among them

    def get_reduction(self, shrink: float) -> int:
        # libjpeg reduces by plain averaging: leave some of the shrinking to a better filter.
        return 8 if shrink >= 12 else 4 if shrink >= 6 else 2 if shrink >= 3 else 1

    def decode(self, bottom: int, shrink: float) -> tuple[Pixels, int]:
        data: Encoded | bytearray = self.data
        height = self.height
        if self.is_single_scan and bottom < height:
            # Most of the time goes to Huffman decoding, which can stop early but cannot skip. Told that the image
            # ends with the crop, libjpeg only searches the remainder for the end marker.
            data, height = bytearray(data), bottom
            struct.pack_into(">H", data, self.height_offset, height)
        factor = self.get_reduction(shrink)
        if min(height, self.width) < 8:  # two factors could give one size, and simplejpeg chooses by size
            factor = 1
        pixels = np.empty((-(-height // factor), -(-self.width // factor), 4), np.uint8)
        try:
            simplejpeg.decode_jpeg(
                data,
                "RGBX",
                fastdct=shrink > 1,
                fastupsample=shrink > 1,
                min_height=pixels.shape[0],
                min_width=pixels.shape[1],
                buffer=pixels,
            )
        except ValueError as error:
            message = str(error)
            if any(phrase in message for phrase in _JPEG_CORRUPTION_MESSAGES):
                raise
            # In a single scan, libjpeg looks for the end marker only after every row has been written.
            if not (self.is_single_scan and _JPEG_UNREAD_TAIL_MESSAGE in message):
                return EncodedImage.decode(self, bottom, shrink)
        return pixels, factor


class BlankImage(EncodedImage):
    """A black image, which takes the slot of a rejected file in its batch."""

    __slots__ = ()

    def decode(self, bottom: int, shrink: float) -> tuple[Pixels, int]:
        return np.zeros((self.height, self.width, 3), np.uint8), 1


def is_complete_jpeg(image: EncodedImage) -> bool:
    """Return whether `image` is an ordinary JPEG whose last bytes are the end marker, so that it is not truncated."""
    return isinstance(image, Jpeg) and image.data[-2:] == b"\xff\xd9"


def open_image(data: Encoded) -> EncodedImage:
    """Detect the format from the content, and read the size without decoding."""
    if data[:2] == b"\xff\xd8" and (jpeg := _open_jpeg(data)):
        return jpeg
    if data[:16] == _PNG_START and data[37:41] == b"IDAT":
        width, height = struct.unpack_from(">II", data, 16)
        return PlainPng(data, width, height, _read_png_metadata(data))
    with _open_with_pillow(data) as image:
        if image.format == "TIFF":  # Pillow applies a TIFF's orientation itself
            return EncodedImage(data, image.width, image.height)
        metadata = _read_png_metadata(data) if image.format == "PNG" else _select_metadata(image)
        return EncodedImage(data, image.width, image.height, metadata)


def _select_metadata(image: Image.Image) -> dict[str, Any]:
    return {key: image.info[key] for key in _ORIENTATION_KEYS if key in image.info}


def _read_png_metadata(data: Encoded) -> dict[str, Any]:
    """Return a PNG's EXIF and XMP without decoding it. Their chunks may follow the pixels."""
    offset, chunks = _PNG_HEADER_BYTES, []
    while offset + _PNG_CHUNK_HEADER.size <= len(data):
        length, chunk_type = _PNG_CHUNK_HEADER.unpack_from(data, offset)
        if chunk_type == b"IEND":
            break
        end = offset + length + 12  # with the length, the type and the checksum
        if chunk_type in _PNG_METADATA_CHUNKS:
            chunks.append(data[offset:end])
        offset = end
    if not chunks:
        return {}
    try:  # Pillow's header parser stops at the first IDAT chunk
        with _open_with_pillow(b"".join([data[:_PNG_HEADER_BYTES], *chunks, b"\0\0\0\0IDAT"])) as header:
            return _select_metadata(header)
    except ValueError:
        return {}


def _open_jpeg(data: Encoded) -> Jpeg | None:
    """Parse the segments up to the first scan. Return None for anything unusual, such as CMYK, which Pillow reads."""
    offset, frame_offset, progressive, restarts = 2, 0, False, False
    metadata: dict[str, bytes] = {}
    try:
        while True:
            lead, marker, length = _MARKER.unpack_from(data, offset)
            body = offset + 4
            if lead != 0xFF or marker == 0xFF or marker < _BASELINE or 0xD0 <= marker < _SCAN or length < 2:
                return None
            if marker == _SCAN:
                break
            if _BASELINE <= marker <= _PROGRESSIVE:
                frame_offset, progressive = body, marker == _PROGRESSIVE
            elif marker == _RESTART_INTERVAL:
                restarts = True
            elif marker == _EXIF:  # XMP has the same marker
                for key, prefix in _JPEG_METADATA_PREFIXES.items():
                    if data[body : body + len(prefix)] == prefix:
                        metadata.setdefault(key, bytes(data[body : offset + 2 + length]))
            offset += 2 + length
        bits, height, width, channels = _FRAME.unpack_from(data, frame_offset)
        is_single_scan = not progressive and not restarts and data[body] == channels
    except (struct.error, IndexError):
        return None
    if not frame_offset or bits != 8 or channels not in (1, 3):
        return None
    return Jpeg(data, width, height, metadata, frame_offset + 1, is_single_scan)


@contextmanager
def _open_with_pillow(data: Encoded) -> Iterator[Image.Image]:
    """Open `data` with Pillow, and convert its errors to ValueError."""
    try:
        with Image.open(io.BytesIO(data), formats=FORMATS) as image:
            yield image
    except UnidentifiedImageError:
        raise ValueError(f"it has no intact header of a known format ({', '.join(FORMATS)})") from None
    except MemoryError:
        raise
    except (
        Exception
    ) as error:  # Pillow's plugins raise many types for corrupt files, SyntaxError and EOFError among them
        raise ValueError(str(error)) from error
