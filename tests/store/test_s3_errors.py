"""How the S3 clients handle the error responses that S3 and compatible servers document."""

import base64
import hashlib
import sys
import threading
import zlib

import pytest

import mldpfs
from mldpfs.errors import AccessDenied, InvalidArgument, NotFound, RequestFailed, StoreUnavailable
from mldpfs.store.factory import open_store
from tests.support.scripted_s3 import ScriptedS3, build_error
from tests.support.waiting import wait_until

STORE = "s3://bucket/ml"


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("MLDPFS_RETRY_SECONDS", "5")
    with ScriptedS3() as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        yield server


@pytest.fixture(params=[{}, {"default_block_size": 5 << 20}], ids=["fast clients", "s3fs"])
def options(request):
    return request.param


def make_sequential_responder(*responses):
    remaining = list(responses)
    return lambda request: remaining.pop(0) if remaining else None


@pytest.mark.parametrize(
    ("status", "code"),
    [(400, "InvalidRequest"), (403, "InvalidObjectState"), (405, "MethodNotAllowed"), (501, "NotImplemented")],
)
def test_permanent_error_is_not_retried_and_names_key_and_code(server, options, status, code):
    server.override = lambda request: build_error(status, code)
    with pytest.raises(RequestFailed, match=f"{STORE}/cold.*{code}"):
        open_store(STORE, options).read("cold", 0, 4)
    assert len(server.requests) <= 2  # at most one for each client


@pytest.mark.parametrize(
    ("status", "code"),
    [(400, "RequestTimeout"), (409, "ConditionalRequestConflict"), (429, "SlowDown"), (500, "InternalError")],
)
def test_transient_error_is_retried(server, options, status, code):
    server.override = make_sequential_responder(*[build_error(status, code)] * 2)
    assert open_store(STORE, options).put_if_absent("file", b"data")
    assert server.objects == {"ml/file": b"data"}


@pytest.mark.parametrize(
    ("status", "body"),
    [
        (200, b""),
        (200, b"<html><body>Maintenance</body></html>"),
        (200, b"<ListBucketResult><Contents><Key>ml/lo"),
        (200, b"<ListBucketResult/>"),
        (200, b"<ListBucketResult><IsTruncated>true</IsTruncated></ListBucketResult>"),
        (200, build_error(200, "InternalError")[1]),
        (404, b"404 page not found"),
    ],
)
def test_invalid_listing_response_is_not_an_empty_listing(server, options, status, body):
    store = open_store(STORE, options).with_retry_timeout(0)
    assert store.list_directory("logs") == []
    server.override = lambda request: (status, body, {})
    with pytest.raises(StoreUnavailable):
        store.list_directory("logs")


def test_listing_continues_after_an_empty_page(server, options):
    server.objects["ml/logs/a"] = b"1"
    page = b"<ListBucketResult><IsTruncated>true</IsTruncated><NextContinuationToken>t</NextContinuationToken>"
    server.override = make_sequential_responder((200, page + b"</ListBucketResult>", {}))
    assert open_store(STORE, options).list_directory("logs") == [("a", 1, False)]
    assert server.requests[-1].query["continuation-token"] == "t"


def test_listing_on_minio_keeps_special_characters(s3_store, options):
    store, names = open_store(s3_store, options), ["a b", "a+b", "a%2Fb", "é&<"]
    for name in names:
        store.put(f"x y+é/{name}", b"1")
    store.put("x y+é/directory/file", b"1")
    assert sorted(store.list_directory("x y+é")) == sorted(
        [("directory", 0, True), *((name, 1, False) for name in names)]
    )


def test_listing_a_missing_bucket_raises(s3_store, options):
    with pytest.raises(NotFound, match="bucket does not exist"):
        open_store("s3://no-such-bucket/ml", options).list_directory("logs")


def test_denied_listing_names_the_permission(server, options):
    server.override = lambda request: build_error(403, "AccessDenied")
    with pytest.raises(AccessDenied, match="s3:ListBucket"):
        mldpfs.open(f"{STORE}/pets@1.0.0", storage_options=options)


def test_403_means_missing_only_if_the_listing_lacks_the_key(server, options):
    server.objects["ml/present"] = b"data"
    server.override = lambda request: request.key and build_error(403, "AccessDenied")
    store = open_store(STORE, options).with_retry_timeout(0)
    assert store.get_size("pres") is None
    with pytest.raises(FileNotFoundError):
        store.read("absent", 0, 1)
    with pytest.raises(AccessDenied):
        store.get_size("present")


def test_throttling_does_not_pass_the_create_only_probe(server, options):
    server.checks_conditions = False
    throttle = make_sequential_responder(build_error(429, "SlowDown"))
    server.override = lambda request: request.method == "PUT" and request.key in server.objects and throttle(request)
    with pytest.raises(InvalidArgument, match="replace a file"):
        mldpfs.write({"a": [1]}, f"{STORE}/t", storage_options=options)


def test_server_without_conditional_writes_needs_single_writer(server, options):
    server.override = lambda request: "If-None-Match" in request.headers and build_error(501, "NotImplemented")
    with pytest.raises(InvalidArgument, match="single_writer=True"):
        mldpfs.write({"a": [1]}, f"{STORE}/t", storage_options=options)
    server.requests.clear()
    ref = mldpfs.write({"a": [1]}, f"{STORE}/t", storage_options=options, single_writer=True)
    mldpfs.archive(ref, storage_options=options, single_writer=True)
    assert [request for request in server.requests if "If-None-Match" in request.headers] == []
    assert mldpfs.open(ref).to_arrow().to_pydict() == {"a": [1]}


def test_each_put_carries_a_correct_checksum(server, options):
    store = open_store(STORE, options)
    store.put("a", b"first")
    store.put_if_absent("b", b"second")
    store.try_put("c", b"third")
    assert len(server.requests) == 3
    for request in server.requests:
        if "Content-MD5" in request.headers:
            assert base64.b64decode(request.headers["Content-MD5"]) == hashlib.md5(request.body).digest()
        else:
            expected = zlib.crc32(request.body).to_bytes(4, "big")
            assert base64.b64decode(request.headers["x-amz-checksum-crc32"]) == expected


def test_put_uses_md5_after_the_server_rejects_crc32(server):
    server.override = lambda request: "x-amz-checksum-crc32" in request.headers and build_error(501, "NotImplemented")
    store = open_store(STORE)
    assert store.put_if_absent("a", b"first") and store.put_if_absent("b", b"second")
    assert ["Content-MD5" in request.headers for request in server.requests] == [False, True, True]


def test_redirect_to_the_bucket_region_is_followed_once(server):
    redirect = build_error(301, "PermanentRedirect", x_amz_bucket_region="eu-west-1")
    server.override = lambda request: "/eu-west-1/" not in request.headers["Authorization"] and redirect
    store = open_store(STORE)
    assert (store.list_directory("logs"), store.get_size("file")) == ([], None)
    assert len(server.requests) == 3


def test_failed_credential_lookup_is_retried(server, options, tmp_path, monkeypatch):
    (tmp_path / "provider.py").write_text(
        "import json, os, sys\n"
        "if not os.path.exists(sys.argv[1]):\n"
        "    os.mkdir(sys.argv[1])\n"
        "    sys.exit('throttled')\n"
        "print(json.dumps({'Version': 1, 'AccessKeyId': 'from-process', 'SecretAccessKey': 'dummy'}))\n"
    )
    command = f"{sys.executable} -S {tmp_path}/provider.py {tmp_path}/failed"
    (tmp_path / "config").write_text(f"[default]\ncredential_process = {command}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setattr("mldpfs.store.retry._BRIEF_RETRY_SECONDS", 60)  # a slow machine may need it to start s3fs
    monkeypatch.setenv("MLDPFS_RETRY_SECONDS", "60")
    assert open_store(STORE, options).list_directory("logs") == []
    assert (tmp_path / "failed").exists()
    assert "from-process" in server.requests[0].headers["Authorization"]


def test_import_names_an_archived_object(server):
    server.objects |= {"raw/a.txt": b"a", "raw/cold.txt": b"cold"}
    server.override = lambda request: request.key == "raw/cold.txt" and build_error(403, "InvalidObjectState")
    with pytest.raises(RequestFailed, match="raw/cold.txt.*restore it"):
        mldpfs.import_data("s3://bucket/raw", "pets")


def test_linked_import_uses_etags_if_listing_versions_is_denied(server, caplog):
    server.objects["raw/a.txt"] = b"a"
    responses = {
        "versioning": (200, b"<VersioningConfiguration><Status>Enabled</Status></VersioningConfiguration>", {}),
        "versions": build_error(403, "AccessDenied"),
    }
    server.override = lambda request: next((responses[name] for name in responses if name in request.query), None)
    ref = mldpfs.import_data("s3://bucket/raw", "pets", link=True)
    assert mldpfs.open(ref, allow_links="s3://bucket/raw").get("a.txt")["data"] == b"a"
    assert "s3:ListBucketVersions" in caplog.text


def test_option_that_the_source_filesystem_rejects_is_not_retried(server):
    with pytest.raises(RequestFailed, match="a.csv.*keyword"):
        mldpfs.import_data(f"{server.url}/bucket/a.csv", "pets", source_options={"key": "dummy"})


def test_http_source_is_retried_and_its_signature_is_not_shown(server):
    server.objects["a.bin"] = b"data"
    server.override = make_sequential_responder(*[build_error(503, "SlowDown")] * 4)
    ref = mldpfs.import_data(f"{server.url}/bucket/a.bin?signature=hidden", "pets")
    assert mldpfs.open(ref).get("a.bin")["data"] == b"data"
    server.override = lambda request: build_error(400, "InvalidRequest")
    with pytest.raises(RequestFailed, match="a.bin.*400") as caught:
        mldpfs.import_data(f"{server.url}/bucket/a.bin?signature=hidden", "pets")
    assert "hidden" not in str(caught.value)


def test_optional_requests_return_while_the_server_is_stalled(server):
    release = threading.Event()
    server.override = lambda request: release.wait(60) and None
    store = open_store(STORE)
    try:
        store.try_put("record", b"data")
        store.try_delete("claim")
        assert server.objects == {}
    finally:
        release.set()
    wait_until(lambda: server.objects == {"ml/record": b"data"})
