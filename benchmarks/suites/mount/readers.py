"""Read workloads for a mount. They run in a fresh process that imports only the standard library."""

from __future__ import annotations

import mmap
import multiprocessing
import os
import random
import time
import zlib
from collections.abc import Callable
from pathlib import Path

READ_BYTES = 1 << 20


def stat_all(root: str, directories: list[str] | None = None, seconds: float = 1e9) -> dict[str, float]:
    """Walk `directories` (default: all of `root`) for up to `seconds`. Return the file count, bytes and duration."""
    start, file_count, size_bytes = time.perf_counter(), 0, 0
    pending = [f"{root}/{directory}" for directory in directories] if directories else [root]
    while pending and time.perf_counter() - start < seconds:
        with os.scandir(pending.pop()) as entries:
            for entry in entries:
                if entry.is_dir():
                    pending.append(entry.path)
                else:
                    file_count, size_bytes = file_count + 1, size_bytes + entry.stat().st_size
    return {"files": file_count, "bytes": size_bytes, "seconds": time.perf_counter() - start}


def _read_with_open(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def _read_with_os_read(path: str) -> bytes:
    descriptor = os.open(path, os.O_RDONLY)
    data = os.read(descriptor, 128 << 10)
    os.close(descriptor)
    return data


def read_files(root: str, listing: str, readers: int, by_os_read: bool, size_bytes: int, seconds: float) -> dict:
    """Divide the files in `listing` among `readers` processes. Return the file count of each, and the duration."""
    paths = [f"{root}/{name}" for name in Path(listing).read_text().split()]
    read = _read_with_os_read if by_os_read else _read_with_open

    def read_assigned_files(reader_index: int, deadline: float) -> int:
        assigned_paths = paths[reader_index::readers]
        for index, path in enumerate(assigned_paths):
            if len(read(path)) != size_bytes:
                raise RuntimeError(f"{path} does not have the expected {size_bytes} bytes")
            if time.perf_counter() > deadline:
                return index + 1
        return len(assigned_paths)

    return _run_readers(read_assigned_files, readers, seconds)


def read_large_file(path: str, readers: int, mapped: bool, seconds: float) -> dict:
    """Read one contiguous range of `path` per process. If `mapped`, access one byte of each page through mmap."""
    range_bytes = os.path.getsize(path) // readers

    def read_assigned_range(reader_index: int, deadline: float) -> int:
        buffer, start = bytearray(READ_BYTES), reader_index * range_bytes
        with open(path, "rb", buffering=0) as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as memory:
            for offset in range(start, start + range_bytes, READ_BYTES):
                if mapped:
                    memory[offset : offset + READ_BYTES : mmap.PAGESIZE]
                elif os.preadv(file.fileno(), [buffer], offset) != READ_BYTES:
                    raise RuntimeError(f"short read of {path} at offset {offset}")
                if time.perf_counter() > deadline:
                    break
        return offset + READ_BYTES - start

    return _run_readers(read_assigned_range, readers, seconds)


def read_random_ranges(path: str, range_bytes: int, fraction: float) -> int:
    """Read `fraction` of `path` in ranges of `range_bytes` at random offsets, and return the number of bytes read."""
    size_bytes = os.path.getsize(path)
    offsets = random.Random(0).sample(range(0, size_bytes, range_bytes), int(size_bytes * fraction) // range_bytes)
    with open(path, "rb", buffering=0) as file:
        return sum(len(os.pread(file.fileno(), range_bytes, offset)) for offset in offsets)


def compute_checksum(path: Path, size_bytes: int) -> int:
    """Return the CRC-32 of the first `size_bytes` of `path`."""
    with path.open("rb") as file:
        return zlib.crc32(file.read(size_bytes))


def _run_readers(read: Callable[[int, float], int], readers: int, seconds: float) -> dict:
    """Run `read(reader_index, deadline)` in `readers` processes at once. Return their counts and the duration."""
    context = multiprocessing.get_context("fork")
    barrier, counts, ends = context.Barrier(readers + 1), context.Array("q", readers), context.Array("d", readers)
    starts = context.Array("d", readers)

    def run(reader_index: int) -> None:
        barrier.wait()
        starts[reader_index] = time.perf_counter()
        counts[reader_index] = read(reader_index, starts[reader_index] + seconds)
        ends[reader_index] = time.perf_counter()

    processes = [context.Process(target=run, args=(reader_index,)) for reader_index in range(readers)]
    for process in processes:
        process.start()
    barrier.wait()
    for process in processes:
        process.join()
        if process.exitcode:
            raise RuntimeError(f"a reader exited with code {process.exitcode}")
    return {"counts": list(counts), "seconds": max(ends) - min(starts)}
