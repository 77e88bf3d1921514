"""The sorted paths of a view of files, in shards that load on demand.

A shard covers one segment of the key index's longest run. It also has the entries of the other runs and the empty
directories (each as its path and a slash) in that range, and omits unselected rows, so it may be empty.
"""

import stat
from bisect import bisect_left, bisect_right
from functools import cached_property

import numpy as np
import pyarrow as pa

from mldpfs.arrow.arrays import combine_chunks, from_indices, get_value_offsets, to_numpy
from mldpfs.arrow.hashing import Indices
from mldpfs.arrow.types import is_text
from mldpfs.errors import Corrupt
from mldpfs.table.query.selection import Mask
from mldpfs.table.query.view import View
from mldpfs.table.storage.group_reader import GroupReader, Segment, is_index_segment
from mldpfs.vfs.files.limits import MAX_INDEX_BYTES
from mldpfs.vfs.nonblocking import GuardedCache

INDEX_BITS = 26  # the low bits of a position: the index within its shard
INDEX_MASK = (1 << INDEX_BITS) - 1
_SAMPLE_STRIDE = 16  # every 16th path is a Python object, so that most of a search runs in C
_END_OFFSET = 1 << 30
_NO_ENTRIES = pa.Table.from_batches([], pa.schema({"value": pa.string(), "row": pa.int64(), "size": pa.int64()}))


class Shard:
    """Sorted paths with their rows and sizes. The data is copied, so that it pins no cache entry."""

    def __init__(self, paths: pa.Array, rows: Indices, sizes: Indices, executable: bytes) -> None:
        offsets = get_value_offsets(paths)
        self.count = len(paths)
        self.text: bytes = paths.buffers()[2][offsets[0] : offsets[-1]].to_pybytes() if len(paths) else b""
        self.offsets, self.rows, self.sizes = map(_to_compact_view, (offsets - offsets[0], rows, sizes))
        self.executable = executable  # one flag for each path; empty if no file is executable
        self._samples = [self.get_path(index) for index in range(0, self.count, _SAMPLE_STRIDE)]
        arrays = self.offsets.nbytes + self.rows.nbytes + self.sizes.nbytes
        self.size_bytes = (
            len(self.text) * (_SAMPLE_STRIDE + 1) // _SAMPLE_STRIDE + arrays + len(executable) + 48 * len(self._samples)
        )

    def get_path(self, index: int) -> bytes:
        return self.text[self.offsets[index] : self.offsets[index + 1]]

    def search(self, path: bytes) -> int:
        """Return the index of the first path that is greater than or equal to `path`."""
        high = bisect_left(self._samples, path) * _SAMPLE_STRIDE
        return bisect_left(
            range(self.count), path, max(high - _SAMPLE_STRIDE, 0), min(high, self.count), key=self.get_path
        )


def _to_compact_view(numbers: Indices) -> memoryview:
    """Return `numbers` in the smallest integer type that holds them."""
    return numbers.astype(np.min_scalar_type(int(numbers.max(initial=0)))).data


class _IndexRunReader:
    """Reads ranges of paths from one run of the key index."""

    def __init__(self, group: GroupReader, offset: int) -> None:
        self.group = group
        self.offset = offset
        self.segments: list[Segment] = list(group.iter_segments())
        statistics = group.read_statistics("value")
        self.first_paths = [] if statistics is None else [first.encode() for first in statistics["min"].to_pylist()]

    def read_path_range(self, low: bytes, high: bytes | None) -> list[pa.Table]:
        """Return the entries with `low` <= path < `high`, with row indices relative to the table."""
        end = len(self.first_paths) if high is None else bisect_left(self.first_paths, high)
        tables = []
        for segment in self.segments[max(bisect_right(self.first_paths, low) - 1, 0) : end]:
            entries = _slice_path_range(self.group.load_segment(segment), low, high)
            tables.append(entries.set_column(1, "row", from_indices(to_numpy(entries["row"]) + self.offset)))
        return tables


def _slice_path_range(entries: pa.Table, low: bytes, high: bytes | None) -> pa.Table:
    """Return the `entries` with `low` <= path < `high`. They must be sorted by the path in their first column."""
    paths = combine_chunks(entries[0])

    def find_index(bound: bytes) -> int:
        return bisect_left(paths, bound, key=lambda path: path.as_buffer().to_pybytes())

    start = find_index(low)
    return entries.slice(start, (len(paths) if high is None else find_index(high)) - start)


def _is_path_index(segment: pa.Table) -> bool:
    return is_index_segment(segment) and "size" in segment.column_names and is_text(segment["value"].type)


class PathIndex:
    """Maps paths to positions. A position is a shard index followed by `INDEX_BITS` of index within the shard."""

    def __init__(self, view: View) -> None:
        self._view = view
        table = view.table
        runs = [
            _IndexRunReader(GroupReader(table.objects, run.group, _is_path_index), run.row_offset)
            for run in table.manifest.indexes["path"]
        ]
        self._runs = sorted(runs, key=lambda run: -run.group.group.row_count)
        self._bounds = self._runs[0].first_paths[1:] if runs else []  # where each shard but the first starts
        self._shards: GuardedCache[int, Shard] = GuardedCache(MAX_INDEX_BYTES, lambda shard: shard.size_bytes)
        self.shard_count = len(self._bounds) + 1
        self.loaded_shard_indices: set[int] = set()

    def get_shard(self, shard_index: int) -> Shard:
        return self._shards.peek(shard_index) or self._shards.get_or_load(shard_index, self._load_shard)

    def seek(self, path: bytes) -> tuple[int, Shard] | None:
        """Return the position and shard of the first path that is greater than or equal to `path`."""
        for shard_index in range(bisect_right(self._bounds, path), self.shard_count):
            shard = self.get_shard(shard_index)
            if (index := shard.search(path)) < shard.count:
                return shard_index << INDEX_BITS | index, shard
        return None

    def find(self, path: bytes) -> tuple[int, Shard] | None:
        """Return the position and shard of `path`, or None if it is absent."""
        shard_index = bisect_right(self._bounds, path)
        shard = self.get_shard(shard_index)
        index = shard.search(path)
        return (
            (shard_index << INDEX_BITS | index, shard)
            if index < shard.count and shard.get_path(index) == path
            else None
        )

    def can_contain(self, shard_index: int, prefix: bytes) -> bool:
        """Return whether the paths with `prefix`, which start in an earlier shard, can continue in this one."""
        return shard_index < self.shard_count and self._bounds[shard_index - 1].startswith(prefix)

    def _load_shard(self, shard_index: int) -> Shard:
        low = self._bounds[shard_index - 1] if shard_index else b""
        high = self._bounds[shard_index] if shard_index < len(self._bounds) else None
        tables = [table for run in self._runs for table in run.read_path_range(low, high)]
        if self._view.selection is not None:
            tables = [
                table.take(from_indices(np.flatnonzero(self._selection_mask[to_numpy(table["row"])])))
                for table in tables
            ]
        empty_directories, executables = (_slice_path_range(table, low, high) for table in self._side_entries)
        if len(empty_directories):
            zeros = from_indices(np.zeros(len(empty_directories), np.int64))
            tables.append(empty_directories.append_column("row", zeros).append_column("size", zeros))
        entries = pa.concat_tables(tables, promote_options="permissive") if tables else _NO_ENTRIES
        if len(tables) > 1:
            entries = entries.sort_by("value")
        paths, rows, sizes = combine_chunks(entries["value"]), to_numpy(entries["row"]), to_numpy(entries["size"])
        row_limit = max(self._view.table.manifest.row_count, 1)  # an empty directory has the row 0
        if len(paths) > INDEX_MASK or (len(paths) and (sizes.min() < 0 or rows.min() < 0 or rows.max() >= row_limit)):
            raise Corrupt("the index of this version's paths is malformed")
        flags = b""
        if len(executables):
            import pyarrow.compute as pc  # slow to import, and most datasets have no such files

            flags = to_numpy(pc.is_in(paths, combine_chunks(executables[0]).cast(paths.type))).tobytes()
        self.loaded_shard_indices.add(shard_index)
        return Shard(paths, rows, sizes, flags)

    @cached_property
    def _selection_mask(self) -> Mask:
        assert self._view.selection is not None
        rows = self._view.table.manifest.row_count
        return self._view.selection.mask(0, rows) if rows else np.zeros(0, np.bool_)

    @cached_property
    def _side_entries(self) -> tuple[pa.Table, pa.Table]:
        """The sorted empty directories and executable files. A selection has no empty directories."""
        side_table = self._view.table.read_side_table("tree")
        if side_table is None:
            return _NO_ENTRIES, _NO_ENTRIES
        import pyarrow.compute as pc

        is_directory = (to_numpy(side_table["mode"]) & stat.S_IFDIR) != 0
        paths = side_table["path"].cast(pa.string())
        directories = paths.take(from_indices(np.flatnonzero(is_directory & (self._view.selection is None))))
        files = paths.take(from_indices(np.flatnonzero(~is_directory)))
        directories = pc.utf8_replace_slice(directories, _END_OFFSET, _END_OFFSET, "/")
        return _sort_paths(directories), _sort_paths(files)


def _sort_paths(paths: pa.ChunkedArray) -> pa.Table:
    return pa.table({"value": paths.sort()}).combine_chunks()
