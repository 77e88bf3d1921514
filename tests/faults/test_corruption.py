"""A corrupt cache repairs itself. A corrupt store raises an error that names the object, never wrong bytes."""

import os
import random
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import mldpfs
from mldpfs.arrow.arrays import as_bytes
from mldpfs.cache.disk import DiskCache
from mldpfs.errors import Corrupt
from mldpfs.spec.objects import ObjectId, encode_object
from mldpfs.versions.settings import Settings
from mldpfs.vfs.tree import FileTree
from tests.faults.forging import walk_tree
from tests.faults.forms import sample_cases
from tests.faults.readers import publish_files, read_by_mount, read_by_stream, verify_epoch
from tests.faults.sample_store import BLOCK_BYTES, list_live_versions, publish_sample_store
from tests.support.needs import skip_unsupported
from tests.support.trees import read_tree, run_cli

FILE_COUNT, FILE_BYTES = 60, 20_000


def flip_random_bit(data, rng):
    offset = rng.randrange(len(data))
    return data[:offset] + bytes([data[offset] ^ 1 << rng.randrange(8)]) + data[offset + 1 :]


CORRUPTIONS = {
    "flip": flip_random_bit,
    "truncate": lambda data, rng: data[: rng.randrange(len(data))],
    "empty": lambda data, rng: b"",
    "delete": None,
}


def corrupt_file(path, corruption, seed):
    """Replace a file with a corrupt copy. A new inode keeps this process from reusing its verified mapping."""
    data = path.read_bytes()
    path.unlink()
    if CORRUPTIONS[corruption]:
        path.write_bytes(CORRUPTIONS[corruption](data, random.Random(f"{seed} {path.name}")))


def list_files(directory):
    return sorted(path for path in Path(directory).rglob("*") if path.is_file())


def read_by_export(ref, directory):
    try:
        return read_tree(Path(mldpfs.export(ref, directory / "out", progress=False)))
    finally:
        shutil.rmtree(directory / "out", ignore_errors=True)


def read_batches(ref, **options):
    return [{name: list(column) for name, column in batch.items()} for batch in mldpfs.Stream(ref, 2, True, **options)]


def make_readers(directory):
    """Return functions that together read every object of the sample store, and create every type of cache entry."""
    return [
        *(lambda ref=ref: mldpfs.open(ref).to_arrow() for ref in list_live_versions()),
        lambda: mldpfs.open("table").get(5),
        lambda: mldpfs.open("files").get("a/2"),
        lambda: mldpfs.open("table").classes("text"),
        lambda: read_batches("files"),
        lambda: read_batches("table", where="id % 2 = 1"),
        lambda: read_by_export("files", directory),
        lambda: walk_tree(FileTree(mldpfs.open("files").pinned)),
    ]


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_cache_recovers_from_corruption_of_every_file(corruption, tmp_path, monkeypatch):
    monkeypatch.setenv("MLDPFS_CACHE_LOCAL", "1")
    publish_sample_store(tmp_path)
    cache, reads = DiskCache(), make_readers(tmp_path)
    cache.clear()
    expected_results = [read() for read in reads]
    for seed in sample_cases(range(20), 1, corruption):
        entries = list_files(cache.directory)
        for path in entries:
            corrupt_file(path, corruption, seed)
        assert [read() for read in reads] == expected_results
        assert len(entries) > 15 and all(
            cache.get(path.name) is not None for path in list_files(cache.root / "entries")
        )


@pytest.mark.parametrize("in_place", [True, False])
def test_corrupt_store_object_is_named_in_the_error(in_place, isolation, tmp_path, monkeypatch):
    monkeypatch.setenv("MLDPFS_CACHE_LOCAL", str(int(not in_place)))
    publish_sample_store(tmp_path)
    mldpfs.gc()
    refs, reads = list_live_versions(), make_readers(tmp_path)
    expected_results, messages = [read() for read in reads], []
    cases = [(path, corruption) for path in list_files(isolation / "store/objects") for corruption in CORRUPTIONS]
    packs = [case for case in cases if case[0].stat().st_size == BLOCK_BYTES]  # of the large file
    assert packs
    for path, corruption in sample_cases(cases, 8, in_place) + sample_cases(packs, 2, in_place):
        intact = path.read_bytes()
        corrupt_file(path, corruption, 0)
        shutil.rmtree(isolation / "cache")
        for read, expected in zip(reads, expected_results):
            try:
                assert read() == expected
            except Corrupt as error:
                assert path.name in str(error)
                is_metadata = intact.startswith(b"\x28\xb5\x2f\xfd") and "needed for" not in str(error)
                assert is_metadata or re.search(r"needed for rows? \d", str(error))
                messages.append(str(error))
        assert path.name in "".join(map(describe_verify_result, refs))
        path.unlink(missing_ok=True)
        path.write_bytes(intact)
    assert any("rows" in message for message in messages)


def describe_verify_result(ref):
    try:
        return str(mldpfs.verify(ref, progress=False)["problems"])
    except Corrupt as error:  # of the manifest
        return str(error)


def test_import_restores_missing_and_truncated_objects(isolation, tmp_path):
    ref = publish_files(tmp_path, "files", 6, FILE_BYTES, "50kB")
    packs = [path for path in list_files(isolation / "store/objects") if path.stat().st_size % FILE_BYTES == 0]
    packs[0].unlink()
    corrupt_file(packs[1], "truncate", 0)
    mldpfs.import_data(tmp_path / "source", "again", block_size="50kB")
    assert describe_verify_result(ref) == "[]"


def test_compressed_and_uncompressed_objects_with_one_digest_are_distinct(monkeypatch):
    monkeypatch.setenv("MLDPFS_CACHE_LOCAL", "1")
    objects = Settings().open_reader()
    compressed, stored = encode_object(as_bytes(bytes(1000)), max_compression_ratio=0.5)
    uncompressed: ObjectId = encode_object(stored, max_compression_ratio=0)[0]
    objects.store.put(uncompressed.path, stored)
    assert uncompressed.digest == compressed.digest
    assert [objects.read(object_id).tobytes() for object_id in (compressed, uncompressed)] == [
        bytes(1000),
        stored.tobytes(),
    ]


@pytest.fixture(params=[read_by_stream, pytest.param(read_by_mount, marks=pytest.mark.fuse)])
def read_epoch(request, tmp_path, monkeypatch):
    """Return a function that reads all files through the cache, and calls `after_each_file` after each one."""
    monkeypatch.setenv("MLDPFS_CACHE_LOCAL", "1")
    ref = publish_files(tmp_path, "files", FILE_COUNT, FILE_BYTES, "45kB")

    def read_epoch(after_each_file=lambda: None, **settings):
        indices = []
        with request.param(ref, tmp_path, **settings) as files:
            for index in verify_epoch(files, FILE_BYTES):
                indices.append(index)
                after_each_file()
        assert sorted(indices) == list(range(FILE_COUNT))

    return read_epoch


def test_epoch_survives_cache_clearing_removal_and_corrupt_usage_file(read_epoch):
    cache, rng, cache_bytes = DiskCache(), random.Random(0), FILE_COUNT * FILE_BYTES // 4

    def corrupt_usage_file():
        cache.prepare()
        (cache.root / "tally").write_bytes(rng.randbytes(rng.randrange(20)))

    disruptions = [
        lambda: run_cli("cache", "clear"),
        lambda: shutil.rmtree(cache.directory, ignore_errors=True),
        corrupt_usage_file,
    ]
    read_epoch(lambda: rng.choice(disruptions)(), cache_size=cache_bytes)
    read_epoch(corrupt_usage_file, cache_size=cache_bytes)
    assert 0 < min(cache.measure_usage()[1] for _ in range(3)) <= cache_bytes


@pytest.fixture
def small_disk(tmp_path):
    if os.geteuid():
        skip_unsupported("only root can mount a small disk")
    (disk := tmp_path / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={FILE_COUNT * FILE_BYTES // 4}", "tmpfs", disk], check=True)
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_epoch_survives_a_full_or_read_only_cache_disk(read_epoch, small_disk, tmp_path):
    cache = DiskCache(small_disk)
    read_epoch(cache_dir=small_disk, cache_size="1GB")
    assert cache.measure_usage()[1] > FILE_COUNT * FILE_BYTES // 8 and not list_files(cache.root / "partial")
    (copy := tmp_path / "read-only").mkdir()
    subprocess.run(["mount", "--bind", "-o", "ro", small_disk, copy], check=True)
    try:
        read_epoch(cache_dir=copy, cache_size="1GB")
        assert all(DiskCache(copy).get(path.name) is not None for path in list_files(cache.root / "entries"))
    finally:
        subprocess.run(["umount", "--lazy", copy], check=True)
