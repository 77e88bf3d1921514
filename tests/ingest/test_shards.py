"""Importing table files whose schemas differ."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import mldpfs
from mldpfs.errors import BadData
from tests.support.trees import make_tree


def encode_categories(values, ordered=False):
    return pa.DictionaryArray.from_arrays(pa.array(range(len(values)), pa.int8()), values, ordered=ordered)


def write_shards(directory, columns, metadata=None):
    paths = [directory / f"{index}.parquet" for index in range(len(columns))]
    for index, column in enumerate(columns):
        pq.write_table(pa.table({"c": column}, metadata=metadata and metadata[index]), paths[index])
    return paths


CATEGORIES = [encode_categories([f"{prefix}{index}" for index in range(100)]) for prefix in "abc"]
TIMES = [pa.array([0], pa.timestamp("us", zone)) for zone in ("UTC", "Etc/UTC", "+00:00")]
COMPATIBLE_SHARDS = {
    "categories": CATEGORIES,
    "nested categories": [pa.ListArray.from_arrays([0, 100], column) for column in CATEGORIES],
    "categories and text": [encode_categories(["a"]), pa.array(["b"]), pa.array(["c"], pa.large_string())],
    "ordered categories": [encode_categories(["a"], ordered=True), encode_categories(["b"])],
    "utc": TIMES,
    "nested utc": [pa.StructArray.from_arrays([column], ["time"]) for column in TIMES],
}


@pytest.mark.parametrize("append", [False, True])
@pytest.mark.parametrize("name", COMPATIBLE_SHARDS)
def test_shards_keep_their_values(tmp_path, name, append):
    paths = write_shards(tmp_path, COMPATIBLE_SHARDS[name])
    for sources in [paths[:1], paths[1:]] if append else [paths]:
        ref = mldpfs.import_data(sources, "t", append=append)
    expected = [value for column in COMPATIBLE_SHARDS[name] for value in column.to_pylist()]
    assert mldpfs.open(ref).to_arrow().combine_chunks()["c"].to_pylist() == expected


def test_nan_only_shard_becomes_null_in_text_column(tmp_path):
    paths = write_shards(tmp_path, [[float("nan"), None], ["a"], [float("nan")], [None, 0.5]])
    mldpfs.import_data(paths[:2], "t")
    ref = mldpfs.import_data(paths[2], "t", append=True)
    assert mldpfs.open(ref).to_arrow()["c"].to_pylist() == [None, None, "a", None]
    with pytest.raises(BadData, match="3.parquet, row 2.*0.5"):
        mldpfs.import_data(paths, "t")


@pytest.mark.parametrize("nested", [False, True])
def test_class_label_names_must_agree(tmp_path, nested):
    features = [{"_type": "ClassLabel", "names": names} for names in (["cat", "dog"], ["cat", "dog"], ["dog", "cat"])]
    if nested:
        features = [{"_type": "List", "feature": feature} for feature in features]
    metadata = [{"huggingface": json.dumps({"info": {"features": {"c": feature}}})} for feature in features]
    paths = write_shards(tmp_path, [[[0] if nested else 0]] * 3, metadata)
    assert len(mldpfs.open(mldpfs.import_data(paths[:2], "t"))) == 2
    for append in (False, True):
        with pytest.raises(BadData, match="ClassLabel column 'c'.*2.parquet"):
            mldpfs.import_data(paths, "t", append=append)


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl.gz", "a.parquet", "a.arrow", "a.tar", "a.tfrecord"])
def test_git_lfs_pointer_is_rejected(tmp_path, name):
    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"
    with pytest.raises(BadData, match=f"{name}.*git lfs pull"):
        mldpfs.import_data(make_tree(tmp_path / "source", {name: pointer}) / name, "t")
