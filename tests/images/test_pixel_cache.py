"""`Images(cache_decoded=True)`: the same pixels in every state of the cache, within its limit, evicted by a purge."""

import numpy as np
import pytest

import mldpfs
from mldpfs.cache.disk import DiskCache
from mldpfs.errors import BadData, InvalidArgument
from mldpfs.images.pixel_cache import CachedImage
from mldpfs.loaders.torch import MapDataset
from tests.images.test_transform import apply_transform, compute_mean_error, encode_image, make_picture

CACHED = mldpfs.Images(size=32, crop="random", flip=True, cache_decoded=True)
PIXEL_BYTES = 120 * 90 * 3


@pytest.fixture
def decoded_files(monkeypatch):
    """The files that have been decoded, in a list that a test may clear."""
    files, create_entry = [], CachedImage._create_entry

    def record_decode(cached_image):
        files.append(bytes(cached_image.image.data))
        return create_entry(cached_image)

    monkeypatch.setattr(CachedImage, "_create_entry", record_decode)
    return files


def publish_photos(name="photos", seeds=range(12)):
    files = [encode_image(make_picture(120, 90, seed), "PNG" if seed % 6 == 5 else "JPEG") for seed in seeds]
    return mldpfs.write({"id": list(seeds), "data": files}, name, key="id")


def read_epochs(ref, epoch_count=1, transform=CACHED, **options):
    stream = mldpfs.Stream(ref, 4, transform=transform, **options)
    return [np.concatenate([batch["data"] for batch in stream]) for _ in range(epoch_count)]


def list_pixel_entries():
    entries = (DiskCache().root / "entries").iterdir()
    return [path for path in entries if path.stat().st_size == PIXEL_BYTES + 20]


def test_pixels_are_identical_from_cold_warm_and_full_caches(decoded_files, tmp_path):
    ref = publish_photos()
    cold = read_epochs(ref, 2)
    assert len(decoded_files) == 12
    assert all((first != second).any() for first, second in zip(*cold))
    assert np.array_equal(read_epochs(ref, 2), cold)
    assert len(decoded_files) == 12
    for cache_size in (0, 200_000):
        assert np.array_equal(read_epochs(ref, 2, cache_dir=tmp_path / str(cache_size), cache_size=cache_size), cold)


def test_small_cache_keeps_a_fixed_fraction_within_its_limit(decoded_files):
    ref, cache_size = publish_photos(seeds=range(120)), 3_000_000
    read_epochs(ref, cache_size=cache_size)
    entries = set(list_pixel_entries())
    assert 30 < len(entries) < 90
    decoded_files.clear()
    read_epochs(ref, shuffle=True, cache_size=cache_size)
    assert len(decoded_files) == 120 - len(entries)
    assert set(list_pixel_entries()) == entries
    assert DiskCache().measure_usage()[1] <= cache_size


def test_corrupt_entry_is_decoded_again():
    ref = publish_photos()
    expected = read_epochs(ref)
    for path in list_pixel_entries():
        path.write_bytes(bytes(PIXEL_BYTES) + path.read_bytes()[PIXEL_BYTES:])
    assert np.array_equal(read_epochs(ref), expected)


def test_purge_evicts_only_its_source_of_a_mixture():
    first, second = publish_photos("first", range(8)), publish_photos("second", range(8, 12))
    read_epochs(mldpfs.Mix({first: 1, second: 1}, rows=64))
    assert len(list_pixel_entries()) == 12
    mldpfs.purge(first, reason="test")
    assert len(list_pixel_entries()) == 4


def test_erase_evicts_pixels():
    read_epochs(publish_photos(), where="id > 1")
    assert len(list_pixel_entries()) == 10
    mldpfs.erase("photos", keys=[3], reason="test")
    assert not list_pixel_entries()


def test_map_dataset_decodes_each_file_once(decoded_files):
    dataset = MapDataset(publish_photos(), transform=CACHED)
    assert [dataset[index % 12]["data"].shape for index in range(24)] == [(32, 32, 3)] * 24
    assert len(decoded_files) == 12


def test_reduced_entry_does_not_serve_a_larger_output(tmp_path):
    ref, large = publish_photos(), mldpfs.Images(size=80, cache_decoded=True)
    read_epochs(ref, transform=mldpfs.Images(size=8, cache_decoded=True))
    assert np.array_equal(read_epochs(ref, transform=large), read_epochs(ref, transform=large, cache_dir=tmp_path))


@pytest.mark.parametrize("crop", ["random", "center", None])
@pytest.mark.parametrize("size", [(20, 30), 224])
def test_pixels_are_close_to_those_without_the_option(crop, size):
    files = [encode_image(make_picture(1000 - 111 * seed, 700, seed)) for seed in range(8)]
    actual = apply_transform(mldpfs.Images(size=size, crop=crop, flip=True, cache_decoded=True), files)
    assert compute_mean_error(actual, apply_transform(mldpfs.Images(size=size, crop=crop, flip=True), files)) < 2


def test_truncated_file_is_rejected_in_every_epoch():
    ref = mldpfs.write({"data": [encode_image(make_picture())[:-200]]}, "photos")
    for _ in range(2):
        with pytest.raises(BadData, match="row 0"):
            read_epochs(ref)


def test_cache_cannot_be_combined_with_a_device():
    with pytest.raises(InvalidArgument, match="cache_decoded must be"):
        mldpfs.Images(cache_decoded=True, device="cuda")
