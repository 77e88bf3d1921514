"""The image transform, compared with Pillow and torchvision's distribution of crops."""

import io
import multiprocessing
import pickle
import struct
import subprocess
import sys
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, ImageOps

from mldpfs.errors import BadData, InvalidArgument
from mldpfs.images import crop as image_crops
from mldpfs.images.transform import Images


def make_picture(width=200, height=150, seed=0):
    """Return a smooth, asymmetric image, in which a wrong crop or rotation shows and codec noise does not."""
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 7, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def encode_image(image, format="JPEG", **options):
    file = io.BytesIO()
    image.save(file, format, **{"quality": 95, **options} if format == "JPEG" else options)
    return file.getvalue()


def decode_with_pillow(file):
    return Image.open(io.BytesIO(file)).convert("RGB")


def apply_transform(transform, files, seeds=None):
    seeds = np.arange(len(files)) if seeds is None else seeds
    batch = {"data": [memoryview(file) for file in files]}
    return transform(batch, seeds=np.asarray(seeds, np.uint64), rows=np.arange(len(files)) + 700)["data"]


def compute_mean_error(actual, reference):
    return np.abs(actual.astype(int) - np.asarray(reference)).mean()


def resize_with_pillow(image, size, box=None):
    return (image.crop(box) if box else image).resize(size[::-1], Image.Resampling.BILINEAR)


def test_only_the_column_is_replaced_by_a_fresh_array():
    batch = {
        "image": [encode_image(make_picture()), encode_image(make_picture(9, 400), "PNG")],
        "label": np.array([3, 4]),
    }
    transform = Images("image", size=(20, 30))
    first, second = (transform(batch, seeds=np.zeros(2, np.uint64), rows=np.arange(2)) for _ in range(2))
    assert transform.view_columns == ("image",)
    assert (first["image"].shape, first["image"].dtype) == ((2, 20, 30, 3), np.uint8)
    assert not np.shares_memory(first["image"], second["image"])
    assert first["label"] is batch["label"]
    assert isinstance(batch["image"], list)
    assert apply_transform(Images(size=8, crop="random", flip=True), []).shape == (0, 8, 8, 3)


@pytest.mark.parametrize("size", [(40, 56), (1, 1), (1, 5), (5, 1)])
def test_channels_first_holds_the_same_pixels(size):
    files = [encode_image(make_picture()), encode_image(make_picture(), "PNG")]
    planes = apply_transform(Images(size=size, channels_first=True), files)
    assert planes.flags.c_contiguous
    np.testing.assert_array_equal(planes.transpose(0, 2, 3, 1), apply_transform(Images(size=size), files))


@pytest.mark.parametrize(
    ("mode", "format", "options"),
    [
        ("RGB", "JPEG", {}),
        ("RGB", "JPEG", {"subsampling": 0}),
        ("RGB", "JPEG", {"progressive": True}),
        ("RGB", "JPEG", {"restart_marker_rows": 1}),
        ("RGB", "JPEG", {"keep_rgb": True}),
        ("L", "JPEG", {}),
        ("CMYK", "JPEG", {}),
        *[(mode, "PNG", {}) for mode in ("1", "L", "LA", "P", "RGB", "RGBA")],
        ("RGBA", "PNG", {"dpi": (72, 72)}),
        ("P", "PNG", {"transparency": bytes(range(200))}),
        ("RGB", "WEBP", {}),
        ("RGBA", "WEBP", {"lossless": True}),
        *[("RGB", format, {}) for format in ("GIF", "BMP", "TIFF", "PPM", "AVIF")],
    ],
)
def test_each_format_matches_pillow(mode, format, options):
    image = make_picture(64, 48).convert(mode)
    if "A" in mode:
        image.putalpha(90)
    file = encode_image(image, format, **options)
    batch = {"data": [memoryview(file)], "path": ["mislabelled.jpg"]}
    actual = Images(size=(48, 64))(batch, seeds=np.zeros(1, np.uint64), rows=np.arange(1))["data"][0]
    assert compute_mean_error(actual, np.asarray(Image.open(io.BytesIO(file)).convert("RGBA"))[..., :3]) < 0.1


@pytest.mark.parametrize(("format", "options"), [("PNG", {}), ("PNG", {"dpi": (72, 72)}), ("TIFF", {})])
def test_sixteen_bits_are_scaled_not_clipped(format, options):
    grey = np.arange(256, dtype=np.uint16).reshape(16, 16)
    actual = apply_transform(Images(size=16), [encode_image(Image.fromarray(grey * 257), format, **options)])[0]
    np.testing.assert_array_equal(actual, np.dstack([grey] * 3))


@pytest.mark.parametrize(
    ("format", "options"),
    [("JPEG", {}), ("JPEG", {"progressive": True}), ("JPEG", {"restart_marker_blocks": 3}), ("PNG", {})],
)
def test_random_crops_and_flips_match_sampled_box(format, options):
    rng = np.random.default_rng(1)
    for seed in range(25):
        width, height = (int(side) for side in np.exp(rng.uniform(3.5, 6.7, 2)))
        size = tuple(rng.integers(16, 64, 2).tolist())
        file, seeds = encode_image(make_picture(width, height, seed), format, **options), np.array([seed], np.uint64)
        transform = Images(size=size, crop="random", flip=True)
        x, y, w, h = image_crops.sample_random_boxes(
            np.array([[width, height]]), seeds, transform.scale, transform.ratio
        )[0]
        expected = resize_with_pillow(decode_with_pillow(file), size, (x, y, x + w, y + h))
        expected = ImageOps.mirror(expected) if image_crops.sample_flips(seeds)[0] else expected
        assert compute_mean_error(apply_transform(transform, [file], seeds)[0], expected) < (
            4 if format == "JPEG" else 1.5
        ), seed


@pytest.mark.parametrize(
    ("options", "box"),
    [({}, (25, 0, 175, 150)), ({"center_fraction": 0.8}, (40, 15, 160, 135)), ({"crop": None}, (0, 0, 200, 150))],
)
def test_fixed_crops(options, box):
    actual = apply_transform(Images(size=64, **options), [encode_image(make_picture(), "PNG")])[0]
    assert compute_mean_error(actual, resize_with_pillow(make_picture(), (64, 64), box)) < 0.7


@pytest.mark.parametrize("shape", [(1, 1), (1, 500), (500, 1), (7, 9), (40_000, 9), (9, 40_000)])
@pytest.mark.parametrize("crop", ["center", "random", None])
def test_extreme_shapes(shape, crop):
    image = Image.new("RGB", shape, (200, 100, 50))
    for size in (1, 16):
        actual = apply_transform(Images(size=size, crop=crop), [encode_image(image), encode_image(image, "PNG")])
        assert np.abs(actual.astype(int) - (200, 100, 50)).max() <= 3


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
@pytest.mark.parametrize("shrink", [1.3, 1.6, 2, 2.7, 3.1, 5, 6.5, 13])
def test_shrinking_does_not_alias(format, shrink):
    side = round(64 * shrink)
    y, x = np.mgrid[:side, :side]
    rings = 127.5 + 127.5 * np.cos(np.pi * (x**2 + y**2) / (2 * side))  # from flat up to a period of two pixels
    file = encode_image(Image.fromarray(rings.astype(np.uint8)), format)
    reference = resize_with_pillow(decode_with_pillow(file), (64, 64))
    unfiltered = decode_with_pillow(file).transform(
        (64, 64), Image.Transform.EXTENT, (0, 0, side, side), Image.Resampling.BILINEAR
    )
    actual = compute_mean_error(apply_transform(Images(size=64), [file])[0], reference)
    assert actual < 10
    assert actual < compute_mean_error(np.asarray(unfiltered), reference) / 1.5


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_comes_before_the_crop(format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    file = encode_image(make_picture(), format, exif=exif)
    upright = encode_image(ImageOps.exif_transpose(Image.open(io.BytesIO(file))), "PNG", exif=b"")
    transform = Images(size=(40, 56), crop="random", flip=True)
    assert compute_mean_error(apply_transform(transform, [file] * 6), apply_transform(transform, [upright] * 6)) < 2
    if format != "TIFF":
        stored = apply_transform(Images(size=(150, 200), crop=None, exif_orientation=False), [file])[0]
        assert compute_mean_error(stored, decode_with_pillow(file)) < 0.1


def test_jpeg_with_padding_or_invalid_exif_is_accepted():
    file = encode_image(make_picture())
    tables = file.index(b"\xff\xdb")
    odd = [
        file + b"trailing bytes",
        file[:-2] + bytes(40) + file[-2:],
        file[:tables] + b"\xff\xff" + file[tables:],
        file[:tables] + b"\0\0\0" + file[tables:],
        encode_image(make_picture(), exif=b"Exif\0\0not a TIFF header"),
    ]
    transform = Images(size=64, crop="random")
    for actual in apply_transform(transform, odd, [5] * len(odd)):
        assert compute_mean_error(actual, apply_transform(transform, [file], [5])[0]) < 2


def test_pixels_depend_only_on_row_seed():
    files = [encode_image(make_picture(90 + 7 * n, 80, n)) for n in range(12)]
    seeds = np.random.default_rng(0).integers(0, 2**64, 12, dtype=np.uint64)
    transform = Images(size=24, crop="random", flip=True, threads=4)
    together = apply_transform(transform, files, seeds)
    alone = Images(size=24, crop="random", flip=True, threads=1)
    for file, seed, expected in zip(files, seeds, together):
        np.testing.assert_array_equal(apply_transform(alone, [file], [seed])[0], expected)
    assert (apply_transform(transform, files, seeds + np.uint64(1)) != together).any(axis=(1, 2, 3)).all()
    with ThreadPoolExecutor(3) as callers:
        for result in callers.map(lambda _: apply_transform(transform, files, seeds), range(9)):
            np.testing.assert_array_equal(result, together)


@pytest.mark.parametrize(("width", "height"), [(500, 375), (60, 400)])
def test_random_boxes_follow_torchvisions_distribution(width, height):
    rng, count = np.random.default_rng(0), 10_000

    def sample_reference_box():
        for _ in range(10):
            area, aspect = width * height * rng.uniform(0.08, 1), (4 / 3) ** rng.uniform(-1, 1)
            w, h = round((area * aspect) ** 0.5), round((area / aspect) ** 0.5)
            if w <= width and h <= height:
                return rng.integers(width - w + 1), rng.integers(height - h + 1), w, h
        w, h = min(width, round(height * 4 / 3)), min(height, round(width * 4 / 3))
        return (width - w) // 2, (height - h) // 2, w, h

    seeds = np.arange(count, dtype=np.uint64)
    actual = image_crops.sample_random_boxes(np.tile([width, height], (count, 1)), seeds, (0.08, 1), (3 / 4, 4 / 3))
    expected = np.array([sample_reference_box() for _ in range(count)])
    assert actual.min() >= 0
    assert (actual[:, :2] + actual[:, 2:] <= (width, height)).all()
    for a, b in zip(actual.T, expected.T):
        gap = np.cumsum(np.bincount(a, minlength=501) - np.bincount(b, minlength=501)) / count
        assert np.abs(gap).max() < 0.028  # Kolmogorov-Smirnov, p = 0.001
    flips = image_crops.sample_flips(seeds)
    assert abs(flips.mean() - 0.5) < 0.02
    assert np.abs(np.corrcoef(flips, actual.T)[0, 1:]).max() < 0.04


@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("JPEG", {}),
        ("JPEG", {"progressive": True}),
        ("JPEG", {"restart_marker_rows": 1}),
        ("PNG", {}),
        ("PNG", {"dpi": (72, 72)}),
        ("WEBP", {}),
    ],
)
def test_truncated_file_is_rejected_for_any_crop(format, options):
    good = encode_image(make_picture(), format, **options)
    for seed, fraction in enumerate(np.linspace(0, 0.97, 40)):
        with pytest.raises(BadData, match="row 701"):
            apply_transform(
                Images(size=16, crop="random"), [good, good[: int(len(good) * fraction)], good], [0, seed, 0]
            )


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
def test_truncated_jpeg_with_end_marker_is_rejected(options):
    good = encode_image(make_picture(), **options)
    with pytest.raises(BadData, match="row 700"):
        apply_transform(Images(), [good[: len(good) * 3 // 4] + b"\xff\xd9"])


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        (None, "null"),
        ("cat.jpg", "str, not bytes"),
        (b"<html>404</html>", "known format"),
        (encode_image(make_picture(), "EPS"), "known format"),
        (encode_image(make_picture().convert("F"), "TIFF"), "32-bit"),
    ],
    ids=["null", "text", "html", "eps", "floats"],
)
def test_error_names_row_path_and_cause(cell, cause):
    batch = {"data": [encode_image(make_picture()), cell], "path": ["a.jpg", "cats/b.jpg"]}
    with pytest.raises(BadData, match=rf"row 41 \('cats/b.jpg'\).*{cause}"):
        Images()(batch, seeds=np.zeros(2, np.uint64), rows=np.array([9, 41]))


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF", "BMP"])
def test_random_corruption_gives_pixels_or_bad_data(format):
    exif = Image.Exif()
    exif[0x0112] = 6
    good = np.frombuffer(
        encode_image(make_picture(40, 30), format, **({"exif": exif} if format == "JPEG" else {})), np.uint8
    )
    rng, rejected_count = np.random.default_rng(2), 0
    for seed in range(300):
        file = good.copy()
        file[rng.integers(0, rng.choice([60, len(file)]), 2)] = rng.integers(0, 256, 2)
        try:
            assert apply_transform(Images(size=8, crop="random", max_pixels=10**5), [file.tobytes()], [seed]).shape == (
                1,
                8,
                8,
                3,
            )
        except BadData:
            rejected_count += 1
    assert rejected_count > 0


def test_decompression_bombs_are_rejected_by_header():
    jpeg, png = bytearray(encode_image(make_picture())), bytearray(encode_image(make_picture(), "PNG"))
    struct.pack_into(">HH", jpeg, jpeg.index(b"\xff\xc0") + 5, 60_000, 60_000)
    struct.pack_into(">II", png, 16, 60_000, 60_000)
    struct.pack_into(">I", png, 29, zlib.crc32(png[12:29]))
    for bomb in (jpeg, png):
        with pytest.raises(BadData, match="60000 x 60000.*max_pixels is 80,000,000"):
            apply_transform(Images(), [bytes(bomb)])
    webp = encode_image(make_picture(), "WEBP")
    assert len(apply_transform(Images(max_pixels=30_000), [webp])) == 1
    with pytest.raises(BadData, match="max_pixels"):
        apply_transform(Images(max_pixels=29_999), [webp])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("size", size) for size in (0, 2.5, (1, 2, 3), 10**6, "224")],
        ("crop", "centre"),
        ("flip", 0.3),
        ("scale", (0.5, 0.1)),
        ("scale", 0.5),
        ("ratio", (0, 1)),
        ("center_fraction", 1.5),
        ("max_pixels", 0),
        ("threads", 0),
    ],
)
def test_invalid_options_raise_in_constructor(name, value):
    with pytest.raises(InvalidArgument, match=f"{name} must be"):
        Images(**{name: value})


def test_missing_column_error_lists_columns():
    with pytest.raises(InvalidArgument, match="'data'.*'jpg'"):
        Images()({"jpg": [b""]}, seeds=np.zeros(1, np.uint64), rows=np.arange(1))


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
def test_used_transform_survives_pickling_and_fork():
    transform, files = Images(size=32, crop="random", threads=3), [encode_image(make_picture(seed=n)) for n in range(8)]
    expected = apply_transform(transform, files)
    assert pickle.loads(pickle.dumps(transform)) == transform
    context = multiprocessing.get_context("fork")
    results = context.Queue()

    def run_child():
        results.put((apply_transform(transform, files), [thread.name for thread in threading.enumerate()]))

    process = context.Process(target=run_child, daemon=True)
    process.start()
    pixels, threads = results.get(timeout=60)
    process.join(60)
    np.testing.assert_array_equal(pixels, expected)
    assert any(name.startswith("mldpfs-images") for name in threads)


def test_codecs_are_optional_until_a_transform_is_made():
    script = """
import sys
from mldpfs.images.transform import Images
assert not {"cv2", "PIL", "simplejpeg"} & set(sys.modules)
sys.modules["cv2"] = None
Images()
"""
    stderr = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60).stderr
    assert "MissingDependency: Images needs the 'images' extra" in stderr
