"""The requests of a file tree when the cache is full or the store is down."""

import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import mldpfs
from mldpfs.errors import StoreUnavailable
from mldpfs.vfs.files import pack_cache as packs
from tests.support.waiting import wait_until
from tests.vfs.model import open_tree, read_tree_file, write_files

OBJECTS = "/objects/"
COUNT, SIZE = 200, 20_000


@pytest.fixture
def publish(tmp_path, s3_store, proxy):
    def publish(name, size=SIZE):
        names = write_files(tmp_path / name, COUNT, size)
        ref = mldpfs.import_data(tmp_path / name, f"{s3_store}/{name}", block_size="200kB", cache_dir=tmp_path / "c")
        return ref, random.Random(0).sample(names, COUNT)

    return publish


def test_tree_fetches_ranges_while_another_pins_the_cache(tmp_path, proxy, publish, monkeypatch):
    monkeypatch.setattr(packs, "_MAX_HEAP_BYTES", 400_000)
    (train, _), (val, names) = publish("train", SIZE + 1), publish("val")
    pinning_tree, tree = (open_tree(ref, cache_size="4500kB") for ref in (train, val))
    pinning_tree.prefetch()
    proxy.clear_requests()
    assert all(read_tree_file(tree, name) == (tmp_path / "val" / name).read_bytes() for name in names)
    assert proxy.count_downloaded_bytes(OBJECTS) < 2.5 * COUNT * SIZE  # a pack for each read would be ten times

    pinning_tree.release()
    tree.release()
    tree.prefetch()
    proxy.clear_requests()
    assert all(read_tree_file(tree, name) for name in names)
    assert not proxy.list_requests("GET", OBJECTS)


def test_queued_reads_share_one_retry_timeout(proxy, publish, monkeypatch):
    ref, names = publish("data")
    monkeypatch.setenv("MLDPFS_RETRY_SECONDS", "1")
    monkeypatch.setattr(packs, "_MAX_FOREGROUND_DOWNLOADS", 1)
    monkeypatch.setattr(packs.PackCache, "record_random_miss", lambda _: None)
    tree = open_tree(ref)
    read_tree_file(tree, names[0])
    proxy.clear_requests()
    proxy.inject_error(path=OBJECTS)
    with ThreadPoolExecutor(12) as pool:
        failures = [read.exception() for read in [pool.submit(read_tree_file, tree, name) for name in names[1:13]]]
    assert sum(isinstance(failure, StoreUnavailable) for failure in failures) > 8
    assert len({request.path for request in proxy.list_requests("GET", OBJECTS)}) <= 2
    proxy.clear_faults()
    assert all(read_tree_file(tree, name) for name in names[1:13])


def test_exit_during_readahead_prints_nothing(proxy, publish):
    ref, names = publish("data")
    proxy.inject_delay(0.1, path=OBJECTS)
    code = """if True:
        import atexit, sys, time, fsspec
        atexit.register(time.sleep, 0.3)
        fs = fsspec.filesystem("mldpfs", store=sys.argv[1])
        print(sum(len(fs.cat_file(f"data/{name}")) for name in sys.argv[2:]))
    """
    process = subprocess.run([sys.executable, "-c", code, ref.store, *names[:4]], capture_output=True, text=True)
    assert (process.stdout, process.stderr) == (f"{4 * SIZE}\n", "")


def test_sparse_selection_prefetches_only_its_files(proxy, publish):
    ref, names = publish("data", 40_000)
    tree, selected_names = open_tree(ref, "path LIKE '%0.bin'"), [name for name in names if name.endswith("0.bin")]
    proxy.clear_requests()
    assert all(read_tree_file(tree, name) for name in selected_names[:10])
    wait_until(lambda: proxy.count_downloaded_bytes(OBJECTS) >= len(selected_names) * 40_000)
    assert all(read_tree_file(tree, name) for name in selected_names)
    assert proxy.count_downloaded_bytes(OBJECTS) < 1.2 * len(selected_names) * 40_000


def test_cached_ranges_pin_no_disk_cache_entry(publish):
    ref, names = publish("data")
    tree = open_tree(ref, cache_size="500kB")
    assert all(read_tree_file(tree, name) for name in names[:40])
    cache = tree.view.table.objects.cache
    cache.clear()
    assert cache.measure_usage()[1] < 100_000
