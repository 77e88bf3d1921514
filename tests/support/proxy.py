"""A loopback HTTP proxy that records requests and injects faults."""

from __future__ import annotations

import http.client
import io
import os
import re
import socket
import socketserver
import struct
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import unquote

from tests.support.waiting import wait_until

_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_inherited_sockets() -> None:
    # A forked worker that kept these open would stop a reset from reaching the client.
    for inherited in list(_sockets):
        if inherited.fileno() >= 0:
            os.close(inherited.detach())


os.register_at_fork(after_in_child=_close_inherited_sockets)


@dataclass
class Request:
    """One recorded request."""

    method: str
    path: str  # /bucket/key, unquoted
    query: str
    range: str | None
    headers: http.client.HTTPMessage
    request_bytes: int
    response_bytes: int = 0
    status: int | None = None  # None until answered, and if the connection was reset instead


@dataclass
class Fault:
    """A fault to inject, the requests that it applies to, and the number of times that it fired (`hits`)."""

    kind: str
    amount: float
    method: str | None = None
    path: str | None = None  # a regular expression, searched for
    when: Callable[[Request], bool] | None = None
    times: int | None = None  # None: every match
    hits: int = 0

    def matches(self, request: Request) -> bool:
        return (
            (self.times is None or self.hits < self.times)
            and self.method in (None, request.method)
            and (self.path is None or re.search(self.path, request.path) is not None)
            and (self.when is None or self.when(request))
        )


class Proxy:
    """Forwards to `upstream_port`. The `inject_*` methods take `method=`, `path=`, `when=` and `times=` (see Fault)."""

    def __init__(self, upstream_port: int) -> None:
        self.upstream_port = upstream_port
        self.requests: list[Request] = []
        self.connections: set[socket.socket] = set()
        self.is_down = False
        self.faults_cleared = threading.Event()
        self._faults: list[Fault] = []
        self._lock = threading.Lock()
        self._server = _Server(("127.0.0.1", 0), _Connection)
        self._server.proxy = self
        self.endpoint = f"http://127.0.0.1:{self._server.server_address[1]}"
        _sockets.add(self._server.socket)
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def close(self) -> None:
        self.clear_faults()
        self.start_outage()
        self._server.shutdown()
        self._server.server_close()

    def list_requests(self, method: str | None = None, path: str | None = None) -> list[Request]:
        """Return the recorded requests with this method and a path that matches this regular expression."""
        request_filter = Fault("", 0, method, path)
        return [request for request in list(self.requests) if request_filter.matches(request)]

    def count_downloaded_bytes(self, path: str | None = None) -> int:
        return sum(request.response_bytes for request in self.list_requests("GET", path))

    def count_uploaded_bytes(self, path: str | None = None) -> int:
        return sum(request.request_bytes for request in self.list_requests("PUT", path))

    def clear_requests(self) -> None:
        """Discard the recorded requests."""
        self.requests.clear()

    def wait_for_disconnects(self) -> None:
        """Wait until all clients have disconnected, so that none of their requests can arrive later."""
        wait_until(lambda: not self.connections)

    def start_outage(self) -> None:
        """Reset every connection until `stop_outage`."""
        self.is_down = True

    def stop_outage(self) -> None:
        self.is_down = False

    def clear_faults(self) -> None:
        """End the outage, remove every fault, and release delayed requests immediately."""
        with self._lock:
            self._faults.clear()
            faults_cleared, self.faults_cleared = self.faults_cleared, threading.Event()
        self.stop_outage()
        faults_cleared.set()

    def inject_delay(self, seconds: float, **match) -> Fault:
        return self._add(Fault("delay", seconds, **match))

    def inject_reset(self, **match) -> Fault:
        """Reset the connection; the server never sees the request."""
        return self._add(Fault("reset", 0, **match))

    def inject_truncation(self, keep: float = 0.5, **match) -> Fault:
        """Declare the full length, send the fraction `keep` of the body, and close the connection."""
        return self._add(Fault("truncation", keep, **match))

    def inject_stall(self, keep: float = 0.5, **match) -> Fault:
        """Declare the full length, send the fraction `keep` of the body, and block until `clear_faults`."""
        return self._add(Fault("stall", keep, **match))

    def inject_bit_flip(self, **match) -> Fault:
        """Change one bit in the middle of the body."""
        return self._add(Fault("flip", 0, **match))

    def inject_error(self, status: int = 503, **match) -> Fault:
        """Respond with an S3 error; the server never sees the request."""
        return self._add(Fault("fail", status, **match))

    def inject_lost_response(self, method: str | None = "PUT", **match) -> Fault:
        """Forward the request, then reset the connection without responding."""
        return self._add(Fault("lost_response", 0, method, **match))

    def _add(self, fault: Fault) -> Fault:
        with self._lock:
            self._faults.append(fault)
        return fault

    def record_request(self, request: Request) -> Fault | None:
        """Record a request, apply its delays, and return the first other fault that matches it."""
        with self._lock:
            self.requests.append(request)
            if self.is_down:
                return Fault("reset", 0)
            matching = [fault for fault in self._faults if fault.matches(request)]
            delays = [fault for fault in matching if fault.kind == "delay"]
            failures = [fault for fault in matching if fault.kind != "delay"][:1]
            for fault in delays + failures:
                fault.hits += 1
            faults_cleared = self.faults_cleared
        faults_cleared.wait(sum(fault.amount for fault in delays))
        return failures[0] if failures else None


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 512
    proxy: Proxy

    def shutdown_request(self, request) -> None:
        request.close()  # with no orderly shutdown first, so that a reset arrives as one


_ERROR_CODES = {
    400: "ExpiredToken",
    403: "AccessDenied",
    404: "NoSuchKey",
    409: "ConditionalRequestConflict",
    503: "SlowDown",
}


class _Connection(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True
    server: _Server

    def handle(self) -> None:
        _sockets.add(self.connection)
        self.server.proxy.connections.add(self.connection)
        with suppress(OSError, http.client.HTTPException):
            while self._serve_one():
                pass
        self.server.proxy.connections.remove(self.connection)

    def _serve_one(self) -> bool:
        """Handle one request, and return whether the connection stays open."""
        first_line = self.rfile.readline()
        if not first_line:
            return False
        head = self._read_through_blank_line()
        headers = http.client.parse_headers(io.BytesIO(head))
        if headers["Expect"]:
            self.wfile.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        body = self._read_body(headers)
        method, target, _ = first_line.decode().split(" ")
        path, _, query = target.partition("?")
        request = Request(method, unquote(path), query, headers["Range"], headers, len(body))

        faults_cleared = self.server.proxy.faults_cleared
        fault = self.server.proxy.record_request(request)
        kind = fault.kind if fault else None
        if kind == "reset":
            return self._reset()
        if kind == "fail":
            status = int(fault.amount)
            code = _ERROR_CODES.get(status, "InternalError")
            response_headers = {"Content-Type": "application/xml"}
            response = f"<Error><Code>{code}</Code><Message>Injected fault</Message></Error>".encode()
        else:
            status, response_headers, response = self._forward(method, first_line + head + body)
        if kind == "lost_response":
            return self._reset()

        response_headers.pop("Transfer-Encoding", None)
        if "content-length" not in map(str.lower, response_headers):
            response_headers["Content-Length"] = str(len(response))
        if method == "HEAD":
            response = b""
        if is_truncated := kind in ("truncation", "stall"):
            response = response[: int(len(response) * fault.amount)]
        if kind == "flip" and response:
            response = bytearray(response)
            response[len(response) // 2] ^= 1
        request.status, request.response_bytes = status, len(response)
        lines = [
            f"HTTP/1.1 {status} {http.client.responses[status]}",
            *map(": ".join, response_headers.items()),
            "",
            "",
        ]
        self.wfile.write("\r\n".join(lines).encode("latin-1"))
        self.wfile.write(response)
        if kind == "stall":
            faults_cleared.wait()
        return not is_truncated and "close" not in (headers["Connection"], response_headers.get("Connection"))

    def _read_through_blank_line(self) -> bytes:
        lines = [self.rfile.readline()]
        while lines[-1].strip():
            lines.append(self.rfile.readline())
        return b"".join(lines)

    def _read_exactly(self, size: int) -> bytes:
        data = self.rfile.read(size)
        if len(data) < size:
            raise ConnectionResetError("the client disconnected in the middle of its request")
        return data

    def _read_body(self, headers: http.client.HTTPMessage) -> bytes:
        """Return the body with its chunk framing, because the signature may cover the framing."""
        if headers["Transfer-Encoding"] != "chunked":
            return self._read_exactly(int(headers["Content-Length"] or 0))
        parts = []
        while size := int((line := self.rfile.readline()).split(b";")[0] or b"0", 16):
            parts += [line, self._read_exactly(size + 2)]
        return b"".join([*parts, line, self._read_through_blank_line()])

    def _forward(self, method: str, message: bytes) -> tuple[int, dict[str, str], bytes]:
        with socket.create_connection(("127.0.0.1", self.server.proxy.upstream_port)) as upstream:
            with suppress(ConnectionError):  # the server may reject a request before it has read the body
                upstream.sendall(message)
            with http.client.HTTPResponse(upstream, method=method) as response:
                response.begin()
                return response.status, dict(response.getheaders()), response.read()

    def _reset(self) -> bool:
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        return False
