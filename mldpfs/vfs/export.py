"""Export of a dataset of files to a directory."""

import glob
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any

import numpy as np
from fsspec.implementations.local import LocalFileSystem

from mldpfs.arrow.arrays import BytesLike, combine_chunks, from_indices
from mldpfs.errors import Corrupt
from mldpfs.runtime.pools import submit_task
from mldpfs.spec.packs import ExtentArrays
from mldpfs.spec.path_encoding import check_relative_path, decode_path
from mldpfs.table.query.view import View
from mldpfs.table.storage.group_reader import add_row_context
from mldpfs.table.storage.pack_reader import stream_cell
from mldpfs.vfs.nodes import DIRECTORY_MODE

_MAX_PENDING_BLOCKS = 8


def export_files(
    view: View, fs: Any, root: str, on_rows_written: Callable[[int], object], empty_directories: bool
) -> None:
    """Write the files of `view` under `root`, which is new or empty and is restored after a failure.

    `on_rows_written` receives the row count of each block, and may raise to abort the export.
    """
    tree = view.table.read_side_table("tree")
    modes = {} if tree is None else dict(zip(tree["path"].to_pylist(), tree["mode"].to_pylist(), strict=True))
    output_directory = (_LocalOutputDirectory if isinstance(fs, LocalFileSystem) else _OutputDirectory)(fs, root, modes)
    view, root_existed = view.select(["path", "data"]), fs.isdir(root)
    pending: list[Future[int]] = []
    try:
        output_directory.make_directory(root)
        for block_index in view.list_blocks():
            pending.append(submit_task("blocks", _export_block, view, block_index, output_directory))
            if len(pending) == _MAX_PENDING_BLOCKS:
                on_rows_written(pending[0].result())
                del pending[0]
        for future in pending:
            on_rows_written(future.result())
        for path in (path for path, mode in modes.items() if mode == DIRECTORY_MODE and empty_directories):
            output_directory.make_directory(output_directory.prepare_path(path))
    except BaseException:
        output_directory.stopped.set()
        wait(pending)
        with suppress(OSError):
            output_directory.remove_all()
            if not root_existed:
                fs.rmdir(root)
        raise


def _export_block(view: View, block_index: int, output_directory: "_OutputDirectory") -> int:
    """Write the files of one block and return their count."""
    rows = view.read_stored_block(block_index)
    paths, extents = rows["path"].to_pylist(), ExtentArrays(combine_chunks(rows["data"]))
    if rows["path"].null_count or rows["data"].null_count:
        raise Corrupt("a file of this version has no path or no contents: export it with `format='parquet'`")
    is_large = np.diff(extents.row_starts) > 1
    small_indices = np.flatnonzero(~is_large)
    if len(small_indices):
        cells = view.table.read_cells(
            rows["data"].take(from_indices(small_indices)), view.get_block_range(block_index), "data", False
        )
        output_directory.write_all([paths[row] for row in small_indices.tolist()], [cell or b"" for cell in cells])
    for row in np.flatnonzero(is_large).tolist():
        try:
            output_directory.write(paths[row], stream_cell(view.table.objects, extents.list_row_extents(row)))
        except Corrupt as error:
            raise add_row_context(error, *view.get_block_range(block_index), ["data"]) from error
    return len(rows)


class _OutputDirectory:
    """An export destination on any fsspec filesystem. File modes are not preserved."""

    def __init__(self, fs: Any, root: str, modes: dict[str, int]) -> None:
        self.stopped = threading.Event()
        self._fs, self._root, self._modes = fs, root, modes
        self._created_directories: set[str] = set()
        self._top_level_names: set[str] = set()

    def prepare_path(self, path: str) -> str:
        """Return the output path for the stored `path`, and create its parent directory."""
        path = decode_path(check_relative_path(path))
        output_path = f"{self._root}/{path}"
        self._top_level_names.add(path.partition("/")[0])
        self.make_directory(output_path.rpartition("/")[0])
        return output_path

    def make_directory(self, output_path: str) -> None:
        if output_path not in self._created_directories:
            if "s3" not in self._fs.protocol:  # on S3, makedirs would try to create the bucket
                self._fs.makedirs(output_path, exist_ok=True)
            self._created_directories.add(output_path)

    def write_all(self, paths: Sequence[str], contents: Sequence[BytesLike]) -> None:
        self._fs.pipe(dict(zip(map(self.prepare_path, paths), map(bytes, contents), strict=True)))

    def write(self, path: str, chunks: Iterable[BytesLike]) -> None:
        with self._open(path) as file:
            for chunk in chunks:
                if self.stopped.is_set():
                    raise InterruptedError
                file.write(memoryview(chunk))  # type: ignore[arg-type]

    def remove_all(self) -> None:
        """Remove everything that this export created under the root."""
        for name in self._top_level_names:
            output_path = f"{self._root}/{name}"
            with suppress(FileNotFoundError):
                if isinstance(self._fs, LocalFileSystem) or not glob.has_magic(output_path):
                    self._fs.rm(output_path, recursive=True)
                else:  # a remote `rm` expands globs, in fsspec 2025 even escaped ones
                    for path in self._fs.find(output_path):
                        self._fs.rm_file(path)

    def _open(self, path: str) -> Any:
        return self._fs.open(self.prepare_path(path), "wb")


class _LocalOutputDirectory(_OutputDirectory):
    """An export destination on the local disk, which preserves the executable bit."""

    def write_all(self, paths: Sequence[str], contents: Sequence[BytesLike]) -> None:
        for path, content in zip(paths, contents, strict=True):
            descriptor, remaining = self._create(path), memoryview(content)  # type: ignore[arg-type]
            try:
                while remaining:
                    remaining = remaining[os.write(descriptor, remaining) :]
            finally:
                os.close(descriptor)

    def _open(self, path: str) -> Any:
        return open(self._create(path), "wb")

    def _create(self, path: str) -> int:
        # O_EXCL detects two names that collide on this filesystem, for example by case.
        mode = 0o777 if path in self._modes else 0o666
        return os.open(self.prepare_path(path), os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
