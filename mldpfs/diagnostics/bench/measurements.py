"""The stages of `mldpfs bench`. Each runs in its own process, and yields (name, result) pairs as it measures them."""

import os
import random
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import count, cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from mldpfs.api.dataset import open as open_dataset
from mldpfs.api.mount import mounts
from mldpfs.arrow.to_numpy import is_dense
from mldpfs.arrow.types import is_ragged
from mldpfs.cache.disk import derive_cache_key
from mldpfs.errors import InvalidArgument
from mldpfs.images.transform import Images
from mldpfs.runtime.pools import POOL_SIZES
from mldpfs.spec.manifest import BLOCK_BYTES
from mldpfs.stream.loading.row_source import estimate_row_bytes
from mldpfs.stream.stream import Stream
from mldpfs.table.inspect.reachability import iter_row_objects
from mldpfs.table.query.view import View

COLD_READERS = 8  # threads that read the mount, like a DataLoader's workers
CONNECTIONS = POOL_SIZES["objects"]
_MAX_LISTED_FILES = 200_000
_READ_BYTES = 1 << 20
_MAX_PROBED_BLOCKS = 256
_IDLE_POLL_SECONDS = 0.25


@dataclass(frozen=True)
class BenchPlan:
    """The parameters of a benchmark, which are sent to each stage's process."""

    ref: str
    seconds: float  # for each measurement
    batch_size: int
    images: str | None
    selection: dict[str, Any]  # columns, where and split
    settings: dict[str, Any]  # with a scratch cache
    max_cold_bytes: int  # limits a cold run, so that its data is still in the scratch cache for the warm run

    def open_view(self) -> View:
        return open_dataset(self.ref, **self.settings).select(**self.selection)


class Measurement(NamedTuple):
    """The totals of one timed run of a stream or a mount."""

    seconds: float
    item_count: float  # rows or files
    size_bytes: float
    first_seconds: float  # until the first batch or bytes
    cpu_seconds: float
    fetched_bytes: int  # from the store or a shared cache

    def to_dict(self) -> dict[str, float]:
        """Return the measurement as `mldpfs bench --json` prints it."""
        return {
            "items_per_second": self.item_count / self.seconds,
            "bytes_per_second": self.size_bytes / self.seconds,
            "seconds": self.seconds,
            "items": self.item_count,
            "bytes": self.size_bytes,
            "first_seconds": self.first_seconds,
            "cpu_seconds": self.cpu_seconds,
            "fetched_bytes": self.fetched_bytes,
        }


NamedResults = Iterator[tuple[str, Any]]


def time_stream(plan: BenchPlan) -> NamedResults:
    """Measure the start of a shuffled epoch with an empty cache, and then repeated reads of the same batches."""
    transform = Images(plan.images, crop="random", flip=True) if plan.images else None
    dataset = open_dataset(plan.ref, **plan.settings)
    view = dataset.select(**plan.selection)
    if not len(view):
        raise InvalidArgument(f"there is nothing to measure: no row of {dataset.ref} is selected")
    row_bytes, _ = estimate_row_bytes(view)
    dataset_info = {"ref": str(dataset.ref), "rows": len(view), "bytes": round(len(view) * row_bytes)}
    yield "dataset", dataset_info | {"in_place": view.table.objects.store.get_local_path("") is not None}
    fills = {field.name: _choose_null_fill(field.type) for field in view.schema}
    fill_null = {name: value for name, value in fills.items() if value is not None}
    options: dict[str, Any] = {"fill_null": fill_null, **plan.selection, **plan.settings}
    stream = Stream(dataset.ref, plan.batch_size, shuffle=True, transform=transform, rank=0, world_size=1, **options)

    def measure_batches(batches: Iterator[Any]) -> tuple[Measurement, int]:
        """Consume `batches` until the time limit. Return the measurement and the batch count."""
        initial_totals, initial_cpu_seconds = stream.engine.sum_counters(), time.process_time()
        start_time = time.perf_counter()
        next(batches)
        first_seconds = time.perf_counter() - start_time
        for _ in batches:
            if time.perf_counter() - start_time > plan.seconds:
                break
        seconds, cpu_seconds = time.perf_counter() - start_time, time.process_time() - initial_cpu_seconds
        totals = stream.engine.sum_counters() - initial_totals
        measurement = Measurement(
            seconds=seconds,
            item_count=totals["rows"],
            size_bytes=totals["rows"] * row_bytes,
            first_seconds=first_seconds,
            cpu_seconds=cpu_seconds,
            fetched_bytes=_count_fetched_bytes(totals),
        )
        return measurement, totals["batches"]

    def iter_repeated_batches() -> Iterator[Any]:
        while True:
            stream.set_epoch(0)
            yield from islice(stream, batch_count)

    epoch = iter(stream)
    cold, batch_count = measure_batches(islice(epoch, max(int(plan.max_cold_bytes / row_bytes / plan.batch_size), 1)))
    yield "stream cold", cold
    _wait_for_downloads(lambda: _count_fetched_bytes(stream.engine.sum_counters()), plan.seconds)
    del epoch
    yield "stream warm", measure_batches(iter_repeated_batches())[0]


def _choose_null_fill(data_type: pa.DataType) -> Any:
    """Return a `fill_null` value for a type whose nulls a batch would reject, or None if it needs none."""
    if isinstance(data_type, pa.BaseExtensionType):
        return _choose_null_fill(data_type.storage_type)
    if pa.types.is_struct(data_type):
        return {field.name: _choose_null_fill(field.type) for field in data_type}
    if is_ragged(data_type) or pa.types.is_fixed_size_list(data_type):
        return _choose_null_fill(data_type.field(0).type)
    return 0 if is_dense(data_type) else None


def _count_fetched_bytes(traffic: Counter[str] | dict[str, Any]) -> int:
    """Return the bytes that came from the store or a shared cache, given a stream's or a mount's counters."""
    return int(traffic["store_bytes"] + traffic["shared_bytes"])


def _wait_for_downloads(get_fetched_bytes: Callable[[], int], timeout_seconds: float) -> None:
    """Wait until the fetched byte count stops growing, so that prefetching does not slow the warm run."""
    deadline, previous_bytes = time.monotonic() + timeout_seconds, 0
    while (fetched_bytes := get_fetched_bytes()) != previous_bytes and time.monotonic() < deadline:
        previous_bytes = fetched_bytes
        time.sleep(_IDLE_POLL_SECONDS)


class _ReaderTotals(NamedTuple):
    """What one thread read from the mount."""

    file_count: float  # a partly read file counts as a fraction
    first_seconds: float
    size_bytes: int


def time_mount(plan: BenchPlan, directory: Path, daemon_pid: int) -> NamedResults:
    """Measure a listing, reads of files in random order with an empty cache, and then one thread's re-reads of them."""
    listing_start = time.perf_counter()
    paths = _list_files(directory, listing_start + plan.seconds / 2)
    yield "listing", len(paths) / (time.perf_counter() - listing_start)
    if not paths:
        return
    random.Random(0).shuffle(paths)
    cold_reads: list[tuple[str, int]] = []  # each path that the cold run read, and its byte count

    def get_cpu_seconds() -> float:
        user_ticks, system_ticks = Path(f"/proc/{daemon_pid}/stat").read_text().rpartition(")")[2].split()[11:13]
        return time.process_time() + (int(user_ticks) + int(system_ticks)) / os.sysconf("SC_CLK_TCK")

    def get_fetched_bytes() -> int:
        return _count_fetched_bytes(mounts(directory)[0])

    def read_files(files: Iterator[tuple[str, int]], start_time: float, is_cold: bool) -> _ReaderTotals:
        """Read each (path, max_bytes) until the time limit, or until this thread's part of the cold run's bytes."""
        buffer, file_count, total_bytes, first_seconds = bytearray(_READ_BYTES), 0.0, 0, np.inf
        for path, max_bytes in files:
            file_bytes, is_at_end = 0, False
            with open(path, "rb", buffering=0) as file:
                while file_bytes < max_bytes and not is_at_end:
                    chunk_bytes = file.readinto(buffer)
                    is_at_end = chunk_bytes < len(buffer)
                    file_bytes += chunk_bytes
                    elapsed_seconds = time.perf_counter() - start_time
                    first_seconds = min(first_seconds, elapsed_seconds)
                    if elapsed_seconds > plan.seconds:
                        break
                file_count += 1 if is_at_end else file_bytes / os.fstat(file.fileno()).st_size
            total_bytes += file_bytes
            if is_cold:
                cold_reads.append((path, max(file_bytes, 1)))
            if elapsed_seconds > plan.seconds or (is_cold and total_bytes > plan.max_cold_bytes / COLD_READERS):
                break
        return _ReaderTotals(file_count, first_seconds, total_bytes)

    def measure_reads(files: Iterator[tuple[str, int]], is_cold: bool) -> Measurement:
        """Measure threads that share the iterator `files`."""
        thread_count = COLD_READERS if is_cold else 1
        initial_cpu_seconds, initial_fetched_bytes = get_cpu_seconds(), get_fetched_bytes()
        start_time = time.perf_counter()
        with ThreadPoolExecutor(thread_count) as pool:
            totals = list(pool.map(lambda _: read_files(files, start_time, is_cold), range(thread_count)))
        return Measurement(
            seconds=time.perf_counter() - start_time,
            item_count=sum(total.file_count for total in totals),
            size_bytes=sum(total.size_bytes for total in totals),
            first_seconds=min(total.first_seconds for total in totals),
            cpu_seconds=get_cpu_seconds() - initial_cpu_seconds,
            fetched_bytes=get_fetched_bytes() - initial_fetched_bytes,
        )

    max_file_bytes = max(plan.max_cold_bytes // COLD_READERS, 1)
    yield "mount cold", measure_reads(iter([(path, max_file_bytes) for path in paths]), is_cold=True)
    _wait_for_downloads(get_fetched_bytes, plan.seconds)
    yield "mount warm", measure_reads(cycle(cold_reads), is_cold=False)


def _list_files(directory: Path, deadline: float) -> list[str]:
    """Return file paths under `directory` until `deadline`, visiting directories in random order to sample them all."""
    rng, pending_directories = random.Random(0), [str(directory)]
    files: list[str] = []
    while pending_directories:
        with os.scandir(pending_directories.pop(rng.randrange(len(pending_directories)))) as entries:
            for entry in entries:
                (pending_directories if entry.is_dir() else files).append(entry.path)
                if len(files) >= _MAX_LISTED_FILES or (files and time.perf_counter() > deadline):
                    return files
    return files


def time_store(plan: BenchPlan) -> NamedResults:
    """Measure the cache disk's write rate and the store's latency and throughput. Reads are not verified or cached."""
    view = plan.open_view()
    objects = view.table.objects

    def download(index: int, max_bytes: int = BLOCK_BYTES) -> int:
        object_id = sample[index % len(sample)]
        return objects.read_range(object_id, 0, min(object_id.size, max_bytes), len)

    def measure_rate(transfer: Callable[[int], int], thread_count: int, max_bytes_per_thread: float = np.inf) -> float:
        """Call `transfer(index)`, which returns a byte count, repeatedly on each thread. Return bytes per second."""

        def run_worker(_: int) -> int:
            transferred_bytes = transfer(next(counter))
            while time.perf_counter() - start < plan.seconds / 3 and transferred_bytes < max_bytes_per_thread:
                transferred_bytes += transfer(next(counter))
            return transferred_bytes

        start = time.perf_counter()
        with ThreadPoolExecutor(thread_count) as pool:
            return sum(pool.map(run_worker, range(thread_count))) / (time.perf_counter() - start)

    def write_cache_entry(index: int) -> int:
        return len(objects.cache.get_or_create(derive_cache_key(index), lambda: block))

    counter, block = count(), np.random.default_rng(0).integers(0, 256, BLOCK_BYTES, np.uint8)
    if plan.max_cold_bytes >= BLOCK_BYTES:
        yield "disk", measure_rate(write_cache_entry, 1, plan.max_cold_bytes)
    object_ids = {
        reference.object: None
        for block_index in view.list_blocks()[:_MAX_PROBED_BLOCKS]
        for reference in iter_row_objects(view.table, *view.get_block_range(block_index), view.columns)
    }
    sample = sorted(object_ids, key=lambda object_id: -object_id.size)[:_MAX_PROBED_BLOCKS]
    if objects.store.get_local_path("") is not None:
        return
    download(0, max_bytes=1)  # opens the connection
    request_rates = [measure_rate(partial(download, max_bytes=1), 1, max_bytes_per_thread=1) for _ in range(5)]
    store_rates = {
        "latency_seconds": 1 / statistics.median(request_rates),
        "one_connection": measure_rate(download, 1),
        "many_connections": measure_rate(download, CONNECTIONS),
    }
    yield "store", store_rates
