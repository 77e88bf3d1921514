"""Tuning of the C allocator for programs that allocate and free large batches."""

import ctypes
import platform
from functools import cache

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
_MMAP_THRESHOLD_BYTES = 32 << 20
_TRIM_THRESHOLD_BYTES = 64 << 20


@cache
def configure_malloc_thresholds() -> None:
    """Stop glibc from returning each freed batch to the kernel: faulting it in again costs more than filling it.

    glibc reaches these thresholds by itself after it has freed a large block, unless TensorFlow has fixed lower ones.
    The setting is process-wide. With other C libraries this does nothing.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD_BYTES)
        libc.mallopt(_M_TRIM_THRESHOLD, _TRIM_THRESHOLD_BYTES)
