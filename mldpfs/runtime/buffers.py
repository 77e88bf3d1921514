"""Allocation of read buffers."""

import mmap
from contextlib import suppress

_MIN_MMAP_BYTES = 256 << 10


def allocate_download_buffer(size: int) -> memoryview:
    """Return a writable buffer. A large one is a private mapping, which is unmapped with its last reference.

    malloc and Arrow's allocator would each retain a freed block or two per thread for the life of the process.
    """
    if size < _MIN_MMAP_BYTES:
        return memoryview(bytearray(size))
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # huge pages reduce page faults, where the kernel supports them
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)


def allocate_pooled_buffer(size: int) -> memoryview:
    """Return a writable buffer from Arrow's pool, which reuses pages: page faults cost more than a local read."""
    import pyarrow as pa

    return memoryview(pa.allocate_buffer(size)).cast("B")
