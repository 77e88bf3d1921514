"""Partitions, Unicode normalization and HTTP validators of import sources."""

import threading
import unicodedata
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pyarrow as pa
import pytest

import mldpfs
from mldpfs.errors import BadData
from tests.support.trees import make_tree


def import_rows(source, name="t", **options):
    return mldpfs.open(mldpfs.import_data(source, name, format="csv", **options)).to_arrow().to_pylist()


def test_only_the_given_path_names_partitions(tmp_path, monkeypatch):
    monkeypatch.chdir(make_tree(tmp_path / "lr=0.1", {"a.csv": b"n\n1\n", "y=2/m=3/b.csv": b"n\n1\n"}))
    for source in ("a.csv", "./*.csv"):
        assert import_rows(source) == [{"n": 1}]
    for source in ("y=2", "y=2/m=3/", "y=2/m=3/b.csv", "y=*/*/*.csv"):
        assert import_rows(source) == [{"n": 1, "y": 2, "m": 3}]


def test_partition_takes_the_existing_or_requested_type(tmp_path):
    make_tree(tmp_path, {f"month={month}/a.csv": b"n\n1\n" for month in ("12", "01", "may")})
    import_rows(tmp_path / "month=12")
    assert [row["month"] for row in import_rows(tmp_path / "month=01", append=True)] == [12, 1]
    with pytest.raises(BadData, match="'may'.*types=.*month.*string"):
        import_rows(tmp_path / "month=may", append=True)
    import_rows(tmp_path / "month=12", "text", types={"month": "string"})
    assert [row["month"] for row in import_rows(tmp_path / "month=01", "text", append=True)] == ["12", "01"]


def test_decomposed_names_match_composed_labels_and_patterns(tmp_path):
    composed = "caf\u00e9/\ud55c.jpg"
    decomposed = unicodedata.normalize("NFD", composed)
    mldpfs.import_data(make_tree(tmp_path / "source", {decomposed: b""}), "tree", pattern="caf\u00e9/*")
    ref = mldpfs.annotate("tree:labels", pa.table({"path": [composed], "label": [7]}))
    assert mldpfs.open(ref).to_arrow(["path", "label"]).to_pylist() == [{"path": decomposed, "label": 7}]


def test_label_that_matches_two_spellings_is_rejected():
    mldpfs.write(pa.table({"id": ["\u00e9e\u0301", "e\u0301\u00e9"]}), "t", key="id")
    with pytest.raises(BadData, match="Unicode normalization"):
        mldpfs.annotate("t:labels", pa.table({"id": ["\u00e9\u00e9"], "label": [7]}))


@pytest.mark.parametrize("header", [("Last-Modified", "Thu, 01 Jan 2026 00:00:00 GMT"), ("ETag", 'W/"1"')])
def test_http_file_with_a_weak_version_is_read_again(header):
    class Handler(BaseHTTPRequestHandler):
        body = b"n\n1\n"

        def do_HEAD(self):
            self.send_response(200)
            self.send_header("Content-Length", str(len(self.body)))
            self.send_header(*header)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(self.body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}/a.csv"
            for Handler.body in (b"n\n1\n", b"n\n2\n", b"n\n2\n"):
                assert mldpfs.open(mldpfs.import_data(url, "tree", format="files")).get("a.csv")["data"] == Handler.body
                rows = import_rows(url, append=True)
        finally:
            server.shutdown()
    assert rows == [{"n": 1}, {"n": 2}]
