"""The directory `.mldpfs`, which describes the mounted version."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from mldpfs.arrow.arrays import Bytes, as_bytes
from mldpfs.table.query.view import View
from mldpfs.vfs.arrow_files.directory import PartFileDirectory
from mldpfs.vfs.nodes import DIRECTORY_MODE, FILE_MODE, ROOT_INODE, ListedNode, Node, NodeProvider


def build_rows_directory(view: View, inode: int, parent: int) -> PartFileDirectory:
    """Return `.mldpfs/rows`: the rows of a dataset of files, without the column `data`."""
    columns = [column for column in view.columns if column != "data"]
    row_ranges: list[Sequence[int]] = []

    def count_files() -> int:
        row_ranges[:] = view.iter_row_ranges(columns)
        return max(len(row_ranges), 1)

    def read_rows(file_index: int) -> pa.Table:
        start, stop = row_ranges[file_index] if row_ranges else (0, 0)
        if view.selection is not None and stop:
            rows = view.table.take(start + np.flatnonzero(view.selection.mask(start, stop)), columns)
        else:
            rows = view.table.read(start, stop, columns)
        return view.table.materialize(rows, (start, stop), retained_values=view.ordered_values)

    return PartFileDirectory(inode, parent, count_files, read_rows)


class MetadataDirectory(NodeProvider):
    """The directory `.mldpfs`: `version.json`, and `rows/` for a dataset of files."""

    VERSION_INODE_OFFSET, ROWS_INODE_OFFSET = 1, 2  # relative to the directory's inode number

    def __init__(self, inode: int, version_json: bytes, rows: PartFileDirectory | None) -> None:
        self._inode, self._version_json, self._rows = inode, as_bytes(version_json), rows
        self._entries: dict[bytes, Node] = {
            b"version.json": (inode + self.VERSION_INODE_OFFSET, FILE_MODE, len(version_json))
        }
        if rows:
            self._entries[b"rows"] = (inode + self.ROWS_INODE_OFFSET, DIRECTORY_MODE, 0)

    def _get_rows_provider(self, inode: int) -> PartFileDirectory | None:
        """Return the provider of `rows/` if `inode` belongs to it."""
        return self._rows if inode >= self._inode + self.ROWS_INODE_OFFSET else None

    def get_node(self, inode: int) -> Node:
        if rows := self._get_rows_provider(inode):
            return rows.get_node(inode)
        return (inode, DIRECTORY_MODE, 0) if inode == self._inode else self._entries[b"version.json"]

    def lookup(self, directory: int, name: bytes) -> Node | None:
        return rows.lookup(directory, name) if (rows := self._get_rows_provider(directory)) else self._entries.get(name)

    def list(self, directory: int, cursor: int = 0) -> Iterator[ListedNode]:
        if rows := self._get_rows_provider(directory):
            return rows.list(directory, cursor)
        return (
            (name, next_cursor, node)
            for next_cursor, (name, node) in enumerate(self._entries.items(), 1)
            if next_cursor > cursor
        )

    def read(self, inode: int, offset: int, size: int) -> Bytes:
        return (
            rows.read(inode, offset, size)
            if (rows := self._get_rows_provider(inode))
            else self._version_json[offset:][:size]
        )

    def get_parent(self, directory: int) -> int:
        return ROOT_INODE if directory == self._inode else self._inode

    def iter_known_inodes(self) -> Iterator[tuple[int, bytes | None]]:
        yield from ((node[0], name) for name, node in self._entries.items())
        yield from ((inode, None) for inode, _ in (self._rows.iter_known_inodes() if self._rows else ()))

    def release(self) -> None:
        if self._rows:
            self._rows.release()
