"""gs:// and az:// as stores."""

import json
import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import mldpfs
from mldpfs.errors import AccessDenied, MissingDependency, NotFound, RequestFailed, StoreUnavailable
from mldpfs.pipelines.kfp import steps as kfp_steps
from mldpfs.store.base import DirectoryEntry
from mldpfs.store.factory import open_store
from tests.support.azurite import ACCOUNT, ACCOUNT_KEY, format_connection_string
from tests.support.gcs_mock import BUCKET


def read_ids(ref):
    return sorted(mldpfs.open(ref).to_arrow()["id"].to_pylist())


def test_store_lists_reads_writes_and_deletes(cloud):
    store = open_store()
    assert store.list_directory("a") == [] and store.get_size("a/file") is None
    names = ["empty", "sp ace+%20#?.txt", "é", "z1", "z2"]
    for name in names:
        store.put(f"a/{name}", b"" if name == "empty" else b"0123456789")
    store.put("a/sub/file", b"1"), store.put("ab", b"1")
    expected = [DirectoryEntry(name, 0 if name == "empty" else 10, False) for name in names] + [
        DirectoryEntry("sub", 0, True)
    ]
    assert sorted(store.list_directory("a")) == sorted(expected)
    assert store.get_size("a/sub") is None and store.get_size(f"a/{names[1]}") == 10
    ranges = [store.read(f"a/{names[1]}", *bounds).tobytes() for bounds in [(2, 5), (8, 99), (10, 12)]]
    assert ranges == [b"234", b"89", b""] and len(store.read("a/empty", 0, 5)) == 0
    assert [store.put_if_absent("new", b"first"), store.put_if_absent("new", b"second")] == [True, False]
    assert store.read("new", 0, 99).tobytes() == b"first"
    store.delete("new"), store.delete("new")
    with pytest.raises(FileNotFoundError):
        store.read("new", 0, 1)


def test_concurrent_publishers_lose_no_version(cloud):
    mldpfs.write({"id": [0]}, "t", key="id")
    with ThreadPoolExecutor(4) as pool:
        refs = list(pool.map(lambda index: mldpfs.write({"id": [index]}, "t", append=True), range(1, 5)))
    assert len(set(refs)) == 4 and read_ids("t") == [0, 1, 2, 3, 4]


def test_put_if_absent_recognizes_its_own_write_after_a_lost_response(cloud):
    fault = cloud.proxy.inject_lost_response("POST" if cloud.name == "gcs" else "PUT", times=1)
    assert open_store().put_if_absent("file", b"mine") and fault.hits == 1


def test_gc_deletes_only_purged_data(cloud):
    purged, live = mldpfs.write({"id": [1]}, "old"), mldpfs.write({"id": [2]}, "new")
    mldpfs.purge(purged)
    assert mldpfs.gc().objects > 0 and mldpfs.gc().objects == 0
    assert mldpfs.open(live, cache_size=0, cache_dir=os.environ["MLDPFS_CACHE_DIR"] + "-empty").to_arrow().num_rows == 1


@pytest.mark.parametrize("status", [401, 403])
def test_a_revoked_reader_does_not_read_from_the_cache(cloud, monkeypatch, status):
    ref = mldpfs.write({"id": [1]}, "t")
    assert read_ids(ref) == [1]
    monkeypatch.setenv("MLDPFS_RETRY_SECONDS", "0.2")
    cloud.proxy.inject_error(status)
    for requested in (ref, "t"):
        with pytest.raises(AccessDenied):
            mldpfs.open(requested)


@pytest.mark.parametrize("cloud", ["azure"], indirect=True)
def test_azure_rejects_a_wrong_key(cloud, monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", format_connection_string(cloud.proxy.endpoint, "d3Jvbmc="))
    with pytest.raises(AccessDenied):
        mldpfs.write({"id": [1]}, "t")


def test_an_outage_serves_a_cached_pinned_version(cloud, monkeypatch):
    ref = mldpfs.write({"id": [1]}, "t")
    assert read_ids(ref) == [1]
    monkeypatch.setenv("MLDPFS_RETRY_SECONDS", "0.2")
    cloud.proxy.inject_error(503)
    assert read_ids(ref) == [1]
    with pytest.raises(StoreUnavailable):
        mldpfs.open("t")


@pytest.mark.parametrize(("status", "expected_error"), [(503, StoreUnavailable), (400, RequestFailed)])
def test_the_client_library_does_not_retry(cloud, status, expected_error):
    store = open_store().with_retry_timeout(0)
    fault = cloud.proxy.inject_error(status)
    requests = [(store.list_directory, "a"), (store.get_size, "a"), (store.delete, "a"), (store.read, "a", 0, 1)]
    requests += [(store.put, "a", b"1"), (store.put_if_absent, "a", b"1")]
    for method, *arguments in requests:
        with pytest.raises(expected_error):
            method(*arguments)
    assert fault.hits == len(requests)


@pytest.mark.parametrize("fault_name", ["inject_reset", "inject_truncation", "inject_error"])
def test_transient_faults_are_retried(cloud, fault_name):
    store = open_store()
    store.put("a/file", b"0123456789")
    read_fault = getattr(cloud.proxy, fault_name)(times=1)
    assert store.read("a/file", 0, 10).tobytes() == b"0123456789"
    list_fault = getattr(cloud.proxy, fault_name)(times=1)
    assert store.list_directory("a") == [DirectoryEntry("file", 10, False)]
    assert read_fault.hits == list_fault.hits == 1


def test_a_stalled_listing_ends_at_the_timeout(cloud, monkeypatch):
    monkeypatch.setattr("mldpfs.store.cloud.bucket._MIN_METADATA_TIMEOUT_SECONDS", 0.2)
    cloud.proxy.inject_delay(15)
    with pytest.raises(StoreUnavailable):
        open_store().with_retry_timeout(0).list_directory("logs")


@pytest.mark.parametrize(
    ("status", "content_type", "body"),
    [
        (200, "application/xml", b""),
        (200, "application/json", b"{}"),
        (200, "text/html", b"<html><body>Maintenance</body></html>"),
        (200, "application/xml", b"<html><body>Maintenance</body></html>"),
        (200, "application/xml", b"<EnumerationResults><Blobs><Blob><Na"),
        (404, "text/plain", b"404 page not found"),
    ],
)
def test_response_that_is_not_a_listing_raises(cloud, status, content_type, body):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.end_headers()
            self.wfile.write(body)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        cloud.set_endpoint(f"http://127.0.0.1:{server.server_port}")
        with pytest.raises((StoreUnavailable, NotFound)):
            open_store().with_retry_timeout(0).list_directory("logs")


def test_a_missing_bucket_is_named(cloud):
    url = cloud.url.replace(BUCKET, "absent")
    for operation in (lambda: mldpfs.write({"id": [1]}, f"{url}/t"), lambda: mldpfs.open(f"{url}/t")):
        with pytest.raises(NotFound, match="bucket or container"):
            operation()


def test_two_endpoints_do_not_share_the_offline_log(cloud, monkeypatch):
    ref = mldpfs.write({"id": [1]}, "t")
    assert read_ids(ref) == [1]
    monkeypatch.setenv("MLDPFS_RETRY_SECONDS", "0.2")
    cloud.set_endpoint(os.environ["AWS_ENDPOINT_URL"])  # a loopback port that refuses connections
    with pytest.raises(StoreUnavailable):
        mldpfs.open(ref)


@pytest.mark.parametrize(
    ("url", "options", "expected"),
    [
        ("gs://b/p", {}, ""),
        ("gcs://b/p", {"endpoint_url": "https://storage.googleapis.com/"}, ""),
        ("gs://b/p", {"endpoint_url": "http://127.0.0.1:1/"}, "http://127.0.0.1:1"),
        ("az://c/p", {"account_name": "one"}, "https://one.blob.core.windows.net"),
        ("abfss://c@two.dfs.core.windows.net/p", {}, "https://two.blob.core.windows.net"),
        ("az://c/p", {"account_name": "one", "account_host": "blob.example"}, "https://blob.example"),
        ("az://c/p", {"connection_string": "AccountName=a;AccountKey=k=;EndpointSuffix=x"}, "https://a.blob.x"),
        ("az://c/p", {"connection_string": "BlobEndpoint=https://h/?sig=secret"}, "https://h"),
    ],
)
def test_the_endpoint_is_resolved_without_a_request(url, options, expected):
    assert open_store(url, options).endpoint == expected


@pytest.mark.parametrize("cloud", ["azure"], indirect=True)
@pytest.mark.parametrize("root", [f"abfss://{BUCKET}@{ACCOUNT}.dfs.core.windows.net", f"abfs://{BUCKET}"])
def test_azure_url_forms_name_the_same_store(cloud, root):
    mldpfs.write({"id": [1]}, "t")
    assert read_ids(cloud.url.replace(f"az://{BUCKET}", root) + "/store/t") == [1]


@pytest.mark.parametrize("cloud", ["azure"], indirect=True)
def test_a_pickled_dataset_holds_no_key_from_the_environment(cloud):
    pickled = pickle.dumps(mldpfs.open(mldpfs.write({"id": [1]}, "t")))
    assert ACCOUNT_KEY.encode() not in pickled and pickle.loads(pickled).to_arrow().num_rows == 1


def test_a_missing_package_names_the_extra(cloud, monkeypatch):
    for module in ("adlfs", "mldpfs.store.cloud.gcs_client"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(MissingDependency, match=rf"mldpfs\[{cloud.name}\]"):
        mldpfs.write({"id": [1]}, "t")


FORKING_PROGRAM = """
import os, sys, mldpfs
def read_ids():
    return mldpfs.open("t", cache_size=0).to_arrow()["id"].to_pylist()
assert read_ids() == [1, 2]
for _ in range(2):
    if os.fork() == 0:
        sys.exit(read_ids() != [1, 2])  # runs the atexit handlers that the child inherited
    assert os.wait()[1] == 0
assert read_ids() == [1, 2]
"""


def test_forked_processes_read_and_exit(cloud):
    mldpfs.write({"id": [1, 2]}, "t")
    result = subprocess.run([sys.executable, "-c", FORKING_PROGRAM], capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")


def test_kfp_steps_publish(cloud, tmp_path):
    def run_step(name, values, source_ref=""):
        inputs = {"parameterValues": values, "artifacts": {"source": {"artifacts": [{"uri": str(source_ref)}]}}}
        artifacts = {"dataset": {"artifacts": [{"uri": str(tmp_path / name)}]}}
        outputs = {"outputFile": str(tmp_path / "output.json"), "artifacts": artifacts}
        return kfp_steps.run_step(name, json.dumps({"inputs": inputs, "outputs": outputs}))

    open_store(cloud.url).put("raw.csv", b"id\n1\n2\n3\n")
    imported = run_step("import", {"source": f"{cloud.url}/raw.csv", "ref": "t", "key": "id", "format": "csv"})
    assert read_ids(run_step("split", {}, imported)) == [1, 2, 3]
    assert read_ids(run_step("package", {"into": "some", "where": "id > 1"}, imported)) == [2, 3]
