"""gcsfs's HTTP filesystem without its retries.

The class that gcsfs registers with fsspec also opens gRPC channels, which hang or crash in a forked process.
"""

import json
from contextlib import suppress
from typing import Any

import aiohttp
from gcsfs.core import GCSFileSystem

from mldpfs.store.cloud.bucket import CONNECT_TIMEOUT_SECONDS, READ_TIMEOUT_SECONDS
from mldpfs.store.retry import HttpStatusError

_TIMEOUT = aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT_SECONDS, sock_read=READ_TIMEOUT_SECONDS)


class SingleAttemptFileSystem(GCSFileSystem):  # type: ignore[misc]
    """Uses gcsfs for credentials and sessions, and sends each request once."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**{"requests_timeout": _TIMEOUT, **options})

    async def _request(
        self, method: str, path: str, *path_arguments: str, headers: Any = None, data: Any = None, **parameters: Any
    ) -> tuple[int, Any, Any, bytes]:
        """Send one request. Raise HttpStatusError, as gcsfs's own exceptions do not all carry the status."""
        session = await self._set_session()
        async with session.request(
            method,
            self._format_path(path, path_arguments),
            params=self._get_params(parameters),
            headers=self._get_headers(headers),
            data=data,
            timeout=self.requests_timeout,
            auto_decompress=parameters.get("alt") != "media",
        ) as response:
            body = await response.read()
        if response.status >= 300:
            raise HttpStatusError(response.status, message=_extract_message(body))
        return response.status, response.headers, response.request_info, body


def _extract_message(body: bytes) -> str:
    """Return the message of a JSON error response, or else the start of the body."""
    with suppress(ValueError, KeyError, TypeError):
        return str(json.loads(body)["error"]["message"])
    return body[:200].decode(errors="replace")
