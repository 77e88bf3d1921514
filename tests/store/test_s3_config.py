"""Every S3 client uses the configuration that botocore resolves."""

import itertools
import json
import os
import subprocess

import botocore.session
import pytest

import mldpfs
from mldpfs.arrow.arrays import as_bytes
from mldpfs.cache.disk import DiskCache, derive_cache_key
from mldpfs.errors import InvalidArgument, RequestFailed, StoreUnavailable
from mldpfs.store.factory import open_store
from mldpfs.store.s3.config import resolve_s3_config
from mldpfs.versions.log.log import Log
from tests.support.needs import require_program
from tests.support.scripted_s3 import ScriptedS3, build_error

STORE = "s3://bucket/ml"
S3FS_OPTIONS = {"default_block_size": 5 << 20}


@pytest.fixture
def write_profile(tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    return lambda text: (tmp_path / "config").write_text(f"[default]\n{text}\n")


@pytest.mark.parametrize(
    ("variables", "profile"),
    [
        ({}, ""),
        ({"AWS_USE_FIPS_ENDPOINT": "true"}, ""),
        ({"AWS_USE_DUALSTACK_ENDPOINT": "true"}, "use_fips_endpoint = true"),
        ({"AWS_DEFAULT_REGION": "cn-north-1"}, ""),
        ({}, "s3 =\n  addressing_style = path"),
        ({}, "s3 =\n  use_dualstack_endpoint = true"),
        ({}, "endpoint_url = http://localhost:1/base"),
        ({"AWS_ENDPOINT_URL_S3": "http://localhost:2"}, "endpoint_url = http://localhost:1"),
        ({"AWS_ENDPOINT_URL": "http://localhost:2"}, "s3 =\n  addressing_style = virtual"),
        ({"AWS_ENDPOINT_URL": "http://localhost:2", "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS": "true"}, ""),
    ],
)
def test_bucket_url_equals_that_of_a_botocore_client(variables, profile, write_profile, monkeypatch):
    """Both sides only compute a URL; the hook stops botocore before it signs or sends the request."""

    class RequestBuilt(Exception):
        pass

    def stop_request(params, **_):
        raise RequestBuilt(params["url"])

    monkeypatch.delenv("AWS_ENDPOINT_URL")
    for name, value in {"AWS_DEFAULT_REGION": "eu-west-1", **variables}.items():
        monkeypatch.setenv(name, value)
    write_profile(profile)
    client = botocore.session.Session().create_client("s3")
    client.meta.events.register("before-call.s3.GetObject", stop_request)
    client._endpoint = None  # so that no request can be sent
    for bucket in ("bucket", "dotted.bucket"):
        with pytest.raises(RequestBuilt) as caught:
            client.get_object(Bucket=bucket, Key="key")
        assert f"{resolve_s3_config({}).resolve_bucket_address(bucket).url}/key" == str(caught.value)


def test_fast_clients_are_disabled_only_by_a_proxy_that_applies(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("NO_PROXY", ".svc.cluster.local")
    assert resolve_s3_config({}).resolve_bucket_address("bucket")
    with ScriptedS3() as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        assert open_store(STORE).list_directory("logs") == []
        assert len(proxy.requests) == 1
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        assert resolve_s3_config({}).resolve_bucket_address("bucket")


@pytest.fixture
def key_pair(tmp_path):
    require_program("openssl")
    certificate, key = str(tmp_path / "certificate.pem"), str(tmp_path / "key.pem")
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1 -subj /CN=127.0.0.1"
    arguments = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run([*command.split(), *arguments], check=True, capture_output=True)
    return certificate, key


@pytest.mark.parametrize("source", ["AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "profile"])
def test_all_clients_trust_the_same_ca_bundle(source, key_pair, write_profile, monkeypatch):
    with ScriptedS3(key_pair) as server:
        server.objects["ml/file"] = b"data"
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        for options in ({}, S3FS_OPTIONS):
            with pytest.raises(RequestFailed, match="AWS_CA_BUNDLE"):
                open_store(STORE, options).read("file", 0, 4)
        if source == "profile":
            write_profile(f"ca_bundle = {key_pair[0]}")
        else:
            monkeypatch.setenv(source, key_pair[0])
        for options in ({}, S3FS_OPTIONS):
            assert open_store(STORE, options).read("file", 0, 4).tobytes() == b"data"
        assert open_store(STORE)._get_fast_client()._read_with_arrow("ml/file", 0, 4).tobytes() == b"data"


def test_missing_ca_bundle_is_named(monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", os.environ["AWS_ENDPOINT_URL"].replace("http:", "https:"))
    monkeypatch.setenv("AWS_CA_BUNDLE", "/missing.pem")
    with pytest.raises(InvalidArgument, match="/missing.pem"):
        open_store(STORE).list_directory("logs")


def read_rows(**settings):
    return mldpfs.open(f"{STORE}/t@1.0.0", **settings).to_arrow()["origin"].to_pylist()


@pytest.mark.parametrize("source", ["AWS_ENDPOINT_URL_S3", "profile", "client_kwargs"])
def test_two_endpoints_do_not_share_a_cached_log(source, write_profile, monkeypatch):
    def select_endpoint(server):
        if source == "client_kwargs":
            return {"storage_options": {"client_kwargs": {"endpoint_url": server.url}}}
        if source == "profile":
            write_profile(f"endpoint_url = {server.url}")
            monkeypatch.delenv("AWS_ENDPOINT_URL", raising=False)
        else:
            monkeypatch.setenv(source, server.url)
        return {}

    monkeypatch.setenv("MLDPFS_RETRY_SECONDS", "0.1")
    with ScriptedS3() as staging, ScriptedS3() as production:
        mldpfs.write({"origin": ["staging"]}, f"{STORE}/t", **select_endpoint(staging))
        assert read_rows(**select_endpoint(staging)) == ["staging"]
        staging.override = production.override = lambda request: build_error(503, "SlowDown")
        with pytest.raises(StoreUnavailable):
            read_rows(**select_endpoint(production))
        assert read_rows(**select_endpoint(staging)) == ["staging"]


def test_one_throttled_request_does_not_count_as_offline(monkeypatch, tmp_path):
    with ScriptedS3() as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        mldpfs.write({"origin": ["old"]}, f"{STORE}/t")
        assert read_rows() == ["old"]
        mldpfs.terms(f"{STORE}/t", purposes=["research"], cache_dir=tmp_path)
        counter = itertools.count()
        server.override = lambda request: next(counter) == 0 and build_error(503, "SlowDown")
        with pytest.raises(mldpfs.NotPermitted):
            read_rows()


@pytest.mark.parametrize("variable", ["AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"])
def test_log_cached_under_the_format_1_key_opens_offline(variable, monkeypatch):
    monkeypatch.setenv("MLDPFS_RETRY_SECONDS", "0.1")
    with ScriptedS3() as server:
        monkeypatch.setenv(variable, server.url)
        mldpfs.write({"origin": ["cached"]}, f"{STORE}/t")
        assert read_rows() == ["cached"]
        entries, cache = Log(open_store(STORE), "t").refresh().entries, DiskCache()
        cache.discard(derive_cache_key("log by resolved endpoint", STORE, server.url, "t"))
        server.override = lambda request: build_error(503, "SlowDown")
        with pytest.raises(StoreUnavailable):
            read_rows()
        legacy_key = derive_cache_key("log", STORE, os.environ["AWS_ENDPOINT_URL"], "t")
        cache.replace(legacy_key, as_bytes(json.dumps(entries).encode()))
        assert read_rows() == ["cached"]
