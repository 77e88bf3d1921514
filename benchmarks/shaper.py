"""A TCP relay that adds latency and a per-connection rate limit to a loopback server.

It does not parse the traffic, so it supports TLS: a request starts when the client sends after the server has sent. A
PUT that waits for `100 Continue` is therefore delayed twice. Data is copied by splice, which uses little CPU.
"""

from __future__ import annotations

import fcntl
import os
import socket
import sys
import threading
import time
from contextlib import suppress

DELAY_SECONDS = 0.030
BYTES_PER_SECOND = 90e6
PIPE_BYTES = 1 << 20
MIN_SLEEP_SECONDS = 0.002
TLS_HANDSHAKE = b"\x16"


class SharedRateLimit:
    """A rate limit across all connections, such as a cluster's uplink."""

    def __init__(self, bytes_per_second: float) -> None:
        self._rate, self._send_time, self._lock = bytes_per_second, 0.0, threading.Lock()

    def reserve(self, size_bytes: int, now: float) -> float:
        """Reserve bandwidth for `size_bytes`, and return the monotonic time at which they may be sent."""
        with self._lock:
            self._send_time = max(self._send_time, now - MIN_SLEEP_SECONDS) + size_bytes / self._rate
            return self._send_time


class Connection:
    def __init__(self, client: socket.socket, port: int, shared_limit: SharedRateLimit | None) -> None:
        self.client = client
        self.port = port
        self.shared_limit = shared_limit
        self.server_sent_last = True

    def run(self) -> None:
        with suppress(OSError), self.client as client, socket.create_connection(("127.0.0.1", self.port)) as server:
            for endpoint in (client, server):
                endpoint.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.server_sent_last = client.recv(1, socket.MSG_PEEK) != TLS_HANDSHAKE
            requests = threading.Thread(target=self._forward, args=(client, server), daemon=True)
            requests.start()
            self._forward(server, client)
            requests.join()

    def _forward(self, source: socket.socket, sink: socket.socket) -> None:
        """Copy from `source` to `sink` until end of stream, applying the latency and the rate limits."""
        read_fd, write_fd = os.pipe()
        with suppress(PermissionError):  # over the user's pipe memory quota, keep the default size
            fcntl.fcntl(write_fd, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
        send_time = 0.0
        with suppress(OSError):
            while size_bytes := os.splice(source.fileno(), write_fd, PIPE_BYTES):
                now = time.monotonic()
                # Compensate for oversleeping, but limit the credit of an idle connection to MIN_SLEEP_SECONDS.
                send_time = max(send_time, now - MIN_SLEEP_SECONDS) + size_bytes / BYTES_PER_SECOND
                if self.shared_limit and source is not self.client:
                    send_time = max(send_time, self.shared_limit.reserve(size_bytes, now))
                if source is self.client and self.server_sent_last:
                    send_time = now + DELAY_SECONDS
                self.server_sent_last = source is not self.client
                if send_time - now > MIN_SLEEP_SECONDS:
                    time.sleep(send_time - now)
                while size_bytes:
                    size_bytes -= os.splice(read_fd, sink.fileno(), size_bytes)
        os.close(read_fd)
        os.close(write_fd)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


def serve_connections(listener: socket.socket, port: int, shared_limit: SharedRateLimit | None) -> None:
    """Relay each connection on `listener` to `port`, in its own thread."""
    while True:
        threading.Thread(target=Connection(listener.accept()[0], port, shared_limit).run, daemon=True).start()


if __name__ == "__main__":
    serve_connections(
        socket.socket(fileno=int(sys.argv[1])),
        int(sys.argv[2]),
        SharedRateLimit(float(sys.argv[3])) if sys.argv[3:] else None,
    )
