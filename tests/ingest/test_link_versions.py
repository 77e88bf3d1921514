"""Which HTTP validators allow `link=True`."""

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

import mldpfs
from mldpfs.errors import BadData
from tests.support.trees import make_tree, read_file_contents


@pytest.fixture
def server_url(tmp_path, etag):
    """Serve the file `a.bin` with `Last-Modified`, and with `etag` unless that is None."""

    class Handler(SimpleHTTPRequestHandler):
        def end_headers(self):
            if etag:
                self.send_header("ETag", etag)
            super().end_headers()

    directory = make_tree(tmp_path / "site", {"a.bin": b"1"})
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=directory)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("etag", [None, 'W/"1"'])
def test_link_rejects_weak_validator(server_url):
    with pytest.raises(BadData, match="a.bin cannot be linked"):
        mldpfs.import_data(f"{server_url}/a.bin", "files", link=True)


@pytest.mark.parametrize("etag", ['"1"'])
def test_link_accepts_strong_etag(server_url):
    ref = mldpfs.import_data(f"{server_url}/a.bin", "files", link=True)
    assert read_file_contents(mldpfs.open(ref, allow_links=server_url)) == {"a.bin": b"1"}
