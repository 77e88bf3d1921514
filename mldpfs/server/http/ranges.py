"""Range requests and conditional requests for binary content (RFC 9110)."""

import re
from collections.abc import AsyncIterator, Callable, Iterator

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from mldpfs.arrow.arrays import Bytes
from mldpfs.server.http.errors import make_error_response
from mldpfs.server.http.responses import BINARY_MEDIA_TYPE

_RANGE_PATTERN = re.compile(r"bytes=([0-9]{0,19})-([0-9]{0,19})")
_CHUNK_BYTES = 1 << 20  # limits what the server buffers for a slow client


def make_range_response(
    request: Request,
    size_bytes: int,
    etag: str,
    headers: dict[str, str],
    read_range: Callable[[int, int], Bytes | Iterator[Bytes]],
) -> Response:
    """Return a 200, 206, 304 or 416 response, according to the headers of `request`.

    `read_range(start, stop)` returns bytes that are already in memory, or an iterator that may block.
    """
    quoted_etag = f'"{etag}"'
    headers = {"Content-Type": BINARY_MEDIA_TYPE, **headers, "ETag": quoted_etag, "Accept-Ranges": "bytes"}
    if quoted_etag in request.headers.get("If-None-Match", ""):
        return Response(None, 304, headers)
    start, stop, status = 0, size_bytes, 200
    byte_range = _parse_range(request.headers.get("Range", ""), size_bytes)
    if byte_range and request.headers.get("If-Range", quoted_etag) == quoted_etag:
        start, stop = byte_range
        if start >= stop:
            message = f"the range {request.headers['Range']} is outside the content, which has {size_bytes:,} bytes"
            return make_error_response(416, "InvalidArgument", message, {"Content-Range": f"bytes */{size_bytes}"})
        status = 206
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size_bytes}"
    headers["Content-Length"] = str(stop - start)
    if request.method == "HEAD":
        return Response(None, status, headers)
    body = read_range(start, stop)
    if isinstance(body, Iterator):
        return StreamingResponse((chunk.data for chunk in body), status, headers)
    if len(body) <= _CHUNK_BYTES:
        return Response(body.data, status, headers)
    return StreamingResponse(_iter_chunks(body), status, headers)


def _parse_range(header: str, size_bytes: int) -> tuple[int, int] | None:
    """Return a Range header as (start, stop). Return None if it is malformed or has several ranges."""
    match = _RANGE_PATTERN.fullmatch(header)
    if match is None:
        return None
    first, last = match.groups()
    if not first:
        return (max(size_bytes - int(last), 0), size_bytes) if last else None
    if not last:
        return int(first), size_bytes
    if int(first) > int(last):
        return None
    return int(first), min(int(last) + 1, size_bytes)


async def _iter_chunks(data: Bytes) -> AsyncIterator[memoryview]:
    for offset in range(0, len(data), _CHUNK_BYTES):
        yield data.data[offset : offset + _CHUNK_BYTES]
