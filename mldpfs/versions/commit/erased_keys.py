"""Erased keys, stored as hashes so that later versions can exclude them.

Each erasure has one file of hashes. It is outside the log, so readers never fetch it.
"""

import hashlib
import logging
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from mldpfs.arrow.arrays import Bytes
from mldpfs.arrow.hashing import Indices
from mldpfs.arrow.slices import copy_nested_slices
from mldpfs.arrow.types import get_decoded_type, is_sortable
from mldpfs.cache.disk import derive_cache_key
from mldpfs.cache.object_reader import ObjectReader
from mldpfs.errors import Corrupt, format_values
from mldpfs.runtime.pools import map_all
from mldpfs.spec.log_entries import Entry
from mldpfs.spec.objects import compute_digest
from mldpfs.store.base import Store
from mldpfs.table.erase.dictionaries import drop_unused_dictionary_values
from mldpfs.table.index.key_lookup import encode_keys_as_text
from mldpfs.table.query.selection import Mask
from mldpfs.table.storage.table import Table
from mldpfs.versions.log.log import create_entry

log = logging.getLogger("mldpfs")

ERASED_DIRECTORY = "erased"
_HASH_BYTES = 32


def encode_keys(keys: "pa.Array | pa.ChunkedArray") -> list[bytes]:
    """Return each key's canonical text in UTF-8. Binary keys are unchanged."""
    encoded_keys: list[bytes] = encode_keys_as_text(keys).to_pylist()
    return encoded_keys


def hash_keys(dataset: str, keys: "pa.Array | pa.ChunkedArray") -> Iterator[bytes]:
    """Return the SHA-256 of each key, salted with the dataset's name. A null key gives empty bytes."""
    salt, sha256 = dataset.encode() + b"\0", hashlib.sha256
    return (b"" if key is None else sha256(salt + key).digest() for key in encode_keys(keys))


def store_erased_hashes(store: Store, column: str, hashes: Collection[bytes], reason: str) -> Entry:
    """Store `hashes`, and return the uncommitted `erase` entry that references them."""
    data = b"".join(sorted(hashes))
    store.put(f"{ERASED_DIRECTORY}/{compute_digest(data)}", data)
    return create_entry("erase", column=column, keys=len(hashes), hashes=compute_digest(data), reason=reason)


def load_erased_hashes(objects: ObjectReader, erasures: Iterable[Entry]) -> set[bytes]:
    """Return the key hashes of the `erase` entries, read through the disk cache."""

    def download(entry: Entry) -> Bytes:
        path = f"{ERASED_DIRECTORY}/{entry['hashes']}"
        with suppress(FileNotFoundError):
            if compute_digest(data := objects.store.read(path, 0, entry["keys"] * _HASH_BYTES)) == entry["hashes"]:
                return data
        raise Corrupt(f"{objects.store.url}/{path}, a list of erased keys, is missing or corrupt: restore it")

    def read(entry: Entry) -> bytes:
        return objects.cache.get_or_create(
            derive_cache_key("erased", entry["hashes"]), lambda: download(entry)
        ).tobytes()

    files = map_all("objects", read, erasures)
    return {data[offset : offset + _HASH_BYTES] for data in files for offset in range(0, len(data), _HASH_BYTES)}


class ErasedKeys:
    """The erased keys of one dataset or part. It collects the keys that it matches for a warning. It is thread-safe."""

    def __init__(self, objects: ObjectReader, dataset: str, erasures: list[Entry]) -> None:
        self._objects = objects
        self.dataset = dataset
        self.skipped_keys: dict[Any, None] = {}
        self.load_erasures(erasures)

    def load_erasures(self, erasures: list[Entry]) -> None:
        """Replace the hashes with those of the `erase` entries."""
        self.hashes = load_erased_hashes(self._objects, erasures)
        self._columns = {entry["column"] for entry in erasures}

    def __bool__(self) -> bool:
        return bool(self.hashes)

    def compute_mask(self, keys: "pa.Array | pa.ChunkedArray") -> Mask:
        """Return a mask that is true for each erased key, and add those keys to `skipped_keys`."""
        if not self:
            return np.zeros(len(keys), np.bool_)
        erased = np.fromiter(map(self.hashes.__contains__, hash_keys(self.dataset, keys)), np.bool_, len(keys))
        self.skipped_keys.update(dict.fromkeys(keys.filter(erased).to_pylist()))
        return erased

    def drop_erased_rows(self, rows: pa.Table, key: str | None) -> pa.Table:
        """Return `rows` without the rows that have an erased key, and without their dictionary entries."""
        for column in self._list_key_columns(rows.schema, key):
            if (erased := self.compute_mask(rows[column])).any():
                rows = copy_nested_slices(rows).filter(~erased)
        return drop_unused_dictionary_values(rows) if self else rows

    def find_erased_rows(self, table: Table, clean: Table | None) -> Indices:
        """Return the indices of the stored rows that have an erased key. Segments shared with `clean` are skipped."""
        row_indices = [np.zeros(0, np.int64)]
        for column in self._list_key_columns(table.manifest.schema, table.manifest.key):
            clean_objects = set()
            if clean and column in self._list_key_columns(clean.manifest.schema, clean.manifest.key):
                clean_index = clean.manifest.indexes.get(column)
                if clean_index is not None and clean_index == table.manifest.indexes.get(column):
                    continue  # the same keys in the same rows
                clean_objects = {segment.object for segment in clean.reader_by_column[column].iter_segments()}
            for start, stop, _ in (
                segment
                for segment in table.reader_by_column[column].iter_segments()
                if segment.object not in clean_objects
            ):
                keys = table.materialize(table.read(start, stop, [column]), (start, stop))[0]
                row_indices.append(np.flatnonzero(self.compute_mask(keys)) + start)
        return np.unique(np.concatenate(row_indices))

    def _list_key_columns(self, schema: pa.Schema, key: str | None) -> list[str]:
        """Return the columns that keys were erased from, even if they are not the key. If none exists, use the key."""
        if not self:
            return []
        names = [name for name in schema.names if name in self._columns] or [
            name for name in schema.names if name == key
        ]
        return [name for name in names if is_sortable(get_decoded_type(schema.field(name).type))]

    def log_skipped_keys(self, name: object) -> None:
        """Log a warning that lists the skipped keys, if there are any, and reset them."""
        if self.skipped_keys:
            log.warning(
                "%s: skipped %s erased key(s): %s",
                name,
                f"{len(self.skipped_keys):,}",
                format_values(self.skipped_keys),
            )
            self.skipped_keys = {}
