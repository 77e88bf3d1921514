"""Per-row hashes of the inputs of `map` results, which detect changed inputs after the mapped version is purged.

A part has one side table for each dependency. An entry holds the hash of a row's key, and the hash of its key and
inputs. A part never has an entry for a key that it lacks, so an erasure that finds the key also finds the entry.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from mldpfs.arrow.arrays import to_numpy
from mldpfs.arrow.hashing import Hashes, Indices
from mldpfs.runtime.pools import map_with_prefetch
from mldpfs.spec.manifest import Manifest, Pages
from mldpfs.spec.objects import compute_digest
from mldpfs.spec.refs import Ref
from mldpfs.store.uploader import Uploader
from mldpfs.table.index.key_lookup import ABSENT, get_key_column, lookup_row_indices
from mldpfs.table.query.view import View
from mldpfs.table.storage.pages import read_pages, write_pages
from mldpfs.table.storage.row_hashes import hash_rows
from mldpfs.table.storage.table import Table

_TABLE_PREFIX = "input_hashes:"
_HASH_PURPOSE = "inputs"


def make_hash_table_name(dependency: dict[str, Any]) -> str:
    """Return the name of the side table of `dependency`, which is the same for every version of its source."""
    identity = [dependency["results"], Ref.parse(dependency["version"]).full_name, dependency["inputs"]]
    return _TABLE_PREFIX + compute_digest(json.dumps(identity).encode())[:16]


def update_input_hashes(
    uploader: Uploader, pages: Pages, source: Table, input_columns: Sequence[str], keys: pa.ChunkedArray
) -> Pages:
    """Return the side table `pages` with the entries of `keys` replaced by hashes of their rows in `source`."""
    key_column = get_key_column(source)
    columns = [key_column, *input_columns]
    row_indices = np.setdiff1d(lookup_row_indices(source, keys), [ABSENT])

    def hash_block(block_row_indices: Indices) -> pa.Table:
        rows = source.take(block_row_indices, columns)
        return pa.table({"key": _hash_columns(rows, [key_column]), "inputs": _hash_columns(rows, columns)})

    blocks = np.split(row_indices, row_indices.searchsorted(source.block_starts))
    entries = list(map_with_prefetch("blocks", hash_block, filter(len, blocks)))
    if (previous := read_pages(source.objects, pages)) is not None:
        is_replaced = np.isin(to_numpy(previous["key"]), _hash_columns(pa.table({"key": keys}), ["key"]))
        entries.insert(0, previous.filter(~is_replaced))
    return write_pages(uploader, pa.concat_tables(entries)) if entries else ()


def prune_input_hashes(uploader: Uploader, part: Table) -> Manifest:
    """Return `part` without the input hashes of keys that it no longer has."""
    tables = dict(part.manifest.tables)
    names = [name for name in tables if name.startswith(_TABLE_PREFIX)]
    if not names:
        return part.manifest
    key_hashes = np.concatenate([np.zeros(0, np.uint64), *_iter_row_hashes(part, [get_key_column(part)])])
    for name in names:
        if (entries := read_pages(part.objects, tables[name])) is not None:
            tables[name] = write_pages(uploader, entries.filter(np.isin(to_numpy(entries["key"]), key_hashes)))
    return replace(part.manifest, tables=tables)


def find_rows_with_other_hash(entries: pa.Table, source: Table, input_columns: Sequence[str]) -> Indices:
    """Return the row indices of `source` whose key and inputs match no entry of a side table."""
    hashes = np.concatenate(
        [np.zeros(0, np.uint64), *_iter_row_hashes(source, [get_key_column(source), *input_columns])]
    )
    return np.flatnonzero(~np.isin(hashes, to_numpy(entries["inputs"])))


def _iter_row_hashes(table: Table, columns: Sequence[str]) -> Iterator[Hashes]:
    """Yield the hashes of all rows, in order. A packed cell contributes its digest, so no pack is read."""

    def hash_range(row_range: tuple[int, int]) -> Hashes:
        return _hash_columns(table.read(*row_range, columns), columns)

    return map_with_prefetch("blocks", hash_range, View.from_table(table).iter_row_ranges(columns))


def _hash_columns(rows: pa.Table, columns: Sequence[str]) -> Hashes:
    return hash_rows(rows, columns, _HASH_PURPOSE)
