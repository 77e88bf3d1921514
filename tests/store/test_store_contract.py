"""The behaviour that local and S3 stores share, and the S3 store's retries and request counts."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context
from functools import partial

import pytest

from mldpfs.errors import AccessDenied, InvalidArgument, StoreUnavailable
from mldpfs.runtime.pools import map_all
from mldpfs.store.base import split_large_reads
from mldpfs.store.factory import open_store


def test_local_and_s3_stores_behave_identically(store):
    store = open_store(store)
    assert (store.get_size("a/b"), store.list_directory("a")) == (None, [])
    with pytest.raises(FileNotFoundError):
        store.read("a/b", 0, 1)
    assert [store.put_if_absent("a/b", data) for data in (b"first", b"second", b"first")] == [True, False, True]
    assert [store.read("a/b", *byte_range).tobytes() for byte_range in [(1, 3), (3, 99), (7, 9)]] == [b"ir", b"st", b""]
    assert store.read_directory("a") == {"b": b"first"}
    store.delete("a/b")
    store.delete("a/b")
    assert store.get_size("a/b") is None


@pytest.mark.parametrize("fault", ["inject_reset", "inject_truncation", "inject_error"])
def test_read_retries_after_network_faults(s3_store, proxy, fault):
    store = open_store(s3_store)
    store.put("x", bytes(range(256)) * 100)
    injected = getattr(proxy, fault)(method="GET", times=4)
    assert store.read("x", 0, 25600).tobytes() == bytes(range(256)) * 100
    assert injected.hits == 4


@pytest.mark.parametrize("options", [{}, {"default_block_size": 5 << 20}], ids=["fast clients", "s3fs"])
def test_failed_listing_never_returns_fewer_entries(s3_store, proxy, options):
    """gc would delete what the missing logs need."""
    store = open_store(s3_store, options)
    for name in "abc":
        store.put(f"logs/{name}", b"x")
    for inject in (
        proxy.inject_reset,
        proxy.inject_error,
        partial(proxy.inject_truncation, 0.7),
        partial(proxy.inject_truncation, 0),
        partial(proxy.inject_error, 403),
    ):
        inject(method="GET")
        with pytest.raises((StoreUnavailable, AccessDenied)):
            store.with_retry_timeout(0).list_directory("logs")
        proxy.clear_faults()
        inject(method="GET", times=1)
        assert sorted(file.name for file in store.list_directory("logs")) == list("abc")


def test_small_read_sends_one_request(s3_store, proxy):
    store = open_store(s3_store)
    store.put("x", b"data")
    proxy.clear_requests()
    store.read("x", 1, 3)
    assert [(request.method, request.range) for request in proxy.requests] == [("GET", "bytes=1-2")]


def test_every_client_returns_the_same_bytes_for_large_reads(s3_store, proxy):
    store, data = open_store(s3_store), os.urandom(5 << 20)
    store.put("big", data)
    proxy.inject_delay(0.3, method="GET")
    assert map_all("objects", lambda _: store.read("big", 5, 9 << 20).tobytes() == data[5:], range(4)) == [True] * 4
    assert {"aws-sdk-cpp" in request.headers["User-Agent"] for request in proxy.list_requests("GET", "big")} == {
        True,
        False,
    }
    proxy.clear_requests()
    with split_large_reads():
        assert store.read("big", 5, 9 << 20).tobytes() == data[5:]
    assert len(proxy.requests) == 4


def test_outage_raises_store_unavailable(s3_store, proxy):
    proxy.start_outage()
    with pytest.raises(StoreUnavailable, match="did not answer"):
        open_store(s3_store).with_retry_timeout(0.2).read("x", 0, 1)


def test_wrong_credentials_fail_without_retry_and_are_not_shown(s3_store):
    with pytest.raises(AccessDenied, match="credentials") as caught:
        open_store(s3_store, {"key": "who", "secret": "hunter2"}).list_directory("logs")
    assert "hunter2" not in str(caught.value)


FORKING_PROGRAM = """
import os, sys
from mldpfs.store.factory import open_store
store = open_store(sys.argv[1])
store.put("x", b"data")
store.read("x", 0, 4)
if not os.fork():
    sys.exit(0 if store.read("x", 0, 4).tobytes() == b"data" and store.get_size("x") == 4 else 1)
assert os.wait()[1] == 0
assert store.read("x", 0, 4).tobytes() == b"data"
"""


def test_forked_child_can_read_and_exit(s3_store):
    assert subprocess.run([sys.executable, "-c", FORKING_PROGRAM, s3_store], timeout=60, check=False).returncode == 0


@pytest.mark.parametrize("text", ["nan", "-1", "2m"])
def test_invalid_retry_timeout_is_rejected(text, monkeypatch):
    monkeypatch.setenv("MLDPFS_RETRY_SECONDS", text)
    with pytest.raises(InvalidArgument, match=f"MLDPFS_RETRY_SECONDS.*{text}"):
        open_store("memory://store")


def test_split_large_reads_does_not_affect_other_threads(s3_store, proxy):
    store = open_store(s3_store)
    store.put("big", bytes(5 << 20))
    proxy.clear_requests()
    with split_large_reads(), ThreadPoolExecutor(1) as pool:
        pool.submit(Context().run, store.read, "big", 0, 5 << 20).result()
    assert len(proxy.requests) == 1
