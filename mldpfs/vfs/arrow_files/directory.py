"""Directories of Arrow IPC part files, which are generated when they are read."""

import re
from collections.abc import Callable, Iterator
from functools import cached_property

import pyarrow as pa

from mldpfs.arrow.arrays import Bytes
from mldpfs.runtime.pools import map_with_prefetch, submit_task
from mldpfs.table.query.view import View
from mldpfs.vfs.arrow_files.size_bounds import PartFileSizeBounds
from mldpfs.vfs.arrow_files.virtual_file import VirtualArrowFile
from mldpfs.vfs.nodes import DIRECTORY_MODE, FILE_MODE, ROOT_INODE, ListedNode, Node, NodeProvider
from mldpfs.vfs.nonblocking import GuardedCache, require_blocking_allowed

_PART_FILE_NAME = re.compile(rb"part-([0-9]{5,12})\.arrow")
_MAX_CACHED_BYTES = 384 << 20
_MAX_READAHEAD_FILES = 12
_TRAILING_FILE_COUNT = 5  # Arrow's scanner reads four files at once


class PartFileDirectory(NodeProvider):
    """A directory of files named `part-00000.arrow` and so on.

    Without `compute_size`, a file is built to find its size.
    """

    def __init__(
        self,
        inode: int,
        parent: int,
        count_files: Callable[[], int],
        read_rows: Callable[[int], pa.Table],
        compute_size: Callable[[int], int] | None = None,
    ) -> None:
        self._inode, self._parent = inode, parent
        self._count_files, self._read_rows, self._compute_size = count_files, read_rows, compute_size
        self._files: GuardedCache[int, VirtualArrowFile] = GuardedCache(_MAX_CACHED_BYTES, lambda file: file.size)
        self._sizes: dict[int, int] = {}
        self._sequence_lengths: dict[
            int, int
        ] = {}  # for each recently read file, how many were read in order before it

    def get_node(self, inode: int) -> Node:
        return (
            (inode, DIRECTORY_MODE, 0)
            if inode == self._inode
            else (inode, FILE_MODE, self._get_size(inode - self._inode - 1))
        )

    def lookup(self, directory: int, name: bytes) -> Node | None:
        if (
            (match := _PART_FILE_NAME.fullmatch(name))
            and (file_index := int(match[1])) < self._file_count
            and name == self._format_name(file_index)
        ):
            return self.get_node(self._inode + 1 + file_index)
        return None

    def list(self, directory: int, cursor: int = 0) -> Iterator[ListedNode]:
        for file_index in range(cursor, self._file_count):
            yield self._format_name(file_index), file_index + 1, self.get_node(self._inode + 1 + file_index)

    def read(self, inode: int, offset: int, size: int) -> Bytes:
        file_index = inode - self._inode - 1
        if file_index not in self._sequence_lengths:
            self._start_readahead(file_index)
        return self._files.get_or_load(file_index, self._build_file).read(offset, size)

    def get_parent(self, directory: int) -> int:
        return self._parent

    def iter_known_inodes(self) -> Iterator[tuple[int, bytes | None]]:
        yield self._inode, None
        yield from ((self._inode + 1 + file_index, self._format_name(file_index)) for file_index in tuple(self._sizes))

    def release(self) -> None:
        self._files.clear()
        self._sequence_lengths.clear()

    @cached_property
    def _file_count(self) -> int:
        require_blocking_allowed()
        return self._count_files()

    def _format_name(self, file_index: int) -> bytes:
        # Pad to the width of the last index, so that name order is row order.
        return b"part-%0*d.arrow" % (max(5, len(str(self._file_count - 1))), file_index)

    def _get_size(self, file_index: int) -> int:
        if file_index not in self._sizes:
            require_blocking_allowed()
            self._sizes[file_index] = (
                self._compute_size(file_index)
                if self._compute_size
                else self._files.get_or_load(file_index, self._build_file).size
            )
        return self._sizes[file_index]

    def _build_file(self, file_index: int) -> VirtualArrowFile:
        return VirtualArrowFile(self._read_rows(file_index), self._compute_size and self._get_size(file_index))

    def _start_readahead(self, file_index: int) -> None:
        """Build the files after `file_index` in the background. The window grows while files are read in order."""
        if len(self._sequence_lengths) > 64 * _MAX_READAHEAD_FILES:
            self._sequence_lengths.clear()
        self._sequence_lengths[file_index] = sequence_length = self._sequence_lengths.get(file_index - 1, -1) + 1
        if sequence_length >= _TRAILING_FILE_COUNT:
            self._files.pop(file_index - _TRAILING_FILE_COUNT)  # reusing its memory is faster than mapping new pages
        window, previous_window = (
            min(2 * sequence_length, _MAX_READAHEAD_FILES),
            min(2 * sequence_length - 2, _MAX_READAHEAD_FILES),
        )
        for next_index in range(file_index + max(previous_window, 1), min(file_index + window + 1, self._file_count)):
            submit_task("blocks", self._files.get_or_load, next_index, self._build_file)


class TableDirectory(PartFileDirectory):
    """One part file for each block with selected rows. An empty view has one file, for the schema."""

    def __init__(self, view: View) -> None:
        self._view, self._blocks = view, view.list_blocks()
        if blocks := self._blocks:
            size_bounds = PartFileSizeBounds(view)
            super().__init__(
                ROOT_INODE,
                ROOT_INODE,
                blocks.__len__,
                self._read_block,
                lambda file_index: size_bounds.compute_bound(blocks[file_index]),
            )
        else:
            super().__init__(ROOT_INODE, ROOT_INODE, lambda: 1, lambda _: pa.Table.from_batches([], view.schema))

    def _read_block(self, file_index: int) -> pa.Table:
        return self._view.read_block(self._blocks[file_index]).replace_schema_metadata(self._view.schema.metadata)

    def prefetch(self) -> None:
        """Download the blocks into the disk cache until it is full."""
        free_bytes = self._view.table.objects.cache.max_bytes
        for size_bytes in map_with_prefetch(
            "blocks", lambda block: self._view.read_block(block).nbytes, self._blocks, _MAX_READAHEAD_FILES
        ):
            if (free_bytes := free_bytes - size_bytes) < _MAX_READAHEAD_FILES * size_bytes:
                return
