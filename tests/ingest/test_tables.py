"""Importing table files. Each format's own cases are in tests/formats."""

import io
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import mldpfs
from mldpfs.errors import BadData, InvalidArgument, NotFound
from mldpfs.external.file_info import SourceChanged
from mldpfs.ingest import import_job
from tests.support.trees import make_tree


def encode_parquet(*read_ids, kind="int64"):
    pq.write_table(pa.table({"id": pa.array(read_ids, kind)}), file := io.BytesIO())
    return file.getvalue()


def read_ids(ref):
    return mldpfs.open(ref).to_arrow()["id"].to_pylist()


def test_format_is_detected_for_files_and_globs(tmp_path):
    make_tree(tmp_path, {"t/b.parquet": encode_parquet(3), "t/a.parquet": encode_parquet(1, 2), "t/_SUCCESS": b""})
    pyarrow.feather.write_feather(pa.table({"id": [9]}), tmp_path / "c.arrow")
    assert read_ids(mldpfs.import_data(tmp_path / "c.arrow", "x")) == [9]
    assert read_ids(mldpfs.import_data(tmp_path / "t/*", "x")) == [1, 2, 3]
    assert read_ids(mldpfs.import_data(tmp_path / "t", "x", format="parquet")) == [1, 2, 3]
    assert read_ids(mldpfs.import_data([tmp_path / "t/b.parquet", tmp_path / "t/*.parquet"], "x")) == [3, 1, 2]
    assert len(mldpfs.open(mldpfs.import_data(tmp_path / "t", "x")).to_arrow(["path"])) == 3
    assert mldpfs.open(mldpfs.import_data(tmp_path / "c.arrow", "x", format="files")).key == "path"


def test_glob_of_tables_and_other_files_needs_a_format(tmp_path):
    make_tree(tmp_path, {"a.parquet": encode_parquet(1), "b.png": b"\x89PNG", "none": None})
    with pytest.raises(InvalidArgument, match="but not .*b.png"):
        mldpfs.import_data(tmp_path / "*.*", "x")
    with pytest.raises(NotFound, match="directory is empty"):
        mldpfs.import_data(tmp_path / "none", "x", format="parquet")


def test_table_import_applies_captures_key_and_row_order(tmp_path):
    make_tree(tmp_path, {"train/0.parquet": encode_parquet(*range(50, 0, -1)), "val/0.parquet": encode_parquet(0)})
    options = {"format": "parquet", "pattern": "{split}/*", "key": "id"}
    assert mldpfs.open(mldpfs.import_data(tmp_path, "x", **options)).get(0) == {"id": 0, "split": "val"}
    assert read_ids(mldpfs.import_data(tmp_path, "x", sort_by="id", **options)) == list(range(51))
    mixed = read_ids(mldpfs.import_data(tmp_path, "x", hash_order=True, **options))
    assert mixed != sorted(mixed) == list(range(51))
    with pytest.raises(BadData, match="twice: 0"):
        mldpfs.import_data(make_tree(tmp_path, {"val/1.parquet": encode_parquet(0)}), "x", **options)


def test_append_skips_what_it_has_imported(tmp_path):
    def append_files(files):
        return mldpfs.import_data(make_tree(tmp_path, files) / "*.parquet", "x", append=True)

    mldpfs.import_data(make_tree(tmp_path, {"a.parquet": encode_parquet(1)}) / "a.parquet", "x")
    ref = append_files({"b.parquet": encode_parquet(2, kind=pa.int8())})
    assert read_ids(ref) == [1, 2]
    assert append_files({}) == append_files({"a.parquet": encode_parquet(1)}) == ref
    assert read_ids(append_files({"a.parquet": encode_parquet(3)})) == [1, 2, 3]
    with pytest.raises(BadData, match="has the type int64"):
        append_files({"c.parquet": encode_parquet("4", kind=pa.string())})


def test_file_that_has_grown_is_not_appended_twice(tmp_path):
    mldpfs.import_data(make_tree(tmp_path, {"log.csv": b"id\n1\n"}) / "log.csv", "x")
    with pytest.raises(BadData, match="log.csv has grown"):
        mldpfs.import_data(make_tree(tmp_path, {"log.csv": b"id\n1\n2\n"}) / "log.csv", "x", append=True)


def test_concurrent_retries_add_no_duplicates(tmp_path):
    make_tree(tmp_path, {"a.parquet": encode_parquet(1, 2)})
    with ThreadPoolExecutor(4) as pool:
        refs = set(pool.map(lambda _: mldpfs.import_data(tmp_path / "a.parquet", "x", append=True), range(4)))
    assert [read_ids(ref) for ref in refs] == [[1, 2]]


def test_small_remote_tables_cost_one_download_each(proxy, bucket):
    bucket.put({f"{number}.csv": f"id\n{number}\n".encode() for number in range(5)})
    assert read_ids(mldpfs.import_data(f"{bucket.url}/*.csv", "t")) == list(range(5))
    assert len(proxy.list_requests("GET", r"\.csv$")) == 5


@pytest.mark.parametrize("name", ["a.parquet", "a.csv.gz", "a.jsonl", "a.arrow", "a.tar", "a.tfrecord.gz"])
def test_large_remote_table_is_downloaded_once_in_pieces(proxy, bucket, tmp_path, monkeypatch, name):
    monkeypatch.setattr("mldpfs.external.file_object._CHUNK_BYTES", 10_000)
    rng = random.Random(0)
    path = mldpfs.export(
        mldpfs.write({column: [rng.randbytes(2000).hex() for _ in range(40)] for column in "ab"}, "t"), tmp_path / name
    )
    bucket.put({name: (content := Path(path).read_bytes())})
    cut = proxy.inject_truncation(
        method="GET", path=name, when=lambda request: not (request.range or "").startswith("bytes=0-"), times=1
    )
    remote = mldpfs.open(mldpfs.import_data(f"{bucket.url}/{name}", "remote"))
    assert remote.to_arrow() == mldpfs.open(mldpfs.import_data(path, "local")).to_arrow()
    assert cut.hits and len(content) <= proxy.count_downloaded_bytes(name) < 1.5 * len(content)


def test_append_skips_reuploaded_remote_table(bucket):
    bucket.put({"a.parquet": encode_parquet(1)})
    mldpfs.import_data(f"{bucket.url}/a.parquet", "x")
    bucket.put({"a.parquet": encode_parquet(1), "b.parquet": encode_parquet(2)})
    assert read_ids(mldpfs.import_data(f"{bucket.url}/*.parquet", "x", append=True)) == [1, 2]


def test_table_that_changes_while_it_is_read_is_not_published(tmp_path, monkeypatch):
    write_rows = import_job.write_rows

    def write_then_change(*arguments):
        manifest = write_rows(*arguments)
        make_tree(tmp_path, {"a.parquet": encode_parquet(2)})
        return manifest

    monkeypatch.setattr(import_job, "write_rows", write_then_change)
    with pytest.raises(SourceChanged):
        mldpfs.import_data(make_tree(tmp_path, {"a.parquet": encode_parquet(1)}) / "a.parquet", "x")


def test_spans_are_recorded_and_read_once(tmp_path, monkeypatch):
    make_tree(
        tmp_path, {f"span-{span}/v{v}/0.parquet": encode_parquet(100 * span + v) for span in (9, 10) for v in (2, 11)}
    )
    options = {"format": "parquet", "pattern": "span-{SPAN}/v{VERSION}/*"}
    assert read_ids(mldpfs.import_data(tmp_path, "x", span=9, **options)) == [911]
    ref = mldpfs.import_data(tmp_path, "x", last=2, **options)
    assert read_ids(ref) == [911, 1011]
    assert mldpfs.open(ref).pinned.table.manifest.meta["spans"] == [{"span": n, "version": 11} for n in (9, 10)]
    with monkeypatch.context() as patch:
        patch.delattr(import_job, "write_rows")
        assert mldpfs.import_data(tmp_path, "x", last=2, **options) == ref
    make_tree(tmp_path, {"span-10/v12/0.parquet": encode_parquet(1012)})
    with pytest.raises(BadData, match="another version of one of these spans"):
        mldpfs.import_data(tmp_path, "x", append=True, **options)


def test_file_import_selects_the_newest_span(tmp_path):
    make_tree(tmp_path, {"2025-01-31/cat/a": b"1", "2025-02-01/dog/b": b"2"})
    ref = mldpfs.import_data(tmp_path, "x", pattern="{YYYY}-{MM}-{DD}/{label}/*")
    assert mldpfs.open(ref).to_arrow(["path", "label"]).to_pylist() == [{"path": "2025-02-01/dog/b", "label": "dog"}]


def test_imported_side_table_has_its_stored_columns(tmp_path):
    path = make_tree(tmp_path / "source", {"a.csv": b"id\n1\n"}) / "a.csv"
    (entry,) = mldpfs.open(mldpfs.import_data(path, "t")).pinned.table.read_side_table("imported").to_pylist()
    assert list(entry) == ["url", "size", "version", "digest", "options"]
    assert (entry["url"], entry["size"], entry["version"][:5], len(entry["digest"])) == (str(path), 5, "stat:", 32)
