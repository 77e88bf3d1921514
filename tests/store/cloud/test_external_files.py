"""gs:// and az:// as import sources and link targets."""

import pytest

import mldpfs
from mldpfs.errors import AccessDenied, StoreUnavailable
from mldpfs.external.file_info import SourceChanged
from mldpfs.external.fsspec_files import RemoteFiles
from mldpfs.external.reader import ExternalFileReader
from mldpfs.store.factory import open_store

FILES = {"a.txt": b"first", "empty.txt": b"", "d/b #1?.txt": b"second", "d/é+%41.txt": b"third", "z.txt": b"last"}


@pytest.fixture
def source(cloud, tmp_path, monkeypatch):
    for path, data in FILES.items():
        open_store(cloud.url).put(f"raw/{path}", data)
    open_store(cloud.url).put("raw-sibling.txt", b"not under raw/")
    monkeypatch.setenv("MLDPFS_STORE", str(tmp_path / "store"))
    monkeypatch.setenv("MLDPFS_ALLOW_LINKS", cloud.url)
    monkeypatch.setenv("MLDPFS_RETRY_SECONDS", "0.2")
    return f"{cloud.url}/raw"


def read_files(ref):
    return {row["path"]: row["data"] for row in mldpfs.open(ref).to_arrow().to_pylist()}


@pytest.mark.parametrize("link", [False, True])
def test_import_reads_every_file_and_detects_changes(source, link):
    ref = mldpfs.import_data(source, "t", link=link)
    assert read_files(ref) == FILES
    assert mldpfs.import_data(source, "t", link=link) == ref
    open_store(source).put("a.txt", b"FIRST")
    assert read_files(mldpfs.import_data(source, "t", link=link)) == FILES | {"a.txt": b"FIRST"}


def test_a_replaced_or_deleted_file_is_not_read(source):
    external = ExternalFileReader()
    file = external.stat_file(f"{source}/a.txt")
    assert bytes(external.read(file, 1, 4)) == b"irs"
    open_store(source).put("a.txt", b"FIRST")
    with pytest.raises(SourceChanged, match="has changed"):
        external.read(file, 1, 4)
    open_store(source).delete("a.txt")
    with pytest.raises(SourceChanged, match="has gone|has changed"):  # Azurite checks If-Match first
        external.read(file, 1, 4)


def test_versions_equal_those_that_links_stored_through_fsspec(cloud, source):
    url = f"{source}/a.txt"
    generic = RemoteFiles("/".join(url.split("/")[:3]), {})
    if cloud.name == "gcs":
        from gcsfs.core import GCSFileSystem  # the registered class would also open a gRPC channel

        expected = generic._convert_info(url, GCSFileSystem(skip_instance_cache=True).info(url))
    else:
        expected = generic.stat_file(url)
    assert ExternalFileReader().stat_file(url) == expected


@pytest.mark.parametrize(("status", "expected_error"), [(403, AccessDenied), (503, StoreUnavailable)])
def test_errors_are_classified(cloud, source, status, expected_error):
    ref = mldpfs.import_data(source, "t", link=True)
    cloud.proxy.inject_error(status)
    with pytest.raises(expected_error):
        read_files(ref)
    with pytest.raises(expected_error):
        mldpfs.import_data(source, "other")
