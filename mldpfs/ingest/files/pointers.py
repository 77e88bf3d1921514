"""Git LFS pointers among imported files. They are stored as they are, because a source code dataset may hold some."""

import logging

import pyarrow as pa
import pyarrow.compute as pc

from mldpfs.arrow.arrays import Bytes, compute_offsets, to_numpy
from mldpfs.arrow.hashing import Indices
from mldpfs.errors import format_values
from mldpfs.table.query.selection import Mask

log = logging.getLogger("mldpfs")

IS_POINTER_COLUMN = "\0pointer"  # NUL keeps the name distinct from any capture

_POINTER_PREFIX = b"version https://git-lfs.github.com/spec/"
_MAX_EXAMPLE_COUNT = 3


def mask_pointers(contents: Bytes, sizes: Indices) -> Mask:
    """Return whether each file is a Git LFS pointer. `contents` is the concatenation of the files."""
    buffers = [None, pa.py_buffer(compute_offsets(sizes)), pa.py_buffer(contents)]
    return to_numpy(pc.starts_with(pa.Array.from_buffers(pa.large_binary(), len(sizes), buffers), _POINTER_PREFIX))


class PointerCounter:
    """Counts the pointers of one import, for a single warning at its end."""

    def __init__(self) -> None:
        self._count = 0
        self._example_paths: list[str] = []

    def add(self, rows: pa.Table) -> None:
        """Count the `rows` that `IS_POINTER_COLUMN` marks."""
        paths = rows["path"].filter(rows[IS_POINTER_COLUMN])
        self._count += len(paths)
        self._example_paths += paths[: _MAX_EXAMPLE_COUNT - len(self._example_paths)].to_pylist()

    def log_warning(self) -> None:
        if self._count:
            log.warning(
                "%s file(s) are Git LFS pointers, not the data, such as %s: run `git lfs pull` and import again",
                f"{self._count:,}",
                format_values(self._example_paths),
            )
