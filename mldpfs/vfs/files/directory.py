"""A dataset of files as the directory tree that was imported. Only `read` needs more than the key index.

An inode number encodes a position in the sorted paths and a depth. A file has its own position and depth 0. A directory
has the position of the first path below it, and the number of components in its own path.
"""

from collections.abc import Iterator

from mldpfs.arrow.arrays import Bytes
from mldpfs.errors import Corrupt
from mldpfs.runtime.pools import map_with_prefetch
from mldpfs.spec.path_encoding import decode_path, encode_path
from mldpfs.table.query.view import View
from mldpfs.vfs.files.path_index import INDEX_BITS, INDEX_MASK, PathIndex, Shard
from mldpfs.vfs.files.readahead import ContentReader
from mldpfs.vfs.nodes import DIRECTORY_MODE, EXECUTABLE_MODE, FILE_MODE, ROOT_INODE, ListedNode, Node, NodeProvider

_DEPTH_BITS = 12  # PATH_MAX allows 2,048 levels
_MAX_DEPTH = (1 << _DEPTH_BITS) - 1
_FIRST_INODE = 1 << _DEPTH_BITS  # greater than ROOT_INODE
_ESCAPE_LEAD = 0xF4  # the first byte of every escape in a stored path
_AFTER_SLASH = b"0"
_INVALID_NAMES = frozenset([b"", b".", b".."])


def _encode_inode(position: int, depth: int) -> int:
    return _FIRST_INODE + (position << _DEPTH_BITS | depth)


def _build_file_node(position: int, shard: Shard) -> Node:
    index = position & INDEX_MASK
    mode = EXECUTABLE_MODE if shard.executable and shard.executable[index] else FILE_MODE
    return _FIRST_INODE + (position << _DEPTH_BITS), mode, shard.sizes[index]


def _to_os_name(stored: bytes) -> bytes:
    """Decode a stored path component. Raise Corrupt if it is not a valid file name."""
    if stored in _INVALID_NAMES or 0 in stored:
        raise Corrupt(f"a path of this version has the part {stored!r}: the version is malformed")
    return decode_path(stored.decode()).encode(errors="surrogateescape") if _ESCAPE_LEAD in stored else stored


class FilesDirectory(NodeProvider):
    """The directory tree of a view of files."""

    def __init__(self, view: View) -> None:
        self._paths = PathIndex(view)
        self._contents = ContentReader(view, "data")

    def get_node(self, inode: int) -> Node:
        if inode & _MAX_DEPTH:
            return inode, DIRECTORY_MODE, 0
        position = (inode - _FIRST_INODE) >> _DEPTH_BITS
        return _build_file_node(position, self._paths.get_shard(position >> INDEX_BITS))

    def lookup(self, directory: int, name: bytes) -> Node | None:
        prefix, depth = self._get_prefix(directory)
        path = prefix + (name if name.isascii() else encode_path(name.decode(errors="surrogateescape")).encode())
        if match := self._paths.find(path):
            return _build_file_node(*match)
        path += b"/"
        if (match := self._paths.seek(path)) and match[1].get_path(match[0] & INDEX_MASK).startswith(path):
            return self._build_directory_node(match[0], depth + 1)
        return None

    def list(self, directory: int, cursor: int = 0) -> Iterator[ListedNode]:
        """Yield the children of `directory`. `cursor` is the position of the next path to examine."""
        paths, (prefix, depth) = self._paths, self._get_prefix(directory)
        position = cursor or (0 if directory == ROOT_INODE else (directory - _FIRST_INODE) >> _DEPTH_BITS)
        prefix_length = len(prefix)
        while position >> INDEX_BITS < paths.shard_count:
            shard_index = position >> INDEX_BITS
            shard = paths.get_shard(shard_index)
            text, offsets = shard.text, shard.offsets
            for index in range(position & INDEX_MASK, shard.count):
                start = offsets[index]
                if not text.startswith(prefix, start, end := offsets[index + 1]):
                    return
                name, slash, _ = text[start + prefix_length : end].partition(b"/")
                if slash:
                    successor = paths.seek(prefix + name + _AFTER_SLASH)
                    node = self._build_directory_node(position, depth + 1)
                    position = successor[0] if successor else paths.shard_count << INDEX_BITS
                    yield _to_os_name(name), position, node
                    break
                if name:  # the name is empty for the marker of an empty directory
                    yield _to_os_name(name), position + 1, _build_file_node(position, shard)
                position += 1
            else:
                if not paths.can_contain(shard_index + 1, prefix):
                    return
                position = (shard_index + 1) << INDEX_BITS

    def read(self, inode: int, offset: int, size: int) -> Bytes:
        position = (inode - _FIRST_INODE) >> _DEPTH_BITS
        shard, index = self._paths.get_shard(position >> INDEX_BITS), position & INDEX_MASK
        try:
            return self._contents.read(shard.rows[index], shard.sizes[index], offset, size)
        except Corrupt as error:
            raise Corrupt(
                f"{error} (needed for row {shard.rows[index]}, the file {shard.get_path(index)!r})"
            ) from error

    def get_parent(self, directory: int) -> int:
        prefix, depth = self._get_prefix(directory)
        match = depth > 1 and self._paths.seek(prefix[: prefix.rindex(b"/", 0, -1) + 1])
        return _encode_inode(match[0], depth - 1) if match else ROOT_INODE

    def iter_known_inodes(self) -> Iterator[tuple[int, bytes | None]]:
        for shard_index in sorted(self._paths.loaded_shard_indices):
            shard = self._paths.get_shard(shard_index)
            previous = b""
            for index in range(shard.count):
                position, path = shard_index << INDEX_BITS | index, shard.get_path(index)
                *directories, name = path.split(b"/")
                if not previous.startswith(path[: len(path) - len(name)]):
                    for depth, directory in enumerate(directories, 1):
                        yield _encode_inode(position, depth), _to_os_name(directory) if depth == 1 else None
                yield _encode_inode(position, 0), None if directories else _to_os_name(name)
                previous = path

    def prefetch(self) -> None:
        for _ in map_with_prefetch("blocks", self._paths.get_shard, range(self._paths.shard_count), 4):
            pass
        self._contents.prefetch()

    def release(self) -> None:
        self._contents.release()

    def _build_directory_node(self, position: int, depth: int) -> Node:
        if depth > _MAX_DEPTH:
            raise Corrupt(f"a path of this version is more than {_MAX_DEPTH} directories deep")
        return _encode_inode(position, depth), DIRECTORY_MODE, 0

    def _get_prefix(self, directory: int) -> tuple[bytes, int]:
        """Return the common prefix of the paths below `directory`, and its depth."""
        if directory == ROOT_INODE:
            return b"", 0
        position, depth = (directory - _FIRST_INODE) >> _DEPTH_BITS, directory & _MAX_DEPTH
        path = self._paths.get_shard(position >> INDEX_BITS).get_path(position & INDEX_MASK)
        return path[: len(path) - len(path.split(b"/", depth)[-1])], depth
