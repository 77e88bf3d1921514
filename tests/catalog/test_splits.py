"""A split rule covers later rows, and no row changes its split."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

import mldpfs
from mldpfs.errors import InvalidArgument
from mldpfs.table.storage.row_hashes import hash_values


def read_splits(ref, key="id"):
    rows = mldpfs.open(ref).to_arrow([key, "split"])
    return dict(zip(rows[key].to_pylist(), rows["split"].to_pylist()))


@pytest.mark.parametrize("key", ["id", None])
def test_rows_keep_their_split_after_append_and_reorder(key):
    mldpfs.write({"id": [f"row {index}" for index in range(3000)]}, "t", key=key, block_size=4096)
    mldpfs.split("t:split", {"train": 8, "eval": 1, "test": 1})
    before = read_splits(mldpfs.package("p", "t", "t:split"))
    counts = Counter(before.values())
    assert abs(counts["train"] - 2400) < 90 and abs(counts["eval"] - 300) < 60
    mldpfs.write({"id": [f"row {index}" for index in range(3000, 4000)]}, "t", append=True)
    mldpfs.compact("t", hash_order=True)
    after = read_splits(mldpfs.package("p", refresh=True))
    assert before.items() < after.items() and None not in after.values()
    assert len(set(list(after.values())[:100])) == 3  # the stored order is independent of the split


def test_rows_with_equal_by_value_share_a_split():
    mldpfs.write({"id": range(1000), "patient": np.arange(1000) % 50}, "scans", key="id")
    actual = read_splits(mldpfs.split("scans:split", {"train": 0.5, "eval": 0.5}, by="patient"))
    assert len({(scan % 50, split_name) for scan, split_name in actual.items()}) == 50
    assert set(actual.values()) == {"train", "eval"}


def test_first_true_condition_assigns_existing_and_later_rows():
    mldpfs.write({"id": [1, 2, 3], "year": [2020, 2023, None]}, "t", key="id")
    mldpfs.split("t:time", {"train": "year < 2022", "eval": "year < 2030"})
    mldpfs.write({"id": [4], "year": [2025]}, "t", append=True)
    assert read_splits(mldpfs.package("p", "t", "t:time")) == {1: "train", 2: "eval", 3: None, 4: "eval"}


def test_tfx_hashing_matches_examplegen(shared_data):
    directory = shared_data / "tfrecord" / "taxi_examplegen"
    files = [file for name in ("train", "eval") for file in (directory / f"Split-{name}").glob("*.gz")]
    mldpfs.import_data(files, "taxi", format="tfrecord")
    actual = mldpfs.open(mldpfs.split("taxi:split", tfx=True)).to_arrow()["split"].to_pylist()
    assert Counter(actual) == {"train": 9909, "eval": 5091}


@pytest.mark.parametrize(
    ("rule", "options", "message"),
    [
        ({}, {}, "split names"),
        ({"train": 1, "eval": 0}, {}, "above 0"),
        ({"train": 1, "eval": "id > 1"}, {}, "all be weights"),
        ({"train": 1}, {"by": "nobody"}, "no column 'nobody'"),
        ({"train": "random() < 0.5"}, {}, "its row alone"),
        ({"train": 0.5}, {"tfx": True}, "whole numbers"),
    ],
)
def test_invalid_rules_raise(rule, options, message):
    mldpfs.write({"id": [1]}, "t", key="id")
    with pytest.raises(InvalidArgument, match=message):
        mldpfs.split("t:split", rule, **options)


def test_hash_matches_format_specification():
    def mix_bits(value):
        value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        value = (value ^ value >> 27) * 0x94D049BB133111EB % 2**64
        return value ^ value >> 31

    def hash_bytes(data):
        words = [int.from_bytes(data[index : index + 8], "little") for index in range(0, len(data), 8)]
        salted = (
            mix_bits(word ^ mix_bits(word_index * 0x9E3779B97F4A7C15 % 2**64))
            for word_index, word in enumerate(words, 1)
        )
        return mix_bits((sum(salted) + len(data)) % 2**64)

    texts = ["", "a", "exactly8", "nine byte", "ü" * 41]
    for array in (pa.array(texts), pa.array(texts, pa.large_string()), pa.array(texts).dictionary_encode()):
        assert hash_values(array[1:]).tolist() == [hash_bytes(text.encode()) for text in texts[1:]]
    assert hash_values(pa.array([-1, 7], pa.int8())).tolist() == [mix_bits(2**64 - 1), mix_bits(7)]
    assert hash_values(pa.array([-1.0, -0.0, 0.5])).tolist() == [
        mix_bits(2**64 - 1),
        mix_bits(0),
        mix_bits(0x3FE << 52),
    ]
    assert hash_values(pa.array([7002], pa.timestamp("ms"))).tolist() == [mix_bits((7 + mix_bits(2_000_000)) % 2**64)]


def test_different_nested_values_hash_differently():
    values = [None, [], [None], [{"a": None}], [{"a": []}], [{"a": [1, 2]}], [{"a": [2, 1]}], [{"a": [1]}, {"a": [2]}]]
    hashes = hash_values(pa.array(values)).tolist()
    assert len(set(hashes)) == len(values)
    assert hashes == [hash_values(pa.array(values)[index : index + 1])[0] for index in range(len(values))]


@pytest.mark.parametrize("types", [(pa.int32(), pa.float64()), (pa.timestamp("s"), pa.timestamp("ns"))])
def test_rows_keep_their_split_after_column_type_change(types):
    values, assignments = pa.array(range(-100, 100)).cast(types[0]), []
    for data_type in types:
        mldpfs.write({"id": range(200), "by": values.cast(data_type)}, "t", key="id")
        if not assignments:
            mldpfs.split("t:split", {"a": 1, "b": 1}, by="by")
        assignments.append(mldpfs.open(mldpfs.package("p", "t", "t:split")).to_arrow()["split"])
    assert assignments[0] == assignments[1] and not len(mldpfs.diff("t@1", "t@2").changed)
    mldpfs.write({"id": range(200), "by": values.cast(pa.string())}, "t", key="id")
    with pytest.raises(InvalidArgument, match="rows would change splits"):
        mldpfs.package("p", refresh=True)
