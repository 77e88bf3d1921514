"""Entries that a full cache rejects are shared in memory."""

import multiprocessing
import os
import signal

import numpy as np

from mldpfs.arrow.arrays import as_bytes
from mldpfs.cache.disk import DiskCache, derive_cache_key

KEY = derive_cache_key("entry")
CONTENT = as_bytes(np.random.default_rng(0).bytes(100_000))
fork = multiprocessing.get_context("fork")


def fetch_entry(cache):
    """Return the entry, and whether it had to be produced."""
    produced = []
    entry = cache.get_or_create(KEY, lambda: produced.append(True) or CONTENT, overflow=True)
    assert np.array_equal(entry, CONTENT)
    return entry, bool(produced)


def test_rejected_entry_is_shared_until_its_creator_releases_it(tmp_path):
    cache = DiskCache(tmp_path, size=1000)
    descriptor_count = len(os.listdir("/proc/self/fd"))
    entry, was_produced = fetch_entry(cache)
    assert was_produced

    child = fork.Process(target=lambda: os._exit(int(fetch_entry(DiskCache(tmp_path, size=1000))[1])))
    child.start()
    child.join()
    assert child.exitcode == 0
    assert cache.measure_usage() == (0, 0)

    del entry, child
    assert not list((cache.root / "overflow").iterdir())
    assert len(os.listdir("/proc/self/fd")) <= descriptor_count
    assert fetch_entry(cache)[1]


def test_link_of_a_killed_process_is_ignored_and_removed(tmp_path):
    def fetch_and_die():
        _entry = fetch_entry(DiskCache(tmp_path, size=1000))
        os.kill(os.getpid(), signal.SIGKILL)

    child = fork.Process(target=fetch_and_die)
    child.start()
    child.join()
    cache = DiskCache(tmp_path, size=1000)
    assert (cache.root / "overflow" / KEY).is_symlink()
    assert fetch_entry(cache)[1]
    assert not list((cache.root / "overflow").iterdir())


def test_descriptor_reused_during_a_lookup_does_not_give_another_entry(tmp_path, monkeypatch):
    cache, read_link = DiskCache(tmp_path, size=1000), os.readlink
    entries = [fetch_entry(cache)[0]]
    descriptor_path = read_link(cache.root / "overflow" / KEY)
    other_key, other_content = derive_cache_key("other"), as_bytes(bytes(len(CONTENT)))
    for _ in range(2):  # the second call verifies it
        entries.append(cache.get_or_create(other_key, lambda: other_content, overflow=True))
    other_descriptor_path = read_link(cache.root / "overflow" / other_key)

    # The state that a reader sees if the descriptor is closed and reused just after it has read its name.
    (cache.root / "overflow" / KEY).unlink()
    (cache.root / "overflow" / KEY).symlink_to(other_descriptor_path)
    monkeypatch.setattr(
        os, "readlink", lambda path: read_link(descriptor_path if path == other_descriptor_path else path)
    )
    assert fetch_entry(cache)[1]
