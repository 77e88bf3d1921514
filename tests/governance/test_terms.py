"""Terms of use: enforcement, inheritance and cache eviction."""

import json
import pickle
import random
import shutil
import time
from datetime import datetime, timedelta, timezone

import pytest

import mldpfs
from mldpfs.errors import InvalidArgument, NotFound, NotPermitted, UnsupportedFormat
from mldpfs.store.factory import open_store
from mldpfs.versions.access import resolved_version as resolve
from mldpfs.versions.log.log import Log, create_entry
from tests.governance.traces import decompress_recursively


def write_people(name="people"):
    return mldpfs.write({"id": [1, 2], "name": ["ann", "bo"]}, name, key="id")


def append_log_entry(name, operation, **fields):
    """As another process would, of which this one hears only through the store."""
    assert Log(open_store(), name).refresh().append(create_entry(operation, **fields))


def is_cached(isolation, needle):
    return any(needle in decompress_recursively(path.read_bytes()) for path in isolation.glob("cache/*/entries/*"))


def test_terms_cover_existing_versions_and_make_no_new_one(store, monkeypatch):
    ref = write_people()
    terms = mldpfs.terms("people", licence="CC0", purposes=["research", "audit"], personal="name")
    assert terms == {"people": {"licence": "CC0", "purposes": ["research", "audit"], "personal": ["name"]}}
    with pytest.raises(NotPermitted, match="only for 'research', 'audit': declare one with `purpose=`"):
        mldpfs.open(ref)
    with pytest.raises(NotPermitted, match="not for 'ads'"):
        mldpfs.open(ref, purpose="ads")
    monkeypatch.setenv("MLDPFS_PURPOSE", "audit")
    assert mldpfs.open("people").ref == ref
    assert mldpfs.terms("people", purposes=[], licence="") == {"people": {"personal": ["name"]}}
    assert len(mldpfs.open(ref, purpose="ads")) == 2


def test_every_way_of_reading_is_checked(tmp_path):
    write_people()
    mldpfs.terms("people", expires="2001-01-01")
    reads = [
        lambda: mldpfs.open("people"),
        lambda: next(iter(mldpfs.Stream("people", batch_size=1))),
        lambda: mldpfs.export("people", tmp_path / "out.csv"),
        lambda: mldpfs.query("SELECT * FROM 'people'"),
        lambda: mldpfs.mount("people", tmp_path / "mnt").__enter__(),
        lambda: mldpfs.draft("people").get(1),
        lambda: mldpfs.package("p", "people"),
    ]
    for read in reads:
        with pytest.raises(mldpfs.MldpfsError, match="expired at 2001-01-01T00:00:00"):
            read()
    mldpfs.terms("people", expires="")
    assert len(mldpfs.open("people")) == 2


def test_derived_datasets_inherit_later_terms():
    write_people()
    mldpfs.annotate("people:labels", {"id": [1], "label": ["x"]})
    mldpfs.package("pack", "people", "people:labels")
    mldpfs.query("SELECT id FROM 'pack'", into="first")
    mldpfs.query("SELECT id FROM 'first'", into="second")
    mldpfs.write({"id": [9]}, "second", append=True)
    mldpfs.terms("people:labels", purposes="research")
    assert len(mldpfs.open("people")) == 2
    for name in ("people:labels", "pack", "first", "second"):
        assert mldpfs.terms(name) == {"people:labels": {"purposes": ["research"]}}
        with pytest.raises(NotPermitted, match="terms of people:labels"):
            mldpfs.open(name)
    assert len(mldpfs.open(mldpfs.package("pack", "people"))) == 2  # without the labels
    mldpfs.terms("people", purposes="teaching")
    with pytest.raises(NotPermitted, match="terms of people allow"):
        mldpfs.open("second", purpose="research")


def test_terms_are_copied_to_another_store(tmp_path):
    source = write_people(f"{tmp_path}/theirs/people")
    mldpfs.terms(f"{tmp_path}/theirs/people", purposes="research")
    mldpfs.query(f"SELECT * FROM '{source}'", into="copy", purpose="research")
    shutil.rmtree(tmp_path / "theirs")
    with pytest.raises(NotPermitted, match="theirs/people allow it only"):
        mldpfs.open("copy")
    assert len(mldpfs.open("copy", purpose="research")) == 2


@pytest.mark.parametrize(
    ("operation", "fields", "error"),
    [
        ("purge", {"versions": ["1.0.0"]}, NotPermitted),
        ("terms", {"terms": {"purposes": ["research"]}}, NotPermitted),
        ("from-the-future", {}, UnsupportedFormat),
    ],
)
def test_a_live_reader_stops_within_the_minute(monkeypatch, operation, fields, error):
    dataset = pickle.loads(pickle.dumps(mldpfs.open(write_people())))
    append_log_entry("people", operation, **fields)
    assert dataset.get(1)["name"] == "ann"
    monkeypatch.setattr(resolve, "RECHECK_SECONDS", 0)
    with pytest.raises(error):
        dataset.get(1)


def test_cached_terms_apply_offline(s3_store, proxy, monkeypatch):
    monkeypatch.setenv("MLDPFS_STORE", s3_store)
    monkeypatch.setenv("MLDPFS_RETRY_SECONDS", "0.2")
    package = mldpfs.package("pack", write_people())
    mldpfs.terms("people", purposes="research")
    rows = mldpfs.open(package, purpose="research").to_arrow()
    proxy.start_outage()
    assert mldpfs.open(package, purpose="research").to_arrow() == rows
    with pytest.raises(NotPermitted):
        mldpfs.open(package)


@pytest.mark.parametrize("ending", ["expiry", "purge", "purge of an older version"])
def test_cache_evicts_expired_and_purged_versions(s3_store, isolation, monkeypatch, ending):
    monkeypatch.setenv("MLDPFS_STORE", s3_store)
    random_bytes = random.Random(0).randbytes
    secret = mldpfs.write([{"id": index, "blob": b"secret" + random_bytes(9000)} for index in range(20)], "t", key="id")
    mldpfs.open(mldpfs.write({"text": ["unrelated"]}, "other")).to_arrow()
    dataset = mldpfs.open(secret)
    dataset.get(3)  # cached as a range
    assert is_cached(isolation, b"secret")
    if ending == "expiry":
        soon = datetime.now(timezone.utc) + timedelta(hours=1)
        mldpfs.terms("t", expires=soon)
        dataset.to_arrow()
        monkeypatch.setattr(time, "time", lambda: soon.timestamp())
    else:
        mldpfs.write({"id": [1]}, "t")
        append_log_entry("t", "purge", versions=["1.0.0"])
    if ending == "purge of an older version":
        mldpfs.open("t")
    else:
        with pytest.raises(NotPermitted):
            dataset.get(3) if ending == "expiry" else mldpfs.open(secret)
    assert not is_cached(isolation, b"secret")
    assert is_cached(isolation, b"unrelated")


def test_a_plain_dataset_opens_with_one_listing_whatever_its_terms(s3_store, proxy, monkeypatch):
    monkeypatch.setenv("MLDPFS_AUDIT_READS", "0")
    ref = write_people(f"{s3_store}/people")
    mldpfs.terms(f"{s3_store}/people", licence="CC0")
    mldpfs.erase(f"{s3_store}/people", range(10, 1000))
    mldpfs.open(ref)
    proxy.clear_requests()
    mldpfs.open(ref)
    assert len(proxy.requests) == 1 + 3  # and the three entries, side by side
    assert proxy.count_downloaded_bytes() < 5000


@pytest.mark.parametrize(
    ("ref", "terms", "error", "message"),
    [
        ("people", {"expires": "next week"}, InvalidArgument, "must be a date"),
        ("people", {"personal": ["nmae"]}, InvalidArgument, "has the column 'nmae'"),
        ("people@1.0.0", {"licence": "MIT"}, InvalidArgument, "every version"),
        ("people", {"licence": "x" * 20_000}, InvalidArgument, "at most"),
        ("nobody", {"licence": "MIT"}, NotFound, "there is no nobody"),
    ],
)
def test_invalid_terms_are_rejected(ref, terms, error, message):
    write_people()
    with pytest.raises(error, match=message):
        mldpfs.terms(ref, **terms)
    assert mldpfs.terms("people") == {}


def test_terms_command(cli):
    write_people()
    assert "no terms" in cli("terms", "people").stderr
    result = cli("terms", "people", "--license", "MIT", "--purposes", "a, b", "--expires", "2999-01-01T01:00+01:00")
    assert "purposes  a, b" in result.stdout
    assert json.loads(cli("terms", "people", "--purposes", "", "--json").stdout) == {
        "people": {"licence": "MIT", "expires": "2999-01-01T00:00:00+00:00"}
    }
