"""A client never sends its token, and signs requests only for a host that proves that it has the token."""

import http.server
import threading
import time
from contextlib import ExitStack

import pytest

import mldpfs
from mldpfs.errors import AccessDenied
from mldpfs.store.http import client as server_client
from mldpfs.store.http.signing import MAX_SIGNATURE_AGE_SECONDS, create_proof, sign_request

TOKEN = "token-for-the-signing-tests"


@pytest.fixture(autouse=True)
def dataset(monkeypatch):
    monkeypatch.setenv("MLDPFS_TOKEN", TOKEN)
    monkeypatch.setenv("MLDPFS_RETRY_SECONDS", "0")
    monkeypatch.setattr(server_client, "_clock_offsets", {})
    mldpfs.write({"id": [1, 2]}, "pets")


@pytest.fixture
def start_mock():
    """Start a loopback server that returns `respond(path, headers)`. Return its URL and the requests it receives."""

    def start_server(respond):
        requests = []

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                requests.append((self.path, dict(self.headers)))
                status, headers, body = respond(*requests[-1])
                self.send_response_only(status)
                for name, value in {**headers, "content-length": len(body)}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body)

        server = stack.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        stack.callback(server.shutdown)
        return f"http://127.0.0.1:{server.server_port}", requests

    with ExitStack() as stack:
        yield start_server


def forward_to(server):
    def forward_request(path, headers):
        response = server.get(path, headers)
        return response.status, dict(response.headers), response.data

    return forward_request


@pytest.mark.parametrize("behavior", ["not found", "bearer", "other token", "old proof", "redirect"])
def test_host_without_the_token_gets_no_authorization(behavior, start_mock, serve, tmp_path):
    server = serve()
    target_url, target_requests = start_mock(forward_to(server))

    def build_response(path, headers):
        challenge = headers["Mldpfs-Challenge"]
        return {
            "not found": (404, {}, b""),
            "bearer": (401, {"WWW-Authenticate": "Bearer"}, b""),
            "other token": (401, {"WWW-Authenticate": "Bearer " + create_proof("other", challenge)}, b""),
            "old proof": (401, {"WWW-Authenticate": "Bearer " + create_proof(TOKEN, "earlier challenge")}, b""),
            "redirect": (307, {"Location": target_url + path}, b""),
        }[behavior]

    url, requests = start_mock(build_response)
    with pytest.raises(mldpfs.MldpfsError):
        mldpfs.open(f"{url}/pets")
    assert len(mldpfs.open(f"{server.url}/pets", cache_servers=url, cache_dir=str(tmp_path / "client"))) == 2
    assert any("/objects/" in path for path, _ in requests)
    assert not any("Authorization" in headers for _, headers in requests)
    assert TOKEN not in str(requests)
    assert target_requests == []


def test_proxy_gets_only_signatures_for_single_resources(start_mock, serve):
    server = serve()
    url, requests = start_mock(forward_to(server))
    assert len(mldpfs.open(f"{url}/pets")) == 2
    assert TOKEN not in str(requests)
    path, headers = next((path, headers) for path, headers in requests if "Authorization" in headers)
    assert server.get(path, headers).status in (200, 206)
    for other_path in ("/v1/datasets/pets/rows", "/v1/store?directory=logs/other"):
        assert server.get(other_path, headers).status == 401
    assert server.get(path, headers | {"Mldpfs-Purpose": "other"}).status == 401
    assert server.get("/v1/session", headers, "POST").status == 401


def test_server_urls_rejects_requests_signed_for_another_url(start_mock, serve, monkeypatch):
    listed_url, _ = start_mock(lambda *request: forward_to(server)(*request))
    monkeypatch.setenv("MLDPFS_SERVER_URLS", listed_url)
    server = serve()
    assert len(mldpfs.open(f"{listed_url}/pets")) == 2
    with pytest.raises(AccessDenied, match="MLDPFS_SERVER_URLS"):
        mldpfs.open(f"{start_mock(forward_to(server))[0]}/pets")


def test_signature_expires_and_client_corrects_its_clock(serve):
    server = serve()
    for age_seconds, expected_status in {0: 200, MAX_SIGNATURE_AGE_SECONDS + 60: 401, -3600: 401}.items():
        authorization = sign_request(TOKEN, server.url, "/v1/datasets", {}, int(time.time()) - age_seconds)
        assert server.get("/v1/datasets", {"Authorization": authorization}).status == expected_status
    server_client._clock_offsets[server.url, TOKEN] = -3600
    assert len(mldpfs.open(f"{server.url}/pets")) == 2
