"""A mount of a store that is slow, down or far larger than the cache."""

import errno
import json
import mmap
import os
import random
import resource
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import mldpfs
from benchmarks.suites.mount.data import write_many
from benchmarks.suites.mount.readers import stat_all
from mldpfs.api.mount import mounts
from mldpfs.fuse.daemon import MAX_LOG_BYTES
from mldpfs.spec.packs import CHUNK_BYTES
from tests.support.waiting import wait_until
from tests.vfs.model import read_directory_snapshot, write_files

OBJECTS = "/objects/"
TINY_CACHE = "100kB"  # smaller than any pack, which disables readahead


@pytest.fixture
def publish_files(tmp_path, s3_store, proxy, publish):
    def publish_files(count, size, block_size="1MB"):
        names = write_files(tmp_path / "source", count, size)
        ref = publish(tmp_path / "source", f"{s3_store}/data", block_size=block_size)
        proxy.clear_requests()
        return ref, {name: (tmp_path / "source" / name).read_bytes() for name in names}

    return publish_files


def test_second_mount_needs_no_store(tmp_path, proxy, publish_files):
    ref, _ = publish_files(200, 20_000)
    with mldpfs.mount(ref, tmp_path / "mount") as mount_point:
        assert read_directory_snapshot(mount_point) == read_directory_snapshot(tmp_path / "source")
    assert 200 * 20_000 < proxy.count_downloaded_bytes(OBJECTS) < 1.05 * 200 * 20_000
    assert len(proxy.list_requests("GET", OBJECTS)) < 20
    proxy.start_outage()
    with mldpfs.mount(ref, tmp_path / "mount") as mount_point:
        assert read_directory_snapshot(mount_point) == read_directory_snapshot(tmp_path / "source")
        (status,) = mounts(mount_point)
        assert (status["misses"], status["store_bytes"]) == (0, 0)


@pytest.mark.parametrize("where", [None, "path LIKE '%00.bin'"])
def test_prefetch_fills_the_cache(proxy, publish_files, mount, where):
    ref, files = publish_files(300, 20_000)
    mount_point = mount(ref, prefetch=True, where=where)
    wait_until(lambda: mounts(mount_point)[0]["prefetch"] == "done")
    files = {name: data for name, data in files.items() if not where or name.endswith("00.bin")}
    assert proxy.count_downloaded_bytes(OBJECTS) < 20_000 * len(files) + 100_000
    proxy.start_outage()
    assert {f"class0/{path.name}": path.read_bytes() for path in mount_point.glob("*/*")} == files


def test_prefetched_table_is_readable_during_outage(s3_store, proxy, mount, tmp_path):
    rows = {"blob": [os.urandom(1000) for _ in range(3000)]}
    mount_point = mount(
        mldpfs.write(rows, f"{s3_store}/data", block_size="500kB", cache_dir=tmp_path / "c"), prefetch=True
    )
    wait_until(lambda: mounts(mount_point)[0]["prefetch"] == "done")
    proxy.start_outage()
    assert all(any(blob in path.read_bytes() for path in mount_point.iterdir()) for blob in rows["blob"][::300])


def test_read_retries_then_fails_with_eio_then_recovers(proxy, publish_files, mount, monkeypatch):
    ref, files = publish_files(4, 600_000)
    monkeypatch.setenv("MLDPFS_RETRY_SECONDS", "3")
    mount_point = mount(ref, cache_size=TINY_CACHE)
    first, second, *_ = files
    proxy.start_outage()
    threading.Timer(0.3, proxy.stop_outage).start()
    assert (mount_point / first).read_bytes() == files[first]

    proxy.start_outage()
    with (mount_point / second).open("rb", buffering=0) as file:
        with pytest.raises(OSError, match="Input/output") as failure:
            file.read(10)
        assert failure.value.errno == errno.EIO
        proxy.stop_outage()
        time.sleep(0.3)
        assert file.readall() == files[second]
    (status,) = mounts(mount_point)
    assert status["errors"] == 1, "the kernel's own retry must not wait for the retry timeout again"
    assert "did not answer" in status["last_error"]
    assert "did not answer" in Path(status["log"]).read_text()


@pytest.mark.parametrize("cache_size", ["1GB", "2MB"])
def test_outage_in_large_file_gives_eio_or_sigbus_then_recovers(
    tmp_path, proxy, publish_files, mount, monkeypatch, cache_size
):
    ref, files = publish_files(2, 6_000_000, "500kB")
    monkeypatch.setenv("MLDPFS_RETRY_SECONDS", "0.3")
    mount_point = mount(ref, cache_size=cache_size)
    read, mapped = files
    with (mount_point / read).open("rb", buffering=0) as file:
        actual = file.read(1000)
        proxy.start_outage()
        with pytest.raises(OSError, match="Input/output"):
            while chunk := file.read(1 << 20):
                actual += chunk
        code = "import mmap, sys; file = open(sys.argv[1]); mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)[-1]"
        assert subprocess.call([sys.executable, "-c", code, mount_point / mapped], cwd=tmp_path) == -signal.SIGBUS
        proxy.stop_outage()
        time.sleep(0.3)
        assert actual + file.readall() == files[read]
    assert (mount_point / mapped).read_bytes() == files[mapped]


def test_corrupt_pack_gives_eio_and_bounded_log(tmp_path, isolation, publish, mount):
    (name,) = write_files(tmp_path / "source", 1, 10_000)
    mount_point = mount(publish(tmp_path / "source"))
    (pack,) = (path for path in (isolation / "store/objects").glob("*/*") if path.stat().st_size == 10_000)
    pack.chmod(0o644)
    pack.write_bytes(bytes(10_000))
    log = Path(mounts(mount_point)[0]["log"])
    with log.open("a") as file:
        file.write("x" * (MAX_LOG_BYTES - 1000))
    for _ in range(20):
        with pytest.raises(OSError, match="Input/output"):
            (mount_point / name).read_bytes()
    assert [path.stat().st_size <= MAX_LOG_BYTES for path in log.parent.glob("*.log*")] == [True, True]
    assert "corrupt in the store" in log.read_text()


@pytest.mark.parametrize("cache_size", ["1GB", "3MB"])
def test_concurrent_reads_succeed_despite_store_faults(isolation, proxy, publish_files, mount, cache_size):
    ref, files = publish_files(60, 300_000)
    mount_point = mount(ref, cache_size=cache_size)
    rng = random.Random(0)
    faults = [
        inject(path=OBJECTS, when=lambda _: rng.random() < 0.15)
        for inject in (proxy.inject_reset, proxy.inject_truncation, proxy.inject_error)
    ]
    with ThreadPoolExecutor(24) as pool:
        assert all(
            pool.map(lambda name: (mount_point / name).read_bytes() == files[name], rng.sample([*files] * 2, 120))
        )
    assert sum(fault.hits for fault in faults)
    cached_files = filter(Path.is_file, (isolation / "cache").rglob("*"))  # an overflow entry is a link to memory
    used = sum(path.lstat().st_size for path in cached_files)
    assert used <= (3_000_000 if cache_size == "3MB" else 19_000_000)


def test_slow_downloads_do_not_block_a_cached_read(tmp_path, proxy, publish_files, mount):
    ref, files = publish_files(900, 20_000)
    cached, *others = files
    with mldpfs.mount(ref, tmp_path / "warming", cache_size="1500kB") as mount_point:
        (mount_point / cached).read_bytes()
    mount_point = mount(ref, cache_size="1500kB")
    (mount_point / others.pop()).read_bytes()
    stall = proxy.inject_delay(60, path=OBJECTS)
    with ThreadPoolExecutor(61) as pool:
        try:
            slow = [pool.submit((mount_point / name).read_bytes) for name in others[:60]]
            wait_until(lambda: stall.hits >= 40)
            assert pool.submit((mount_point / cached).read_bytes).result(10) == files[cached]
            assert len(pool.submit(os.listdir, mount_point / "class0").result(10)) == 900
            assert not any(read.done() for read in slow)
        finally:
            proxy.clear_faults()
    assert [read.result() for read in slow] == [files[name] for name in others[:60]]


def test_signals_in_the_reader_are_not_errors(proxy, publish_files, mount):
    ref, files = publish_files(5, 200_000)
    mount_point = mount(ref, cache_size=TINY_CACHE)
    proxy.inject_delay(0.05, path=OBJECTS)
    code = (
        "import pathlib, signal, sys; seen = []; signal.signal(signal.SIGALRM, lambda *_: seen.append(1));"
        "signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002);"
        "data = b''.join(path.read_bytes() for path in sorted(pathlib.Path(sys.argv[1]).glob('*/*')));"
        "signal.setitimer(signal.ITIMER_REAL, 0); assert seen; sys.stdout.buffer.write(data)"
    )
    assert subprocess.check_output([sys.executable, "-c", code, mount_point]) == b"".join(files.values())


def test_sigterm_unmounts_during_outage(proxy, publish_files, mount):
    ref, files = publish_files(1, 1000)
    mount_point = mount(ref)
    stall = proxy.inject_delay(60)
    with ThreadPoolExecutor(1) as pool:
        read = pool.submit((mount_point / next(iter(files))).read_bytes)
        wait_until(lambda: stall.hits)
        os.kill(mounts(mount_point)[0]["pid"], signal.SIGTERM)
        assert isinstance(read.exception(10), OSError)
    assert os.listdir(mount_point) == []


def test_expired_credentials_renew(tmp_path, proxy, publish_files, mount, monkeypatch):
    ref, files = publish_files(5, 200_000)
    keys = {"AccessKeyId": os.environ["AWS_ACCESS_KEY_ID"], "SecretAccessKey": os.environ["AWS_SECRET_ACCESS_KEY"]}
    (tmp_path / "keys").write_text(json.dumps({"Version": 1, **keys}))
    (tmp_path / "config").write_text(
        f"[default]\ncredential_process = sh -c 'echo >> {tmp_path}/asked; cat {tmp_path}/keys'"
    )
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    mount_point = mount(ref, cache_size=TINY_CACHE)
    first, second, *_ = files
    assert (mount_point / first).read_bytes() == files[first]
    # The old keys count as expired until the daemon has asked for keys anew, twice: a first client may just be late.
    asked = (tmp_path / "asked").stat().st_size
    expiry = proxy.inject_error(403, when=lambda _: (tmp_path / "asked").stat().st_size < asked + 2)
    assert (mount_point / second).read_bytes() == files[second]
    assert expiry.hits


@pytest.mark.parametrize(
    ("count", "size", "read_bytes", "advice"),
    [
        (1500, 8000, 8000, os.POSIX_FADV_NORMAL),
        (1, 48_000_000, 500_000, os.POSIX_FADV_NORMAL),
        (1, 48_000_000, 2_000_000, os.POSIX_FADV_RANDOM),
    ],
)
def test_random_reads_do_not_multiply_the_traffic(proxy, publish_files, mount, count, size, read_bytes, advice):
    ref, files = publish_files(count, size, "8MiB" if count == 1 else "500kB")
    mount_point = mount(ref, cache_size=count * size // 10)
    locations = [(name, offset) for name in files for offset in range(0, size, read_bytes)]
    sampled_locations = random.Random(0).sample(locations, len(locations) // 6)
    for name, offset in sampled_locations:
        with (mount_point / name).open("rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, advice)
            assert os.pread(file.fileno(), read_bytes, offset) == files[name][offset : offset + read_bytes]
    assert proxy.count_downloaded_bytes(OBJECTS) <= 1.5 * read_bytes * len(sampled_locations)


@pytest.mark.parametrize("cache_size", ["1GB", "30MB"])
def test_several_readers_of_one_mapped_file_fetch_in_bulk(proxy, publish_files, mount, cache_size):
    ref, files = publish_files(1, 96 << 20, "8MiB")
    ((name, data),) = files.items()
    path = mount(ref, cache_size=cache_size) / name
    code = (
        "import mmap, sys; file = open(sys.argv[1], 'rb'); mapped = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ);"
        "sys.stdout.buffer.write(mapped[int(sys.argv[2]) << 25 : int(sys.argv[2]) + 1 << 25 : mmap.PAGESIZE])"
    )
    readers = [subprocess.Popen([sys.executable, "-c", code, path, str(n)], stdout=subprocess.PIPE) for n in range(3)]
    assert b"".join(reader.communicate()[0] for reader in readers) == data[:: mmap.PAGESIZE]
    # The first reader counts as one of the whole file. A small cache has lost the others' thirds when it fetches ahead.
    assert proxy.count_downloaded_bytes(OBJECTS) < (1.01 if cache_size == "1GB" else 2.25) * len(data)
    assert len(proxy.list_requests("GET", OBJECTS)) < (20 if cache_size == "1GB" else len(data) // CHUNK_BYTES // 4)


def test_open_files_use_no_daemon_resources(tmp_path, publish, mount):
    count = min(3000, resource.getrlimit(resource.RLIMIT_NOFILE)[0] - 200)
    names = write_files(tmp_path / "source", count, 100)
    mount_point = mount(publish(tmp_path / "source"))
    (mount_point / names[0]).read_bytes()
    daemon = psutil.Process(mounts(mount_point)[0]["pid"])
    descriptors, memory = daemon.num_fds(), daemon.memory_info().rss
    opened = [os.open(mount_point / name, os.O_RDONLY) for name in names]
    try:
        assert all(len(os.read(descriptor, 200)) == 100 for descriptor in opened)
        assert daemon.num_fds() <= descriptors + 2
        assert daemon.memory_info().rss - memory < 2_000_000
    finally:
        for descriptor in opened:
            os.close(descriptor)


def test_daemon_memory_per_listed_file_is_bounded(mount):
    count = 100_000
    write_many("many", count)
    mount_point = mount("many")
    daemon = psutil.Process(mounts(mount_point)[0]["pid"])
    before = daemon.memory_info()
    assert stat_all(mount_point)["files"] == count
    assert len(os.listdir(mount_point / "flat")) == count // 5
    after = daemon.memory_info()
    assert (after.rss - after.shared) - (before.rss - before.shared) < 150 * count
