"""The files of every version in a store, at paths of the form `NAME[:PART][@VERSION]/PATH`."""

import errno
import os
import stat
import threading
from typing import Any

from mldpfs.errors import InvalidArgument, NotFound
from mldpfs.runtime.fork import ProcessLocal
from mldpfs.spec.refs import Ref
from mldpfs.versions.access.resolved_version import ResolvedVersion
from mldpfs.versions.log.store_histories import read_histories
from mldpfs.versions.settings import Settings
from mldpfs.vfs.nodes import Node
from mldpfs.vfs.tree import FileTree

FileInfo = dict[str, Any]


def make_os_error(error_number: int, path: object) -> OSError:
    return OSError(error_number, os.strerror(error_number), path)


class StoreTree:
    """Resolves each reference once. A fork or a pickled copy stays on the same versions."""

    def __init__(
        self,
        settings: Settings,
        where: str | None,
        split: str | None,
        versions: dict[str, ResolvedVersion] | None = None,
    ) -> None:
        self._settings, self._where, self._split = settings, where, split
        self._versions = versions or {}
        self._trees: ProcessLocal[dict[str, FileTree]] = ProcessLocal(dict)
        self._open_lock = ProcessLocal(threading.Lock)

    def __reduce__(self) -> tuple[object, ...]:
        return StoreTree, (self._settings, self._where, self._split, self._versions)

    def get_info(self, path: str) -> FileInfo:
        """Return fsspec's description of `path`, or raise FileNotFoundError."""
        return _make_info(path, *self.find_node(path)) if path else _make_directory_info("")

    def get_entry_type(self, path: str) -> str | None:
        """Return "file", "directory" or None. An outage raises an error."""
        try:
            return str(self.get_info(path)["type"])
        except FileNotFoundError:
            return None

    def list_entries(self, path: str) -> list[FileInfo]:
        """Describe the children of a directory, or a file itself. The root lists the names in the store."""
        if not path:
            histories = read_histories(self._settings.open_reader().store)
            return [_make_directory_info(name) for name, history in histories.items() if history.get_newest()]
        tree, node = self.find_node(path)
        if not stat.S_ISDIR(node[1]):
            return [_make_info(path, tree, node)]
        return [_make_info(f"{path}/{os.fsdecode(name)}", tree, child) for name, _, child in tree.list(node[0])]

    def read_file(self, path: str, start: int | None, end: int | None) -> bytes:
        """Return the bytes of a file from `start` to `end`, which are interpreted as in a slice."""
        tree, (inode, _mode, size) = self.find_file(path)
        start, end, _step = slice(start, end).indices(size)
        return tree.read(inode, start, max(end - start, 0)).tobytes()

    def find_node(self, path: str) -> tuple[FileTree, Node]:
        """Return the tree and the node of `path`, or raise FileNotFoundError."""
        ref, _, relative_path = path.lstrip("/").partition("/")
        tree = self._trees.get().get(ref) or self._open_tree(ref)
        tree.resolved_version.check_access()
        if node := tree.find(os.fsencode(relative_path)):
            return tree, node
        raise make_os_error(errno.ENOENT, path)

    def find_file(self, path: str) -> tuple[FileTree, Node]:
        tree, node = self.find_node(path)
        if stat.S_ISDIR(node[1]):
            raise make_os_error(errno.EISDIR, path)
        return tree, node

    def _open_tree(self, ref: str) -> FileTree:
        with self._open_lock.get():
            if ref not in self._versions:
                try:
                    self._versions[ref] = ResolvedVersion(Ref.parse(ref), self._settings)
                except (NotFound, InvalidArgument) as error:
                    raise FileNotFoundError(
                        errno.ENOENT, f"{error} (to use another store, set `store=`)", ref
                    ) from error
            if ref not in self._trees.get():
                self._trees.get()[ref] = FileTree(self._versions[ref], self._where, self._split)
            return self._trees.get()[ref]


def _make_info(path: str, tree: FileTree, node: Node) -> FileInfo:
    """Return fsspec's description of `node`."""
    inode, mode, size = node
    entry_type = "directory" if stat.S_ISDIR(mode) else "file"
    return {"name": path, "type": entry_type, "size": size, "mode": mode, "ino": inode, "mtime": tree.mtime}


def _make_directory_info(path: str) -> FileInfo:
    return {"name": path, "type": "directory", "size": 0}
