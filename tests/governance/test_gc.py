"""Garbage collection, alone and concurrently with publishers."""

import json
import os
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import mldpfs
from mldpfs.errors import Conflict, Corrupt
from mldpfs.governance import gc
from mldpfs.store.factory import open_store
from mldpfs.versions.commit import claims
from mldpfs.versions.commit.publisher import Publisher
from tests.governance.traces import find_files_containing, iter_stored_files


def make_rows(seed, count=12):
    random_bytes = random.Random(seed).randbytes
    return [{"id": seed * 100 + index, "blob": b"seed-%d-" % seed + random_bytes(5000)} for index in range(count)]


def write_rows(seed, name="t", **options):
    return mldpfs.write(make_rows(seed), name, key="id", block_size=16384, **options)


def read_uncached(ref):
    return mldpfs.open(ref, cache_size=0, cache_dir=os.environ["MLDPFS_CACHE_DIR"] + "-off").to_arrow().to_pylist()


def test_only_unreferenced_objects_are_deleted(store):
    first, second, other = write_rows(1), write_rows(2, append=True), write_rows(3, "other")
    mldpfs.archive(second)
    mldpfs.purge(first)
    mldpfs.purge(other)
    open_store().put("objects/ab/notes.txt", b"not ours")
    before = dict(iter_stored_files())
    planned = mldpfs.gc(dry_run=True)
    assert dict(iter_stored_files()) == before
    assert mldpfs.gc() == planned
    after = dict(iter_stored_files())
    assert planned.objects == len(before) - len(after) > 0
    assert planned.bytes == sum(len(data) for path, data in before.items() if path not in after)
    assert not find_files_containing(b"seed-3-")
    assert "objects/ab/notes.txt" in after
    assert read_uncached(second) == make_rows(1) + make_rows(2)
    assert mldpfs.gc().objects == 0


def test_gc_waits_for_publish_that_reuses_garbage(monkeypatch):
    mldpfs.purge(write_rows(1))
    commit, uploaded, resume = Publisher.commit, threading.Event(), threading.Event()

    def commit_when_resumed(*arguments, **fields):
        uploaded.set()
        resume.wait(60)
        return commit(*arguments, **fields)

    monkeypatch.setattr(Publisher, "commit", commit_when_resumed)
    with ThreadPoolExecutor() as pool:
        publish = pool.submit(write_rows, 1, "again")
        uploaded.wait(60)
        before = dict(iter_stored_files())
        assert mldpfs.gc(wait=0).deferred_by[0].startswith("again by ")
        assert dict(iter_stored_files()) == before
        threading.Timer(0.2, resume.set).start()
        assert mldpfs.gc().deferred_by == ()
        assert read_uncached(publish.result()) == make_rows(1)


@pytest.mark.parametrize(
    "step", ["_list_objects", "ReachableSet", "wait_for_claims", "_add_published_since", "_delete_objects"]
)
@pytest.mark.parametrize("after", [False, True])
def test_a_publish_between_any_two_steps_of_gc_survives(monkeypatch, step, after):
    mldpfs.purge(write_rows(1))
    original, published = getattr(gc, step), []

    def run_step_with_publish(*arguments):
        result = original(*arguments) if after else None
        published.append(write_rows(1, "again"))
        return result if after else original(*arguments)

    monkeypatch.setattr(gc, step, run_step_with_publish)
    mldpfs.gc()
    assert read_uncached(*published) == make_rows(1)


def test_a_version_purged_during_the_run_counts_as_live(monkeypatch):
    mldpfs.purge(write_rows(1))
    original_contains = gc.ReachableSet.__contains__

    def publish_and_purge(self, name):
        monkeypatch.setattr(gc.ReachableSet, "__contains__", original_contains)
        mldpfs.purge(write_rows(1, "brief"))
        return original_contains(self, name)

    monkeypatch.setattr(gc.ReachableSet, "__contains__", publish_and_purge)
    assert mldpfs.gc().objects == 0
    assert mldpfs.gc().objects > 0


def test_gc_removes_files_of_killed_publisher(isolation):
    write_rows(1)
    script = (
        "import mldpfs, os; from mldpfs.versions.commit.publisher import Publisher\n"
        "Publisher.commit = lambda *a, **k: os.kill(os.getpid(), 9)\n"
        "mldpfs.write({'a': ['abandoned']}, 'killed')"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == -9
    temporary_file = isolation / "store/tmp" / ("0" * 32)
    temporary_file.write_text("abandoned")
    os.utime(temporary_file, (0, 0))
    assert len(find_files_containing(b"abandoned")) > 1
    assert mldpfs.gc(wait=0).deferred_by == ()
    assert not find_files_containing(b"abandoned")
    assert not claims.read_claims(open_store())
    assert mldpfs.write({"a": [1]}, "killed").version == (1, 0, 0)


def test_publisher_with_revoked_claim_cannot_commit(monkeypatch):
    commit = Publisher.commit

    def commit_after_gc(*arguments, **fields):
        monkeypatch.setattr(claims, "CLAIM_TIMEOUT_SECONDS", 0)
        assert mldpfs.gc().objects > 0
        return commit(*arguments, **fields)

    monkeypatch.setattr(Publisher, "commit", commit_after_gc)
    with pytest.raises(Conflict, match="as abandoned"):
        write_rows(1)


def test_a_long_publish_renews_its_claim(monkeypatch):
    monkeypatch.setattr(claims, "RENEW_SECONDS", 0.01)
    store = open_store()
    with claims.acquire_claim(store, "t", False) as (claim_id, _):
        initial_time, deadline = claims.read_claims(store)[claim_id]["time"], time.monotonic() + 30
        while claims.read_claims(store)[claim_id]["time"] == initial_time:
            assert time.monotonic() < deadline
    assert not claims.read_claims(store)


def test_nothing_is_deleted_while_a_live_version_is_unreadable(isolation):
    write_rows(1)
    mldpfs.purge(write_rows(2, "other"))
    entry = json.loads((isolation / "store/logs/t/0000000001").read_text().splitlines()[0])["entries"][0]
    [manifest] = isolation.glob(f"store/objects/*/{entry['manifest'][:64]}")
    manifest.unlink()
    with pytest.raises(Corrupt, match="nothing is deleted while t@1.0.0 is corrupt"):
        mldpfs.gc(cache_dir=isolation / "empty")
    assert find_files_containing(b"seed-1-")


def test_concurrent_publishes_purges_and_gc_runs(store):
    def publish_and_purge_repeatedly(name):
        for iteration in range(4):
            ref = write_rows(iteration % 2, name)
            assert read_uncached(ref) == make_rows(iteration % 2)
            if iteration < 3:
                mldpfs.purge(ref)
        return ref

    def collect_until_done():
        while not all(future.done() for future in publishers):
            mldpfs.gc(wait=1)
            time.sleep(0.01)

    write_rows(9)
    with ThreadPoolExecutor(4) as pool:
        publishers = [pool.submit(publish_and_purge_repeatedly, name) for name in "ab"]
        for collector in [pool.submit(collect_until_done) for _ in range(2)]:
            collector.result()
    mldpfs.gc()
    assert [read_uncached(future.result()) for future in publishers] == [make_rows(1)] * 2
    assert not find_files_containing(b"seed-0-")
