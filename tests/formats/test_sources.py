"""Reading many files as one table on any filesystem, and the Parquet and Arrow formats."""

import fsspec
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import mldpfs
from mldpfs.arrow import spill
from mldpfs.errors import BadData, InvalidArgument, NotFound
from mldpfs.formats.registry import WRITABLE_FORMATS
from tests.formats.helpers import read_table, run_cli, save_file, write_table

TABLE = pa.table({"n": range(300), "text": [f"row {n}" for n in range(300)]})


@pytest.mark.parametrize("format", WRITABLE_FORMATS)
def test_export_and_import_through_s3(s3_store, format):
    mldpfs.write(TABLE, "t", block_size=1000)
    run_cli("export", "t", f"{s3_store}/out", "--format", format)
    ref = run_cli("import", f"{s3_store}/out/*", "again", "--type", "n=int64", "--type", "text=string")
    assert mldpfs.open(ref).to_arrow(["n", "text"]).equals(TABLE)


@pytest.mark.parametrize("suffix", [".gz", ".bz2", ".xz", ".zst", ".lz4"])
@pytest.mark.parametrize("format", ["csv", "jsonl", "tfrecord"])
def test_compressed_round_trip_detects_truncation(tmp_path, format, suffix):
    (path,) = write_table(TABLE, format, tmp_path / f"a.{format}{suffix}")
    assert read_table(path).equals(TABLE)
    with open(path, "rb") as file:
        content = file.read()
    assert b"row 10" * 2 not in content and len(content) < 6000
    with pytest.raises(BadData, match="cut.*truncated"):
        read_table(save_file(tmp_path, f"cut.{format}{suffix}", content[:-3]))


@pytest.mark.parametrize("max_spill_bytes", [0, 6000, 10**9])
@pytest.mark.parametrize("format", ["csv", "jsonl", "tfrecord"])
def test_spilled_and_reparsed_rows_are_equal(tmp_path, monkeypatch, format, max_spill_bytes):
    monkeypatch.setattr("mldpfs.formats.write.SHARD_BYTES", 1)
    monkeypatch.setattr(spill, "_QUEUE_MEMORY_BYTES", 3000)
    monkeypatch.setattr(spill, "_QUEUE_MAX_FILE_BYTES", max_spill_bytes)
    assert len(write_table(TABLE, format, tmp_path)) == 3
    assert read_table(tmp_path).equals(TABLE)


@pytest.mark.parametrize("format", ["parquet", "arrow", "tfrecord"])
def test_truncated_last_file_publishes_nothing(tmp_path, format):
    (path,) = write_table(TABLE, format, tmp_path / f"a.{format}")
    with open(path, "rb") as file:
        save_file(tmp_path, f"b.{format}", file.read()[:-30])
    assert f"b.{format}, " in run_cli("import", tmp_path / "*", "t", expect_failure=True)
    with pytest.raises(NotFound):
        mldpfs.open("t")


def test_corrupt_parquet_page_is_rejected(tmp_path):
    write_table(TABLE, "parquet", path := tmp_path / "a.parquet")
    content = bytearray(path.read_bytes())
    content[200] ^= 1
    with pytest.raises(BadData, match="a.parquet, after row 0"):
        read_table(save_file(tmp_path, "a.parquet", bytes(content)))


def test_different_schemas_are_widened_or_rejected(tmp_path, caplog):
    pq.write_table(pa.table({"a": pa.array([1], pa.int8()), "b": [None]}), tmp_path / "1.parquet")
    pq.write_table(pa.table({"c": [True], "b": ["x"], "a": [0.5]}), tmp_path / "2.parquet")
    assert read_table(tmp_path).to_pydict() == {"a": [1, 0.5], "b": [None, "x"], "c": [None, True]}
    assert "not every source has the columns 'c'" in caplog.text
    pq.write_table(pa.table({"a": [2**53 + 1]}), tmp_path / "3.parquet")
    with pytest.raises(BadData, match="3.parquet, row 1: the column 'a'"):
        read_table(tmp_path)
    pq.write_table(pa.table({"a": ["007"]}), tmp_path / "3.parquet")
    with pytest.raises(BadData, match="3.parquet does not fit.*types="):
        read_table(tmp_path)
    assert read_table(tmp_path, types={"a": "string"})["a"].to_pylist() == ["1", "0.5", "007"]


def test_partition_directories_become_columns(tmp_path):
    table = pa.table({"n": [1, 2, 3], "year": [2024, 2025, None], "zip": ["007", "a/b", "1"]})
    pq.write_to_dataset(table, tmp_path / "out", ["year", "zip"])
    save_file(tmp_path, "out/_SUCCESS", "")
    assert mldpfs.open(mldpfs.import_data(tmp_path / "out", "t", format="parquet")).to_arrow().equals(table)


def test_partition_directories_of_text_files_become_columns(tmp_path):
    for name, text in {"a.csv": "n\n1\n", "a.jsonl": '{"n": 1}'}.items():
        assert read_table(save_file(tmp_path, f"year=2025/{name}", text)).to_pylist() == [{"n": 1, "year": 2025}]


def test_only_auxiliary_files_are_skipped_in_a_directory(tmp_path):
    auxiliary_files = ["_SUCCESS", ".a.csv.crc", "_temporary/0/a.csv", "__MACOSX/a.csv", "README.md"]
    for index, name in enumerate(["_new/a.csv", "_old.csv", "part-00000", *auxiliary_files]):
        save_file(tmp_path, name, f"n\n{index}\n")
    assert read_table(tmp_path)["n"].to_pylist() == [0, 1, 2]
    save_file(tmp_path, "notes.txt", "Collected in May\nby the night shift\n")
    with pytest.raises(BadData, match="notes.txt have no column in common"):
        read_table(tmp_path)
    save_file(tmp_path, "_delta_log/0.json", "{}")
    with pytest.raises(BadData, match="Delta Lake"):
        read_table(tmp_path)


def test_externally_compressed_parquet_and_arrow_files(tmp_path):
    assert read_table(*write_table(TABLE, "arrow", tmp_path / "a.arrow.zst")).equals(TABLE)
    assert read_table(*write_table(TABLE, "parquet", inner := tmp_path / "a.parquet.gz")).equals(TABLE)
    assert read_table(
        save_file(tmp_path, "b.parquet.gz", pa.compress(inner.read_bytes(), "gzip", asbytes=True))
    ).equals(TABLE)


def test_arrow_files_streams_and_dictionaries(tmp_path):
    pyarrow.feather.write_feather(TABLE, tmp_path / "a.feather", chunksize=7)
    assert read_table(tmp_path / "a.feather").equals(TABLE)
    classes = pa.table({"c": pa.chunked_array([pa.array([label]).dictionary_encode() for label in "ab"])})
    assert read_table(*write_table(classes, "arrow", tmp_path / "out"))["c"].to_pylist() == ["a", "b"]


@pytest.mark.parametrize("format", ["parquet", "arrow", "webdataset", "tfrecord"])
def test_format_is_detected_from_content_without_a_suffix(tmp_path, format):
    (path,) = write_table(TABLE, format, tmp_path / "out")
    fsspec.filesystem("file").mv(path, str(tmp_path / "data"))
    assert len(read_table(tmp_path / "data")) == len(TABLE)


def test_mixed_formats_are_rejected(tmp_path):
    save_file(tmp_path, "a.csv", "a\n1\n")
    save_file(tmp_path, "b.jsonl", '{"a": 1}\n')
    with pytest.raises(InvalidArgument, match="differ in format"):
        read_table(tmp_path)


@pytest.mark.parametrize("format", WRITABLE_FORMATS)
def test_empty_table_is_written_as_one_file(tmp_path, format):
    assert len(write_table(TABLE[:0], format, tmp_path)) == len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("name", ["../up", None])
def test_unsafe_split_name_is_rejected(tmp_path, name):
    with pytest.raises(BadData, match="split names"):
        write_table(pa.table({"n": [1, 2], "split": ["train", name]}), "tfrecord", tmp_path / "out", tfx=True)
    assert not list(tmp_path.iterdir())
