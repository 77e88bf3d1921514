"""Exporting. Each format's own cases are in tests/formats."""

import os
import random
from pathlib import Path

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import mldpfs
from mldpfs.errors import Corrupt, InvalidArgument
from mldpfs.ingest.listing import sources
from mldpfs.vfs import export
from tests.support.trees import make_tree, read_file_contents, read_tree

FILES = {"train/a": b"1", "train/[b]*": b"", "val/big": random.Random(0).randbytes(50_000)}


@pytest.fixture
def tree(tmp_path):
    return mldpfs.import_data(make_tree(tmp_path / "source", FILES), "tree", pattern="{split}/*", block_size=10_000)


def test_export_writes_only_selected_files(tree, tmp_path):
    mldpfs.export(tree, tmp_path / "new/one", split="train", where="size > 0")
    assert read_tree(tmp_path / "new/one") == {"train": None, "train/a": (b"1", False)}
    mldpfs.export(tree, make_tree(tmp_path / "empty", {}), where="size < 0")
    assert read_tree(tmp_path / "empty") == {}


def test_export_writes_files_to_a_bucket(tree, s3_store):
    mldpfs.export(tree, s3_store)
    assert read_file_contents(mldpfs.open(mldpfs.import_data(s3_store, "back"))) == FILES
    with pytest.raises(InvalidArgument, match="not an empty directory"):
        mldpfs.export(tree, s3_store)


def test_suffix_or_the_kind_decides_the_format(tree, tmp_path):
    mldpfs.export(tree, tmp_path / "files.parquet", columns=["path"])
    assert sorted(pq.read_table(tmp_path / "files.parquet")["path"].to_pylist()) == sorted(FILES)
    rows = pa.table({"id": [1, 2]})
    mldpfs.export(mldpfs.write(rows, "table"), tmp_path / "out")
    assert pq.read_table(tmp_path / "out") == rows
    with pytest.raises(InvalidArgument, match="is a table, not files"):
        mldpfs.export("table", tmp_path / "files", "files")
    with pytest.raises(InvalidArgument, match="names no format"):
        mldpfs.export("table", tmp_path / "table.xlsx")


def test_arrays_stay_with_their_rows_in_tfxs_layout(tmp_path):
    ids = np.arange(300)
    columns = {"id": ids, "grid": ids.repeat(4).reshape(-1, 2, 2), "wide": [f"{n:300}" for n in ids]}
    ref = mldpfs.write(columns | {"split": np.where(ids % 3, "train", "eval")}, "t", block_size=4000)
    mldpfs.export(ref, tmp_path / "out", tfx=True, columns=["id", "grid", "split"])
    rows = mldpfs.open(mldpfs.import_data(tmp_path / "out", "back", format="tfrecord")).to_arrow().to_pylist()
    assert len(rows) == 300 and all(row["grid"] == [row["id"]] * 4 for row in rows)


@pytest.mark.parametrize("name", ["source", "source/train/a"])
def test_destination_that_is_not_empty_is_untouched(tree, tmp_path, name):
    before = read_tree(tmp_path)
    with pytest.raises(InvalidArgument, match="not an empty directory"):
        mldpfs.export(tree, tmp_path / name)
    assert read_tree(tmp_path) == before


def test_failed_export_leaves_nothing(tree, tmp_path):
    packs = [path for path in Path(os.environ["MLDPFS_STORE"]).glob("objects/*/*") if path.stat().st_size == 10_000]
    packs[0].unlink()
    for destination in (tmp_path / "new", make_tree(tmp_path / "empty", {})):
        before = read_tree(tmp_path)
        with pytest.raises(Corrupt, match="missing"):
            mldpfs.export(tree, destination)
        assert read_tree(tmp_path) == before


def test_export_cleanup_does_not_expand_globs_in_the_destination(tree, monkeypatch):
    memory = fsspec.filesystem("memory")
    memory.pipe("/neighbours/out1/train/mine", b"1")
    monkeypatch.setattr(export._OutputDirectory, "write", lambda self, path, pieces: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        mldpfs.export(tree, "memory://neighbours/out[1]")
    assert memory.find("/neighbours") == ["/neighbours/out1/train/mine"]
    memory.rm("/neighbours", recursive=True)


@pytest.mark.parametrize("path", ["../escaped", "{root}/escaped", "a/../../escaped"])
def test_export_rejects_path_traversal(tmp_path, monkeypatch, path):
    table = sources._build_listing
    monkeypatch.setattr(
        sources, "_build_listing", lambda *args: table(*args).set_column(0, "path", [[path.format(root=tmp_path)]])
    )
    ref = mldpfs.import_data(make_tree(tmp_path / "source", {"a": b"1"}), "tree")
    with pytest.raises(Corrupt, match="not a relative file path"):
        mldpfs.export(ref, tmp_path / "out")
    assert os.listdir(tmp_path) == ["source"]
