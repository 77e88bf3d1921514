"""Every type of column, and of key, through every kind of change."""

import datetime
from decimal import Decimal

import pyarrow as pa
import pytest

import mldpfs

ROW_COUNT = 40
TENSOR = pa.fixed_shape_tensor(pa.int8(), [2, 2])
TYPES_AND_FACTORIES = {
    "bool": (pa.bool_(), lambda seed: seed % 2 == 0),
    "half": (pa.float16(), float),
    "uint64": (pa.uint64(), lambda seed: 2**64 - 1 - seed),
    "decimal": (pa.decimal128(20, 2), Decimal),
    "time": (pa.time64("us"), lambda seed: datetime.time(1, 2, 3, seed)),
    "instant": (pa.timestamp("ns", "Asia/Tokyo"), lambda seed: 10**18 + seed),
    "date": (pa.date32(), int),
    "uuid": (pa.binary(16), lambda seed: seed.to_bytes(16, "big")),
    "large": (pa.large_string(), lambda seed: "é" * seed),
    "word": (pa.dictionary(pa.int32(), pa.string()), lambda seed: f"w{seed}"),
    "packed": (pa.large_binary(), lambda seed: bytes([seed]) * 6000 * (seed != 3)),
    "vector": (pa.list_(pa.float32(), 3), lambda seed: [seed, 0.5, -1]),
    "tensor": (TENSOR, lambda seed: [seed, 1, 2, 3]),
    "map": (pa.map_(pa.string(), pa.int64()), lambda seed: [("n", seed)]),
    "nested": (
        pa.list_(pa.struct({"at": pa.list_(pa.int16()), "is": pa.string()})),
        lambda seed: [{"at": [seed], "is": "x"}],
    ),
}


def make_column(name, seeds):
    data_type, make_value = TYPES_AND_FACTORIES[name]
    array = pa.array(
        [None if seed is None else make_value(seed) for seed in seeds], getattr(data_type, "storage_type", data_type)
    )
    return pa.ExtensionArray.from_storage(data_type, array) if data_type == TENSOR else array


def make_table(keys, seeds, prefix=""):
    return pa.table({"id": keys, **{prefix + name: make_column(name, seeds) for name in TYPES_AND_FACTORIES}})


def assert_rows_equal(ref, expected):
    actual = mldpfs.open(ref).to_arrow(expected.column_names)
    assert actual.schema == expected.schema
    for name in expected.column_names:
        assert actual[name].to_pylist() == expected[name].to_pylist(), name


def test_every_column_type_survives_all_operations():
    seeds = {key: None if key % 7 == 6 else key for key in range(ROW_COUNT)}
    first = mldpfs.write(make_table(list(seeds), seeds.values()), "t", key="id", block_size=30_000)
    mldpfs.annotate("t:labels", make_table([9, 2, 30], [9, 2, None], "my "))
    mldpfs.annotate("t:many", make_table([4, 9, 4], [1, 2, 3], "all "))
    mldpfs.upsert(make_table([5, 6, 8, 99], [50, 61, None, 99]), "t")
    mldpfs.delete("t", keys=[0, 2])
    mldpfs.annotate("t:labels", make_table([99], [7], "my "), upsert=True)
    seeds = {key: seed for key, seed in (seeds | {5: 50, 6: 61, 8: None, 99: 99}).items() if key not in (0, 2)}
    assert_rows_equal(mldpfs.compact("t"), make_table(list(seeds), seeds.values()))
    package = mldpfs.package("p", "t", "t:labels", "t:many", where="id IN (4, 9, 99)")
    assert_rows_equal(package, make_table([4, 9, 99], [None, 9, 7], "my "))
    assert mldpfs.open(package).get(4)["all uint64"] == [2**64 - 2, 2**64 - 4]
    changes = mldpfs.diff(first, "t")
    assert [keys.to_pylist() for keys in (changes.added, changes.removed, changes.changed)] == [[99], [0, 2], [5, 6, 8]]
    keyless = mldpfs.write(make_table(list(seeds), seeds.values()), "keyless", hash_order=True)
    assert not mldpfs.diff("t", keyless)
    assert mldpfs.open(mldpfs.split("keyless:split", {"a": 1, "b": 1})).classes("split") == ["a", "b"]
    actual = mldpfs.query("""SELECT half, "all half", tensor FROM p WHERE word = 'w9'""")
    assert actual.to_pylist() == [{"half": 9, "all half": [2], "tensor": [9, 1, 2, 3]}]
    assert mldpfs.open("t").to_arrow(["id"], "half = 50")["id"].to_pylist() == [5]


@pytest.mark.parametrize("name", ["uint64", "decimal", "instant", "date", "uuid", "large", "word"])
def test_every_key_type_survives_all_operations(name):
    first = mldpfs.write(
        {"id": make_column(name, range(ROW_COUNT)), "x": range(ROW_COUNT)}, "t", key="id", block_size=128
    )
    mldpfs.annotate("t:labels", {"id": make_column(name, [7, 3]), "label": [7, 3]})
    mldpfs.split("t:split", {"a": 1})
    mldpfs.upsert(pa.table({"id": make_column(name, [7, 50]), "x": [-7, 50]}), "t")
    grown = mldpfs.open(mldpfs.package("p", "t", "t:labels", "t:split"))
    assert grown.to_arrow(["x", "label"], "label > 0 OR x = 50", "a").to_pydict() == {
        "x": [3, -7, 50],
        "label": [3, 7, None],
    }
    mldpfs.delete("t", keys=make_column(name, [3]))
    shrunk = mldpfs.open(mldpfs.package("p", refresh=True))
    assert shrunk.to_arrow(["x"], "label > 0")["x"].to_pylist() == [-7]
    assert shrunk.find("id", make_column(name, [7, 3]))["x"].to_pylist() == [-7]
    changes = mldpfs.diff(first, "t")
    assert [keys.to_pylist() for keys in (changes.added, changes.removed, changes.changed)] == [
        make_column(name, [seed]).to_pylist() for seed in (50, 3, 7)
    ]


def test_empty_dataset_supports_all_operations():
    empty = pa.table({"id": pa.array([], pa.int64()), "tags": pa.array([], pa.list_(pa.string()))})
    first = mldpfs.write(empty, "t", key="id")
    mldpfs.annotate("t:labels", empty.rename_columns(["id", "notes"]))
    mldpfs.split("t:split", {"all": 1})
    for change in (mldpfs.index, mldpfs.compact):
        change("t", "id")
    mldpfs.drop_column(mldpfs.add_column("t", "more", "id + 1").name, "more")
    assert len(mldpfs.open(mldpfs.package("p", "t", "t:labels", "t:split", where="id > 0"))) == 0
    assert mldpfs.query("SELECT count(*) AS n FROM p WHERE id = 1")["n"].to_pylist() == [0]
    mldpfs.upsert({"id": [1], "tags": [["a"]]}, "t")
    assert mldpfs.open(mldpfs.package("p", refresh=True)).get(1) == {
        "id": 1,
        "tags": ["a"],
        "notes": None,
        "split": "all",
    }
    assert not mldpfs.diff(first, mldpfs.delete("t", "true"))
    assert len(mldpfs.open(mldpfs.package("p", refresh=True))) == 0
    assert mldpfs.annotate("t:labels", empty.rename_columns(["id", "notes"]), upsert=True).version == (1, 0, 1)


def test_nested_fixed_size_lists_stay_with_their_rows():
    """Arrow 27 takes the wrong rows from a slice of them."""

    def make_grids(seeds):
        return [[[seed, 1, 2], [3, 4, -seed]] for seed in seeds]

    def assert_grids_match_ids(ref, **options):
        actual = mldpfs.open(ref).to_arrow(**options).to_pydict()
        assert actual["id"] and actual["grid"] == make_grids(actual["id"])

    data_type = pa.list_(pa.list_(pa.int16(), 3), 2)
    rows = pa.table({"id": range(100), "grid": pa.array(make_grids(range(100)), data_type), "pad": ["x" * 200] * 100})[
        7:
    ]
    assert_grids_match_ids(mldpfs.write(rows, "sorted", hash_order=True))
    assert_grids_match_ids(mldpfs.write(rows, "t", key="id", block_size=2048), where="id % 3 = 1")
    assert_grids_match_ids(mldpfs.annotate("t:grids", rows.select(["id", "grid"])))
    assert_grids_match_ids(mldpfs.upsert(rows[20:30], "t"))
    assert_grids_match_ids(mldpfs.delete("t", where="id % 7 = 0"))
    assert_grids_match_ids(mldpfs.package("p", "t", "t:grids", where="id % 5 = 0"))
    mldpfs.erase("t", [50])
    assert_grids_match_ids(mldpfs.write(rows, "t", key="id"))


def test_dictionary_index_overflow_raises():
    data_type = pa.dictionary(pa.int8(), pa.string())
    words = pa.chunked_array([pa.array([f"{chunk} {index}" for index in range(100)], data_type) for chunk in range(2)])
    with pytest.raises(mldpfs.BadData, match="int32 indices"):
        mldpfs.write(pa.table({"word": words}), "t")
