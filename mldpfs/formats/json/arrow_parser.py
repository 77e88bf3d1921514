"""The fast path for JSON Lines: Arrow parses a chunk with the types that were inferred so far.

Arrow never infers a type, because it would read text as dates and long integers as floats. Its result is used only if
Python's parser would have given the same values and no new type observation.
"""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from mldpfs.arrow.arrays import as_bytes
from mldpfs.formats.base_reader import MAX_EXACT_FLOAT_INTEGER, compute_max_magnitude
from mldpfs.formats.json.arrays import JsonPath

_NULL_LINE = re.compile(rb"(?m)^[ \t]*null")


def find_line_ends(data: bytes) -> np.ndarray:
    """Return the offset of each line feed in `data`."""
    return np.flatnonzero(as_bytes(data) == ord("\n"))


def try_parse_chunk(
    data: bytes, line_ends: np.ndarray, schema: pa.Schema, type_observations: dict[JsonPath, dict[Any, Any]]
) -> pa.Table | None:
    """Return the rows of `data` with `schema`, or None if Python's parser must read them."""
    line_starts = np.r_[0, line_ends[line_ends < len(data) - 1] + 1]
    if (as_bytes(data)[line_starts] != ord("{")).any() and _NULL_LINE.search(data):
        return None  # some releases of Arrow read such a line as a row
    try:
        table = pyarrow.json.read_json(
            pa.py_buffer(data),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
            pyarrow.json.ParseOptions(schema, unexpected_field_behavior="error"),
        )
        table.validate(full=True)
    except pa.ArrowException:
        return None
    return table if _is_exact(table, data, type_observations) else None


def _is_exact(table: pa.Table, data: bytes, type_observations: dict[JsonPath, dict[Any, Any]]) -> bool:
    """Return False if `data` may have a very large number, or a nested object with an absent key or a new integer.

    Arrow reads an absent key as a null and 1 as 1.0, so the text of `data` decides those cases.
    """
    expected_key_counts: Counter[str] = Counter()
    nullable_keys, whole_float_keys = set(), set()
    for path, array, object_count in _iter_table_arrays(table):
        is_float = array.type == pa.float64()
        expects_small_numbers = is_float or (array.type == pa.int64() and len(type_observations[path]) == 1)
        if expects_small_numbers and compute_max_magnitude(array) >= MAX_EXACT_FLOAT_INTEGER:
            return False
        if (key := path[-1]) is None:
            continue
        expected_key_counts[key] += object_count
        if len(path) > 1 and len(array) - array.null_count < object_count:
            nullable_keys.add(key)
        if len(path) > 1 and is_float and pc.any(pc.equal(pc.floor(array), array)).as_py():
            whole_float_keys.add(key)
    for key in nullable_keys | whole_float_keys:
        if any('"' in name for name in expected_key_counts):  # the end of such a key could match another key
            return False
        if data.count(f'"{key}":'.encode()) != expected_key_counts[key]:
            return False
    return not any(re.search(rf'"{re.escape(key)}":\s*-?[0-9]+\s*[,}}]'.encode(), data) for key in whole_float_keys)


def _iter_table_arrays(table: pa.Table) -> Iterator[tuple[JsonPath, pa.Array, int]]:
    """Yield the path and the array at each level of each column, and the count of the objects that contain them."""
    for name, column in zip(table.column_names, table.columns):
        for array in column.chunks:
            yield from _iter_nested_arrays((name,), array, len(array))


def _iter_nested_arrays(path: JsonPath, array: pa.Array, object_count: int) -> Iterator[tuple[JsonPath, pa.Array, int]]:
    yield path, array, object_count
    if pa.types.is_struct(array.type):
        for field, child in zip(array.type, array.flatten()):
            yield from _iter_nested_arrays((*path, field.name), child, len(array) - array.null_count)
    elif pa.types.is_list(array.type):
        yield from _iter_nested_arrays((*path, None), array.flatten(), 0)
