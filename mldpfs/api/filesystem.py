"""The fsspec filesystem `mldpfs://`."""

import errno
import io
from datetime import datetime, timezone
from typing import Any, NoReturn

from fsspec import AbstractFileSystem
from fsspec.spec import AbstractBufferedFile
from typing_extensions import Unpack

from mldpfs.spec.packs import CHUNK_BYTES
from mldpfs.versions.settings import Settings
from mldpfs.versions.settings_keywords import SettingsKeywords
from mldpfs.vfs.store_tree import FileInfo, StoreTree, make_os_error


class MldpfsFileSystem(AbstractFileSystem):  # type: ignore[misc]
    """A read-only fsspec filesystem with the files that a mount shows, at `mldpfs://NAME[:PART][@VERSION]/PATH`.

    An instance resolves each name once and stays on that version, also when it is forked or pickled.

    Args:
        split: A split name, which selects the rows of that split.
        where: A SQL condition on one row, which selects the rows.
        **settings: See `SettingsKeywords`.
    """

    protocol = "mldpfs"
    cachable = False  # or a name would stay on an old version for the life of the process

    def __init__(
        self, split: str | None = None, where: str | None = None, **settings: Unpack[SettingsKeywords]
    ) -> None:
        super().__init__()
        self._tree = StoreTree(Settings(**settings), where, split)

    def __reduce__(self) -> tuple[object, ...]:
        return (*super().__reduce__(), {"_tree": self._tree})

    def info(self, path: str, **_: Any) -> FileInfo:
        return self._tree.get_info(self._strip_protocol(path))

    def ls(self, path: str, detail: bool = True, **_: Any) -> list[FileInfo] | list[str]:
        entries = self._tree.list_entries(self._strip_protocol(path))
        return entries if detail else [info["name"] for info in entries]

    # fsspec's own versions of these three would report an outage as a missing file.
    def exists(self, path: str, **_: Any) -> bool:
        return self._tree.get_entry_type(self._strip_protocol(path)) is not None

    def isfile(self, path: str) -> bool:
        return self._tree.get_entry_type(self._strip_protocol(path)) == "file"

    def isdir(self, path: str) -> bool:
        return self._tree.get_entry_type(self._strip_protocol(path)) == "directory"

    def modified(self, path: str) -> datetime:
        file_tree, _node = self._tree.find_node(self._strip_protocol(path))
        return datetime.fromtimestamp(file_tree.mtime, timezone.utc)

    created = modified

    def cat_file(self, path: str, start: int | None = None, end: int | None = None, **_: Any) -> bytes:
        return self._tree.read_file(self._strip_protocol(path), start, end)

    def _open(self, path: str, mode: str = "rb", **_: Any) -> io.IOBase:
        if mode != "rb":
            self._raise_read_only(path)
        _file_tree, (_inode, _mode, size) = self._tree.find_file(path)
        return _BufferedFile(self, path, size=size, block_size=CHUNK_BYTES, cache_type="readahead")

    def _raise_read_only(self, path: object = None, *_: Any, **__: Any) -> NoReturn:
        raise make_os_error(errno.EROFS, path)

    mkdir = makedirs = rmdir = rm = rm_file = cp_file = mv = touch = pipe_file = put_file = _raise_read_only


class _BufferedFile(AbstractBufferedFile):  # type: ignore[misc]
    def _fetch_range(self, start: int, end: int) -> bytes:
        data: bytes = self.fs.cat_file(self.path, start, end)
        return data
