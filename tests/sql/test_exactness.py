"""Filters and queries give exact, repeatable results, or an error."""

from datetime import UTC, datetime
from decimal import Decimal

import pyarrow as pa
import pytest

import mldpfs
from mldpfs import InvalidArgument
from mldpfs.table.query.sql_expression import Condition

DECIMALS = [Decimal("900"), Decimal("1000"), Decimal("-200")]
NESTINGS = {
    "x": lambda array: array,
    "x[1]": lambda array: pa.ListArray.from_arrays(range(4), array),
    "x[-1]": lambda array: pa.FixedSizeListArray.from_arrays(array, 1),
    "x.a": lambda array: pa.StructArray.from_arrays([array], ["a"]),
    "x['k']": lambda array: pa.MapArray.from_arrays(range(4), ["k"] * 3, array),
    "(x)": lambda array: pa.DictionaryArray.from_arrays([0, 1, 2], array),
}


def select_ids(ref, **options):
    return mldpfs.open(ref).to_arrow(["id"], **options)["id"].to_pylist()


@pytest.mark.parametrize(
    ("value", "data_type"),
    [(value, pa.decimal256(50, 2)) for value in NESTINGS]
    + [("x", data_type) for data_type in (pa.decimal256(76, 38), pa.decimal256(9, 2), pa.decimal128(5, -2))],
    ids=str,
)
def test_decimals_compare_as_numbers(value, data_type):
    column = NESTINGS[value](pa.array(DECIMALS, data_type))
    ref = mldpfs.write({"id": [1, 2, 3], "x": column}, "t", key="id")
    assert select_ids(ref, where=f"{value} > '500'") == [1, 2]
    assert mldpfs.query(f"SELECT max({value}) FROM t")[0].to_pylist() == [1000]
    assert mldpfs.query(f"SELECT id FROM t WHERE {value} < 950 ORDER BY id")[0].to_pylist() == [1, 3]
    split = mldpfs.split("t:split", {"large": f"{value} >= 1000", "small": f"{value} < 1000"})
    assert mldpfs.open(split).to_arrow()["split"].to_pylist() == ["small", "large", "small"]
    assert select_ids(mldpfs.delete("t", where=f"{value} = 1000")) == [1, 3]


@pytest.mark.parametrize("value", ["x", "x['k']"])
@pytest.mark.parametrize(
    "array",
    [
        pa.array([Decimal(10**45)] * 3, pa.decimal256(50, 2)),
        pa.array([Decimal("1e-30")] * 3, pa.decimal256(76, 38)),
        pa.array([1, 2, 3], pa.duration("ns")),
        pa.array([(0, 0, 1)] * 3, pa.month_day_nano_interval()),
        pa.array([{"a": 1, "A": 2}] * 3),
    ],
    ids=lambda array: str(array.type),
)
def test_value_that_duckdb_cannot_hold_is_an_error(value, array):
    table = pa.table({"x": NESTINGS[value](array), "id": [1, 2, 3]})
    ref = mldpfs.write(table, "t", key="id")
    for operation in (
        lambda: mldpfs.delete("t", where=f"{value} = {value}"),
        lambda: mldpfs.query("SELECT x FROM t"),
        lambda: mldpfs.query("SELECT x FROM given", tables={"given": table}),
        lambda: mldpfs.query("SELECT x FROM given", tables={"given": mldpfs.open(ref)}),
    ):
        with pytest.raises(InvalidArgument, match="cannot represent the column 'x'"):
            operation()
    assert select_ids("t", where="true") == [1, 2, 3]
    assert mldpfs.query("SELECT sum(id) FROM t")[0].to_pylist() == [6]


SCHEMA = pa.schema({"t": pa.timestamp("us", "UTC"), "n": pa.int64(), "items": pa.list_(pa.int64())})


@pytest.mark.parametrize(
    ("where", "name"),
    [
        ("t > ago(INTERVAL 1 HOUR)", "ago"),
        ("t > (INTERVAL 1 HOUR).ago()", "ago"),
        ("t > pg_postmaster_start_time()", "pg_postmaster_start_time"),
        ("t > current_date", "current_date"),
        ("t > current_localtimestamp()", "current_localtimestamp"),
        ("age(t::TIMESTAMP) > INTERVAL 1 DAY", "age"),
        ("t.age() > INTERVAL 1 DAY", "age"),
        ("n > current_setting('threads')", "current_setting"),
        ("version() > 'v2'", "version"),
        ("len([x FOR x IN items IF random() < 0.5]) > 0", "random"),
        ("unnest(items) > 0", "unnest"),
        ("generate_subscripts(items, 1) > 0", "generate_subscripts"),
        ("#1 IS NULL", "positional_reference"),
    ],
)
def test_unrepeatable_filter_is_rejected(where, name):
    with pytest.raises(InvalidArgument, match=f"remove {name} "):
        Condition(where, SCHEMA)


@pytest.mark.parametrize(
    "where",
    [
        "year(t) = 2020 AND abs(n - 3) = 2",
        "date_trunc('day', t + INTERVAL 1 HOUR) = '2020-05-06' AND strftime(t, '%m') = '05'",
        "age(t, TIMESTAMPTZ '2019-05-06') > INTERVAL 1 DAY",
        "list_sum(items) = 3 AND nullif(n, 0) = 1 AND array_to_string(items, '') = '12' AND len(range(n)) = 1",
    ],
)
def test_repeatable_filter_is_accepted(where):
    rows = pa.table([[datetime(2020, 5, 6, tzinfo=UTC)], [1], [[1, 2]]], SCHEMA)
    assert Condition(where, SCHEMA).evaluate(rows).to_pylist() == [True]
