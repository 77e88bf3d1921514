"""The client of the shared cache servers. It returns verified bytes, or nothing, and the caller then reads the store.

A server that fails is marked unhealthy immediately, and rendezvous hashing assigns its objects to the others. Only a
background probe marks it healthy again. A timeout also leaves a marker in the disk cache, so that the machine's other
processes skip the server without waiting.
"""

import logging
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from mldpfs.arrow.arrays import Bytes, as_bytes
from mldpfs.arrow.hashing import derive_key
from mldpfs.cache.disk import DiskCache, derive_cache_key
from mldpfs.errors import Corrupt, NotPermitted
from mldpfs.runtime.fork import ProcessLocal
from mldpfs.runtime.pools import exiting
from mldpfs.spec.objects import ObjectId, decode_object
from mldpfs.store.http.client import STORE_ROUTE, FetchPending, ReadTimeout, read_range, validate_server_url
from mldpfs.store.http.headers import ClientIdentity, read_token

R = TypeVar("R")

log = logging.getLogger("mldpfs")

TIMEOUT_SECONDS = 1.2
MIN_BYTES_PER_SECOND = 250e3  # over all of a process's connections to one server
FETCH_TIMEOUT_SECONDS = 10.0  # how long requests to a responsive server are retried
MIN_PROBE_INTERVAL_SECONDS = 1.0
MAX_PROBE_INTERVAL_SECONDS = 15.0
_ACTIVITY_WINDOW_SECONDS = 0.25
_TIMEOUT_MARKER_TTL_SECONDS = 60.0  # spans several probes; each probe that times out renews the marker

# With this header, a server that is still fetching responds 202 before the timeout, unlike a stalled one.
_ASYNC_HEADERS = {"Prefer": "respond-async"}
_NOT_SERVED_ERRORS = (FileNotFoundError, NotPermitted)  # a healthy server that does not serve this object


class _ThroughputMonitor:
    """Measures the total throughput from one server. One connection may share a saturated link with hundreds."""

    def __init__(self) -> None:
        self._received_bytes = 0
        self._last_receive_time = -math.inf

    def is_receiving(self) -> bool:
        return time.monotonic() - self._last_receive_time < _ACTIVITY_WINDOW_SECONDS

    def make_progress_callback(self) -> Callable[[int], None]:
        """Return a callback for one response. It raises TimeoutError if total throughput stays below the minimum."""
        window_start: tuple[float, int] | None = None

        def on_bytes_received(size: int) -> None:
            nonlocal window_start
            self._received_bytes += size
            self._last_receive_time = now = time.monotonic()
            if window_start is None or self._received_bytes - window_start[1] >= MIN_BYTES_PER_SECOND * TIMEOUT_SECONDS:
                window_start = now, self._received_bytes
            elif now - window_start[0] > TIMEOUT_SECONDS:
                raise TimeoutError(f"it sends too slowly: under {MIN_BYTES_PER_SECOND:,.0f} bytes per second")

        return on_bytes_received


_monitors: ProcessLocal[defaultdict[str, _ThroughputMonitor]] = ProcessLocal(lambda: defaultdict(_ThroughputMonitor))
_unhealthy_servers: ProcessLocal[dict[str, threading.Thread]] = ProcessLocal(dict)


class SharedCache:
    """Reads byte ranges of objects from a set of cache servers."""

    def __init__(self, servers: Iterable[str], caller: ClientIdentity, cache: DiskCache | None = None) -> None:
        self.servers = [validate_server_url(server) for server in servers]
        self._identity = caller
        self._cache = cache

    def select_server(self, object_id: ObjectId) -> str | None:
        """Return the healthy server that rendezvous hashing assigns the object to, or None."""
        usable = (server for server in self.servers if server not in _unhealthy_servers.get())
        return max(usable, key=lambda server: derive_key(server, object_id.digest), default=None)

    def read(self, object_id: ObjectId, start: int, stop: int, check: Callable[[Bytes], R]) -> tuple[R] | None:
        """Return `(check(data),)` for a range of the stored bytes, or None if no server delivers it.

        `check` must raise Corrupt for the wrong bytes.
        """
        if stop <= start or not (server := self.select_server(object_id)):
            return None
        if self._has_timeout_marker(server):
            self._mark_unhealthy(server, object_id, "it timed out recently", delay_seconds=0)
            return None
        try:
            with self._record_timeouts(server):
                return (check(self._download(server, object_id, start, stop)),)
        except _NOT_SERVED_ERRORS:
            pass
        except OSError as error:
            cause = "its copy is corrupt" if isinstance(error, Corrupt) else str(error)
            self._mark_unhealthy(server, object_id, cause, MIN_PROBE_INTERVAL_SECONDS)
        return None

    def _mark_unhealthy(self, server: str, object_id: ObjectId, cause: str, delay_seconds: float) -> None:
        """Stop using `server`, and start a probe after `delay_seconds` unless one is running."""
        probe = threading.Thread(
            target=self._probe, args=(server, object_id, delay_seconds), name="mldpfs-probe", daemon=True
        )
        if _unhealthy_servers.get().setdefault(server, probe) is probe:
            log.warning("bypassing the cache server %s until it recovers (%s)", server, cause)
            probe.start()

    def _has_timeout_marker(self, server: str) -> bool:
        """Return whether a process on this machine recently timed out on `server`."""
        if self._cache is None or _get_timeout_marker_key(server) not in self._cache:
            return False
        note = self._cache.get(_get_timeout_marker_key(server))
        return note is not None and abs(time.time() - float(note.tobytes())) < _TIMEOUT_MARKER_TTL_SECONDS

    @contextmanager
    def _record_timeouts(self, server: str) -> Iterator[None]:
        """Write a timeout marker if the block fails slowly.

        A fast failure costs other processes little, and may be specific to this one, such as a wrong token.
        """
        start_time = time.monotonic()
        try:
            yield
        except _NOT_SERVED_ERRORS:
            raise
        except OSError:
            if self._cache is not None and time.monotonic() - start_time >= TIMEOUT_SECONDS:
                self._cache.replace(_get_timeout_marker_key(server), as_bytes(b"%d" % time.time()))
            raise

    def _download(self, server: str, object_id: ObjectId, start: int, stop: int) -> Bytes:
        """Request a range, retrying until the deadline while the server is fetching it or sending other responses."""
        route, headers = f"{STORE_ROUTE}/{object_id.path}", self._identity.build_headers() | _ASYNC_HEADERS
        token = read_token(self._identity.token)
        monitor, deadline = _monitors.get()[server], time.monotonic() + FETCH_TIMEOUT_SECONDS
        while True:
            try:
                data = read_range(
                    server, route, token, start, stop, headers, TIMEOUT_SECONDS, monitor.make_progress_callback()
                )
            except (FetchPending, ReadTimeout) as error:
                is_alive = isinstance(error, FetchPending) or monitor.is_receiving()
                if not is_alive or time.monotonic() > deadline or exiting.wait(0.01):
                    raise
            else:
                if len(data) != stop - start:
                    raise ConnectionError(f"the response has {len(data):,} of {stop - start:,} bytes")
                return data

    def _probe(self, server: str, object_id: ObjectId, delay_seconds: float) -> None:
        """Request the failed object until it verifies. A health check would pass a slow or corrupt server."""
        while not exiting.wait(delay_seconds) and _unhealthy_servers.get().get(server) is threading.current_thread():
            with suppress(OSError):
                with suppress(*_NOT_SERVED_ERRORS), self._record_timeouts(server):
                    decode_object(object_id, self._download(server, object_id, 0, object_id.size))
                if self._cache is not None:
                    self._cache.discard(_get_timeout_marker_key(server))
                _unhealthy_servers.get().pop(server, None)
                log.info("the cache server %s has recovered", server)
                return
            delay_seconds = min(2 * delay_seconds or MIN_PROBE_INTERVAL_SECONDS, MAX_PROBE_INTERVAL_SECONDS)


def _get_timeout_marker_key(server: str) -> str:
    return derive_cache_key("timed out", server)
