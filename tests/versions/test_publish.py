import json
import subprocess
import sys

import pytest

import mldpfs
from mldpfs.errors import Conflict, Corrupt, InvalidArgument, NotFound, StoreUnavailable, UnsupportedFormat
from mldpfs.store.factory import open_store
from mldpfs.versions.commit.claims import CLAIMS_DIRECTORY, CONDEMNED_DIRECTORY
from mldpfs.versions.log.log import Log, create_entry

PUBLISHER = """
import sys, mldpfs
from mldpfs import write
publisher_index = int(sys.argv[1])
print("ready", flush=True); sys.stdin.readline()
for index in range(3):
    rows = {"id": [publisher_index * 3 + index], "blob": [bytes(1 + 9000 * (publisher_index % 2))]}
    print(write(rows, "raced", key="id", append=True))
"""


def test_eight_publishers_lose_nothing_and_share_no_number(store):
    publishers = [
        subprocess.Popen(
            [sys.executable, "-c", PUBLISHER, str(publisher_index)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        for publisher_index in range(8)
    ]
    for publisher in publishers:
        publisher.stdout.readline()
    for publisher in publishers:
        print(file=publisher.stdin, flush=True)
    refs = [ref for publisher in publishers for ref in publisher.communicate()[0].split()]
    assert len(set(refs)) == 24
    assert sorted(len(mldpfs.open(ref)) for ref in refs) == list(range(1, 25))
    assert [len(mldpfs.open("raced").get(key)["blob"]) for key in range(24)] == [
        1 + 9000 * (k // 3 % 2) for k in range(24)
    ]


def test_lost_commit_response_is_not_a_conflict(s3_store, proxy):
    lost = proxy.inject_lost_response(path="/logs/", times=1)
    assert mldpfs.write({"a": [1]}, f"{s3_store}/t", append=True).version == (1, 0, 0)
    assert lost.hits == 1
    assert len(mldpfs.open(f"{s3_store}/t")) == 1


def test_a_long_log_takes_few_requests(s3_store, proxy):
    log = Log(open_store(s3_store), "t")
    for number in range(67):
        assert log.append(create_entry("revoke", claim=str(number)))
    proxy.clear_requests()
    assert Log(log.store, "t").refresh().entries == log.entries
    assert len(proxy.requests) == 1 + 2 + 3
    for known in (1, 31, 32, 33, 66):
        assert Log(log.store, "t", log.entries[:known]).refresh().entries == log.entries


def test_pinned_version_opens_offline_and_latest_error_suggests_it(s3_store, proxy, monkeypatch):
    monkeypatch.setenv("MLDPFS_RETRY_SECONDS", "0.2")
    ref = mldpfs.write({"a": [1, 2]}, f"{s3_store}/t")
    table = mldpfs.open(ref).to_arrow()
    proxy.start_outage()
    assert mldpfs.open(ref).to_arrow() == table
    with pytest.raises(StoreUnavailable, match=r"t@1\.0\.0 opens from the cache"):
        mldpfs.open(f"{s3_store}/t")


def test_any_fsspec_filesystem_is_a_store(tmp_path):
    assert mldpfs.open(mldpfs.write({"a": [1]}, "memory://store/t")).to_arrow().to_pydict() == {"a": [1]}
    settings = {"store": f"dir://{tmp_path}", "storage_options": {"target_protocol": "file", "path": "/"}}
    with pytest.raises(InvalidArgument, match="single_writer=True"):
        mldpfs.write({"a": [2]}, "t", **settings)
    mldpfs.write({"a": [2]}, "t", single_writer=True, **settings)
    assert mldpfs.open("t", **settings).to_arrow().to_pydict() == {"a": [2]}


def test_server_that_ignores_write_condition_is_rejected(s3_store, monkeypatch):
    from mldpfs.store.s3.store import S3Store

    monkeypatch.setattr(S3Store, "_put_exclusive", S3Store._put)
    with pytest.raises(InvalidArgument, match="replace a file"):
        mldpfs.write({"a": [1]}, f"{s3_store}/t")


def test_a_missing_bucket_is_named(s3_store):
    with pytest.raises(NotFound, match="bucket"):
        mldpfs.write({"a": [1]}, "s3://no-such-bucket/t")


def test_a_condemned_object_is_stored_under_a_new_name(isolation):
    mldpfs.write({"a": [1]}, "first")
    condemned = list((isolation / "store/objects").glob("*/*"))
    open_store().put(f"{CONDEMNED_DIRECTORY}/run", "\n".join(path.name for path in condemned).encode())
    mldpfs.write({"a": [1]}, "second")
    for path in condemned:
        path.unlink()
    assert mldpfs.open("second", cache_size=0).to_arrow().to_pydict() == {"a": [1]}


def test_a_revoked_claim_cannot_commit():
    def iter_rows():
        [claim] = open_store().read_directory(CLAIMS_DIRECTORY)
        Log(open_store(), "t").append(create_entry("revoke", claim=claim))
        yield {"a": 1}

    with pytest.raises(Conflict, match="run it again"):
        mldpfs.write(iter_rows(), "t")
    assert not open_store().read_directory(CLAIMS_DIRECTORY)


def test_newer_or_corrupt_log_is_rejected(isolation):
    mldpfs.write({"a": [1]}, "t")
    mldpfs.write({"a": [2]}, "t")
    first = isolation / "store/logs/t/0000000001"
    first.write_bytes(first.read_bytes().replace(b"1.0.0", b"1.0.1"))
    with pytest.raises(Corrupt, match="0000000001 is corrupt"):
        mldpfs.open("t")
    first.write_text(json.dumps({"format": 2}))
    with pytest.raises(UnsupportedFormat, match="upgrade mldpfs"):
        mldpfs.open("t")
    first.unlink()
    with pytest.raises(Corrupt, match="lost an entry"):
        mldpfs.open("t")
