"""The error classification and the retry loop for every remote request, to stores and to external files.

A backend overrides `RemoteStore._classify_error` for its own exception types and calls `classify_error` for the rest.
Classification uses types, HTTP statuses and error codes, never message text.
"""

import asyncio
import errno
import http.client
import math
import random
import re
import ssl
import sys
import time
from collections.abc import Callable
from enum import Enum, auto
from typing import Protocol, TypeVar

from mldpfs.errors import AccessDenied, MldpfsError, RequestFailed, StoreUnavailable
from mldpfs.runtime.pools import exiting

R = TypeVar("R")

DOCTOR_HINT = ", or run `mldpfs doctor`"  # the doctor omits it from its own findings
_MIN_BACKOFF_SECONDS = 0.05
_MAX_BACKOFF_SECONDS = 2.0
_BRIEF_RETRY_SECONDS = 2.0
_URL_QUERY = re.compile(r"(https?://[^\s?]*)\?[^\s'\"]*")  # may hold a signature
_PERMANENT_ERRNOS = {errno.EINVAL, errno.ENOSYS, errno.EISDIR, errno.ENOTDIR, errno.ENAMETOOLONG, errno.EROFS}
# Network errors that do not derive from OSError, by module. A module that is not imported cannot have raised one.
_NETWORK_ERROR_NAMES = {
    "aiohttp": ("ClientConnectionError", "ClientPayloadError"),
    "urllib3.exceptions": ("HTTPError",),
    "httpx": ("TransportError",),
}


class ErrorKind(Enum):
    """The classes of failure, which determine how long a request is retried and what is raised."""

    NOT_FOUND = auto()  # raised as FileNotFoundError
    PRECONDITION_FAILED = auto()  # raised as FileExistsError
    ACCESS_DENIED = auto()  # a permission is missing: raised as AccessDenied
    CREDENTIALS_REJECTED = auto()  # they are wrong or expired: raised as AccessDenied
    CREDENTIALS_UNAVAILABLE = auto()  # the credential provider failed: raised as AccessDenied
    TRANSIENT = auto()  # retried until the timeout, then raised as StoreUnavailable
    PERMANENT = auto()  # raised as RequestFailed


class HttpStatusError(OSError):
    """An HTTP response with an unexpected `status`. `code` is the service's error code, if it sent one."""

    def __init__(self, status: int, code: str = "", message: str = "") -> None:
        super().__init__(" ".join(filter(None, [f"HTTP {status}", code, message and f"({message})"])))
        self.status = status
        self.code = code


class ClientState(Protocol):
    """The per-process client state that the retry loop reads and updates."""

    has_succeeded: bool

    def reset(self) -> None:
        """Discard the clients, so that the next request looks up credentials again."""


def classify_status(status: int) -> ErrorKind:
    """Return the kind of error that an HTTP status stands for."""
    if status in (404, 410):
        return ErrorKind.NOT_FOUND
    if status == 412:
        return ErrorKind.PRECONDITION_FAILED
    if status == 401:
        return ErrorKind.CREDENTIALS_REJECTED
    if status in (403, 407):
        return ErrorKind.ACCESS_DENIED
    if status in (408, 425, 429) or (status >= 500 and status not in (501, 505)):
        return ErrorKind.TRANSIENT
    return ErrorKind.PERMANENT


def list_causes(error: BaseException) -> list[BaseException]:
    """Return `error` and its chain of `__cause__`, outermost first."""
    causes = [error]
    while (cause := causes[-1].__cause__) is not None and cause not in causes:
        causes.append(cause)
    return causes


def classify_error(error: BaseException) -> ErrorKind:
    """Classify an exception by the first HTTP status in its cause chain, or else by the innermost known type.

    Causes take precedence because fsspec's HTTP filesystem wraps every failure in FileNotFoundError.
    """
    causes = list_causes(error)
    for cause in causes:
        if isinstance(status := getattr(cause, "status", None), int) and status >= 300:
            return classify_status(status)
    for cause in reversed(causes):
        if error_kind := _classify_type(cause):
            return error_kind
    return ErrorKind.PERMANENT


def _classify_type(error: BaseException) -> ErrorKind | None:
    """Classify an exception by its type alone. Return None for an unknown type."""
    if isinstance(error, FileNotFoundError):
        return ErrorKind.NOT_FOUND
    if isinstance(error, FileExistsError):
        return ErrorKind.PRECONDITION_FAILED
    if isinstance(error, PermissionError):
        return ErrorKind.ACCESS_DENIED
    if isinstance(error, ssl.SSLCertVerificationError | TypeError | AttributeError | NotImplementedError):
        return ErrorKind.PERMANENT
    if isinstance(error, OSError):
        return ErrorKind.PERMANENT if error.errno in _PERMANENT_ERRNOS else ErrorKind.TRANSIENT
    network_errors = [asyncio.TimeoutError, EOFError, http.client.HTTPException]
    for module, names in _NETWORK_ERROR_NAMES.items():
        network_errors += [getattr(sys.modules[module], name) for name in names if module in sys.modules]
    return ErrorKind.TRANSIENT if isinstance(error, tuple(network_errors)) else None


def call_with_retries(
    request: Callable[[], R],
    url: str,
    timeout_seconds: float,
    classify: Callable[[Exception], ErrorKind],
    client_state: ClientState,
) -> R:
    """Return `request()`, retrying transient errors with exponential backoff. `url` names the target in errors.

    An MldpfsError passes through unchanged. ErrorKind lists what every other exception is raised as.
    """
    start_time = time.monotonic()
    backoff_seconds = _MIN_BACKOFF_SECONDS
    while True:
        try:
            result = request()
        except MldpfsError:
            raise
        except Exception as error:
            error_kind = classify(error)
            if error_kind in (
                ErrorKind.ACCESS_DENIED,
                ErrorKind.CREDENTIALS_REJECTED,
                ErrorKind.CREDENTIALS_UNAVAILABLE,
            ):
                client_state.reset()
            deadline = start_time + min(timeout_seconds, _get_max_retry_seconds(error_kind, client_state.has_succeeded))
            if time.monotonic() + backoff_seconds > deadline or exiting.wait(backoff_seconds * random.uniform(0.5, 1)):
                raise _convert_error(error, error_kind, url) from error
            backoff_seconds = min(2 * backoff_seconds, _MAX_BACKOFF_SECONDS)
        else:
            client_state.has_succeeded = True
            return result


def _get_max_retry_seconds(error_kind: ErrorKind, has_succeeded: bool) -> float:
    """Return for how long an error of this kind is retried.

    If an earlier request `has_succeeded`, a credential error may come from a rotation that is in progress.
    """
    if error_kind is ErrorKind.TRANSIENT:
        return math.inf
    if error_kind is ErrorKind.CREDENTIALS_UNAVAILABLE:
        return math.inf if has_succeeded else _BRIEF_RETRY_SECONDS
    if error_kind is ErrorKind.CREDENTIALS_REJECTED and has_succeeded:
        return math.inf
    if error_kind is ErrorKind.ACCESS_DENIED and has_succeeded:
        return _BRIEF_RETRY_SECONDS
    return 0


def _convert_error(error: Exception, error_kind: ErrorKind, url: str) -> Exception:
    """Return the exception that the caller gets for `error`, with URL queries removed from its message."""
    if error_kind is ErrorKind.NOT_FOUND:
        return FileNotFoundError(str(error) if isinstance(error, FileNotFoundError) else url)
    if error_kind is ErrorKind.PRECONDITION_FAILED:
        return FileExistsError(url)
    # Libraries wrap the service's error in one that omits its code. The innermost network error omits the host.
    is_wrapper = error_kind is not ErrorKind.TRANSIENT or isinstance(error, FileNotFoundError)
    cause = (error.__cause__ or error) if is_wrapper else error
    detail = _URL_QUERY.sub(r"\1", str(cause)) or type(cause).__name__
    if error_kind is ErrorKind.TRANSIENT:
        return StoreUnavailable(f"{url} did not answer ({detail}): check the endpoint and the network, and try again")
    if error_kind is ErrorKind.PERMANENT:
        return RequestFailed(f"the request for {url} failed, and a retry cannot succeed: {detail}")
    return AccessDenied(f"{url} denied access ({detail}): check your credentials{DOCTOR_HINT}")
