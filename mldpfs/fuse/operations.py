"""Handlers for the kernel's FUSE requests.

The threads that receive requests respond only from memory. A request that would block is repeated on a thread pool,
which sends the response. The kernel may cache every response indefinitely, and is told not to send `open` requests.
"""

import errno
import logging
import time
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

from mldpfs.errors import MldpfsError, NotPermitted
from mldpfs.fuse import libfuse, protocol
from mldpfs.runtime.executor import DaemonExecutor
from mldpfs.vfs.files.outage_tracker import OUTAGE_ERRORS
from mldpfs.vfs.nodes import DIRECTORY_MODE, ListedNode, Node
from mldpfs.vfs.nonblocking import WouldBlock, require_blocking_allowed
from mldpfs.vfs.tree import FileTree

log = logging.getLogger("mldpfs")

_MAX_BLOCKED_REQUESTS = 1024  # one thread each, started on demand
_DOT_ENTRY_COUNT = 2  # offsets in a listing: "." and "..", then the tree's cursors
_RETRY_SECONDS = 0.25


class Operations:
    """The request handlers and counters of one mount. Method names are those of `fuse_lowlevel_ops`."""

    def __init__(self, tree: FileTree, on_statfs: Callable[[], None]) -> None:
        self.access_error: MldpfsError | None = None
        self.read_count = self.bytes_read = self.error_count = 0
        self.last_error: str | None = None
        self._tree = tree
        self._on_statfs = on_statfs
        self._encoder = protocol.ResponseEncoder(tree.mtime)
        self._send_buffer, self._send_error = (
            libfuse.load_library().fuse_reply_buf,
            libfuse.load_library().fuse_reply_err,
        )
        self._blocking_pool = DaemonExecutor(_MAX_BLOCKED_REQUESTS, "mldpfs-waiting")
        self._capabilities = 0
        self._retry_times: dict[int, float] = {}

    def build_handlers(self) -> dict[str, Callable[..., None]]:
        """Return the handlers by FUSE operation name."""
        handlers: dict[str, Callable[..., None]] = {
            "lookup": self.lookup,
            "getattr": self.getattr,
            "read": self.read,
            "readdir": self.readdir,
            "readdirplus": self.readdirplus,
            "statfs": self.statfs,
        }
        guarded = {name: self._wrap_handler(name, handler) for name, handler in handlers.items()}
        return {"init": self.init, "open": self.open, "opendir": self.opendir, **guarded}

    def init(self, _: int, pointer: Any) -> None:
        """Negotiate the connection's capabilities and limits."""
        connection = pointer.contents
        self._capabilities = connection.capable
        connection.want &= ~(libfuse.CAP_AUTO_INVAL_DATA | libfuse.CAP_READDIRPLUS_AUTO)
        connection.want |= connection.capable & libfuse.CAP_PARALLEL_DIROPS
        # With the default of 12, a dozen slow downloads would block every other read.
        connection.max_background = connection.congestion_threshold = _MAX_BLOCKED_REQUESTS

    def open(self, request: int, _: int) -> None:
        self._open(request, libfuse.CAP_NO_OPEN_SUPPORT, protocol.OPEN_RESPONSE)

    def opendir(self, request: int, _: int) -> None:
        self._open(request, libfuse.CAP_NO_OPENDIR_SUPPORT, protocol.OPENDIR_RESPONSE)

    def lookup(self, request: int, directory: int, name: bytes) -> None:
        node = self._tree.lookup(directory, name)
        self._send_response(request, self._encoder.encode_entry(node) if node else protocol.NEGATIVE_ENTRY)

    def getattr(self, request: int, inode: int) -> None:
        self._send_response(request, self._encoder.encode_attributes(self._tree.get_node(inode)))

    def read(self, request: int, inode: int, size: int, offset: int) -> None:
        # The kernel repeats a failed read at once. The repetition must not wait for the retry timeout again.
        if self._retry_times and self._retry_times.get(inode, 0) > time.monotonic():
            self._send_error(request, errno.EIO)
            return
        try:
            data = self._tree.read(inode, offset, size)
        except OUTAGE_ERRORS:
            now = time.monotonic()
            recent = {other: retry_time for other, retry_time in self._retry_times.items() if retry_time > now}
            self._retry_times = recent | {inode: now + _RETRY_SECONDS}
            raise
        self.read_count += 1
        self.bytes_read += len(data)
        self._send_buffer(request, data.ctypes.data, len(data))

    def readdir(self, request: int, directory: int, size: int, offset: int) -> None:
        self._list(request, directory, size, offset, self._encoder.encode_dirent)

    def readdirplus(self, request: int, directory: int, size: int, offset: int) -> None:
        self._list(request, directory, size, offset, self._encoder.encode_dirent_plus)

    def statfs(self, request: int, _: int) -> None:
        require_blocking_allowed()
        self._on_statfs()
        self._send_response(request, protocol.encode_statfs(self._tree.size_bytes, len(self._tree.view)))

    def _open(self, request: int, capability: int, response: bytes) -> None:
        if self._capabilities & capability:
            self._send_error(request, errno.ENOSYS)  # the kernel treats this as success and stops asking
        else:
            self._send_response(request, response)

    def _list(self, request: int, directory: int, size: int, offset: int, encode: Callable[..., bytes]) -> None:
        """Send the entries of `directory` from `offset` that fit in `size` bytes."""
        entries: Iterator[ListedNode] = self._tree.list(directory, max(offset - _DOT_ENTRY_COUNT, 0))
        if offset < _DOT_ENTRY_COUNT:
            dots: list[tuple[bytes, int, Node]] = [
                (b".", 1 - _DOT_ENTRY_COUNT, (directory, DIRECTORY_MODE, 0)),
                (b"..", 0, (self._tree.get_parent(directory), DIRECTORY_MODE, 0)),
            ]
            entries = chain(dots[offset:], entries)
        page = []
        try:
            for name, cursor, node in entries:
                entry = encode(name, cursor + _DOT_ENTRY_COUNT, node)
                if (size := size - len(entry)) < 0:
                    break
                page.append(entry)
        except WouldBlock:
            if not page:
                raise
        self._send_response(request, b"".join(page))

    def _send_response(self, request: int, body: bytes) -> None:
        self._send_buffer(request, body, len(body))

    def _wrap_handler(self, name: str, handler: Callable[..., None]) -> Callable[..., None]:
        """Wrap `handler` so that each request gets exactly one response. It must send its own as its last action."""
        needs_access = name != "statfs"

        def handle_request(request: int, *arguments: Any) -> None:
            try:
                if self.access_error and needs_access:
                    self._send_error(request, errno.EACCES)
                else:
                    handler(request, *arguments)
            except WouldBlock:
                try:
                    self._blocking_pool.submit(handle_request, request, *arguments)
                except RuntimeError as error:  # raised after the request is queued
                    log.warning("cannot start a thread, so the request stays queued: %s", error)
            except Exception as error:
                self.error_count += 1
                self.last_error = str(error)
                log.error("%s failed: %s", name, error, exc_info=not isinstance(error, MldpfsError))
                self._send_error(request, errno.EACCES if isinstance(error, NotPermitted) else errno.EIO)

        return handle_request
