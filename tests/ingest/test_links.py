"""`import --link`."""

import pickle
import random
import uuid

import pytest

import mldpfs
from mldpfs.api.maintenance import prefetch, verify
from mldpfs.arrow.arrays import combine_chunks
from mldpfs.errors import Corrupt, NotPermitted
from mldpfs.external.file_info import SourceChanged
from mldpfs.external.reader import ExternalFileReader
from mldpfs.ingest.files import links
from mldpfs.spec.packs import Extent, ExtentArrays
from mldpfs.table.storage.pack_reader import read_extent
from tests.support.trees import make_tree, read_file_contents, read_tree

FILES = {"a/1 +%20é": b"one", "a/empty": b"", "b/big": random.Random(0).randbytes(700_000)}


@pytest.fixture(autouse=True)
def _short_extents(monkeypatch):
    monkeypatch.setattr(links, "LINK_EXTENT_BYTES", 300_000)


@pytest.fixture
def linked(bucket, monkeypatch):
    bucket.put(FILES)
    monkeypatch.setenv("MLDPFS_ALLOW_LINKS", f"/nowhere, {bucket.url}")
    return mldpfs.import_data(bucket.url, "tree", link=True)


def test_linking_only_lists_and_reading_is_cached(proxy, linked, bucket):
    assert not proxy.list_requests("GET", "/[ab]/")
    assert mldpfs.import_data(bucket.url, "tree", link=True) == linked
    assert read_file_contents(pickle.loads(pickle.dumps(mldpfs.open(linked)))) == FILES
    proxy.clear_requests()
    assert read_file_contents(mldpfs.open(linked)) == FILES
    assert not proxy.requests


def test_prefetch_then_export_without_the_source(proxy, linked, tmp_path):
    assert prefetch(linked)["fetched_bytes"] >= sum(map(len, FILES.values()))
    proxy.start_outage()
    mldpfs.export(linked, tmp_path / "out")
    assert read_tree(tmp_path / "out") == read_tree(make_tree(tmp_path / "expected", FILES))


def test_linked_files_stream(linked):
    rows = list(mldpfs.Stream(linked, batch_size=None, shuffle=True))
    assert {row["path"]: bytes(row["data"]) for row in rows} == FILES


@pytest.mark.fuse
def test_linked_files_mount(linked, tmp_path):
    (tmp_path / "mount").mkdir()
    with mldpfs.mount(linked, tmp_path / "mount"):
        assert read_tree(tmp_path / "mount") == read_tree(make_tree(tmp_path / "expected", FILES))


@pytest.mark.parametrize("path", ["a/1 +%20é", "b/big"])
@pytest.mark.parametrize("change", ["replaced", "deleted"])
def test_changed_object_is_an_error(linked, bucket, path, change):
    assert verify(linked)["problems"] == []
    bucket.delete(path) if change == "deleted" else bucket.put({path: bytes(len(FILES[path]))})
    with pytest.raises(SourceChanged, match="has changed" if change == "replaced" else "has gone"):
        mldpfs.open(linked).get(path)
    assert [path in problem for problem in verify(linked)["problems"]] == [True]
    assert mldpfs.import_data(bucket.url, "tree", link=True).version == (1, 1, 0)


def test_versioned_bucket_keeps_old_versions_readable(minio, s3_store):
    client, name = minio.create_client(), f"versioned-{uuid.uuid4().hex[:8]}"
    client.create_bucket(Bucket=name)
    client.put_bucket_versioning(Bucket=name, VersioningConfiguration={"Status": "Enabled"})
    versions = [client.put_object(Bucket=name, Key=key, Body=b"old")["VersionId"] for key in ("gone", "a b", "a b")]
    client.delete_object(Bucket=name, Key="gone")
    ref = mldpfs.import_data(f"s3://{name}", "tree", link=True)
    client.put_object(Bucket=name, Key="a b", Body=b"new")
    assert read_file_contents(mldpfs.open(ref, allow_links=f"s3://{name}", cache_size=0)) == {"a b": b"old"}
    client.delete_object(Bucket=name, Key="a b", VersionId=versions[-1])
    with pytest.raises(SourceChanged):
        read_file_contents(mldpfs.open(ref, allow_links=f"s3://{name}", cache_size=0))


def test_linked_local_file_is_read_until_it_changes(tmp_path):
    source = make_tree(tmp_path / "source", FILES)
    dataset = mldpfs.open(mldpfs.import_data(source, "tree", link=True), allow_links=[source])
    assert read_file_contents(dataset) == FILES
    (source / "b/big").write_bytes(FILES["b/big"][::-1])
    with pytest.raises(SourceChanged):
        dataset.get("b/big")


def test_no_location_is_allowed_by_default(proxy, linked, bucket):
    read_file_contents(mldpfs.open(linked))
    proxy.clear_requests()
    for allowed in ("", bucket.url[:-1], f"{bucket.url}/a"):
        with pytest.raises(NotPermitted, match="MLDPFS_ALLOW_LINKS"):
            mldpfs.open(linked, allow_links=allowed).get("b/big")
    assert not proxy.requests
    assert len(mldpfs.open(linked, allow_links="").to_arrow(["path", "size"])) == len(FILES)


def test_link_cannot_escape_an_allowed_location(tmp_path):
    make_tree(tmp_path, {"open/a": b"", "secret": b""})
    (tmp_path / "open/shortcut").symlink_to("../secret")
    reader = ExternalFileReader(allow_links=[tmp_path / "open", "memory://host/open"])
    reader.check_allowed(f"{tmp_path}/open/a")
    reader.check_allowed("memory://host/open/a..b")
    traversal_suffixes = ["../secret", "%2e%2e/secret"]
    for url in [
        f"{tmp_path}/open/../secret",
        f"{tmp_path}/open/shortcut",
        *(f"memory://host/open/{suffix}" for suffix in traversal_suffixes),
    ]:
        with pytest.raises(NotPermitted):
            reader.check_allowed(url)


def test_malformed_link_is_corrupt(linked):
    objects = mldpfs.open(linked).pinned.table.objects
    for extent in (Extent("link:nonsense", 0, 1, b""), Extent("link:5\0etag:1\0s3://b/k", 5, 1, b"")):
        with pytest.raises(Corrupt, match="not a valid link"):
            read_extent(objects, extent, 0, 1)


@pytest.mark.parametrize("link", [False, True])
def test_read_extent_returns_any_byte_range(bucket, s3_store, proxy, link):
    bucket.put(FILES)
    ref = mldpfs.import_data(bucket.url, f"{s3_store}/tree", link=link, block_size=300_000, sort_by="size")
    table = mldpfs.open(ref, allow_links=bucket.url).pinned.table
    extent = ExtentArrays(combine_chunks(table.read(2, 3, ["data"])[0])).list_row_extents(0)[1]
    proxy.clear_requests()
    assert read_extent(table.objects, extent, 5, 9).tobytes() == FILES["b/big"][300_005:300_009]
    assert proxy.count_downloaded_bytes() == 128 << 10
    for start, stop in [(0, 0), (131_071, 131_073), (299_999, 400_000), (0, 300_000)]:
        for whole in (False, True):
            actual = read_extent(table.objects, extent, start, stop, whole).tobytes()
            assert actual == FILES["b/big"][300_000:600_000][start:stop]


def test_linked_dataset_can_be_appended_to_and_copied(linked, bucket):
    bucket.put({"c": b"3"})
    ref = mldpfs.import_data(bucket.url, "tree", link=True, append=True)
    assert read_file_contents(mldpfs.open(ref)) == FILES | {"c": b"3"}
    assert read_file_contents(mldpfs.open(mldpfs.import_data(bucket.url, "tree"), allow_links="")) == FILES | {
        "c": b"3"
    }


def test_compact_erase_and_gc_do_not_modify_linked_sources(linked, bucket, minio):
    before = minio.list_sizes(bucket.url)
    mldpfs.compact("tree")
    mldpfs.erase("tree", ["b/big"])
    mldpfs.gc(linked.store)
    assert sorted(read_file_contents(mldpfs.open("tree"))) == ["a/1 +%20é", "a/empty"]
    assert verify("tree")["links"] == 1
    assert minio.list_sizes(bucket.url) == before


def test_small_files_get_small_blocks(tmp_path):
    source = make_tree(tmp_path / "source", {str(n): bytes(4000) for n in range(400)})
    assert mldpfs.open(mldpfs.import_data(source, "tree", link=True)).view.block_row_counts.max() <= 192
