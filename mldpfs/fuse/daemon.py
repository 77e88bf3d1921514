"""The daemon process of a mount: it mounts, serves requests until it is stopped, and enforces the version's terms."""

import gc
import logging
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timezone
from logging.handlers import RotatingFileHandler
from pathlib import Path
from typing import NoReturn

from mldpfs.errors import MldpfsError, NotPermitted, UnsupportedFormat
from mldpfs.fuse.checks import check_fuse
from mldpfs.fuse.launcher import MountRequest
from mldpfs.fuse.libfuse import Session
from mldpfs.fuse.mount_state import MountState
from mldpfs.fuse.mount_table import FILESYSTEM_SUBTYPE, MountEntry, MountError, detach_mount, find_mount
from mldpfs.fuse.operations import Operations
from mldpfs.versions.access.resolved_version import ResolvedVersion
from mldpfs.versions.settings import Settings
from mldpfs.vfs.nodes import ROOT_INODE
from mldpfs.vfs.nonblocking import forbid_blocking
from mldpfs.vfs.tree import FileTree

log = logging.getLogger("mldpfs")

MAX_LOG_BYTES = 1 << 20  # for the log and for its one backup
_IDLE_SECONDS = 120  # then mapped packs are released, so that other processes can evict them
_POLL_SECONDS = 0.5
_MAX_THREAD_COUNT = 8
_READAHEAD_KIB = 1024  # the largest request
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class MountDaemon:
    """Owns the file tree, the FUSE session and the background threads of one mount."""

    def __init__(self, request: MountRequest) -> None:
        check_fuse()
        self._request = request
        self._state = MountState(request.directory)
        self.tree = FileTree(ResolvedVersion(request.ref, Settings(**request.settings)), request.where, request.split)
        self._operations = Operations(self.tree, self._write_status)
        self._mounted: MountEntry | None = None
        self._stopped = threading.Event()
        # Held during a kernel notification, which may wait for a pending read. If the process began to exit
        # meanwhile, the read would get no response and the exit would never complete.
        self._notify_lock = threading.Lock()
        self._start_time = datetime.now(timezone.utc).isoformat(timespec="seconds")
        self._prefetch_state = "running" if request.prefetch else None

    def mount(self) -> bool:
        """Mount the view and start serving it. Return False if it is already mounted there."""
        with self._state.lock():
            if self._check_mount_point():
                self._state.hold_count += 1
                return False
            self._state.hold_count = 1
            next(self.tree.list(ROOT_INODE), None)  # an index that cannot be read should fail the command
            for signal_number in _STOP_SIGNALS:
                signal.signal(signal_number, lambda *_: threading.Thread(target=self._stopped.set).start())
            self._attach()
            for _ in range(min(os.cpu_count() or 1, _MAX_THREAD_COUNT)):
                self._start_thread("serve", self._serve)
            os.statvfs(self._request.directory)  # waits for the first response, and writes the status
            self._set_kernel_readahead()
        return True

    def run(self) -> None:
        """Block until the filesystem is unmounted or a stop signal arrives, then unmount it if necessary."""
        handler = RotatingFileHandler(self._state.log_path, "a", MAX_LOG_BYTES, 1, "utf-8", errors="backslashreplace")
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        log.addHandler(handler)
        log.setLevel(logging.INFO)
        log.info("mounted %s at %s", self.tree.resolved_version.ref, self._request.directory)
        gc.freeze()  # otherwise each full collection scans all modules and blocks readers
        self._start_thread("watch", self._watch)
        if self._prefetch_state:
            self._start_thread("prefetch", self._fill_cache)
        while not self._stopped.wait(_POLL_SECONDS):  # polling handles a signal delivered to another thread
            pass
        self._notify_lock.acquire()
        if self._mounted and find_mount(self._request.directory) == self._mounted:
            detach_mount(self._request.directory, lazy=True)
        log.info("unmounted")

    def _check_mount_point(self) -> bool:
        """Return whether the view is already mounted. Otherwise prepare an empty directory, or raise MountError."""
        directory = self._request.directory
        while (entry := find_mount(directory)) and entry.is_dead():
            detach_mount(directory, lazy=True)
        if entry:
            status = self._state.read_status(entry)
            if all(status.get(field) == self.tree.description[field] for field in ("ref", "split", "where")) and (
                status["allow_other"] or not self._request.allow_other
            ):
                return True
            options = [f"`{name}={status[name]!r}`" for name in ("split", "where") if status.get(name) is not None]
            if self._request.allow_other and not status.get("allow_other"):
                options.append("for its owner only")
            description = " ".join([status.get("ref", entry.source), *options])
            raise MountError(f"{directory} already holds {description}: run `mldpfs unmount {directory}` first")
        if os.path.exists(directory) and not os.path.isdir(directory):
            raise MountError(f"{directory} is not a directory: choose an empty one")
        os.makedirs(directory, exist_ok=True)
        with os.scandir(directory) as entries:
            if any(entries):
                raise MountError(f"{directory} is not empty, and a mount would hide its files: choose an empty one")
        return False

    def _attach(self) -> None:
        """Create the FUSE session and mount it, reporting libfuse's standard error if that fails."""
        description, directory = self.tree.description, self._request.directory
        options = [
            "ro",
            "default_permissions",
            f"subtype={FILESYSTEM_SUBTYPE}",
            "fsname={name}@{version}".format(**description),
        ]
        if self._request.allow_other:
            options.append("allow_other")
        self._session = Session(self._operations.build_handlers(), options)
        with tempfile.TemporaryFile() as captured_stderr:
            saved_stderr = os.dup(2)
            os.dup2(captured_stderr.fileno(), 2)
            try:
                is_mounted = self._session.mount(os.fsencode(directory))
            finally:
                os.dup2(saved_stderr, 2)
                os.close(saved_stderr)
            if not is_mounted:
                captured_stderr.seek(0)
                reason = " ".join(captured_stderr.read().decode(errors="replace").split())
                hint = "; a container needs --cap-add SYS_ADMIN" if "not permitted" in reason else ""
                raise MountError(f"{directory} could not be mounted: {reason}{hint}")
        self._mounted = find_mount(directory)

    def _set_kernel_readahead(self) -> None:
        """Raise the kernel's readahead size, which only root may do.

        This is skipped for a view larger than the cache, because the kernel also reads that far around a page fault.
        """
        if self._mounted and self.tree.size_bytes < self.tree.view.table.objects.cache.max_bytes:
            with suppress(OSError):
                Path("/sys/class/bdi", self._mounted.device, "read_ahead_kb").write_text(str(_READAHEAD_KIB))

    def _start_thread(self, name: str, target: Callable[[], None]) -> None:
        threading.Thread(target=target, name=f"mldpfs-{name}", daemon=True).start()

    def _serve(self) -> None:
        forbid_blocking()
        self._session.serve()
        self._mounted = None  # its device number may go to the next mount here
        self._stopped.set()

    def _watch(self) -> None:
        """Check the version's terms periodically, and release memory when the mount is idle."""
        operations, read_count, last_active_time = self._operations, 0, time.monotonic()
        while not self._stopped.wait(_POLL_SECONDS):
            try:
                self._check_terms()
            except Exception as error:
                log.error("the version's terms could not be checked: %s", error)
            if read_count != operations.read_count or self._prefetch_state == "running":
                read_count, last_active_time = operations.read_count, time.monotonic()
            elif time.monotonic() - last_active_time > _IDLE_SECONDS:
                self.tree.release()

    def _check_terms(self) -> None:
        """Deny requests and invalidate the kernel's caches when the version becomes unreadable."""
        operations = self._operations
        try:
            self.tree.resolved_version.check_access()
        except (NotPermitted, UnsupportedFormat) as error:  # a log entry that is too new may forbid reading
            is_new, operations.access_error = not operations.access_error, error
            if is_new:
                log.error("no longer readable: %s", error)
                for inode, name in self.tree.iter_known_inodes():
                    with self._notify_lock:
                        self._session.invalidate_inode(inode)
                        if name:
                            self._session.invalidate_entry(ROOT_INODE, name)
                self.tree.release()
        else:
            operations.access_error = None

    def _fill_cache(self) -> None:
        try:
            self.tree.prefetch()
            self._prefetch_state = "done"
        except Exception as error:
            log.error("prefetch failed: %s", error)
            self._prefetch_state = "failed"

    def _write_status(self) -> None:
        """Write the counters that `mldpfs status` shows."""
        if not (mounted := self._mounted):
            return
        operations, traffic = self._operations, self.tree.view.table.objects.traffic
        status = {field: self.tree.description[field] for field in ("ref", "split", "where")} | {
            "state": "refused" if operations.access_error else "ready",
            "pid": os.getpid(),
            "since": self._start_time,
            "allow_other": self._request.allow_other,
            "prefetch": self._prefetch_state,
            "reads": operations.read_count,
            "bytes_read": operations.bytes_read,
            **{name: traffic[name] for name in ("hits", "misses", "store_bytes", "shared_bytes")},
            "errors": operations.error_count,
            "last_error": str(operations.access_error or "") or operations.last_error,
            "log": str(self._state.log_path),
        }
        with suppress(OSError):  # a full disk must not fail `df`
            self._state.write_status(status | {"device": mounted.device, "source": mounted.source})


def serve_mount(request: MountRequest, on_ready: Callable[[str], None]) -> NoReturn:
    """Run the daemon on the main thread and exit the process. `on_ready` receives the pinned reference."""
    daemon = MountDaemon(request)
    is_owner = daemon.mount()
    try:
        on_ready(str(daemon.tree.resolved_version.ref))
    finally:
        if is_owner:
            os.chdir("/")
            daemon.run()
    sys.stdout.flush()
    os._exit(0)  # without waiting for downloads; the kernel frees their locks


def main() -> None:
    """The entry point for `start_daemon`: read the request from standard input, and write the result to standard
    output.
    """

    def send_result(result: str | Exception) -> None:
        with suppress(BrokenPipeError):
            os.write(1, pickle.dumps(result))
        null_descriptor = os.open(os.devnull, os.O_RDWR)
        for descriptor in range(3):  # readers of the command's output wait until these close
            os.dup2(null_descriptor, descriptor)

    try:
        serve_mount(pickle.load(sys.stdin.buffer), send_result)
    except (MldpfsError, OSError) as error:
        log.info("the daemon ends: %s", error)
        send_result(error)
        os._exit(1)
