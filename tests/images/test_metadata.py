"""Orientations outside a plain EXIF block, and PGM files of more than 8 bits."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

import mldpfs

PIXELS = np.kron(np.array([[0, 80], [160, 240]], np.uint8), np.ones((8, 8), np.uint8))


def decode_image(data):
    transform = mldpfs.Images(size=16)
    return transform({"data": [data]}, seeds=np.zeros(1, np.uint64), rows=np.zeros(1, int))["data"][0].astype(int)


def encode_image(image_format, **options):
    buffer = io.BytesIO()
    Image.fromarray(PIXELS).convert("RGB").save(buffer, image_format, **options)
    return buffer.getvalue()


def make_oriented_file(container, orientation):
    xmp = f'<x:xmpmeta><rdf:Description tiff:Orientation="{orientation}"/></x:xmpmeta>'.encode()
    if container in ("JPEG", "WEBP"):
        return encode_image(container, xmp=xmp, quality=100)
    tags = Image.Exif()
    tags[0x0112] = orientation
    exif = tags.tobytes()
    profile = f"\nexif\n{len(exif)}\n{exif.hex()}\n".encode()
    chunk_type, position = container.split()
    body = {
        "eXIf": exif[6:],
        "tEXt": b"Raw profile type exif\0" + profile,
        "zTXt": b"Raw profile type exif\0\0" + zlib.compress(profile),
        "iTXt": b"XML:com.adobe.xmp\0\0\0\0\0" + xmp,
    }[chunk_type]
    typed_body = chunk_type.encode() + body
    chunk = struct.pack(">I", len(body)) + typed_body + struct.pack(">I", zlib.crc32(typed_body))
    png, offset = encode_image("PNG"), 33 if position == "before" else -12
    return png[:offset] + chunk + png[offset:]


PNG_CONTAINERS = [f"{name} {position}" for name in ("eXIf", "tEXt", "zTXt", "iTXt") for position in ("before", "after")]


@pytest.mark.parametrize("container", ["JPEG", "WEBP", *PNG_CONTAINERS])
def test_orientation_matches_pillow(container):
    for orientation in range(2, 9):
        data = make_oriented_file(container, orientation)
        expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB"))
        assert np.abs(expected[..., 0].astype(int) - PIXELS).max() > 50
        assert np.abs(decode_image(data) - expected).max() < 10


@pytest.mark.parametrize("max_value", [1023, 65535])
def test_deep_pgm_is_scaled_to_bytes(max_value):
    samples = (PIXELS / 255 * max_value).round().astype(">u2")
    assert np.abs(decode_image(b"P5 16 16 %d\n" % max_value + samples.tobytes()) - PIXELS[..., None]).max() <= 1
