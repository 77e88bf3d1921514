"""Detects the imported files that the newest version already contains.

`hints/NAME` in the store lists a hash of (URL, version, digest) for each file that an import has read. A file need not
be read if its current URL and version, with the dataset's digest for its path, hash to a listed value. A stale, missing
or corrupt hint therefore costs time, and never gives wrong bytes.
"""

from collections.abc import Iterable
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from mldpfs.arrow.arrays import combine_chunks, to_numpy
from mldpfs.arrow.hashing import Hashes, Indices, hash_uint64
from mldpfs.errors import MldpfsError
from mldpfs.ingest.listing.file_versions import mask_strong_versions
from mldpfs.spec.packs import CELL_TYPE, DIGEST_BYTES, drop_unused_packs
from mldpfs.store.base import Store
from mldpfs.table.storage.table import Table


def hash_texts(texts: "pa.ChunkedArray | pa.Array") -> Hashes:
    """Return the 64-bit XXH3 hash of each string."""
    return np.fromiter(map(xxh3_64_intdigest, texts.cast(pa.large_binary()).to_pylist()), np.uint64, len(texts))


def get_digest_words(cells: pa.Array) -> NDArray[np.uint64]:
    """Return the digest of each cell as two 64-bit words."""
    digests = cells.field("digest")
    return np.frombuffer(digests.buffers()[1], "<u8", 2 * len(cells), digests.offset * DIGEST_BYTES).reshape(-1, 2)


class PreviousVersion:
    """Looks up a version's cells by path, with 16 bytes of memory per file."""

    def __init__(self, table: Table | None) -> None:
        self._table = table if table and table.manifest.kind == "files" and table.manifest.row_count else None
        if self._table:
            hashes = np.concatenate([hash_texts(rows["path"]) for rows in self._table.reader_by_column["path"].scan()])
            self._row_indices = np.argsort(hashes)
            self._hashes = hashes[self._row_indices]

    def lookup_cells(self, paths: pa.ChunkedArray) -> tuple[pa.Array, Indices]:
        """Return the cell for each of `paths` (null if absent), and the row indices of the cells that exist."""
        if self._table is None:
            return pa.nulls(len(paths), CELL_TYPE), np.zeros(0, np.int64)
        hashes = hash_texts(paths)
        indices = self._hashes.searchsorted(hashes) % len(self._hashes)
        rows = self._row_indices[indices[self._hashes[indices] == hashes]]
        previous_rows = self._table.take(rows, ["path", "data"])
        return drop_unused_packs(combine_chunks(previous_rows["data"])).take(
            pc.index_in(combine_chunks(paths), previous_rows["path"])
        ), rows


class ChangeHints:
    """The hints of one dataset name."""

    def __init__(self, store: Store, name: str) -> None:
        self._store = store
        self._path = f"hints/{name.replace(':', '~')}"
        self._stored_hints = np.zeros(0, np.uint64)
        self._new_hints: list[Hashes] = []
        with suppress(FileNotFoundError):
            data = store.read(self._path, 0, store.get_size(self._path) or 0)
            self._stored_hints = np.sort(np.frombuffer(data, "<u8", len(data) // 8))

    def find_unchanged(self, files: pa.Table, cells: pa.Array) -> NDArray[np.bool_]:
        """Return whether each of `files` is known to contain the bytes of its cell."""
        if not len(self._stored_hints) or cells.null_count == len(cells):
            return np.zeros(len(files), bool)
        hints = _compute_hints(files, cells)
        is_listed = self._stored_hints[self._stored_hints.searchsorted(hints) % len(self._stored_hints)] == hints
        usable = pc.and_(cells.is_valid(), mask_strong_versions(files["version"]))
        return np.asarray(is_listed & to_numpy(usable), bool)

    def add(self, files: pa.Table, cells: pa.Array) -> None:
        self._new_hints.append(_compute_hints(files, cells))

    def save(self, keep_old: bool) -> None:
        """Write the added hints to the store, with the existing ones if `keep_old`. Errors are ignored."""
        parts: Iterable[Hashes] = [self._stored_hints if keep_old else np.zeros(0, np.uint64), *self._new_hints]
        hints = np.unique(np.concatenate(list(parts)))
        if not np.array_equal(hints, self._stored_hints):
            with suppress(MldpfsError, OSError):  # the version is already published
                self._store.with_retry_timeout(5).put(self._path, hints.astype("<u8").tobytes())


def _compute_hints(files: pa.Table, cells: pa.Array) -> Hashes:
    file_hashes = hash_texts(
        pc.binary_join_element_wise(files["url"], files["size"].cast("string"), files["version"], "\0")
    )
    return hash_uint64(file_hashes) ^ get_digest_words(cells)[:, 0]
