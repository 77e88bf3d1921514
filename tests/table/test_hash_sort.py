"""The distribution sort behind hash order, compared with Arrow's stable sort."""

import numpy as np
import pyarrow as pa
import pytest

from mldpfs.table.write.hash_sort import sort_by_hash


@pytest.mark.parametrize("max_buffer_bytes", [1 << 30, 40_000, 4000])
@pytest.mark.parametrize("hash_count", [1, 7, 10**6])
def test_rows_are_sorted_stably(max_buffer_bytes, hash_count):
    random, indices = np.random.default_rng(0), np.arange(700)
    lists = [list(range(index, index + index % 9)) for index in range(700)]
    rows = pa.table(
        {
            "list": pa.array(lists, pa.list_(pa.int16())),
            "large": pa.array(lists, pa.large_list(pa.float64())),
            "empty": pa.array([[]] * 700, pa.list_(pa.int32())),
            "nulls": [None if index % 50 == 0 else [index, None] for index in range(700)],
            "fixed": pa.FixedSizeListArray.from_arrays(np.arange(2103, dtype=np.float32), 3)[1:],
            "category": pa.array((indices % 5).astype(str)).dictionary_encode(),
            "hash": random.integers(0, hash_count, 700).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15),
        }
    )
    tables = (rows[start:stop] for start, stop in ((0, 0), (0, 3), (3, 500), (500, 700)))
    result = pa.concat_tables(sort_by_hash(tables, max_buffer_bytes))
    result.validate(full=True)
    assert result.schema == rows.schema
    assert result.to_pylist() == rows.sort_by("hash").to_pylist()


def test_buckets_do_not_repeat_large_dictionaries():
    random, tables = np.random.default_rng(0), []
    for table_index in range(10):
        names = pa.array([f"{table_index}-{index:060}" for index in range(300)]).dictionary_encode()
        links = pa.ListArray.from_arrays(range(301), pa.StructArray.from_arrays([names], ["pack"]))
        tables.append(pa.table({"name": names, "links": links, "hash": random.integers(0, 2**64, 300, np.uint64)}))
    rows, result = pa.concat_tables(tables), pa.concat_tables(sort_by_hash(tables, 100_000))
    assert result.to_pylist() == sorted(rows.to_pylist(), key=lambda row: row["hash"])
    assert result.nbytes < 2 * rows.nbytes
