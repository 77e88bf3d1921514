import multiprocessing
import os
import shutil
import signal
import stat
import time

import numpy as np
import pytest

from mldpfs.arrow.arrays import as_bytes
from mldpfs.cache import quota
from mldpfs.cache.disk import DiskCache, derive_cache_key
from mldpfs.runtime.file_locks import open_lock_file, try_lock

SIZE = 100_000
spawn = multiprocessing.get_context("spawn")


def make_content(seed):
    return as_bytes(np.random.default_rng(seed).bytes(SIZE))


def fetch_entry(cache, seed):
    entry = cache.get_or_create(derive_cache_key(seed), lambda: make_content(seed))
    assert np.array_equal(entry, make_content(seed))
    return entry


def test_cache_is_private_bounded_and_evicts_least_recently_used(tmp_path):
    cache = DiskCache(tmp_path / "cache", 5.5 * SIZE)
    for seed in range(1, 30):
        fetch_entry(cache, 0)
        fetch_entry(cache, seed)
        assert cache.measure_usage()[1] <= cache.max_bytes
    assert [seed for seed in range(30) if derive_cache_key(seed) in cache] == [0, 26, 27, 28, 29]
    assert stat.S_IMODE(cache.directory.stat().st_mode) == 0o700


def test_mapped_entries_stay_counted_and_the_rest_is_read_uncached(tmp_path):
    cache = DiskCache(tmp_path, 3.5 * SIZE)
    descriptors = len(os.listdir("/dev/fd"))
    views = [fetch_entry(cache, seed).data[5:] for seed in range(10)]
    assert len(os.listdir("/dev/fd")) == descriptors
    cache.clear()
    assert [seed for seed in range(10) if derive_cache_key(seed) in cache] == [0, 1, 2]
    del views
    cache.clear()
    assert cache.measure_usage() == (0, 0)


def test_fully_pinned_cache_is_not_scanned_on_every_read(tmp_path, monkeypatch):
    monkeypatch.setattr(quota, "_RESCAN_DELAY_FACTOR", 10**9)
    cache, scans = DiskCache(tmp_path, 3.5 * SIZE), []
    mapped_entries = [fetch_entry(cache, seed) for seed in range(4)]
    monkeypatch.setattr(quota.DiskQuota, "_scan_files", scans.append)
    mapped_entries += [fetch_entry(cache, seed) for seed in range(4, 8)]
    assert not scans


def test_replacing_and_discarding_missing_entries_does_not_scan_the_cache(tmp_path, monkeypatch):
    cache, scans = DiskCache(tmp_path), []
    fetch_entry(cache, 0)
    monkeypatch.setattr(quota.DiskQuota, "_scan_files", scans.append)
    cache.discard(derive_cache_key(1))
    cache.replace(derive_cache_key(2), make_content(2))
    fetch_entry(cache, 3)
    assert not scans


def test_caches_of_one_directory_share_an_eviction_scan(tmp_path, monkeypatch):
    caches = [DiskCache(tmp_path, 20.5 * SIZE) for _ in range(10)]
    for seed in range(21):
        fetch_entry(caches[0], seed)
    scans = []
    monkeypatch.setattr(quota.DiskQuota, "_scan_files", scans.append)
    for seed, cache in enumerate(caches, start=21):
        fetch_entry(cache, seed)
        assert derive_cache_key(seed) in cache
    assert not scans


def test_clear_leaves_other_files(tmp_path):
    cache = DiskCache(tmp_path)
    fetch_entry(cache, 0)
    others = [tmp_path / derive_cache_key(1), cache.root / "entries/notes.txt"]
    for path in others:
        path.write_text("mine")
    cache.clear()
    assert all(path.exists() for path in others)


@pytest.mark.parametrize("corrupt_bytes", [lambda old: b"", lambda old: old[:-1], lambda old: b"x" + old[1:], None])
def test_corrupt_files_are_replaced(tmp_path, corrupt_bytes):
    cache = DiskCache(tmp_path / "cache", 3.5 * SIZE)
    fetch_entry(cache, 0)
    if corrupt_bytes is None:
        shutil.rmtree(cache.directory)
    for path in (path for path in cache.root.rglob("*") if path.is_file()):
        path.write_bytes(corrupt_bytes(path.read_bytes()))
    for seed in [0, 1, 2, 3, 4, 0]:
        fetch_entry(cache, seed)
    assert cache.measure_usage()[0] == 3


def test_unusable_directory_logs_one_warning(tmp_path, caplog):
    (tmp_path / "file").touch()
    cache = DiskCache(tmp_path / "file")
    fetch_entry(cache, 0)
    fetch_entry(cache, 1)
    assert ["MLDPFS_CACHE_DIR" in record.getMessage() for record in caplog.records] == [True]


def test_held_usage_lock_causes_only_one_wait(tmp_path, monkeypatch):
    cache, waits = DiskCache(tmp_path, "1GB"), []
    fetch_entry(cache, 0)
    monkeypatch.setattr(quota, "iter_attempts", lambda seconds: waits.append(seconds) or ())
    with open_lock_file(cache.root / "tally") as descriptor:
        assert try_lock(descriptor)
        for seed in range(1, 5):
            fetch_entry(cache, seed)
    assert len([seconds for seconds in waits if seconds]) == 1
    fetch_entry(cache, 1)
    assert derive_cache_key(1) in cache


def fetch_slowly(cache, started, seconds):
    def produce():
        started.release()
        time.sleep(seconds)
        return make_content(0)

    cache.get_or_create(derive_cache_key(0), produce)


def test_one_process_downloads_and_the_others_wait(tmp_path):
    cache, started = DiskCache(tmp_path), spawn.Semaphore(0)
    other = spawn.Process(target=fetch_slowly, args=(cache, started, 0.3))
    other.start()
    started.acquire()
    assert np.array_equal(cache.get_or_create(derive_cache_key(0), pytest.fail), make_content(0))
    other.join()


def test_killed_download_leaves_no_lock_or_partial_file(tmp_path):
    cache, started = DiskCache(tmp_path), spawn.Semaphore(0)
    other = spawn.Process(target=fetch_slowly, args=(cache, started, 600))
    other.start()
    started.acquire()
    os.kill(other.pid, signal.SIGKILL)
    other.join()
    fetch_entry(cache, 1)
    assert not list((cache.root / "partial").iterdir())
    fetch_entry(cache, 0)
    assert derive_cache_key(0) in cache
