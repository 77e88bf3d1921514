"""A minimal S3 server on loopback whose responses a test can override, for behaviour that MinIO does not have."""

import hashlib
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit


class Request(NamedTuple):
    method: str
    key: str
    query: dict
    headers: object
    body: bytes


def build_error(status, code, **headers):
    return status, f"<Error><Code>{code}</Code><Message>scripted</Message></Error>".encode(), headers


class ScriptedS3(ThreadingHTTPServer):
    """`override(request)` may return (status, body, headers) in place of the normal response."""

    request_queue_size = 128

    def __init__(self, key_pair=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.objects, self.requests = {}, []
        self.override = lambda request: None
        self.checks_conditions = True
        if key_pair:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*key_pair)
            self.socket = context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.url = f"{'https' if key_pair else 'http'}://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Ignore clients that disconnect or reject the certificate."""

    def build_response(self, request):
        data = self.objects.get(request.key)
        if "list-type" in request.query:
            return 200, self._build_listing(request.query.get("prefix", ""), "delimiter" in request.query), {}
        if request.method == "PUT":
            if data is not None and self.checks_conditions and "If-None-Match" in request.headers:
                return build_error(412, "PreconditionFailed")
            self.objects[request.key] = request.body
            return 200, b"", {}
        if request.method == "DELETE":
            self.objects.pop(request.key, None)
            return 204, b"", {}
        if data is None:
            return build_error(404, "NoSuchKey")
        headers = {"ETag": f'"{hashlib.md5(data).hexdigest()}"'}
        if "Range" not in request.headers:
            return 200, data, headers
        first, last = map(int, request.headers["Range"].removeprefix("bytes=").split("-"))
        last = min(last, len(data) - 1)
        return 206, data[first : last + 1], headers | {"Content-Range": f"bytes {first}-{last}/{len(data)}"}

    def _build_listing(self, prefix, has_delimiter):
        elements = {}
        for key, data in sorted(self.objects.items()):
            name, slash, _ = key.removeprefix(prefix).partition("/")
            if key.startswith(prefix) and slash and has_delimiter:
                elements[f"{name}/"] = f"<CommonPrefixes><Prefix>{prefix}{name}/</Prefix></CommonPrefixes>"
            elif key.startswith(prefix):
                etag = hashlib.md5(data).hexdigest()
                elements[key] = f"<Contents><Key>{key}</Key><Size>{len(data)}</Size><ETag>{etag}</ETag></Contents>"
        body = "".join(elements.values())
        return f"<ListBucketResult><IsTruncated>false</IsTruncated>{body}</ListBucketResult>".encode()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        url = urlsplit(self.path)
        key = unquote(url.path)[1:].partition("/")[2]
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(self.command, key, dict(parse_qsl(url.query, keep_blank_values=True)), self.headers, body)
        self.server.requests.append(request)
        status, body, headers = self.server.override(request) or self.server.build_response(request)
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_HEAD = do_PUT = do_DELETE = do_GET
