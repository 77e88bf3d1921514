"""Mounts of S3: listing, epochs over small files, one large file, traffic, and millions of files.

mldpfs runs each workload in full. A peer would take minutes, so it reads a subset of the directories, with a time
limit. Each epoch follows a listing, as in training; the listing is timed in a separate case.
"""

from __future__ import annotations

import itertools
import os
import random
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import psutil

from benchmarks.bench import Bench, read_into_page_cache, touch_memory
from benchmarks.cases import MLDPFS_SIDE, Case, Metric, Side
from benchmarks.files import ensure_files
from benchmarks.suites.mount.data import ensure_many_files, ensure_uploaded
from benchmarks.suites.mount.mounters import MLDPFS_MOUNTER, MOUNTERS, Mounter, get_mount_status
from benchmarks.suites.mount.readers import compute_checksum

READERS_MODULE = f"{__name__}.readers"
LOCAL_DISK = "local disk"
SHAPES = {"8k": (50_000, 8_000), "110k": (10_000, 110_000), "1g": (1, 1 << 30)}
PEER_DIRECTORY_COUNT = 4
PEER_SECONDS = 2.0
MAX_SECONDS = 600.0
STEADY_SECONDS = 1.0
LARGE_FILE_PATH = "folder/large.bin"

Measurements = dict[str, float]


def _ensure_source(bench: Bench, shape: str) -> tuple[Path, int]:
    """Return the local directory of the files of `shape`, and the size of each file."""
    file_count, size_bytes = SHAPES[shape]
    if bench.quick:
        file_count, size_bytes = max(file_count // 20, 1), min(size_bytes, 64 << 20)
    if file_count > 1:
        return ensure_files(bench, file_count, size_bytes), size_bytes

    def write(root: Path) -> None:
        (root / "folder").mkdir()
        rng = random.Random(0)
        with (root / LARGE_FILE_PATH).open("wb") as file:
            file.writelines(rng.randbytes(1 << 20) for _ in range(size_bytes >> 20))

    return bench.ensure_data(f"files-1x{size_bytes}", write), size_bytes


def _prepare_bucket(bench: Bench, mounter: Mounter, shape: str) -> tuple[Path, int, str]:
    """Upload the files of `shape` for `mounter`. Return the source directory, the file size and the dataset name."""
    source, size_bytes = _ensure_source(bench, shape)
    name = ensure_uploaded(bench, source, for_peers=mounter.name != MLDPFS_SIDE)
    return source, size_bytes, name


def _verify_contents(source: Path, mounted: Path, names: list[str], size_bytes: int) -> None:
    """Raise if the first `size_bytes` of a mounted file differ from its source."""
    if any(
        compute_checksum(source / name, size_bytes) != compute_checksum(mounted / name, size_bytes) for name in names
    ):
        raise RuntimeError(f"file contents in {mounted} differ from {source}")


def _measure_listing(bench: Bench, mounter: Mounter, shape: str, delayed: bool) -> Measurements:
    """Measure the files per second of mounting, listing and calling stat."""
    _, size_bytes, name = _prepare_bucket(bench, mounter, shape)
    bench.call(f"{READERS_MODULE}:stat_all", env={}, root=".", seconds=0)  # starts the fork server
    s3, timeout = bench.get_s3(delayed=delayed), MAX_SECONDS if mounter.name == MLDPFS_SIDE else 3 * PEER_SECONDS
    with bench.create_scratch_directory() as scratch:
        start = time.perf_counter()
        with mounter.mounted(s3, name, scratch) as root:
            mount_seconds = time.perf_counter() - start
            walk = bench.call(f"{READERS_MODULE}:stat_all", env={}, root=root, seconds=timeout)
    if walk["bytes"] != walk["files"] * size_bytes:
        raise RuntimeError(f"expected {walk['files'] * size_bytes} bytes in the listing, got {walk['bytes']}")
    return {"files": walk["files"] / (mount_seconds + walk["seconds"])}


class EpochReader:
    """Reads files in a new random order in each epoch. Files that an epoch did not reach are omitted afterwards."""

    def __init__(self, bench: Bench, scratch: Path, source: Path, size_bytes: int, readers: int, is_peer: bool) -> None:
        self._bench, self._listing, self._size_bytes, self._readers = bench, scratch / "names", size_bytes, readers
        self._seconds = PEER_SECONDS if is_peer else MAX_SECONDS
        self._directories = sorted(os.listdir(source))[: PEER_DIRECTORY_COUNT if is_peer else None]
        self.names = [
            f"{directory}/{name}" for directory in self._directories for name in sorted(os.listdir(source / directory))
        ]
        self._rng = random.Random(0)

    def list_files(self, root: Path) -> None:
        self._bench.call(f"{READERS_MODULE}:stat_all", env={}, root=root, directories=self._directories)

    def measure_epoch(self, root: Path, by_os_read: bool = False) -> float:
        """Read one shuffled epoch under `root`, and return files per second."""
        self._rng.shuffle(self.names)
        self._listing.write_text("\n".join(self.names))
        options = {
            "readers": self._readers,
            "by_os_read": by_os_read,
            "size_bytes": self._size_bytes,
            "seconds": self._seconds,
        }
        result = self._bench.call(f"{READERS_MODULE}:read_files", env={}, root=root, listing=self._listing, **options)
        names_by_reader = (
            self.names[reader :: self._readers][:read_count] for reader, read_count in enumerate(result["counts"])
        )
        self.names = list(itertools.chain(*names_by_reader))
        return len(self.names) / result["seconds"]

    def measure_cached_epochs(self, root: Path) -> Measurements:
        """Return the median rates with `open` and with `os.read`. One cached epoch is too short to time reliably."""
        measurements = {}
        for key in ("later", "raw"):
            rates, deadline = [], time.perf_counter() + STEADY_SECONDS
            while time.perf_counter() < deadline:
                rates.append(self.measure_epoch(root, by_os_read=key == "raw"))
            measurements[key] = statistics.median(rates)
        return measurements


def _measure_epochs(bench: Bench, mounter: Mounter, shape: str, readers: int, delayed: bool) -> Measurements:
    """Measure the first epoch and, without added latency, the cached epochs and an epoch after a remount."""
    source, size_bytes, name = _prepare_bucket(bench, mounter, shape)
    s3 = bench.get_s3(delayed=delayed)
    with bench.create_scratch_directory() as scratch:
        epochs = EpochReader(bench, scratch, source, size_bytes, readers, mounter.name != MLDPFS_SIDE)
        with mounter.mounted(s3, name, scratch) as root:
            epochs.list_files(root)
            touch_memory(2 * size_bytes * len(epochs.names))  # for the side's cache, and the kernel's
            measurements = {"first": epochs.measure_epoch(root)}
            if not delayed:  # the rest does not touch the store
                os.sync()
                measurements |= epochs.measure_cached_epochs(root)
            _verify_contents(source, root, epochs.names[:20], size_bytes)
        if not delayed:
            with mounter.mounted(s3, name, scratch) as root:
                epochs.list_files(root)
                touch_memory(size_bytes * len(epochs.names))
                measurements["remount"] = epochs.measure_epoch(root)
    return measurements


def _measure_local_epochs(bench: Bench, shape: str, readers: int) -> Measurements:
    """Measure cached epochs on the local disk, as a baseline."""
    source, size_bytes = _ensure_source(bench, shape)
    read_into_page_cache(source)
    with bench.create_scratch_directory() as scratch:
        return EpochReader(bench, scratch, source, size_bytes, readers, is_peer=False).measure_cached_epochs(source)


def _measure_large_file(bench: Bench, mounter: Mounter, shape: str, readers: int, delayed: bool) -> Measurements:
    """Measure MB/s on one large file with a cold cache, by read and by mmap."""
    source, size_bytes, name = _prepare_bucket(bench, mounter, shape)
    measurements, seconds = {}, MAX_SECONDS if mounter.name == MLDPFS_SIDE else 2 * PEER_SECONDS
    for key in ("read", "mapped"):
        with (
            bench.create_scratch_directory() as scratch,
            mounter.mounted(bench.get_s3(delayed=delayed), name, scratch) as root,
        ):
            touch_memory(2 * size_bytes)
            options = {"readers": readers, "mapped": key == "mapped", "seconds": seconds}
            result = bench.call(f"{READERS_MODULE}:read_large_file", env={}, path=root / LARGE_FILE_PATH, **options)
            measurements[key] = sum(result["counts"]) / result["seconds"] / 1e6
            _verify_contents(source, root, [LARGE_FILE_PATH], min(result["counts"][0], 32 << 20))
    return measurements


def _measure_read_amplification(bench: Bench) -> Measurements:
    """Measure bytes downloaded per byte of random reads, with a cache of a tenth of the data."""
    measurements = {}
    for shape in ("8k", "110k"):
        source, size_bytes, name = _prepare_bucket(bench, MLDPFS_MOUNTER, shape)
        with bench.create_scratch_directory() as scratch:
            epochs = EpochReader(bench, scratch, source, size_bytes, 8, is_peer=False)
            cache_option = f"--cache-size={len(epochs.names) * size_bytes // 10}"
            epochs.names = random.Random(0).sample(epochs.names, len(epochs.names) // 10)
            with MLDPFS_MOUNTER.mounted(bench.get_s3(), name, scratch, cache_option) as root:
                epochs.measure_epoch(root)
                downloaded_bytes = get_mount_status(bench.get_s3(), scratch)["store_bytes"]
                measurements[shape] = downloaded_bytes / (len(epochs.names) * size_bytes)
    _, size_bytes, name = _prepare_bucket(bench, MLDPFS_MOUNTER, "1g")
    cache_option = f"--cache-size={size_bytes // 10}"
    for key, range_bytes in [("500k", 500_000), ("2m", 2_000_000)]:
        with (
            bench.create_scratch_directory() as scratch,
            MLDPFS_MOUNTER.mounted(bench.get_s3(), name, scratch, cache_option) as root,
        ):
            requested_bytes = bench.call(
                f"{READERS_MODULE}:read_random_ranges",
                env={},
                path=root / LARGE_FILE_PATH,
                range_bytes=range_bytes,
                fraction=0.1,
            )
            measurements[key] = get_mount_status(bench.get_s3(), scratch)["store_bytes"] / requested_bytes
    return measurements


def _prepare_many_files(bench: Bench) -> tuple[str, int]:
    """Return the name and file count of the dataset with millions of files."""
    file_count = 100_000 if bench.quick else 5_000_000
    return ensure_many_files(bench, file_count), file_count


def _measure_many_files(bench: Bench) -> Measurements:
    """Measure the start-up time, daemon memory and walk rate of a mount with millions of files."""
    (name, file_count), s3 = _prepare_many_files(bench), bench.get_s3(delayed=True)
    with bench.create_scratch_directory() as scratch:
        start = time.perf_counter()
        with MLDPFS_MOUNTER.mounted(s3, name, scratch) as root:
            os.listdir(root)
            (root / f"flat/image-{file_count // 10:08d}.jpeg").stat()
            ready_seconds = time.perf_counter() - start
            walk = bench.call(f"{READERS_MODULE}:stat_all", env={}, root=root)
            if walk["files"] != file_count:
                raise RuntimeError(f"the walk found {walk['files']} files of {file_count}")
            memory = psutil.Process(get_mount_status(s3, scratch)["pid"]).memory_info().rss / 1e6
    return {"ready": ready_seconds, "memory": memory, "walk": file_count / walk["seconds"]}


def _make_side_factory(
    measure: Callable[..., Measurements], shape: str, *arguments: object
) -> Callable[[Bench], Iterator[Side]]:
    def build_sides(bench: Bench) -> Iterator[Side]:
        for mounter in MOUNTERS:
            run = partial(measure, bench, mounter, shape, *arguments)
            prepare = partial(_prepare_bucket, bench, mounter, shape)
            yield Side(mounter.name, mounter.setting, run, prepare=prepare)
        if measure is _measure_epochs and not arguments[-1]:
            yield Side(
                LOCAL_DISK, "page cache", partial(_measure_local_epochs, bench, shape, *arguments[:-1]), is_peer=False
            )

    return build_sides


def _build_cases() -> Iterator[Case]:
    for delayed in (False, True):
        suffix, delay_label = ("-delayed", ", delayed") if delayed else ("", "")
        title = f"Mount, list and stat{delay_label}"
        yield Case(
            f"list{suffix}", [Metric("files", title, "files/s", 5)], _make_side_factory(_measure_listing, "8k", delayed)
        )
        for readers in (1, 8):
            reader_label = f"1 reader{delay_label}" if readers == 1 else f"{readers} readers{delay_label}"
            for shape, size_label, target in [("8k", "8 kB", 10), ("110k", "110 kB", 5)]:
                metrics = [
                    Metric("first", f"First epoch, {size_label}, {reader_label}", "files/s", target),
                    Metric("remount", f"After a remount, {size_label}, {reader_label}", "files/s", target),
                    Metric("later", f"Later epochs, {size_label}, {reader_label}", "files/s", 20),
                    Metric(
                        "raw",
                        f"Later epochs by os.read, {size_label}, {reader_label}",
                        "files/s",
                        0.7,
                        against=LOCAL_DISK,
                    ),
                ]
                side_factory = _make_side_factory(_measure_epochs, shape, readers, delayed)
                yield Case(f"{shape}-{readers}{suffix}", metrics[:1] if delayed else metrics, side_factory)
            metrics = [Metric(key, f"One large file, {key}, {reader_label}", "MB/s", 2) for key in ("read", "mapped")]
            yield Case(
                f"1g-{readers}{suffix}", metrics, _make_side_factory(_measure_large_file, "1g", readers, delayed)
            )
    make_upper_bound = partial(Metric, lower_is_better=True, against=None)
    reads = {"8k": "8 kB files", "110k": "110 kB files", "500k": "500 kB in a file", "2m": "2 MB in a file"}
    yield Case(
        "traffic",
        [
            make_upper_bound(key, f"Random reads of {description}, 10x the cache", "bytes a byte", 1.5)
            for key, description in reads.items()
        ],
        lambda bench: [Side(MLDPFS_SIDE, "defaults", partial(_measure_read_amplification, bench))],
    )
    yield Case(
        "millions",
        [
            make_upper_bound("ready", "5 million files: ready", "s", 2),
            make_upper_bound("memory", "5 million files: daemon", "MB", 1000),
        ],
        lambda bench: [
            Side(
                MLDPFS_SIDE,
                "defaults",
                partial(_measure_many_files, bench),
                prepare=partial(_prepare_many_files, bench),
            )
        ],
    )


CASES = list(_build_cases())
