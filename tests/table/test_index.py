"""Every kind of index search agrees with a scan of a Python list."""

import datetime
import pickle
import random
from decimal import Decimal

import pyarrow as pa
import pytest

import mldpfs
from mldpfs.table.index.runs import IndexReader

VALUE_FACTORIES = {
    "integer": lambda number: number,
    "float": lambda number: number / 4,
    "text": lambda number: f"é{number}",
    "decimal": lambda number: Decimal(number + 1000),
    "date": lambda number: datetime.date(2024, 1, 1) + datetime.timedelta(days=number),
    "timestamp": lambda number: datetime.datetime(2024, 1, 1) + datetime.timedelta(seconds=number),
}


@pytest.mark.parametrize("type_name", VALUE_FACTORIES)
def test_searches_agree_with_a_list(type_name):
    rng, make_value = random.Random(0), VALUE_FACTORIES[type_name]
    values = [make_value(2 * rng.randrange(500)) for _ in range(2050)]
    if type_name == "float":
        values[::7] = [float("nan")] * len(values[::7])
    mldpfs.write(pa.table({"value": values[:2000]}), "t", block_size=8192)
    mldpfs.index("t", "value")
    table = mldpfs.open(mldpfs.write(pa.table({"value": values[2000:]}), "t", append=True)).pinned.table
    index = pickle.loads(pickle.dumps(IndexReader(table.objects, table.manifest.indexes["value"])))
    assert len(index.runs) == 2
    for point_count in (0, 1, 5, 400):
        points = {make_value(rng.randrange(-5, 1005)) for _ in range(point_count)}
        entries = index.find_entries(points)
        row_indices = [] if entries is None else sorted(entries["row"].to_pylist())
        assert row_indices == [row_index for row_index, value in enumerate(values) if value in points]
        for point in points:
            row_index = index.find_row_index(point)
            assert point not in values if row_index is None else values[row_index] == point


def test_find_matches_both_zeros_with_or_without_an_index():
    mldpfs.write({"value": [0.0, -0.0, 1.0]}, "t")
    assert len(mldpfs.open("t").find("value", 0.0)) == 2
    assert len(mldpfs.open(mldpfs.index("t", "value")).find("value", -0.0)) == 2
