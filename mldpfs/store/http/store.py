"""The URL of `mldpfs serve` as a read-only store, for machines that have no credentials for the bucket."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NoReturn, TypeVar
from urllib.parse import quote

from mldpfs.arrow.arrays import Bytes, BytesLike
from mldpfs.errors import AccessDenied, NotFound, NotPermitted
from mldpfs.spec.redaction import PackRedacted
from mldpfs.store.base import DirectoryEntry
from mldpfs.store.fsspec_store import FsspecStore, Listing
from mldpfs.store.http.client import STORE_ROUTE, open_response, read_range, validate_server_url
from mldpfs.store.http.headers import REF_HEADER, ClientIdentity, read_token

R = TypeVar("R")

_MAX_READ_TIMEOUT_SECONDS = 45  # above the server's default request timeout, so that its error arrives first


class HttpStore(FsspecStore):
    """Reads logs and objects through the routes of an mldpfs server, and rejects every write."""

    def __init__(self, url: str, identity: ClientIdentity) -> None:
        super().__init__(validate_server_url(url), {})
        self.creates_atomically = True  # so that a writer gets the read-only error, not advice to use single_writer
        self._client_identity = identity

    def put(self, path: str, data: BytesLike) -> NoReturn:
        self._reject_write()

    def put_if_absent(self, path: str, data: bytes) -> NoReturn:
        self._reject_write()

    def delete(self, path: str) -> NoReturn:
        self._reject_write()

    def fetch_cards(self) -> Sequence[dict[str, Any]]:
        """Return the server's catalogue. It takes one request, is allowed under any terms, and is not audited."""
        cards: Sequence[dict[str, Any]] = self._retry(lambda: self._fetch_entries("/v1/datasets", dict))
        return [card | {"ref": f"{self.url}/{card['ref']}"} for card in cards]

    def _reject_write(self) -> NoReturn:
        raise AccessDenied(f"{self.url} is a server, which is read-only: write to the store that it serves")

    def _read(self, path: str, start: int, stop: int) -> Bytes:
        return self._request_file(
            path,
            lambda route, headers: read_range(
                self.url, route, self._token, start, stop, headers, self._timeout_seconds
            ),
        )

    def _get_size(self, path: str) -> int:
        def send_head(route: str, headers: dict[str, str]) -> int:
            with open_response(self.url, route, self._token, headers, self._timeout_seconds, "HEAD") as response:
                return int(response.headers["Content-Length"])

        return self._request_file(path, send_head)

    def _list(self, path: str) -> Listing:
        return [*self._fetch_entries(f"{STORE_ROUTE}?directory={quote(path)}", DirectoryEntry.from_dict)]

    def _fetch_entries(self, route: str, parse_entry: Callable[..., R]) -> Sequence[R]:
        """Fetch the JSON array at `route`, and convert each item with `parse_entry`."""
        try:
            with open_response(
                self.url, route, self._token, self._client_identity.build_headers(), self._timeout_seconds
            ) as response:
                return [parse_entry(entry) for entry in response.json()]
        except (FileNotFoundError, ValueError, TypeError, KeyError):
            raise NotFound(f"{self.url} is not an mldpfs server: give the URL that `mldpfs serve` prints") from None

    @property
    def _token(self) -> str:
        return read_token(self._client_identity.token)

    @property
    def _timeout_seconds(self) -> float:
        return min(max(self._retry_timeout_seconds, 2), _MAX_READ_TIMEOUT_SECONDS)

    def _request_file(self, path: str, request: Callable[[str, dict[str, str]], R]) -> R:
        """Return `request(route, headers)` for the file at `path`.

        The reference header limits the server's search to one version. If the file is not part of that version, the
        request is repeated without the header, because one reader may go on to read other versions and names.
        """
        route, headers = f"{STORE_ROUTE}/{quote(path)}", self._client_identity.build_headers()
        try:
            return request(route, headers)
        except PackRedacted:
            raise
        except (FileNotFoundError, NotPermitted):
            if headers.pop(REF_HEADER, None) is None:
                raise
            with suppress(FileNotFoundError):
                return request(route, headers)
            raise
