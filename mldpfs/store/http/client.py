"""HTTP requests to `mldpfs serve`, for HttpStore and the shared cache. A process's threads share its connections."""

import json
import secrets
import ssl
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from http import HTTPStatus

import urllib3

from mldpfs.arrow.arrays import Bytes, as_bytes
from mldpfs.errors import AccessDenied, Corrupt, InvalidArgument, NotPermitted
from mldpfs.runtime.buffers import allocate_download_buffer
from mldpfs.runtime.fork import ProcessLocal
from mldpfs.runtime.pools import POOL_SIZES
from mldpfs.spec.redaction import PackRedacted
from mldpfs.store.http.signing import CHALLENGE_HEADER, sign_request, verify_proof

STORE_ROUTE = "/v1/store"

_CHUNK_BYTES = 1 << 20
_MAX_ERROR_BODY_BYTES = 1 << 16
_ERRORS_BY_STATUS: dict[int, type[Exception]] = {401: AccessDenied, 403: NotPermitted, 404: FileNotFoundError}
_ERRORS_BY_NAME: dict[str, type[Exception]] = {"Corrupt": Corrupt, "PackRedacted": PackRedacted}

_create_pool_manager = partial(urllib3.PoolManager, num_pools=256, maxsize=POOL_SIZES["requests"], retries=False)
_http_pools = ProcessLocal(_create_pool_manager)
_https_pools = ProcessLocal(
    lambda: _create_pool_manager(ssl_context=ssl.create_default_context())
)  # reads the certificates once
# Server time minus local time, for each (server URL, token) whose server has proved that it has the token.
_clock_offsets: dict[tuple[str, str], float] = {}


class FetchPending(OSError):
    """The server is healthy, and is still fetching the object from its own store (HTTP 202)."""


class ReadTimeout(TimeoutError):
    """The connection delivered no data within the timeout."""


def validate_server_url(url: str) -> str:
    """Return `url` without a trailing slash. The error omits the URL, which may contain a secret."""
    try:
        parsed = urllib3.util.parse_url(url)
    except ValueError:
        parsed = urllib3.util.Url()
    if parsed.scheme not in ("http", "https") or not parsed.host or "@" in url or parsed.query or parsed.fragment:
        raise InvalidArgument("a server's URL looks like http://host:8642, and its token goes in MLDPFS_TOKEN")
    return url.rstrip("/")


@contextmanager
def open_response(
    server_url: str, route: str, token: str, headers: Mapping[str, str], timeout: float, method: str = "GET"
) -> Iterator[urllib3.BaseHTTPResponse]:
    """Send a request, and yield the successful response with its body unread.

    `timeout` is the longest wait for data, in seconds. Every failure raises an OSError or an mldpfs error.
    """

    try:
        response = _send_authenticated(method, server_url, route, token, headers, timeout)
        try:
            if response.status not in (HTTPStatus.OK, HTTPStatus.PARTIAL_CONTENT):
                raise _make_response_error(server_url, response)
            yield response
        finally:
            if response.length_remaining == 0:
                response.drain_conn()
            else:
                response.close()
            response.release_conn()
    except urllib3.exceptions.ReadTimeoutError as error:
        raise ReadTimeout(f"it was silent for {timeout:g} s") from error
    except urllib3.exceptions.HTTPError as error:
        if isinstance(cause := next(iter(error.args), None), ssl.SSLCertVerificationError):
            remedy = "set SSL_CERT_FILE to the certificate of its authority, or fix the server's certificate"
            raise AccessDenied(f"the server's certificate is not trusted ({cause.verify_message}): {remedy}") from error
        raise ConnectionError(str(error)) from error


def _send_authenticated(
    method: str, server_url: str, route: str, token: str, headers: Mapping[str, str], timeout: float
) -> urllib3.BaseHTTPResponse:
    """Send a request, signed only if the server has proved that it has `token`. See `mldpfs.store.http.signing`."""
    send = partial(_send_request, method, server_url + route, timeout)
    if not token:
        return send(headers)
    challenge = secrets.token_hex(16)

    def build_headers() -> dict[str, str]:
        auth_headers = {CHALLENGE_HEADER: challenge}
        if (clock_offset := _clock_offsets.get((server_url, token))) is not None:
            auth_headers["Authorization"] = sign_request(
                token, server_url, route, headers, int(time.time() + clock_offset)
            )
        return {**headers, **auth_headers}

    response = send(build_headers())
    if response.status != HTTPStatus.UNAUTHORIZED:
        return response
    server_time = verify_proof(token, challenge, response.headers.get("WWW-Authenticate", ""))
    if server_time is None:
        _clock_offsets.pop((server_url, token), None)
        return response
    _clock_offsets[server_url, token] = server_time - time.time()
    response.close()
    response.release_conn()
    return send(build_headers())


def _send_request(method: str, url: str, timeout: float, headers: Mapping[str, str]) -> urllib3.BaseHTTPResponse:
    """Send one request, and repeat it once if the pooled connection was stale."""
    pool = (_https_pools if url.startswith("https:") else _http_pools).get()
    # A redirect would send the signature to another host.
    send = partial(pool.urlopen, method, url, redirect=False, preload_content=False, decode_content=False)
    try:
        return send(headers=headers, timeout=timeout)
    except urllib3.exceptions.ProtocolError:  # the server had just closed an idle connection
        return send(headers=headers, timeout=timeout)


def read_range(
    server_url: str,
    route: str,
    token: str,
    start: int,
    stop: int,
    headers: Mapping[str, str],
    timeout: float,
    on_progress: Callable[[int], None] | None = None,
) -> Bytes:
    """Return the bytes of `route` from `start` to `stop`, truncated at the end of the file.

    `on_progress` receives the size of each chunk except the last, and may raise to abort the download.
    """
    with open_response(
        server_url, route, token, {**headers, "Range": f"bytes={start}-{stop - 1}"}, timeout
    ) as response:
        content_length = response.length_remaining
        if content_length is None or content_length > stop - start or (start and response.status == HTTPStatus.OK):
            raise ConnectionError(f"the response does not match the requested byte range {start}-{stop - 1}")
        data, received_bytes = allocate_download_buffer(content_length), 0
        while received_bytes < content_length:
            if not (chunk := response.read1(_CHUNK_BYTES)):
                raise ConnectionError(f"the response ended after {received_bytes} of {content_length} bytes")
            data[received_bytes : received_bytes + len(chunk)] = chunk
            received_bytes += len(chunk)
            if on_progress and received_bytes < content_length:
                on_progress(len(chunk))
    return as_bytes(data)


def _make_response_error(server_url: str, response: urllib3.BaseHTTPResponse) -> Exception:
    """Return the exception for an unsuccessful response, using the error name in its JSON body if there is one."""
    body = response.read(_MAX_ERROR_BODY_BYTES)
    if response.status == HTTPStatus.ACCEPTED:
        return FetchPending("it is still waiting for its store")
    try:
        document = json.loads(body)
        error_name, message = document["error"], document["message"]
    except (ValueError, KeyError, TypeError):  # an error page from a proxy
        error_name, message = "", f"{server_url} responded with HTTP status {response.status}"
        if response.status == HTTPStatus.UNAUTHORIZED:
            message += ": set MLDPFS_TOKEN to the server's token"
    return _ERRORS_BY_NAME.get(str(error_name), _ERRORS_BY_STATUS.get(response.status, ConnectionError))(message)
