"""A loopback mock of one bucket in the GCS JSON API: objects.get, list, insert (multipart) and delete."""

import itertools
import json
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

BUCKET = "mldpfs-test"
PAGE_SIZE = 3  # the service may return fewer results than requested, and small pages exercise pagination
_ROUTE = re.compile(r"(?:/upload|/download)?/storage/v1/b/(?P<bucket>[^/]+)/o/?(?P<name>.*)")


class GcsServer(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.objects = {}  # name: (resource, data)
        self.lock = threading.Lock()
        self.generations = itertools.count(1)

    def handle_error(self, request, client_address):
        """Ignore clients that disconnect."""


def _make_error(status, message):
    return status, {"error": {"code": status, "message": message}}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle_request(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            status, content = self._route_request(body)
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_DELETE = handle_request

    def _route_request(self, body):
        url, objects = urlsplit(self.path), self.server.objects
        route, query = _ROUTE.fullmatch(url.path), dict(parse_qsl(url.query))
        if not route or route["bucket"] != BUCKET:
            return _make_error(404, "The specified bucket does not exist.")
        name = unquote(route["name"])
        if self.command == "POST":
            name, body = self._parse_multipart(body)
        elif not name:
            return 200, self._list_objects(query)
        elif name not in objects:
            return _make_error(404, f"No such object: {BUCKET}/{name}")
        generation = objects[name][0]["generation"] if name in objects else "0"
        if query.get("ifGenerationMatch", generation) != generation:
            return _make_error(412, "At least one of the pre-conditions you specified did not hold.")
        if self.command == "POST":
            generation = str(next(self.server.generations))
            resource = {"kind": "storage#object", "bucket": BUCKET, "name": name, "size": str(len(body))}
            resource |= {"generation": generation, "etag": f"C{generation}=", "updated": "2026-01-01T00:00:00.000Z"}
            objects[name] = resource, body
        if self.command == "DELETE":
            del objects[name]
            return 204, b""
        resource, data = objects[name]
        if query.get("alt") != "media":
            return 200, resource
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        return (206, data[first : last + 1]) if first < len(data) else _make_error(416, "Range not satisfiable")

    def _parse_multipart(self, body):
        delimiter = b"--" + self.headers.get_param("boundary").encode()
        _, metadata, media, _ = body.split(delimiter)
        metadata, media = (re.split(rb"\r?\n\r?\n", part, maxsplit=1)[1] for part in (metadata, media))
        return json.loads(metadata)["name"], media.removesuffix(b"\n")

    def _list_objects(self, query):
        prefix, results = query.get("prefix", ""), {}
        for name, (resource, _) in self.server.objects.items():
            if name.startswith(prefix):
                child, separator, _ = name.removeprefix(prefix).partition("/")
                if separator and query.get("delimiter"):
                    results[f"{prefix}{child}/"] = None
                else:
                    results[name] = resource
        remaining = sorted(name for name in results if name > query.get("pageToken", ""))
        page = remaining[:PAGE_SIZE]
        fields = {
            "items": [results[name] for name in page if results[name]],
            "prefixes": [name for name in page if not results[name]],
            "nextPageToken": page[-1] if len(remaining) > PAGE_SIZE else None,
        }
        return {"kind": "storage#objects", **{name: value for name, value in fields.items() if value}}


@contextmanager
def run_gcs_mock() -> Iterator[int]:
    """Yield the port of an empty server."""
    with GcsServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
