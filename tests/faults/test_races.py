"""Concurrent publishers and gc. Each publisher gets either a durable version or an error."""

import multiprocessing
import uuid

import pytest

import mldpfs
from mldpfs.errors import InvalidArgument
from mldpfs.store.s3.store import S3Store
from tests.faults.forms import RUN_LONG_FORM
from tests.support.needs import require_program
from tests.support.rows import make_blob
from tests.support.seaweedfs import run_seaweedfs

PUBLISHER_COUNT, APPENDS_PER_PUBLISHER = (8, 6) if RUN_LONG_FORM else (3, 2)
fork = multiprocessing.get_context("fork")


@pytest.fixture(scope="module")
def seaweedfs(tmp_path_factory):
    require_program("weed", "install seaweedfs from conda-forge")
    with run_seaweedfs(tmp_path_factory.mktemp("seaweedfs")) as server:
        yield server


def append_row(key):
    return mldpfs.write({"id": [key], "data": [make_blob(key % 4)]}, "raced", key="id", append=True)


@pytest.mark.parametrize("server", ["minio", "seaweedfs"])
def test_concurrent_publishers_and_gc_lose_no_version(server, request, monkeypatch):
    server = request.getfixturevalue(server)
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.endpoint)
    monkeypatch.setenv("MLDPFS_STORE", f"s3://{server.bucket}/{uuid.uuid4().hex}")
    for key in range(4):  # unreferenced objects that the publishers will try to reuse
        mldpfs.purge(mldpfs.write({"data": [make_blob(key)]}, "garbage"))
    keys = range(PUBLISHER_COUNT * APPENDS_PER_PUBLISHER)
    with fork.Pool(PUBLISHER_COUNT) as pool:
        pending_refs = pool.map_async(append_row, keys, APPENDS_PER_PUBLISHER)
        while not pending_refs.ready():
            mldpfs.gc(wait=1)
            pending_refs.wait(0.2)
        refs = pending_refs.get()
    assert sorted(len(mldpfs.open(ref)) for ref in refs) == [key + 1 for key in keys]
    for key, ref in zip(keys, refs):
        assert mldpfs.open(ref, cache_size=0).get(key)["data"] == make_blob(key % 4)
        assert mldpfs.verify(ref, progress=False)["problems"] == []


def test_server_that_ignores_the_condition_gets_no_log_entry(s3_store, proxy, monkeypatch):
    first = mldpfs.write({"id": [1]}, f"{s3_store}/t", key="id")
    monkeypatch.setattr(S3Store, "_put_exclusive", S3Store._put)
    proxy.clear_requests()
    changes = [
        lambda ref: mldpfs.write({"id": [2]}, ref, append=True),
        lambda ref: mldpfs.erase(ref, [1]),
        lambda ref: mldpfs.terms(ref, licence="MIT"),
        mldpfs.archive,
        mldpfs.purge,
    ]
    for change in changes:
        with pytest.raises(InvalidArgument, match="single_writer=True"):
            change(f"{s3_store}/t")
    assert not proxy.list_requests("PUT", "/logs/")
    assert len(mldpfs.open(mldpfs.write({"id": [2]}, f"{s3_store}/t", append=True, single_writer=True))) == 2
    assert len(mldpfs.open(first)) == 1
