"""A value that its column's type would change is rejected, from Python as from Arrow."""

import math

import pyarrow as pa
import pytest

import mldpfs
from mldpfs import BadData


@pytest.mark.parametrize(
    ("data_type", "value"),
    [
        (pa.float32(), 1e300),
        (pa.float16(), 70000.0),
        (pa.list_(pa.float32()), [1.0, -1e300]),
        (pa.struct({"a": pa.float32()}), {"a": 1e300}),
        (pa.map_(pa.string(), pa.float32()), [("a", 1e300)]),
        (pa.map_(pa.string(), pa.int64()), [("a", 1.5)]),
        (pa.map_(pa.string(), pa.struct({"a": pa.int64()})), [("a", {"a": 1, "b": 2})]),
        (pa.uint64(), 1.5),
    ],
    ids=str,
)
def test_lossy_python_value_is_rejected(data_type, value):
    schema, rows = pa.schema({"id": pa.int64(), "x": data_type}), [{"id": 1, "x": value}]
    mldpfs.write([{"id": 0, "x": None}], "t", key="id", schema=schema)
    with mldpfs.draft("t") as draft:
        for operation in (
            lambda: mldpfs.write(rows, "other", schema=schema),
            lambda: mldpfs.write(rows, "t", append=True),
            lambda: mldpfs.upsert(rows, "t"),
            lambda: draft.put(rows),
        ):
            with pytest.raises(BadData, match="'x'"):
                operation()


def test_python_floats_are_rounded_and_infinity_is_preserved():
    ref = mldpfs.write([{"x": 0.1}, {"x": math.inf}, {"x": None}], "t", schema=pa.schema({"x": pa.float32()}))
    assert mldpfs.open(ref).to_arrow()["x"].to_pylist() == [pytest.approx(0.1), math.inf, None]


@pytest.mark.parametrize(
    ("data_type", "column"),
    [
        (pa.map_(pa.string(), pa.float32()), pa.array([[("a", 1e300)]], pa.map_(pa.string(), pa.float64()))),
        (pa.float32(), pa.array([1e300]).dictionary_encode()),
        (pa.float16(), pa.array([2049])),
    ],
    ids=["map", "dictionary", "integer"],
)
def test_lossy_arrow_value_is_rejected(data_type, column):
    mldpfs.write(pa.table({"x": pa.nulls(1, data_type)}), "t")
    with pytest.raises(BadData, match="cannot hold"):
        mldpfs.write(pa.table({"x": column}), "t", append=True)
