"""Importing the members of zip and tar archives."""

import pickle
import random
import shutil
import tarfile

import pytest

import mldpfs
from mldpfs.errors import BadData, InvalidArgument, NotFound
from mldpfs.external.file_info import SourceChanged
from mldpfs.external.reader import ExternalFileReader
from mldpfs.ingest.listing.sources import ImportSources
from tests.support.trees import make_tree

FILES = {"train/a/1": b"1", "train/large": random.Random(0).randbytes(50_000), "t/y=1/a.csv": b"n\n1\n", "empty": b""}


def import_contents(url, **options):
    rows = mldpfs.open(mldpfs.import_data(url, "tree", block_size=4096, **options)).to_arrow().to_pydict()
    return dict(zip(rows["path"], rows["data"]))


def make_archive(tmp_path, format="zip"):
    return shutil.make_archive(tmp_path / "a[1]", format, make_tree(tmp_path / "source", FILES))


@pytest.mark.parametrize("format", ["zip", "tar", "gztar", "xztar"])
def test_chained_url_names_a_directory_glob_or_file(tmp_path, format):
    archive, protocol = make_archive(tmp_path, format), format[-3:]
    assert import_contents(f"{protocol}://::{archive}") == FILES
    assert import_contents(f"{protocol}://train::file://{archive}") == {"a/1": b"1", "large": FILES["train/large"]}
    assert import_contents(f"{protocol}://train/a/1::simplecache::{archive}") == {"1": b"1"}
    for _ in range(2):
        ref = mldpfs.import_data(f"{protocol}://**/*.csv::{archive}", "t", append=True)
        assert mldpfs.open(ref).to_arrow().to_pylist() == [{"n": 1, "y": 1}]


def test_nested_archive_is_read_from_a_bucket(tmp_path, bucket):
    with tarfile.open(tmp_path / "outer.tar", "w") as outer:
        outer.add(make_archive(tmp_path), "inner.zip")
    bucket.put({"outer.tar": (tmp_path / "outer.tar").read_bytes()})
    assert import_contents(f"zip://::tar://inner.zip::{bucket.url}/outer.tar") == FILES


def test_member_is_read_after_pickling_until_the_archive_changes(tmp_path):
    archive = make_archive(tmp_path)
    sources = ImportSources(
        [f"zip://train/a/1::{archive}"], ExternalFileReader(), (), follow_links=False, pin_versions=False
    )
    list(sources.iter_listing())
    outside = pickle.loads(pickle.dumps(sources.reader))
    assert bytes(outside.read(sources.all[0].file, 0, 1)) == b"1"
    with open(archive, "ab") as file:
        file.write(b"more")
    with pytest.raises(SourceChanged):
        outside.read(sources.all[0].file, 0, 1)


def test_bad_chained_sources_are_named(tmp_path):
    archive = make_archive(tmp_path)
    with pytest.raises(NotFound, match="nothing at .*missing"):
        import_contents(f"zip://missing::{archive}")
    with pytest.raises(InvalidArgument, match="`link=True`"):
        import_contents(f"zip://::{archive}", link=True)
    with pytest.raises(BadData, match="cannot be read as a zip"):
        import_contents(f"zip://::{tmp_path}/source/train/large")
    (tmp_path / "source/link").symlink_to("empty")
    with pytest.raises(BadData, match="symbolic link"):
        import_contents(f"tar://::{shutil.make_archive(tmp_path / 'b', 'tar', tmp_path / 'source')}")
    with tarfile.open(tmp_path / "c.tar", "w") as escaping:
        escaping.add(tmp_path / "source/empty", "../up")
    with pytest.raises(BadData, match="cannot be a file's path"):
        import_contents(f"tar://::{tmp_path}/c.tar")
