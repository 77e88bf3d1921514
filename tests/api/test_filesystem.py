"""mldpfs:// under fsspec's own tests of reading, and under the libraries that people read it with."""

import errno
import multiprocessing
import os
import pickle
import random

import duckdb
import fsspec
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet
import pytest
from fsspec.implementations.local import LocalFileSystem
from fsspec.tests import abstract

import mldpfs
from mldpfs.errors import NotPermitted, StoreUnavailable
from tests.vfs.model import FILE_SIZES, add_random_files, read_directory_snapshot, write_files

TABLE = pa.table({"n": np.arange(5000), "half": np.arange(5000) / 2})


@pytest.fixture
def fs():
    return fsspec.filesystem("mldpfs")


def make_scenario_fixture(name):
    """fsspec builds each scenario by writing. Here it is written locally, then imported."""

    @pytest.fixture
    def import_scenario(self, isolation):
        getattr(self, name)(LocalFileSystem(auto_mkdir=True), os.path.join, str(isolation / "scenario"))
        mldpfs.import_data(isolation / "scenario", "data")
        return "data/source"

    return import_scenario


class TestFsspecSuite(abstract.AbstractGetTests, abstract.AbstractFixtures):
    fs_bulk_operations_scenario_0 = make_scenario_fixture("_bulk_operations_scenario_0")
    fs_glob_edge_cases_files = make_scenario_fixture("_glob_edge_cases_files")
    fs_dir_and_file_with_same_name_prefix = make_scenario_fixture("_dir_and_file_with_same_name_prefix")
    fs_10_files_with_hashed_names = make_scenario_fixture("_10_files_with_hashed_names")
    test_get_directory_recursive = None  # it writes to the filesystem itself

    @pytest.fixture
    def fs(self):
        return fsspec.filesystem("mldpfs")


def test_files_match_their_source(fs, tmp_path):
    source = add_random_files(tmp_path / "source", 0, 60, FILE_SIZES)
    mldpfs.import_data(source, "data")
    files = {
        f"data@1/{os.fsdecode(path)}": data
        for path, (_, data) in read_directory_snapshot(source).items()
        if data is not None
    }
    assert fs.find("mldpfs://data@1") == sorted(files)
    assert fs.ls("", detail=False) == ["data"]
    rng = random.Random(0)
    for path, data in files.items():
        start, end = (rng.randint(-len(data) - 2, len(data) + 2) for _ in range(2))
        assert (fs.size(path), fs.cat_file(path, start, end)) == (len(data), data[start:end])
        with fs.open(path) as file:
            file.seek(abs(start))
            assert file.read(abs(end)) + file.read() == data[abs(start) :]


def test_dataframe_libraries_read_files(fs, tmp_path):
    (tmp_path / "source").mkdir()
    pyarrow.parquet.write_table(TABLE, tmp_path / "source/rows.parquet")
    TABLE.to_pandas().to_csv(tmp_path / "source/rows.csv", index=False)
    mldpfs.import_data(tmp_path / "source", tmp_path / "elsewhere/data")
    options = {"store": str(tmp_path / "elsewhere")}
    fs = fsspec.filesystem("mldpfs", **options)
    assert pd.read_csv("mldpfs://data@1/rows.csv", storage_options=options).equals(TABLE.to_pandas())
    assert pd.read_parquet("mldpfs://data/rows.parquet", storage_options=options).equals(TABLE.to_pandas())
    assert pl.read_parquet(fs.open("data/rows.parquet")).to_arrow() == TABLE
    with duckdb.connect() as connection:
        connection.register_filesystem(fs)
        assert connection.sql("FROM 'mldpfs://data@1/*.parquet'").fetchall() == [(n, n / 2) for n in range(5000)]


def test_dataframe_libraries_read_a_table():
    mldpfs.write(TABLE, "data", block_size=8000)
    fs = fsspec.filesystem("mldpfs", where="n >= 1000")
    parts = pyarrow.dataset.dataset("data@1", format="arrow", filesystem=fs)
    assert len(parts.files) > 1
    assert parts.to_table() == pl.scan_pyarrow_dataset(parts).collect().to_arrow() == TABLE.slice(1000)
    assert duckdb.from_arrow(parts).aggregate("count(*)").fetchall() == [(4000,)]
    assert sum(len(pl.read_ipc(fs.open(path))) for path in parts.files) == 4000
    assert sum(len(pd.read_feather(fs.open(path))) for path in parts.files) == 4000


def test_instance_stays_on_resolved_version(fs, tmp_path):
    (name,) = write_files(tmp_path / "source", 1, 10)
    mldpfs.import_data(tmp_path / "source", "data")
    old, path = fs.cat_file(f"data/{name}"), f"data/{name}"
    (tmp_path / "source" / name).write_bytes(b"new")
    mldpfs.import_data(tmp_path / "source", "data")
    assert fs.cat_file(path) == pickle.loads(pickle.dumps(fs)).cat_file(path) == old
    child = multiprocessing.get_context("fork").Process(target=lambda: os._exit(fs.cat_file(path) != old))
    child.start()
    child.join()
    assert child.exitcode == 0
    assert fsspec.filesystem("mldpfs").cat_file(path) == b"new"
    assert fs.modified("data@1.1") > fs.modified("data")


def test_missing_paths_writes_and_purged_versions_raise(fs):
    ref = mldpfs.write(TABLE, "data")
    assert not any(map(fs.exists, ["other", "data@2", "data/missing", "data/part-00000.arrow/below", "not a name"]))
    with pytest.raises(FileNotFoundError, match="there is no other"):
        fs.open("other/file")
    with pytest.raises(IsADirectoryError):
        fs.open("data/.mldpfs")
    for write in (lambda path: fs.open(path, "wb"), fs.rm, fs.touch, fs.mkdir, lambda path: fs.pipe(path, b"")):
        with pytest.raises(OSError, match="Read-only") as raised:
            write("data/part-00000.arrow")
        assert raised.value.errno == errno.EROFS
    file = fs.open("data/part-00000.arrow")
    mldpfs.purge(ref)
    with pytest.raises(NotPermitted):
        file.read()


def test_outage_is_not_reported_as_missing_file(fs, monkeypatch):
    monkeypatch.setenv("MLDPFS_RETRY_SECONDS", "0")
    with pytest.raises(StoreUnavailable):
        fsspec.filesystem("mldpfs", store="s3://nowhere/store").exists("data/file")
