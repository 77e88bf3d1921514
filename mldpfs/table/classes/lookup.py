"""Reading the classes of a column, by class number. docs/format.md specifies the numbering."""

import numpy as np
import pyarrow as pa

from mldpfs.arrow.arrays import Bytes, combine_chunks, from_indices, has_columns, to_numpy
from mldpfs.arrow.hashing import Hashes, Indices
from mldpfs.arrow.ipc import deserialize_table, serialize_table
from mldpfs.cache.disk import derive_cache_key
from mldpfs.errors import Corrupt, InvalidArgument
from mldpfs.table.classes.values import collect_values, get_class_type, hash_classes
from mldpfs.table.query.view import View
from mldpfs.table.storage.pages import read_pages
from mldpfs.table.storage.table import Table

MAX_CLASSES = 10_000_000


def list_classes(table: Table, column: str) -> pa.Array:
    """Return the class of each number, or null where the version lacks that class."""
    view = View.from_table(table)
    values = list_distinct_values(view, column)
    if (stored := read_class_hashes(table, column)) is None:
        return values

    def build_classes() -> Bytes:
        hashes = hash_classes(values)
        if not np.isin(hashes, stored).all():
            raise Corrupt(f"the class numbering of the column {column!r} lacks some of its values")
        order = np.argsort(stored)
        numbers = order[stored.searchsorted(hashes, sorter=order)]
        return serialize_table(pa.table({"class": arrange_classes(values, numbers, len(stored))}))

    return combine_chunks(
        deserialize_table(
            table.objects.cache.get_or_create(derive_cache_key(view.identity, "numbered", column), build_classes)
        )[0]
    )


def list_distinct_values(view: View, column: str) -> pa.Array:
    """Return the distinct non-null values of `column` in `view`, in the default class order."""
    data_type = view.select([column]).schema.field(0).type
    if get_class_type(view.table.manifest, column) is None:
        raise InvalidArgument(f"the column {column!r} has the type {data_type}: classes are text, integers or booleans")

    def collect() -> Bytes:
        if (values := collect_values(view, [column], MAX_CLASSES).get(column)) is None:
            raise InvalidArgument(f"the column {column!r} has more than {MAX_CLASSES:,} classes")
        return serialize_table(pa.table({"class": values}))

    cache = view.table.objects.cache
    return combine_chunks(
        deserialize_table(cache.get_or_create(derive_cache_key(view.identity, "classes", column), collect))[0]
    )


def arrange_classes(values: pa.Array, numbers: Indices, class_count: int) -> pa.Array:
    """Return `class_count` classes: each of `values` at its number, and null at the others."""
    indices = np.full(class_count, len(values))
    indices[numbers] = np.arange(len(values))
    return pa.concat_arrays([values, pa.nulls(1, values.type)]).take(from_indices(indices))


def read_class_hashes(table: Table, column: str) -> Hashes | None:
    """Return the stored hash of each class of `column` by number, or None if it has the default numbering."""
    entries = read_pages(table.objects, table.manifest.classes.get(column, ()))
    if entries is None:
        return None
    if not has_columns(entries, {"hash": pa.int64()}):
        raise Corrupt(f"the class numbering of the column {column!r} is malformed")
    hashes: Hashes = to_numpy(entries["hash"]).view(np.uint64)
    return hashes
