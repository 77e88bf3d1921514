"""The interface of every part of a file tree."""

import stat
from abc import ABC, abstractmethod
from collections.abc import Iterator

from mldpfs.arrow.arrays import Bytes

ROOT_INODE = 1
DIRECTORY_MODE = stat.S_IFDIR | 0o755
FILE_MODE = stat.S_IFREG | 0o644
EXECUTABLE_MODE = stat.S_IFREG | 0o755

# Plain tuples, because a listing makes millions.
Node = tuple[int, int, int]  # inode number, mode, size
ListedNode = tuple[bytes, int, Node]  # name, cursor of the next entry, node


class NodeProvider(ABC):
    """Files and directories by inode number.

    Inode numbers are computed from the version, so none is stored. Threads may share a provider; it does not survive a
    fork.
    """

    @abstractmethod
    def get_node(self, inode: int) -> Node:
        """Return the inode number, mode and size of `inode`."""

    @abstractmethod
    def lookup(self, directory: int, name: bytes) -> Node | None:
        """Return the child `name` of `directory`, or None if there is none."""

    @abstractmethod
    def list(self, directory: int, cursor: int = 0) -> Iterator[ListedNode]:
        """Yield the children of `directory`, starting at `cursor`."""

    @abstractmethod
    def read(self, inode: int, offset: int, size: int) -> Bytes:
        """Return `size` verified bytes at `offset`, or fewer at the end of the file."""

    @abstractmethod
    def get_parent(self, directory: int) -> int:
        """Return the inode number of the parent of `directory`."""

    @abstractmethod
    def iter_known_inodes(self) -> Iterator[tuple[int, bytes | None]]:
        """Yield a superset of the inodes that callers know, with the name of each that is in this provider's root."""

    @abstractmethod
    def release(self) -> None:
        """Drop the data in memory, so that the disk cache can evict it."""
