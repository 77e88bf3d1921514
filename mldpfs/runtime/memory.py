"""File mappings, huge pages, and copies that do not hold the GIL."""

import ctypes
import mmap
import os
import sys
from collections.abc import Sequence
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_ssize_t, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

HUGE_PAGE_BYTES = 2 << 20
_MAP_FAILED = c_void_p(-1).value
_MREMAP_MAYMOVE, _MREMAP_FIXED = 1, 2

# These calls keep the GIL: they do no I/O, and take less time than passing the GIL to another thread and back.
_libc = ctypes.PyDLL(None, use_errno=True)
_libc.mmap.restype, _libc.mmap.argtypes = c_void_p, (c_void_p, c_size_t, c_int, c_int, c_int, c_int64)
_libc.munmap.argtypes = c_void_p, c_size_t
_libc.madvise.argtypes = c_void_p, c_size_t, c_int
if sys.platform == "linux":
    _libc.mremap.restype, _libc.mremap.argtypes = c_void_p, (c_void_p, c_size_t, c_size_t, c_int, c_void_p)
# With a null pointer, CPython leaves the contents for the caller to fill.
_allocate_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, c_char_p, c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)


class _Mapping:
    """Owns a read-only mapping, and describes it to NumPy."""

    def __init__(self, address: int, size_bytes: int) -> None:
        self._unmap, self._range = _libc.munmap, (address, size_bytes)  # globals may be cleared before `__del__`
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (size_bytes,), "data": (address, True)}

    def __del__(self) -> None:
        self._unmap(*self._range)


def map_descriptor(descriptor: int, size_bytes: int) -> NDArray[np.uint8]:
    """Return a read-only array that maps an open file. Unlike the `mmap` module, this keeps no descriptor open."""
    if not size_bytes:
        return np.frombuffer(b"", np.uint8)
    address = _libc.mmap(None, size_bytes, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
    if address == _MAP_FAILED:
        raise OSError(ctypes.get_errno(), f"cannot map {size_bytes:,} bytes: {os.strerror(ctypes.get_errno())}")
    request_huge_pages(address, size_bytes)
    return np.asarray(_Mapping(address, size_bytes))


def join_mappings(buffers: Sequence[memoryview]) -> NDArray[np.uint8] | None:
    """Return the concatenation of `buffers` without a copy, by mapping their pages again side by side.

    Return None unless each is a page-aligned range of a mapped file, and all but the last are whole pages.
    """
    sizes = list(map(len, buffers))
    if sys.platform != "linux" or any(size % mmap.PAGESIZE for size in sizes[:-1]):
        return None
    if not (all(sizes) and all(map(_is_file_mapping, buffers))):
        return None
    reserved_bytes = -(-sum(sizes) // HUGE_PAGE_BYTES) * HUGE_PAGE_BYTES  # Linux then aligns it for huge pages
    address = _libc.mmap(None, reserved_bytes, mmap.PROT_READ, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    if address == _MAP_FAILED:
        return None
    joined = np.asarray(_Mapping(address, reserved_bytes))
    for buffer, size in zip(buffers, sizes):
        # An old size of 0 duplicates a shared mapping, with its open file and therefore its lock.
        source = get_address(np.frombuffer(buffer, np.uint8))
        if source % mmap.PAGESIZE or _libc.mremap(source, 0, size, _MREMAP_MAYMOVE | _MREMAP_FIXED, address) != address:
            return None
        address += size
    return joined[: sum(sizes)]


def _is_file_mapping(buffer: object) -> bool:
    """Return whether `buffer` is a view of a result of `map_descriptor`."""
    while isinstance(buffer, memoryview | np.ndarray):
        buffer = buffer.obj if isinstance(buffer, memoryview) else buffer.base
    return isinstance(buffer, _Mapping)


def request_huge_pages(address: int, size_bytes: int) -> None:
    """Ask Linux to back a range with 2 MiB pages, which makes mapping it about ten times cheaper. It may decline."""
    if size_bytes >= HUGE_PAGE_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        misalignment = address % mmap.PAGESIZE
        _libc.madvise(address - misalignment, size_bytes + misalignment, mmap.MADV_HUGEPAGE)


def join_buffers(buffers: Sequence[memoryview]) -> bytes:
    """Return the concatenation of `buffers`. Unlike `bytes.join`, this releases the GIL while it copies."""
    joined: bytes = _allocate_bytes(None, sum(map(len, buffers)))
    address = get_address(np.frombuffer(joined, np.uint8))
    request_huge_pages(address, len(joined))
    for buffer in buffers:
        ctypes.memmove(address, get_address(np.frombuffer(buffer, np.uint8)), len(buffer))
        address += len(buffer)
    return joined


def get_address(array: NDArray[Any]) -> int:
    """Return the address of the first element of `array`."""
    address: int = array.__array_interface__["data"][0]
    return address
