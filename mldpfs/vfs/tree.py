"""The complete file tree: the data and the unlisted metadata directory `.mldpfs`."""

import json
import stat
from collections.abc import Iterator
from datetime import datetime

from mldpfs.arrow.arrays import Bytes
from mldpfs.table.query.view import View
from mldpfs.versions.access.resolved_version import ResolvedVersion
from mldpfs.vfs.arrow_files.directory import TableDirectory
from mldpfs.vfs.files.directory import FilesDirectory
from mldpfs.vfs.metadata_directory import MetadataDirectory, build_rows_directory
from mldpfs.vfs.nodes import DIRECTORY_MODE, ROOT_INODE, ListedNode, Node, NodeProvider

METADATA_DIRECTORY_NAME = b".mldpfs"
_METADATA_INODE = 1 << 62  # this and all higher inode numbers belong to the metadata directory


class FileTree(NodeProvider):
    """A view of a version as a file tree.

    It does not enforce the version's terms: the caller must check `resolved_version` periodically.
    """

    def __init__(self, resolved_version: ResolvedVersion, where: str | None = None, split: str | None = None) -> None:
        self.resolved_version = resolved_version
        self.view = view = View.from_table(resolved_version.table).select(None, where, split)
        self.mtime = _compute_mtime(resolved_version)
        manifest, kind = resolved_version.table.manifest, resolved_version.table.manifest.kind
        self.size_bytes = manifest.size * len(view) // max(manifest.row_count, 1)  # estimated for a selection
        self.description = {
            "ref": str(resolved_version.ref),
            "name": resolved_version.ref.full_name,
            "version": str(resolved_version.record.version),
            "kind": kind,
            "split": split,
            "where": where,
            "rows": len(view),
            "published": resolved_version.record.entry["time"],
            "columns": {field.name: str(field.type) for field in view.schema},
        }
        self._data = FilesDirectory(view) if kind == "files" else TableDirectory(view)
        version_json = json.dumps(self.description, indent=2).encode() + b"\n"
        self._metadata = MetadataDirectory(
            _METADATA_INODE,
            version_json,
            build_rows_directory(view, _METADATA_INODE + MetadataDirectory.ROWS_INODE_OFFSET, _METADATA_INODE)
            if kind == "files"
            else None,
        )

    def find(self, path: bytes) -> Node | None:
        """Return the node at the slash-separated `path`, or None if there is none."""
        node: Node | None = (ROOT_INODE, DIRECTORY_MODE, 0)
        for name in filter(None, path.split(b"/")):
            node = self.lookup(node[0], name) if node and stat.S_ISDIR(node[1]) else None
        return node

    def get_node(self, inode: int) -> Node:
        return (self._data if inode < _METADATA_INODE else self._metadata).get_node(inode)

    def lookup(self, directory: int, name: bytes) -> Node | None:
        node = (self._data if directory < _METADATA_INODE else self._metadata).lookup(directory, name)
        return node or (
            self._metadata.get_node(_METADATA_INODE)
            if directory == ROOT_INODE and name == METADATA_DIRECTORY_NAME
            else None
        )

    def list(self, directory: int, cursor: int = 0) -> Iterator[ListedNode]:
        return (self._data if directory < _METADATA_INODE else self._metadata).list(directory, cursor)

    def read(self, inode: int, offset: int, size: int) -> Bytes:
        return (self._data if inode < _METADATA_INODE else self._metadata).read(inode, offset, size)

    def get_parent(self, directory: int) -> int:
        return (self._data if directory < _METADATA_INODE else self._metadata).get_parent(directory)

    def iter_known_inodes(self) -> Iterator[tuple[int, bytes | None]]:
        yield ROOT_INODE, None
        yield _METADATA_INODE, METADATA_DIRECTORY_NAME
        yield from ((inode, None) for inode, _ in self._metadata.iter_known_inodes())
        yield from self._data.iter_known_inodes()

    def prefetch(self) -> None:
        """Download the view into the disk cache until it is complete or the cache is full."""
        self._data.prefetch()

    def release(self) -> None:
        self._data.release()
        self._metadata.release()


def _compute_mtime(resolved_version: ResolvedVersion) -> int:
    """Return the publication time in whole seconds, raised to exceed that of every earlier version.

    Some tools compare modification times only to the second.
    """
    mtime = 0
    for record in resolved_version.history.records.values():
        mtime = max(mtime + 1, int(datetime.fromisoformat(record.entry["time"]).timestamp()))
        if record.version == resolved_version.record.version:
            break
    return mtime
