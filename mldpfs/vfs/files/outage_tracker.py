"""One retry timeout for an outage, shared by all queued fetches."""

import time
from collections.abc import Callable
from typing import TypeVar

from mldpfs.errors import AccessDenied, StoreUnavailable

R = TypeVar("R")

OUTAGE_ERRORS = (StoreUnavailable, AccessDenied)  # raised by the store after its retry timeout


class OutageTracker:
    """Records the latest outage error, so that queued fetches fail without retrying."""

    def __init__(self) -> None:
        self._last_failure: tuple[float, Exception] | None = None

    def wrap_fetch(self, fetch: Callable[[], R]) -> Callable[[], R]:
        """Return `fetch` wrapped to fail at once if another fetch times out between this call and its start."""
        queued_at = time.monotonic()

        def fetch_unless_failed() -> R:
            if (failure := self._last_failure) and failure[0] > queued_at:
                raise type(failure[1])(str(failure[1]))
            try:
                return fetch()
            except OUTAGE_ERRORS as error:
                # Omit the traceback, which references data.
                self._last_failure = (
                    time.monotonic(),
                    type(error)(str(error)),
                )
                raise

        return fetch_unless_failed
