"""A ctypes binding to the part of libfuse 3's low-level API that a read-only filesystem needs.

That API addresses files by inode number, so libfuse stores nothing per file, and any thread may respond, so a slow
request blocks no other. libfuse mounts, negotiates with the kernel, and rejects unregistered operations.
"""

import ctypes
import functools
from collections.abc import Callable, Mapping, Sequence
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_int64, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

from mldpfs.errors import MissingDependency
from mldpfs.fuse.mount_table import INSTALL_HINT

LIBRARY_NAMES = ("libfuse3.so.4", "libfuse3.so.3")

CAP_AUTO_INVAL_DATA = 1 << 12
CAP_READDIRPLUS_AUTO = 1 << 14
CAP_NO_OPEN_SUPPORT = 1 << 17
CAP_PARALLEL_DIROPS = 1 << 18
CAP_NO_OPENDIR_SUPPORT = 1 << 24


class Connection(ctypes.Structure):
    """The start of `struct fuse_conn_info`."""

    _fields_ = [
        (name, c_uint)
        for name in (
            *("proto_major", "proto_minor", "max_write", "max_read", "max_readahead"),
            *("capable", "want", "max_background", "congestion_threshold"),
        )
    ]


class _Arguments(ctypes.Structure):
    _fields_ = (("argc", c_int), ("argv", POINTER(c_char_p)), ("allocated", c_int))


_INODE_CALLBACK = CFUNCTYPE(None, c_void_p, c_uint64)
_RANGE_CALLBACK = CFUNCTYPE(None, c_void_p, c_uint64, c_size_t, c_int64)
# Each operation's index in `struct fuse_lowlevel_ops`, and the leading arguments that its handler takes.
_OPERATIONS = {
    "init": (0, CFUNCTYPE(None, c_void_p, POINTER(Connection))),
    "lookup": (2, CFUNCTYPE(None, c_void_p, c_uint64, c_char_p)),
    "getattr": (4, _INODE_CALLBACK),
    "open": (14, _INODE_CALLBACK),
    "read": (15, _RANGE_CALLBACK),
    "opendir": (20, _INODE_CALLBACK),
    "readdir": (21, _RANGE_CALLBACK),
    "statfs": (24, _INODE_CALLBACK),
    "readdirplus": (41, _RANGE_CALLBACK),
}
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "fuse_session_new": (c_void_p, POINTER(_Arguments), c_void_p, c_size_t, c_void_p),
    "fuse_session_mount": (c_int, c_void_p, c_char_p),
    "fuse_session_loop": (c_int, c_void_p),
    "fuse_reply_buf": (c_int, c_void_p, c_void_p, c_size_t),
    "fuse_reply_err": (c_int, c_void_p, c_int),
    "fuse_lowlevel_notify_inval_inode": (c_int, c_void_p, c_uint64, c_int64, c_int64),
    "fuse_lowlevel_notify_inval_entry": (c_int, c_void_p, c_uint64, c_char_p, c_size_t),
}


@functools.cache
def load_library() -> ctypes.CDLL:
    """Load libfuse 3 and declare its function signatures. Raise MissingDependency if it is not installed."""
    for name in LIBRARY_NAMES:
        try:
            library = ctypes.CDLL(name)
        except OSError:
            continue
        for function, (result, *arguments) in _SIGNATURES.items():
            getattr(library, function).restype, getattr(library, function).argtypes = result, arguments
        return library
    raise MissingDependency(f"a mount needs libfuse 3: {INSTALL_HINT}")


class Session:
    """The libfuse session of one mount. It is never destroyed before the process exits."""

    def __init__(self, operations: Mapping[str, Callable[..., None]], options: Sequence[str]) -> None:
        self._library = load_library()
        self._callbacks = {name: _OPERATIONS[name][1](function) for name, function in operations.items()}
        table = (c_void_p * (max(index for index, _ in _OPERATIONS.values()) + 1))()
        for name, callback in self._callbacks.items():
            table[_OPERATIONS[name][0]] = ctypes.cast(callback, c_void_p)
        arguments = _Arguments(3, (c_char_p * 4)(b"mldpfs", b"-o", ",".join(options).encode()))
        self._session = self._library.fuse_session_new(arguments, table, ctypes.sizeof(table), None)
        if not self._session:
            raise OSError(f"libfuse rejected the options {options}")

    def mount(self, directory: bytes) -> bool:
        """Mount at `directory` and return whether that succeeded. libfuse reports a failure on standard error."""
        return not self._library.fuse_session_mount(self._session, directory)

    def serve(self) -> None:
        """Handle requests until the filesystem is unmounted. Several threads may call this."""
        self._library.fuse_session_loop(self._session)

    def invalidate_inode(self, inode: int) -> None:
        """Drop the kernel's cached attributes and pages of `inode`. Calling this from a handler can deadlock."""
        self._library.fuse_lowlevel_notify_inval_inode(self._session, inode, 0, 0)

    def invalidate_entry(self, directory: int, name: bytes) -> None:
        """Drop the kernel's cached lookup of `name` in `directory`."""
        self._library.fuse_lowlevel_notify_inval_entry(self._session, directory, name, len(name))
