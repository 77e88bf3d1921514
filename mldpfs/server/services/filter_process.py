"""Evaluation of a client's `where` in a child process.

The SQL sandbox blocks files and the network, but does not limit time or memory, and a thread cannot be killed. The
processes are started by a fork server, so they inherit none of the server's threads.
"""

import multiprocessing
import os
import threading
import time
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from multiprocessing.connection import Connection
from pathlib import Path

from mldpfs.errors import InvalidArgument, MldpfsError
from mldpfs.server.limits import MAX_CONCURRENT_FILTERS, MAX_FILTER_MEMORY_BYTES, RequestTimeout, RequestTooLarge
from mldpfs.table.query.view import View

_POLL_INTERVAL_SECONDS = 0.02
_MAX_CACHED_VIEWS = 16

_forkserver = multiprocessing.get_context("forkserver")


class FilterRunner:
    """`apply(view, where)` returns the filtered view, within time and memory limits. Recent results are cached."""

    def __init__(self, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        self._semaphore = threading.Semaphore(MAX_CONCURRENT_FILTERS)
        self.apply = lru_cache(_MAX_CACHED_VIEWS)(self._apply_uncached)
        _forkserver.set_forkserver_preload([__name__, "mldpfs.table.query.sql_expression", "pyarrow.dataset"])

    def _apply_uncached(self, view: View, where: str) -> View:
        deadline = time.monotonic() + self._timeout_seconds
        if not self._semaphore.acquire(timeout=self._timeout_seconds):
            raise RequestTimeout(f"this server is busy with its maximum of {MAX_CONCURRENT_FILTERS} filters: retry")
        try:
            return replace(self._run_in_subprocess(view, where, deadline), table=view.table)
        finally:
            self._semaphore.release()

    def _run_in_subprocess(self, view: View, where: str, deadline: float) -> View:
        receiver, sender = _forkserver.Pipe(duplex=False)
        process = _forkserver.Process(
            target=_evaluate_filter, args=(view, where, dict(os.environ), sender), daemon=True
        )
        with receiver:
            with sender:
                process.start()
            try:
                while not receiver.poll(_POLL_INTERVAL_SECONDS):
                    self._check_limits(process.pid, deadline)
                result: View | MldpfsError = receiver.recv()
            except EOFError:
                raise InvalidArgument("the process that evaluates `where` crashed: simplify the filter") from None
            finally:
                process.kill()
                process.join()
        if isinstance(result, MldpfsError):
            raise result
        return result

    def _check_limits(self, pid: int | None, deadline: float) -> None:
        if time.monotonic() > deadline:
            raise RequestTimeout(f"`where` exceeded this server's limit of {self._timeout_seconds:g} s: simplify it")
        if _get_private_memory_bytes(pid) > MAX_FILTER_MEMORY_BYTES:
            raise RequestTooLarge(f"`where` needs over {MAX_FILTER_MEMORY_BYTES >> 20:,} MiB of memory: simplify it")


def _evaluate_filter(view: View, where: str, environment: dict[str, str], sender: Connection) -> None:
    """Send the filtered view, or the error, to the parent process."""
    os.environ.update(environment)  # the fork server's environment dates from its start
    try:
        sender.send(view.select(where=where))
    except MldpfsError as error:
        sender.send(error)


def _get_private_memory_bytes(pid: int | None) -> int:
    """Return a process's resident memory without mapped files, or 0 if it has exited."""
    with suppress(OSError):
        _, resident_pages, shared_pages, *_ = map(int, Path(f"/proc/{pid}/statm").read_text().split())
        return (resident_pages - shared_pages) * os.sysconf("SC_PAGE_SIZE")
    return 0
