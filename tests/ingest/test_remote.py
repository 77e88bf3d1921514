"""Importing from S3 and from other filesystems."""

import os
import random
import threading
import uuid
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pytest

import mldpfs
from mldpfs.errors import BadData, InvalidArgument, NotFound
from mldpfs.external.file_info import SourceChanged
from mldpfs.external.reader import ExternalFileReader
from tests.support.trees import make_tree, read_file_contents

FILES = {"a/1 +%20é\n?#.bin": b"1", "a/empty": b"", "b/big": random.Random(0).randbytes(100_000)}


def test_prefix_is_a_directory_and_etags_save_reads(bucket, reads):
    bucket.put(FILES | {"void/": b""})
    ref = mldpfs.import_data(bucket.url + "/", "tree", block_size=30_000)
    assert read_file_contents(mldpfs.open(ref)) == FILES
    assert mldpfs.open(ref).pinned.table.read_side_table("tree")["path"].to_pylist() == ["void"]
    bucket.put({"a/empty": b"no more", "b/big": FILES["b/big"]})
    reads.clear()
    assert read_file_contents(mldpfs.open(mldpfs.import_data(bucket.url, "tree"))) == FILES | {"a/empty": b"no more"}
    assert reads == [f"{bucket.url}/a/empty"]


def test_remote_glob_object_and_missing_source(bucket):
    bucket.put(FILES)
    assert list(read_file_contents(mldpfs.open(mldpfs.import_data(f"{bucket.url}/*/*.bin", "one")))) == [
        next(iter(FILES))
    ]
    assert list(read_file_contents(mldpfs.open(mldpfs.import_data(f"{bucket.url}/b/big", "two")))) == ["big"]
    for url in (f"{bucket.url}/b/bi", "s3://no-such-bucket/x"):
        with pytest.raises(NotFound, match="nothing at"):
            mldpfs.import_data(url, "three")


def test_store_under_the_source_is_excluded(bucket):
    bucket.put({"a": b"1"})
    refs = {mldpfs.import_data(bucket.url, f"{bucket.url}/store/tree") for _ in range(2)}
    assert [read_file_contents(mldpfs.open(ref)) for ref in refs] == [{"a": b"1"}]


@pytest.mark.parametrize("size", [10, 50_000])
@pytest.mark.parametrize("change", ["replaced", "shortened", "deleted"])
def test_object_that_changes_is_not_published(bucket, monkeypatch, size, change):
    bucket.put({"f": b"o" * size})
    read = ExternalFileReader.read_into

    def change_before_last_chunk(self, file, start, into):
        if start + len(into) == size:
            bucket.delete("f") if change == "deleted" else bucket.put(
                {"f": b"n" * (size if change == "replaced" else 1)}
            )
        return read(self, file, start, into)

    monkeypatch.setattr(ExternalFileReader, "read_into", change_before_last_chunk)
    with pytest.raises(SourceChanged, match="/f has (changed|gone)"):
        mldpfs.import_data(bucket.url, "tree", block_size=30_000)


def test_reset_connection_is_retried(bucket, proxy):
    bucket.put(FILES)
    faults = [
        proxy.inject_reset(method="GET", path="big", times=2),
        proxy.inject_truncation(method="GET", path="big", times=1),
    ]
    assert read_file_contents(mldpfs.open(mldpfs.import_data(bucket.url, "tree", block_size=30_000))) == FILES
    assert all(fault.hits for fault in faults)


def test_any_fsspec_filesystem_is_a_source():
    url, fs = f"memory://{uuid.uuid4().hex}", fsspec.filesystem("memory")
    fs.pipe({f"{url}/a/1": b"1", f"{url}/2": b"22"})
    assert read_file_contents(mldpfs.open(mldpfs.import_data(url, "tree"))) == {"a/1": b"1", "2": b"22"}
    fs.pipe(f"{url}/2", b"33")
    assert read_file_contents(mldpfs.open(mldpfs.import_data(url, "tree"))) == {"a/1": b"1", "2": b"33"}
    fs.pipe(f"{url}/a/../3", b"")
    with pytest.raises(BadData, match="cannot be a file's path"):
        mldpfs.import_data(url, "tree")


def test_password_is_never_recorded():
    with pytest.raises(InvalidArgument, match="password") as error:
        mldpfs.import_data("ftp://me:hunter2@127.0.0.1:9/data", "tree")
    assert "hunter2" not in str(error.value)


@pytest.fixture
def website(tmp_path):
    """Serves `tmp_path`, with no header that would show a change."""

    class Handler(SimpleHTTPRequestHandler):
        def send_header(self, name, value):
            if name != "Last-Modified":
                super().send_header(name, value)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_http_server_without_ranges_or_validators(tmp_path, website):
    """It knows no ranges and no versions, and its signed URLs stay out of the store."""
    for content in (b"id\n1\n", b"id\n2\n"):
        make_tree(tmp_path, {"t.csv": content, "big.bin": content * 1000})
        ref = mldpfs.import_data(f"{website}/big.bin?signature=hunter2", "files")
        assert read_file_contents(mldpfs.open(ref)) == {"big.bin": content * 1000}
        for _ in range(2):
            ref = mldpfs.import_data(f"{website}/t.csv?signature=hunter2", "table", format="csv", append=True)
    dataset = mldpfs.open(ref)
    assert dataset.to_arrow()["id"].to_pylist() == [1, 2]
    assert "hunter2" not in repr(
        [dataset.pinned.record.entry, dataset.pinned.table.read_side_table("imported").to_pylist()]
    )
    with pytest.raises(BadData, match="sends no ranges"):
        mldpfs.import_data(f"{website}/big.bin", "files", block_size=1000)
    with pytest.raises(BadData, match="cannot be linked"):
        mldpfs.import_data(f"{website}/big.bin", "files", link=True)


def test_stores_keys_go_to_no_other_filesystem(tmp_path, website, s3_store):
    keys = {"key": os.environ["AWS_ACCESS_KEY_ID"], "secret": os.environ["AWS_SECRET_ACCESS_KEY"]}
    make_tree(tmp_path, {"a.bin": b"1"})
    ref = mldpfs.import_data(f"{website}/a.bin", f"{s3_store}/tree", storage_options=keys)
    assert read_file_contents(mldpfs.open(ref)) == {"a.bin": b"1"}


def test_prefix_is_read_where_its_own_name_is_denied(bucket, proxy):
    bucket.put(FILES)
    denied = proxy.inject_error(status=403, method="HEAD", path="-source$")
    assert read_file_contents(mldpfs.open(mldpfs.import_data(bucket.url, "tree"))) == FILES
    assert denied.hits
