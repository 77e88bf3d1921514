"""A thread pool that works for as long as the program does, and does not delay its exit.

The standard `ThreadPoolExecutor` rejects tasks once the main thread returns, although other threads and `atexit`
handlers still run, and the interpreter joins its workers even if they are blocked on a store. The workers here are
daemon threads. After the last `atexit` handler, `exiting` is set, queued tasks are cancelled, and running tasks get
`EXIT_TIMEOUT_SECONDS` to leave native code, in which interpreter finalization could abort them.
"""

import atexit
import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

R = TypeVar("R")

EXIT_TIMEOUT_SECONDS = 2.0

exiting = threading.Event()
_busy_workers: set[threading.Thread] = set()


class DaemonExecutor(ThreadPoolExecutor):
    """Runs tasks on up to `max_workers` daemon threads, which start on demand and end after `shutdown`.

    It overrides every public method of its base class, which asyncio requires of a loop's default executor.
    """

    def __init__(self, max_workers: int, thread_name_prefix: str) -> None:
        self._max_workers = max_workers
        self._thread_name_prefix = thread_name_prefix
        self._tasks: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._workers: list[threading.Thread] = []
        self._idle_workers = threading.Semaphore(0)
        self._start_lock = threading.Lock()
        self._cancels_tasks = False

    def submit(self, function: Callable[..., R], /, *arguments: Any, **keywords: Any) -> Future[R]:
        """Queue a call of `function`, and return its future."""
        future: Future[R] = Future()
        with self._start_lock:
            if not self._idle_workers.acquire(blocking=False) and len(self._workers) < self._max_workers:
                name = f"{self._thread_name_prefix}_{len(self._workers)}"
                worker = threading.Thread(target=self._run_worker, name=name, daemon=True)
                worker.start()
                self._workers.append(worker)
            self._tasks.put((future, partial(function, *arguments, **keywords)))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """End the workers after the queued tasks. With `cancel_futures`, those tasks raise CancelledError."""
        self._cancels_tasks = cancel_futures
        for _ in self._workers:
            self._tasks.put(None)
        if wait:
            for worker in self._workers:
                worker.join()

    def _run_worker(self) -> None:
        worker = threading.current_thread()
        while task := self._tasks.get():
            _busy_workers.add(worker)
            self._run_task(*task)
            del task  # an idle worker must not keep a result's memory mapped
            _busy_workers.discard(worker)
            self._idle_workers.release()

    def _run_task(self, future: Future[R], call: Callable[[], R]) -> None:
        if not future.set_running_or_notify_cancel():
            return
        try:
            if self._cancels_tasks or exiting.is_set():
                raise CancelledError
            result = call()
        except BaseException as error:
            future.set_exception(error)
            del future, call  # the traceback references this frame
        else:
            future.set_result(result)


def _stop_workers() -> None:
    """Cancel queued tasks, wait for running ones, and shut down Arrow's S3 client if none of them is blocked."""
    exiting.set()
    deadline = time.monotonic() + EXIT_TIMEOUT_SECONDS
    while _busy_workers and time.monotonic() < deadline:
        time.sleep(0.002)
    if not _busy_workers and (finalize_s3 := _get_s3_finalizer()):
        finalize_s3()


def _get_s3_finalizer() -> Callable[[], None] | None:
    return getattr(sys.modules.get("pyarrow.fs"), "ensure_s3_finalized", None)


def _disable_s3_exit_handler() -> None:
    """Unregister Arrow's `atexit` handler: it waits for stalled requests, and later handlers could not read from S3."""
    if finalize_s3 := _get_s3_finalizer():
        atexit.unregister(finalize_s3)


class _ExitHook:
    """Stops the workers when `atexit` releases it, which follows the last handler whatever the registration order."""

    def __call__(self) -> None:
        """Do nothing: handlers that were registered earlier have yet to run."""

    def __del__(self) -> None:
        if not threading.main_thread().is_alive():  # multiprocessing also clears the handlers when a child starts
            _stop_workers()


atexit.register(_ExitHook())
os.register_at_fork(after_in_child=_busy_workers.clear)
with suppress(RuntimeError):  # the main thread has already returned
    threading._register_atexit(_disable_s3_exit_handler)  # type: ignore[attr-defined]
