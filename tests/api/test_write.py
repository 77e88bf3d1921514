"""Writing in-memory data, and reading it back."""

import datetime
import decimal
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import mldpfs
from mldpfs.arrow.ipc import serialize_table
from mldpfs.errors import BadData, InvalidArgument, NotFound

NOON = datetime.datetime(2025, 1, 1, 12)


def make_mixed_table(row_count, start=0):
    rng = np.random.default_rng(start)
    ids = np.arange(start, start + row_count)
    return pa.table(
        {
            "id": ids,
            "name": [f"row {index}" if index % 7 else None for index in ids],
            "blob": [rng.bytes(int(rng.integers(0, 12000))) if index % 11 else None for index in ids],
            "tokens": [list(range(index % 90)) for index in ids],
            "box": [{"x": index / 2, "tags": ["a"] * (index % 3)} for index in ids],
            "kind": pa.array([f"k{index % 5}" for index in ids]).dictionary_encode(),
            "when": pa.array(ids * 1001, pa.timestamp("ns", "UTC")),
            "day": [datetime.date(2020, 1, 1 + index % 28) for index in ids],
            "price": pa.array([decimal.Decimal(int(index)) / 100 for index in ids], pa.decimal128(9, 2)),
            "pairs": pa.array([[("a", int(index))] for index in ids], pa.map_(pa.string(), pa.int64())),
            "flag": ids % 3 == 0,
        }
    )


def test_rows_round_trip_by_scan_index_and_key(store):
    table = make_mixed_table(500)
    ref = mldpfs.write(table, "mixed", key="id", block_size="100kB")
    dataset = pickle.loads(pickle.dumps(mldpfs.open(ref)))
    assert str(dataset.ref) == f"{store}/mixed@1.0.0"
    assert (len(dataset), dataset.schema) == (500, table.schema)
    assert dataset.pinned.table.manifest.packed_columns == ("blob",)
    assert dataset.to_arrow().equals(table)
    assert dataset.take([499, 3, 3, -2]).to_pylist() == table.take([499, 3, 3, 498]).to_pylist()
    assert dataset.take([]).schema == table.schema
    assert dataset.get(123) == table.slice(123, 1).to_pylist()[0]
    assert dataset.to_arrow(["id"], where="id % 50 = 1 and name is not null")["id"].to_pylist() == [
        index for index in range(1, 500, 50) if index % 7
    ]
    with pytest.raises(KeyError, match="no row with the key 500"):
        dataset.get(500)
    with pytest.raises(IndexError, match="no row 500"):
        dataset.take([500])


def test_version_number_reflects_kind_of_change():
    def publish_version(table, **options):
        return str(mldpfs.write(table, "t", **options)).rpartition("@")[2]

    table = pa.table({"a": np.arange(1000), "b": np.r_[np.nan, np.ones(999)]})
    assert publish_version(table) == "1.0.0"
    assert publish_version(table.to_batches(7)) == "1.0.0"
    assert publish_version(table, block_size=500) == "1.0.0"
    assert publish_version(table.slice(0, 0), append=True) == "1.0.0"
    assert publish_version(table.slice(1)) == "1.1.0"
    assert publish_version(table.slice(0, 1), append=True) == "1.2.0"
    assert publish_version(table.select(["a"])) == "2.0.0"
    assert [len(mldpfs.open(f"t@{version}")) for version in ("1.0", "1.1.0", "1", "latest")] == [1000, 999, 1000, 1000]
    with pytest.raises(NotFound, match=r"newest are '2\.0\.0'"):
        mldpfs.open("t@3")
    with pytest.raises(InvalidArgument, match="numbered when"):
        mldpfs.write(table, "t@3")


def test_appends_keep_keys_unique_and_findable():
    for start in range(0, 400, 10):
        mldpfs.write(make_mixed_table(10, start).drop_columns("blob"), "t", key="id", append=True)
    dataset = mldpfs.open("t")
    assert [dataset.get(key, ["id"])["id"] for key in range(400)] == list(range(400))
    assert len(dataset.pinned.table.manifest.indexes["id"]) <= 3
    with pytest.raises(BadData, match="occur twice: 399"):
        mldpfs.write(make_mixed_table(2, 399).drop_columns("blob"), "t", append=True)
    assert mldpfs.open("t").ref == dataset.ref


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"n": 1.5, "f": 0.5, "s": "x"}], "cannot hold"),
        ([{"n": "007", "f": 0.5, "s": "x"}], "cannot hold"),
        ([{"n": 1, "f": 0.5, "s": 7}], "cannot hold"),
        ([{"n": 300, "f": 0.5, "s": "x"}], "cannot hold"),
        (pa.table({"n": [1], "f": [0.1], "s": ["x"]}), "cannot hold"),
        (pa.table({"n": [1], "f": [0.5]}), "missing: 's'"),
        ([{"n": 1, "f": 0.5, "s": "x", "more": 1}], "extra: 'more'"),
    ],
)
def test_append_keeps_types_or_raises(rows, message):
    first = pa.table({"n": pa.array([1], pa.int8()), "f": pa.array([0.5], pa.float32()), "s": ["x"]})
    mldpfs.write(first, "t")
    with pytest.raises(BadData, match=message):
        mldpfs.write(rows, "t", append=True)
    assert mldpfs.open(mldpfs.write([{"s": None, "f": 2, "n": 3}], "t", append=True)).schema == first.schema


def test_python_rows_take_their_types_from_all_rows():
    rows = [{"a": index, "b": None} for index in range(5000)] + [{"a": 0.5, "b": "x", "late": {"k": [1]}}]
    assert mldpfs.open(mldpfs.write(iter(rows), "t")).to_arrow().to_pylist() == [{"late": None, **row} for row in rows]


def test_dataframes_and_arrays_round_trip():
    frame = pd.DataFrame({"x": [1.0, 2.0]}, index=pd.Index(["a", "b"], name="who"))
    assert mldpfs.open(mldpfs.write(frame, "pandas", key="who")).to_arrow().to_pandas().equals(frame)
    polars = pl.DataFrame({"s": ["a long enough string to leave the view", None], "l": [["x"], []]})
    assert pl.DataFrame(mldpfs.open(mldpfs.write(polars, "polars"))).equals(polars)
    images = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)
    for data in ({"image": images}, [{"image": image} for image in images]):
        assert mldpfs.open(mldpfs.write(data, "arrays")).to_arrow()["image"].to_pylist() == images.tolist()


@pytest.mark.parametrize(
    ("data", "key", "message"),
    [
        ({"k": [1, 2, 1]}, "k", "occur twice: 1"),
        ({"k": [1, None]}, "k", "null in row 1"),
        ({"k": [1]}, "other", "not a column"),
        ({"k": [1.5]}, "k", "a key holds"),
        ([{"k": 1}, {"k": "x"}], None, "do not fit"),
        ({"k": [NOON.date(), NOON]}, None, "mix dates and times"),
        ({"k": [NOON, None, NOON.astimezone()]}, None, "with a zone and"),
        ([], None, "no rows"),
        ([1], None, "must be a dict"),
        ("file.csv", None, "cannot write a str"),
        (pa.table([[1], [2]], ["a", "a"]), None, "more than one column"),
    ],
)
def test_bad_input_publishes_nothing(data, key, message):
    with pytest.raises((BadData, InvalidArgument), match=message):
        mldpfs.write(data, "t", key=key)
    with pytest.raises(NotFound):
        mldpfs.open("t")


def test_empty_table_can_be_written_and_appended_to():
    table = make_mixed_table(5).slice(0, 0)
    dataset = mldpfs.open(mldpfs.write(table, "t", key="id"))
    assert dataset.to_arrow(where="id > 1").equals(table)
    assert len(mldpfs.open(mldpfs.write(make_mixed_table(5), "t", append=True))) == 5


@pytest.mark.parametrize("key", [None, "id"])
def test_insertion_rewrites_only_nearby_segments(isolation, key):
    def measure_stored_bytes():
        return sum(path.stat().st_size for path in (isolation / "store/objects").glob("*/*"))

    rng = np.random.default_rng(0)
    table = pa.table({"id": np.arange(20_000) * 2, "noise": [rng.bytes(400) for _ in range(20_000)]})
    mldpfs.write(table, "t", key=key, block_size="50kB")
    before = measure_stored_bytes()
    mldpfs.write(
        [table[:100], pa.table({"id": [1], "noise": [b"x" * 400]}), table[100:]], "t", key=key, block_size="50kB"
    )
    assert measure_stored_bytes() - before < 0.06 * before


def test_classes_are_sorted_and_then_stable():
    mldpfs.write({"label": ["dog", "cat", None, "dog"]}, "t")
    mldpfs.write({"label": ["emu", "ant", "cat"]}, "t", append=True)
    assert mldpfs.open("t").classes("label") == ["cat", "dog", "ant", "emu"]


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("nope = 1", "nope"),
        ("id", "true or false"),
        ("id =", "cannot be evaluated"),
        ("random() < 0.5", "remove random"),
        ("id in (select 1 from read_csv('x.csv'))", "remove subquery"),
        ("true); select (1", "where"),
    ],
)
def test_invalid_where_raises(where, message):
    with pytest.raises(InvalidArgument, match=message):
        mldpfs.open(mldpfs.write({"id": [1, 2]}, "t")).to_arrow(where=where)


def test_real_parquet_tables_round_trip(shared_data):
    for index, path in enumerate(sorted((shared_data / "parquet").iterdir())):
        table = pq.read_table(path)
        actual = mldpfs.open(mldpfs.write(table, f"t{index}", block_size="20kB")).to_arrow()
        assert actual.equals(table) or np.array_equal(serialize_table(actual), serialize_table(table)), path.name


def test_replacing_write_drops_spans_and_keeps_the_description(tmp_path):
    (tmp_path / "in/span-1").mkdir(parents=True)
    (tmp_path / "in/span-1/rows.csv").write_text("x\n1\n")
    mldpfs.import_data(str(tmp_path / "in"), "t", pattern="span-{SPAN}/*", format="csv")
    mldpfs.describe("t", description="Numbers")
    assert "spans" in mldpfs.open(mldpfs.write({"x": [2]}, "t", append=True)).pinned.table.manifest.meta
    assert mldpfs.open(mldpfs.write({"x": [3]}, "t")).pinned.table.manifest.meta == {"description": "Numbers"}
