"""Responses in the layout of <linux/fuse.h>, which is the same on every architecture, unlike `struct stat`."""

import os
import struct

from mldpfs.spec.packs import CHUNK_BYTES
from mldpfs.vfs.nodes import Node

_CACHE_TIMEOUT = 1 << 40  # seconds
_SECTOR_BYTES = 512
_BLOCK_BYTES = 4096
_MAX_NAME_BYTES = 1024
_KEEP_CACHE, _CACHE_DIRECTORY = 1 << 1, 1 << 3

# `fuse_attr`: inode, size, sectors; the three times; mode; then links, owner, group, device, block size and flags.
_ATTRIBUTES = "3Q36sI24s"
_ENTRY = struct.Struct("=Q32s" + _ATTRIBUTES)
_ATTR_OUT = struct.Struct("=Q8x" + _ATTRIBUTES)
_DIRENT = struct.Struct("=QQII")
_DIRENT_PLUS = struct.Struct(_ENTRY.format + "QQII")
_VALIDITY = struct.pack("=8xQQ8x", _CACHE_TIMEOUT, _CACHE_TIMEOUT)
_ALIGNMENT = [bytes(-length % 8) for length in range(8)]

OPEN_RESPONSE = struct.pack("=QI4x", 0, _KEEP_CACHE)
OPENDIR_RESPONSE = struct.pack("=QI4x", 0, _KEEP_CACHE | _CACHE_DIRECTORY)
NEGATIVE_ENTRY = _ENTRY.pack(0, _VALIDITY, 0, 0, 0, b"", 0, b"")  # unlike ENOENT, the kernel caches it


class ResponseEncoder:
    """Encodes nodes for one mount, in which all nodes have the same owner and times."""

    def __init__(self, mtime: int) -> None:
        self._times = struct.pack("=3Q12x", mtime, mtime, mtime)
        # A link count of 1 tells `find` not to infer the number of subdirectories from it.
        self._owner = struct.pack("=6I", 1, os.getuid(), os.getgid(), 0, CHUNK_BYTES, 0)

    def encode_entry(self, node: Node) -> bytes:
        inode, mode, size = node
        return _ENTRY.pack(inode, _VALIDITY, inode, size, -(-size // _SECTOR_BYTES), self._times, mode, self._owner)

    def encode_attributes(self, node: Node) -> bytes:
        inode, mode, size = node
        return _ATTR_OUT.pack(_CACHE_TIMEOUT, inode, size, -(-size // _SECTOR_BYTES), self._times, mode, self._owner)

    def encode_dirent(self, name: bytes, next_offset: int, node: Node) -> bytes:
        return _DIRENT.pack(node[0], next_offset, len(name), node[1] >> 12) + name + _ALIGNMENT[len(name) & 7]

    def encode_dirent_plus(self, name: bytes, next_offset: int, node: Node) -> bytes:
        inode, mode, size = node
        sectors, length = -(-size // _SECTOR_BYTES), len(name)
        head = _DIRENT_PLUS.pack(
            inode,
            _VALIDITY,
            inode,
            size,
            sectors,
            self._times,
            mode,
            self._owner,
            inode,
            next_offset,
            length,
            mode >> 12,
        )
        return head + name + _ALIGNMENT[length & 7]


def encode_statfs(size: int, file_count: int) -> bytes:
    """Return a `fuse_kstatfs` with no free space."""
    return struct.pack(
        "=5Q3I28x", -(-size // _BLOCK_BYTES), 0, 0, file_count, 0, _BLOCK_BYTES, _MAX_NAME_BYTES, _BLOCK_BYTES
    )
