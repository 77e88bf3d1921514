"""Reads listed files into packs, except those that the newest version already contains."""

import threading
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, chain, compress
from operator import ne
from time import perf_counter

import numpy as np
import pyarrow as pa

from mldpfs.arrow.arrays import Bytes, BytesLike, as_bytes, combine_chunks, to_numpy
from mldpfs.arrow.hashing import Hashes, Indices, hash_uint64
from mldpfs.external.file_info import ExternalFile
from mldpfs.external.reader import ExternalFileReader
from mldpfs.external.urls import is_local
from mldpfs.ingest.files.change_detection import ChangeHints, PreviousVersion, hash_texts
from mldpfs.ingest.files.pointers import IS_POINTER_COLUMN, mask_pointers
from mldpfs.runtime.buffers import allocate_pooled_buffer
from mldpfs.runtime.pools import map_all, map_with_prefetch
from mldpfs.spec.packs import CELL_TYPE, Cell, build_cell_array, compute_cell_digest
from mldpfs.spec.path_encoding import decode_path
from mldpfs.store.uploader import Uploader
from mldpfs.table.storage.chunker import split_by_content
from mldpfs.table.storage.pack_writer import pack_large_cell, pack_small_cells

PREVIOUS_CELL_COLUMN, IS_UNCHANGED_COLUMN = "\0old", "\0unchanged"  # NUL avoids capture names

_MIN_ROW_BYTES = 256  # limits the row count of a batch
_MAX_PENDING_BATCHES = 8
_READER_COUNT = 32  # per batch
_TINY_BYTES = 64 << 10  # below this average size, system calls dominate
_SLOW_SECONDS, _SLOW_READS = 100e-6, 16  # this many consecutive slow reads indicate disk I/O
_MAX_UNLOCKED_CHUNKS = 8  # larger files are copied one at a time, each with all connections


class FilePacker:
    """Reads files concurrently and uploads them as packs."""

    def __init__(
        self, reader: ExternalFileReader, uploader: Uploader, pack_bytes: int, advance: Callable[[int], object]
    ) -> None:
        self._reader = reader
        self._uploader = uploader
        self._pack_bytes = pack_bytes
        self._advance = advance
        self._tiny_files_lock, self._huge_file_lock = threading.Lock(), threading.Lock()
        self._stopped = False

    def pack(self, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
        """Yield the listing `tables`, from `add_previous_cells`, with the column `data`.

        The same listing always gives the same packs, so a retry finds those of the first attempt in the store.
        """

        def get_sizes(rows: pa.Table) -> Indices:
            return np.where(to_numpy(rows[IS_UNCHANGED_COLUMN]), 0, to_numpy(rows["size"])).clip(_MIN_ROW_BYTES)

        def hash_paths(rows: pa.Table) -> Hashes:
            return hash_uint64(hash_texts(rows["path"]))  # mixed again, because the rows are sorted by this hash

        try:
            yield from map_with_prefetch(
                "blocks",
                self._pack_batch,
                split_by_content(tables, self._pack_bytes, get_sizes, hash_paths),
                _MAX_PENDING_BATCHES,
            )
        finally:
            self._stopped = True

    def _pack_batch(self, rows: pa.Table) -> pa.Table:
        """Return `rows` with their cells. The new small files share one pack."""
        previous_cells, is_unchanged, sizes = (
            combine_chunks(rows[PREVIOUS_CELL_COLUMN]),
            to_numpy(rows[IS_UNCHANGED_COLUMN]),
            to_numpy(rows["size"]),
        )
        is_large = sizes > self._pack_bytes
        small_indices, large_indices = (
            np.flatnonzero(~is_unchanged & ~is_large),
            np.flatnonzero(~is_unchanged & is_large),
        )
        joined, digests = self._read_small(_to_external_files(rows, small_indices))
        is_pointer = np.zeros(len(rows), bool)
        is_pointer[small_indices] = mask_pointers(joined, sizes[small_indices])
        is_new = np.array(list(map(ne, digests, previous_cells.take(small_indices).flatten()[0].to_pylist())), bool)
        if not is_new.all():  # files with a new version but the same bytes reuse their cells
            joined, digests = joined[np.repeat(is_new, sizes[small_indices])], list(compress(digests, is_new))
        new_indices = small_indices[is_new]
        cells = [previous_cells, pack_small_cells(self._uploader, joined, sizes[new_indices], digests)]
        self._advance(int(sizes[is_unchanged | ~is_large].sum()))
        cells.append(build_cell_array(list(map(self._copy_large, _to_external_files(rows, large_indices)))))
        cell_indices = np.arange(len(rows))
        cell_indices[np.concatenate([new_indices, large_indices])] = len(rows) + np.arange(
            len(new_indices) + len(large_indices)
        )
        rows = rows.append_column(IS_POINTER_COLUMN, pa.array(is_pointer))
        return rows.append_column(pa.field("data", CELL_TYPE), pa.concat_arrays(cells).take(cell_indices))

    def _read_small(self, files: list[ExternalFile]) -> tuple[Bytes, list[bytes]]:
        """Return the concatenated contents of `files`, and the digest of each."""
        ends = list(accumulate(file.size for file in files))
        joined = allocate_pooled_buffer(ends[-1] if files else 0)

        def read(index: int) -> bytes:
            content = joined[ends[index] - files[index].size : ends[index]]
            self._reader.read_into(files[index], 0, content)
            return compute_cell_digest(content)

        digests: list[bytes] = []
        if files and is_local(files[0].url) and len(joined) < _TINY_BYTES * len(files):
            # One thread is faster than several that contend for the GIL, until reads wait for the disk.
            with self._tiny_files_lock:
                slow_count = 0
                while len(digests) < len(files) and slow_count < _SLOW_READS:
                    start_time = perf_counter()
                    digests.append(read(len(digests)))
                    slow_count = slow_count + 1 if perf_counter() - start_time > _SLOW_SECONDS else 0
        remaining = range(len(digests), len(files))
        step = len(remaining) // _READER_COUNT + 1
        batches = [remaining[index : index + step] for index in range(0, len(remaining), step)]
        digests += chain.from_iterable(map_all("requests", lambda batch: list(map(read, batch)), batches))
        return as_bytes(joined), digests

    def _copy_large(self, file: ExternalFile) -> Cell:
        """Upload `file` as several packs and return its cell."""

        def read(start: int) -> BytesLike:
            if self._stopped:
                raise InterruptedError
            chunk = self._reader.read(file, start, min(start + self._pack_bytes, file.size))
            self._advance(len(chunk))
            return chunk

        def pack(max_pending: int) -> Cell:
            chunks = map_with_prefetch("requests", read, starts, 1 if is_local(file.url) else max_pending)
            return pack_large_cell(self._uploader, chunks, max_pending)

        starts = range(0, file.size, self._pack_bytes)
        if len(starts) <= _MAX_UNLOCKED_CHUNKS:
            return pack(2)
        with self._huge_file_lock:
            return pack(_MAX_PENDING_BATCHES)


def _to_external_files(rows: pa.Table, indices: Indices) -> list[ExternalFile]:
    urls, sizes, versions = (
        column.to_pylist() for column in rows.select(["url", "size", "version"]).take(indices).columns
    )
    return list(map(ExternalFile, map(decode_path, urls), sizes, versions))


def add_previous_cells(
    rows: pa.Table, previous: PreviousVersion, hints: ChangeHints | None, reordered: bool
) -> pa.Table:
    """Return `rows` with each file's cell in the newest version, and whether the file is known to be unchanged."""
    previous_cells, row_indices = previous.lookup_cells(rows["path"])
    if reordered and (np.diff(row_indices) < 0).sum() > len(row_indices) / 4:
        previous_cells = pa.nulls(len(rows), CELL_TYPE)  # every block would need every old pack
    is_unchanged = hints.find_unchanged(rows, previous_cells) if hints else np.zeros(len(rows), bool)
    return rows.append_column(PREVIOUS_CELL_COLUMN, previous_cells).append_column(
        IS_UNCHANGED_COLUMN, pa.array(is_unchanged)
    )
