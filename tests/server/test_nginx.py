"""The server behind real nginx."""

import dataclasses
import random

import pytest

import mldpfs
from mldpfs.errors import AccessDenied
from mldpfs.store.http import client as server_client
from tests.server.nginx import NGINX_BINARY, run_nginx
from tests.support.needs import require_program

TOKEN = "a-token-for-the-tests"
AUTH_HEADERS = {"Authorization": f"Bearer {TOKEN}"}


@pytest.fixture
def server_and_nginx(serve, always_fresh, tmp_path):
    require_program(NGINX_BINARY, "install the nginx package")
    server = serve(token=TOKEN)
    with run_nginx(tmp_path / "nginx", server.port) as url:
        yield server, dataclasses.replace(server, url=url)


def test_nginx_serves_cached_objects_and_enforces_token_terms_and_purges(server_and_nginx, tmp_path):
    server, nginx = server_and_nginx
    rows = [{"id": row, "blob": random.Random(row).randbytes(50_000)} for row in range(40)]
    mldpfs.write(rows, "blobs", key="id", block_size="300kB")

    def open_as(machine):
        return mldpfs.open(f"{nginx.url}/blobs", token=TOKEN, cache_dir=str(tmp_path / machine))

    def get_origin_bytes():
        text = server.get("/metrics", AUTH_HEADERS).data.decode()
        return float(text.partition('mldpfs_sent_bytes_total{route="read_object"} ')[2].split()[0])

    assert open_as("first").to_arrow().to_pylist() == rows
    assert open_as("first").get(3) == rows[3]
    warm_bytes = get_origin_bytes()
    assert open_as("second").to_arrow().to_pylist() == rows
    assert open_as("third").get(17) == rows[17]  # by a range
    assert get_origin_bytes() == warm_bytes > 2e6

    path = "/v1/store/" + open_as("first").pinned.record.manifest_id.path
    hit = nginx.get(path, AUTH_HEADERS | {"Range": "bytes=1-4"})
    assert (hit.status, hit.headers["X-Cache"], len(hit.data)) == (206, "HIT", 4)
    assert nginx.get(path).status == 401
    mldpfs.terms("blobs", purposes="research")
    assert [nginx.get(path, AUTH_HEADERS, purpose=purpose).status for purpose in ("ads", "research")] == [403, 200]
    assert nginx.get(path, AUTH_HEADERS | {"Mldpfs-Purpose": "research"}).status == 200
    mldpfs.purge("blobs@1.0.0")
    assert nginx.get(path, AUTH_HEADERS, purpose="research").status == 404


def test_https_client_requires_trusted_certificate(s3_store, serve, tmp_path, monkeypatch):
    require_program(NGINX_BINARY, "install the nginx package")
    rows = [{"id": row, "blob": random.Random(row).randbytes(300_000)} for row in range(12)]
    mldpfs.write(rows, f"{s3_store}/blobs", block_size="1MB")
    with run_nginx(tmp_path / "nginx", serve(s3_store, token=TOKEN).port, tls=True) as url:
        monkeypatch.setenv("MLDPFS_TOKEN", TOKEN)
        with pytest.raises(AccessDenied, match="SSL_CERT_FILE"):
            mldpfs.open(f"{url}/blobs")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "nginx" / "cert.pem"))
        monkeypatch.setattr(server_client._https_pools, "_values", {})  # as in a new process
        monkeypatch.setattr("mldpfs.cache.shared_client.TIMEOUT_SECONDS", 10)
        assert mldpfs.open(f"{url}/blobs", cache_dir=str(tmp_path / "device")).to_arrow().to_pylist() == rows
        trainer = mldpfs.open(f"{s3_store}/blobs", cache_servers=url, cache_dir=str(tmp_path / "trainer"))
        assert trainer.to_arrow().to_pylist() == rows
        assert trainer.view.table.objects.traffic["store_bytes"] == 0


def test_nginx_forwards_rest_api_and_page(server_and_nginx):
    _, nginx = server_and_nginx
    mldpfs.write({"id": [1, 2]}, "t")
    assert nginx.get("/v1/datasets/t/rows", AUTH_HEADERS).json()["rows"] == [{"id": 1}, {"id": 2}]
    assert b"page/main.js" in nginx.get("/").data
