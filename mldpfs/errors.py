"""The exceptions that mldpfs raises, grouped by what the caller should do about them."""

from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any


class MldpfsError(Exception):
    """The base class of all mldpfs errors. The message states the cause and the remedy."""


class InvalidArgument(MldpfsError, ValueError):
    """An argument or setting is invalid. Change the call."""


class BadData(MldpfsError, ValueError):
    """The input data is invalid. Nothing was published; fix the input."""


class NotFound(MldpfsError, LookupError):
    """The name, version, key or object does not exist."""


class Conflict(MldpfsError):
    """A concurrent writer prevented the commit. Nothing was published; run the operation again."""


class StoreUnavailable(MldpfsError, ConnectionError):
    """The store did not respond before the timeout. Try again later."""


class RequestFailed(MldpfsError, OSError):
    """A request to a store or an external file failed, and a retry cannot succeed. Fix the cause that it names."""


class AccessDenied(MldpfsError, PermissionError):
    """The store rejected the credentials, or none were found."""


class NotPermitted(MldpfsError, PermissionError):
    """The version was purged, or its terms of use forbid this read."""


class Corrupt(MldpfsError, OSError):
    """Published data is missing from the store or was modified. Restore it from a backup."""


class UnsupportedFormat(MldpfsError):
    """A newer release of mldpfs wrote the data. Upgrade mldpfs."""


class MissingDependency(MldpfsError, ImportError):
    """An optional package or program is not installed. Install the one that the message names."""


def format_values(values: Iterable[object], max_count: int = 8) -> str:
    """Return the reprs of the first `max_count` values, for an error message."""
    texts = [repr(value) for value in islice(values, max_count + 1)]
    if len(texts) > max_count:
        texts[-1] = "..."
    return ", ".join(texts) or "none"


class KeyNotFound(NotFound, KeyError):
    """No row has the requested key. It is also a `KeyError`."""

    __str__ = NotFound.__str__  # KeyError would quote the message


class RejectedRows(BadData):
    """A decoder or transform cannot use some rows of a batch. A stream with `on_error="skip"` omits them.

    Args:
        messages: The cause for each rejected row, by its index in the batch that the transform received.
        batch: A decoder's result for the whole batch, with any values in the rejected rows. Without it, the stream
            calls the transform again on the other rows.
    """

    def __init__(self, messages: Mapping[int, str] | str, batch: Any = None) -> None:
        # One string is the cause for row 0: a single row, or an exception that DataLoader rebuilds from its text.
        self.messages = {0: messages} if isinstance(messages, str) else dict(messages)
        self.batch = batch
        super().__init__(self.messages[min(self.messages)] if self.messages else "no row was rejected")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.messages,)
