"""Fork safety: per-process values, and a guard that delays a fork while threads are in native code.

A forked child inherits every lock in its current state, but only the forking thread. Store locks, threads and sockets
in a `ProcessLocal`, and wrap calls into libraries that hold native locks in `native_call_guard`.
"""

import os
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class ProcessLocal(Generic[T]):
    """A value that `factory` creates once per process. Pickling transfers only the factory.

    A child keeps its parent's value referenced, so that garbage collection never closes the parent's sockets.
    """

    def __init__(self, factory: Callable[[], T]) -> None:
        self._factory = factory
        self._values: dict[int, T] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return ProcessLocal, (self._factory,)

    def get(self) -> T:
        """Return this process's value, creating it on the first call."""
        pid = os.getpid()
        return self._values[pid] if pid in self._values else self._values.setdefault(pid, self._factory())


class ForkGuard:
    """A context manager that makes a fork wait, for up to `TIMEOUT_SECONDS`, until no thread is inside it."""

    TIMEOUT_SECONDS = 20

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(
            before=self._block_new_calls, after_in_parent=self._resume_calls, after_in_child=self._reset
        )

    def _reset(self) -> None:
        self._condition = threading.Condition()
        self._active_call_count = 0
        self._pending_fork_count = 0

    def _block_new_calls(self) -> None:
        with self._condition:
            self._pending_fork_count += 1
            self._condition.wait_for(lambda: not self._active_call_count, self.TIMEOUT_SECONDS)

    def _resume_calls(self) -> None:
        with self._condition:
            self._pending_fork_count -= 1
            self._condition.notify_all()

    def __enter__(self) -> None:
        with self._condition:
            self._condition.wait_for(lambda: not self._pending_fork_count)
            self._active_call_count += 1

    def __exit__(self, *_: object) -> None:
        with self._condition:
            self._active_call_count -= 1
            self._condition.notify_all()


native_call_guard = ForkGuard()
