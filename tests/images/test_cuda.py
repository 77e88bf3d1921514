"""Decoding on the GPU and copying batches to it. These tests need a CUDA device."""

import numpy as np
import pytest
import torch
from PIL import Image

import mldpfs
from mldpfs.errors import BadData
from mldpfs.loaders.torch import StreamingDataLoader, StreamingDataset
from tests.images.test_transform import encode_image, make_picture
from tests.support.needs import skip_unsupported


@pytest.fixture(autouse=True)
def require_cuda():
    if not torch.cuda.is_available():
        skip_unsupported("needs a CUDA device")


def read_pixels(ref, **options):
    dataset = StreamingDataset(ref, 5, shuffle=True, transform=mldpfs.Images(**options))
    return torch.cat([batch["data"] for batch in dataset])


def make_jpeg(width, height, seed=0, orientation=1, **options):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encode_image(make_picture(width, height, seed), quality=95, exif=exif, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"crop": "random", "flip": True, "size": 64},
        {"crop": "center", "center_fraction": 0.875, "size": (48, 80), "channels_first": True},
        {"crop": None, "size": (301, 33)},
    ],
)
def test_gpu_pixels_match_cpu_pixels(options):
    files = [make_jpeg(200 + 31 * seed, 150, seed, orientation=seed + 1) for seed in range(8)]
    files += [make_jpeg(300, 200, progressive=True), make_jpeg(1500, 1100, subsampling=0), make_jpeg(90, 70) + b"\0"]
    files += [encode_image(make_picture(120, 90).convert(mode)) for mode in ("L", "CMYK")]
    files += [encode_image(make_picture(120, 90), "PNG"), encode_image(make_picture(120, 90), keep_rgb=True)]
    ref = mldpfs.write({"data": files}, "photos")
    actual, expected = read_pixels(ref, device="cuda", **options), read_pixels(ref, **options)
    assert (actual.device.type, actual.dtype, actual.shape) == ("cuda", torch.uint8, expected.shape)
    assert (actual.cpu().float() - expected).abs().mean(dim=(1, 2, 3)).max() < 3
    assert torch.equal(actual, read_pixels(ref, device="cuda", **options))


def test_ordinary_jpegs_are_not_decoded_on_the_cpu(monkeypatch):
    ref = mldpfs.write({"data": [make_jpeg(200, 150, seed) for seed in range(10)]}, "photos")
    monkeypatch.delattr(mldpfs.Images, "_render_on_cpu")
    assert read_pixels(ref, device="cuda").shape == (10, 224, 224, 3)


def test_truncated_jpeg_is_rejected():
    files = [make_jpeg(200, 150)] * 10
    files[7] = files[7][:-500]
    with pytest.raises(BadData, match="row 7"):
        read_pixels(mldpfs.write({"data": files}, "photos"), device="cuda")


@pytest.mark.parametrize("worker_count", [0, 2])
def test_batches_stay_intact_while_the_gpu_is_busy(worker_count):
    values = np.arange(64 << 14, dtype=np.int32).reshape(64, -1)
    dataset = StreamingDataset(mldpfs.write({"values": values}, "rows"), 2)
    copies = []
    for batch in StreamingDataLoader(dataset, device="cuda", num_workers=worker_count):
        torch.cuda._sleep(20_000_000)  # the clone runs after the loop has released the batch
        copies.append(batch["values"].clone())
    assert np.array_equal(torch.cat(copies).cpu(), values)
