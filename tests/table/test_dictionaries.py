"""A version stores no dictionary value that only removed rows used, and ordered categories keep their order."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import mldpfs
from mldpfs.table.inspect.reachability import iter_all_objects

LEVELS = ["low", "secret", "medium", "high"]


def make_frame(ids, levels, ordered=True):
    return pd.DataFrame({"id": ids, "level": pd.Categorical(levels, LEVELS, ordered=ordered)})


def write_levels(ordered=True):
    levels = np.repeat(["high", "secret", "low", "medium"], 200)
    mldpfs.write(make_frame(range(800), levels, ordered), "t", key="id", block_size=800)


def read_stored_bytes(ref):
    table = mldpfs.open(ref).pinned.table
    return b"".join(table.objects.read(reference.object).tobytes() for reference in iter_all_objects(table))


def get_categories(ref):
    return list(mldpfs.open(ref).to_arrow().to_pandas()["level"].cat.categories)


REMOVALS = {
    "delete": lambda: mldpfs.delete("t", where="level = 'secret'"),
    "upsert": lambda: mldpfs.upsert(make_frame(range(200, 400), ["low"] * 200), "t"),
    "erase": lambda: mldpfs.erase("t", range(200, 400), wait=0),
}


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("removal", REMOVALS)
def test_removed_value_is_in_no_object_of_the_next_version(removal, ordered):
    write_levels(ordered)
    assert b"secret" in read_stored_bytes("t")
    REMOVALS[removal]()
    assert b"secret" not in read_stored_bytes("t")
    categories = get_categories("t")
    assert categories == ["low", "medium", "high"] if ordered else sorted(categories) == ["high", "low", "medium"]


def test_package_copy_stores_only_selected_categories():
    write_levels()
    package = mldpfs.package("p", "t", where="level != 'secret' AND id % 10 = 0")
    assert b"secret" not in read_stored_bytes(package)
    assert get_categories(package) == ["low", "medium", "high"]


@pytest.mark.parametrize("key", [0, 800], ids=["update", "append"])
def test_category_that_returns_takes_its_old_position(key):
    write_levels()
    mldpfs.delete("t", where="level = 'secret'")
    assert get_categories(mldpfs.upsert(make_frame([key], ["secret"]), "t")) == LEVELS
    assert mldpfs.open("t").get(key)["level"] == "secret"


def test_dictionary_of_structs_loses_removed_value():
    entries = pa.array([{"name": "public"}, {"name": "secret"}, {"name": "other"}])
    values = pa.DictionaryArray.from_arrays(np.repeat(np.arange(3, dtype=np.int32), 200), entries)
    mldpfs.write(pa.table({"id": range(600), "owner": values}), "t", key="id", block_size=800)
    dataset = mldpfs.open(mldpfs.delete("t", keys=range(200, 400)))
    assert b"secret" not in read_stored_bytes("t")
    assert dataset.take([399, 0])["owner"].to_pylist() == [{"name": "other"}, {"name": "public"}]
    mldpfs.erase("t", range(200), wait=0)
    assert b"public" not in read_stored_bytes("t")


@pytest.mark.parametrize(
    "entries, index_type",
    [
        (pa.array(["a", None, "b", "c"]), pa.int32()),
        (pa.array([1.5, float("nan"), 2.5]), pa.int32()),
        (pa.array(np.arange(4, dtype=np.float16)), pa.int32()),
        (pa.array([b"aa", b"bb", b"cc"], pa.binary(2)), pa.int32()),
        (pa.array([True, False]), pa.int8()),
        (pa.nulls(2), pa.int8()),
        (pa.array(map(str, range(128))), pa.int8()),
    ],
    ids=["null_entry", "nan_entry", "float16", "fixed_size_binary", "bool", "null_type", "full_index_range"],
)
def test_rows_from_segments_with_different_dictionaries_can_be_joined(entries, index_type):
    indices = pa.array(np.arange(1024) * len(entries) // 1024).cast(index_type)
    rows = pa.table({"id": range(1024), "value": pa.DictionaryArray.from_arrays(indices, entries)})
    order = np.random.default_rng(0).permutation(1024)
    expected = repr(rows.take(order)["value"].to_pylist())
    mldpfs.write(rows, "t", key="id", block_size=800)
    assert repr(mldpfs.open("t").take(order)["value"].to_pylist()) == expected
    dataset = mldpfs.open(mldpfs.compact("t", hash_order=True))
    assert repr(dataset.take(np.argsort(dataset.to_arrow()["id"])[order])["value"].to_pylist()) == expected


def test_float16_dictionaries_keep_their_values_across_appends():
    for value in (1, 2):
        column = pa.DictionaryArray.from_arrays(pa.array([0], pa.int32()), pa.array(np.array([value], np.float16)))
        mldpfs.write(pa.table({"value": column}), "t", append=value > 1)
    assert mldpfs.open("t").take([1, 0])["value"].to_pylist() == [2, 1]


def test_interval_categories_are_rejected_with_a_remedy():
    with pytest.raises(mldpfs.BadData, match="convert them to text"):
        mldpfs.write(pd.DataFrame({"bin": pd.cut(np.arange(6), 3)}), "t")
