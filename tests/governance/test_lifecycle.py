"""Archiving, restoring and purging versions."""

import json

import pytest

import mldpfs
from mldpfs.errors import Conflict, InvalidArgument, NotFound, NotPermitted
from mldpfs.store.factory import open_store
from mldpfs.versions.log.log import Log, create_entry


def write_versions(count=3):
    return [mldpfs.write({"id": [0, 1], "n": [index, index]}, "t", key="id") for index in range(count)]


def test_an_archived_version_is_hidden_but_readable_when_pinned(store):
    first, second, third = write_versions()
    assert mldpfs.archive("t") == [third]
    assert mldpfs.open("t").ref == mldpfs.open("t@1").ref == second
    assert mldpfs.open(third).get(0)["n"] == 2
    assert mldpfs.archive(third) == [third]
    assert mldpfs.archive("t", all_versions=True) == [first, second]
    with pytest.raises(NotFound, match="1.2.0 is archived"):
        mldpfs.open("t")
    assert mldpfs.restore("t") == [third]
    assert mldpfs.open("t").ref == third
    with pytest.raises(NotFound, match="no archived version"):
        mldpfs.restore("t@1.2")


def test_version_numbers_are_never_reused():
    *_, third = write_versions()
    mldpfs.purge(third)
    assert mldpfs.write({"id": [0, 1], "n": [2, 2]}, "t", key="id").version == (1, 3, 0)


def test_a_tombstone_says_who_when_and_why(store, monkeypatch):
    first, *_ = write_versions()
    opened = mldpfs.open(first)
    monkeypatch.setenv("MLDPFS_AUTHOR", "legal")
    mldpfs.purge(first, "court order")
    for read in (lambda: mldpfs.open(first), opened.to_arrow, lambda: mldpfs.restore(first)):
        with pytest.raises(NotPermitted, match=r"t@1\.0\.0 was purged by legal at 20\d\d.*: court order"):
            read()
    assert mldpfs.purge(first) == []


def test_purge_rejects_ambiguous_reference():
    refs = write_versions()
    with pytest.raises(InvalidArgument, match="matches 3 versions"):
        mldpfs.purge("t")
    assert mldpfs.purge("t", all_versions=True, dry_run=True) == refs
    assert len(mldpfs.open("t")) == 2
    mldpfs.purge("t", "gone", all_versions=True)
    with pytest.raises(NotFound, match="was purged .*gone"):
        mldpfs.open("t")
    with pytest.raises(NotFound):
        mldpfs.purge("nothing")


def test_purge_of_pinned_version_requires_cascade():
    [dataset] = write_versions(1)
    labels = mldpfs.annotate("t:labels", {"id": [0], "label": ["cat"]})
    package = mldpfs.package("p", dataset, labels)
    mldpfs.archive(package)
    for pinned in (dataset, labels):
        with pytest.raises(InvalidArgument, match="pinned by 'p@1.0.0'"):
            mldpfs.purge(pinned)
    assert mldpfs.purge(labels, cascade=True) == [package, labels]
    assert len(mldpfs.open(dataset)) == 2


def test_a_package_that_raced_with_a_purge_cannot_be_read():
    [dataset] = write_versions(1)
    package = mldpfs.package("p", dataset)
    Log(open_store(), "t").commit_with_retry(lambda _: create_entry("purge", versions=["1.0.0"]))
    with pytest.raises(NotPermitted, match="holds a purged version"):
        mldpfs.open(package)


def test_a_publish_fails_if_its_base_is_purged_meanwhile():
    [first] = write_versions(1)

    def iter_rows_after_purge():
        mldpfs.purge(first)
        yield {"id": 5, "n": 5}

    with pytest.raises(Conflict, match="purged during"):
        mldpfs.write(iter_rows_after_purge(), "t", append=True)


def test_an_annotation_outlives_the_version_it_was_made_on():
    [first] = write_versions(1)
    mldpfs.annotate("t:labels", {"id": [0], "label": ["cat"]})
    mldpfs.write({"id": [7], "n": [7]}, "t", append=True)
    mldpfs.purge(first)
    mldpfs.gc()
    mldpfs.index("t:labels", "label")
    assert mldpfs.open(mldpfs.package("p", "t", "t:labels")).to_arrow()["label"].to_pylist() == ["cat", None, None]


def test_lifecycle_commands(cli):
    first, _, third = write_versions()
    assert cli("archive", "t", "-m", "bad batch").stdout == f"{third}\n"
    assert cli("restore", "t").stdout == f"{third}\n"
    result = cli("purge", first, status=1)
    assert (result.stdout, "add --yes" in result.stderr) == (f"would purge {first}\n", True)
    assert json.loads(cli("gc", "--json").stdout)["objects"] == 0
    assert cli("purge", first, "--yes").stdout == f"{first}\n"
    assert cli("gc", first.store, "--dry-run").stdout.startswith("Would free ")
    assert json.loads(cli("gc", "--json").stdout)["objects"] > 0
    assert "no store at" in cli("gc", first.store + "-typo", status=1).stderr
