"""The hash by which TFX's ExampleGen splits records."""

from collections.abc import Iterable
from hashlib import sha256

import numpy as np
import pyarrow as pa

from mldpfs.arrow.hashing import Indices
from mldpfs.errors import BadData
from mldpfs.formats.tfrecord.writer import (
    CSV_FORMAT,
    NULL_AS_EMPTY,
    NULL_ENCODING_KEY,
    SOURCE_FORMAT_KEY,
    serialize_examples,
    serialize_features,
)


def is_from_csv(schema: pa.Schema) -> bool:
    return (schema.metadata or {}).get(SOURCE_FORMAT_KEY) == CSV_FORMAT


def mark_nulls_as_empty_lists(schema: pa.Schema, tables: Iterable[pa.Table]) -> pa.Schema:
    """Return `schema` with CsvExampleGen's encoding of an empty cell: an empty list of the column's type.

    A column with no value in `tables` has no type there, and keeps the Feature with no list.
    """
    untyped_names = set(schema.names)
    for table in tables:
        untyped_names -= {name for name in table.column_names if table[name].null_count < len(table)}
        if untyped_names.isdisjoint(table.column_names):
            break
    metadata = {NULL_ENCODING_KEY: NULL_AS_EMPTY}
    return pa.schema(field if field.name in untyped_names else field.with_metadata(metadata) for field in schema)


def compute_buckets(
    table: pa.Table, bucket_count: int, by: str | None = None, schema: pa.Schema | None = None
) -> Indices:
    """Return the SHA-256 of each row's Example, or of its Feature `by`, as a big-endian integer modulo `bucket_count`.

    `schema` is the dataset's. Its field metadata says how the imported records encoded a null.
    """
    schema = schema or table.schema
    if by is None:
        messages = serialize_examples(table, schema)
    elif table[by].null_count and (schema.field(by).metadata or {}).get(NULL_ENCODING_KEY) != NULL_AS_EMPTY:
        raise BadData(f"some rows have no value for {by!r}, which TFX rejects: fill them, or choose another `by=`")
    else:
        messages = serialize_features(table[by], schema.field(by))
    buckets = [int.from_bytes(sha256(message).digest(), "big") % bucket_count for message in messages.to_pylist()]
    return np.array(buckets, np.int64)
