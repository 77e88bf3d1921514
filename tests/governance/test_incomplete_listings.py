"""gc, purge, erase and publishing when a well-formed listing omits files that exist."""

import random
import shutil

import pytest

import mldpfs
from mldpfs.errors import Corrupt, InvalidArgument
from mldpfs.store.factory import open_store
from mldpfs.store.local import LocalStore
from mldpfs.store.s3.store import S3Store
from mldpfs.versions.commit.claims import acquire_claim
from mldpfs.versions.log.log import Log
from mldpfs.versions.log.name_registry import read_registered_names


def write_version(name, seed):
    return mldpfs.write({"id": [seed], "text": [f"{name}-{seed}"]}, name, key="id")


def list_objects():
    store = open_store()
    return {
        file.name
        for prefix in store.list_directory("objects")
        for file in store.list_directory(f"objects/{prefix.name}")
    }


def filter_listings(monkeypatch, select):
    """Replace each listing by `select(path, files)`."""
    for store_class in (LocalStore, S3Store):

        def list_selected(self, path, list_all=store_class.list_directory):
            return select(path, sorted(list_all(self, path)))

        monkeypatch.setattr(store_class, "list_directory", list_selected)


def truncate_listing(monkeypatch, directory, count):
    filter_listings(monkeypatch, lambda path, files: files[:count] if path == directory else files)


@pytest.mark.parametrize("directory", ["logs", "logs/pets"])
@pytest.mark.parametrize("count", [0, 1])
def test_gc_keeps_versions_that_a_listing_omits(store, monkeypatch, directory, count):
    write_version("cars", 0), write_version("pets", 1), write_version("pets", 2)
    expected = list_objects()
    truncate_listing(monkeypatch, directory, count)
    assert mldpfs.gc().objects == 0
    assert list_objects() == expected


@pytest.mark.parametrize("seed", range(8))
def test_gc_deletes_exactly_the_garbage_when_listings_are_truncated_at_random(monkeypatch, seed):
    generator = random.Random(seed)
    refs = [write_version(generator.choice("abcd"), index) for index in range(8)]
    mldpfs.purge(generator.choice(refs))
    expected = mldpfs.gc(dry_run=True)

    def select(path, files):
        return files[: generator.randint(0, len(files))] if path.startswith(("logs", "gc/names")) else files

    filter_listings(monkeypatch, select)
    assert mldpfs.gc() == expected and expected.objects > 0


def test_gc_rejects_a_listed_name_whose_log_returns_404(s3_store, proxy, monkeypatch):
    monkeypatch.setenv("MLDPFS_STORE", s3_store)
    write_version("cars", 0), write_version("pets", 1)
    expected = list_objects()
    proxy.inject_error(status=404, path="/logs/pets/")
    truncate_listing(monkeypatch, "logs/pets", 0)
    with pytest.raises(Corrupt, match="logs/pets/ but returns no log entry"):
        mldpfs.gc()
    assert list_objects() == expected


def test_gc_of_a_store_without_a_registry_needs_a_listed_log_and_registers_its_names(isolation, monkeypatch):
    write_version("pets", 1)
    shutil.rmtree(isolation / "store/gc/names")
    expected = list_objects()
    with monkeypatch.context() as patch:
        truncate_listing(patch, "logs", 0)
        with pytest.raises(Corrupt, match="lists no log"):
            mldpfs.gc()
    assert list_objects() == expected
    mldpfs.gc()
    assert read_registered_names(open_store()) == {"pets"}


def test_gc_deletes_nothing_when_the_claims_list_as_empty(store, monkeypatch):
    write_version("pets", 1)
    with acquire_claim(open_store(), "cars", single_writer=False) as (_, uploader):
        uploaded = uploader.put(b"not committed yet", 0.0)
        truncate_listing(monkeypatch, "gc/claims", 0)
        with pytest.raises(Corrupt, match="does not list gc/claims/"):
            mldpfs.gc()
    assert uploaded.name in list_objects()


def test_purge_finds_a_package_that_the_listing_omits(store, monkeypatch):
    ref = write_version("pets", 1)
    mldpfs.package("zoo", ref)
    truncate_listing(monkeypatch, "logs", 1)
    with pytest.raises(InvalidArgument, match="pinned by 'zoo@1.0.0'"):
        mldpfs.purge(ref)


def test_a_log_change_follows_the_entries_that_the_listing_omits(store, monkeypatch):
    write_version("pets", 1)
    second = write_version("pets", 2)
    truncate_listing(monkeypatch, "logs/pets", 1)
    assert mldpfs.archive("pets") == [second]
    assert [entry["op"] for entry in Log(open_store(), "pets").refresh(confirm_end=True).entries][-1] == "archive"
