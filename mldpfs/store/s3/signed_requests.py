"""Single S3 requests, signed by botocore and sent by urllib3.

Arrow's client would take two requests for a read. s3fs takes a third of a second to start, and twice the CPU time.
"""

import base64
import hashlib
import ssl
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any
from urllib.parse import quote, urlencode
from xml.etree.ElementTree import ParseError, fromstring

import urllib3
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest

from mldpfs.runtime.fork import native_call_guard
from mldpfs.runtime.pools import POOL_SIZES
from mldpfs.store.retry import HttpStatusError
from mldpfs.store.s3.config import CONNECT_TIMEOUT_SECONDS, READ_TIMEOUT_SECONDS, BucketAddress, S3Config
from mldpfs.store.s3.errors import CODES_BY_HEAD_STATUS

_CHUNK_BYTES = 128 << 10
_RAW_RESPONSE_OPTIONS: dict[str, Any] = {"decode_content": False, "preload_content": False, "redirect": False}
_QUERY_NAMES = {
    "Prefix": "prefix",
    "Delimiter": "delimiter",
    "MaxKeys": "max-keys",
    "ContinuationToken": "continuation-token",
    "KeyMarker": "key-marker",
    "VersionIdMarker": "version-id-marker",
}


class SignedRequests:
    """A client for one bucket. A response with an unexpected status raises HttpStatusError."""

    def __init__(self, config: S3Config, bucket: str, address: BucketAddress) -> None:
        self.address = address
        self.credentials = config.load_credentials()
        self._config = config
        self._bucket = bucket
        self._requires_md5 = False
        uses_tls = address.url.startswith("https:")
        self._pool = urllib3.PoolManager(
            maxsize=2 * POOL_SIZES["requests"],
            retries=False,
            timeout=urllib3.Timeout(connect=CONNECT_TIMEOUT_SECONDS, read=READ_TIMEOUT_SECONDS),
            # One context, or each connection would parse the certificates again.
            ssl_context=ssl.create_default_context(cafile=config.ca_bundle) if uses_tls else None,
        )

    def read_into(self, key: str, start: int, buffer: memoryview) -> int:
        """Fill `buffer` from offset `start`. Return the byte count, which is smaller only at the object's end."""
        response = self._send(
            "GET", f"/{quote(key)}", (206, 416), {"Range": f"bytes={start}-{start + len(buffer) - 1}"}
        )
        received_bytes = 0
        if response.status == 206:
            with _translate_network_errors(), closing(response):
                while chunk_bytes := response.readinto(buffer[received_bytes : received_bytes + _CHUNK_BYTES]):
                    received_bytes += chunk_bytes
        return received_bytes

    def get_size(self, key: str) -> int:
        """Return the size of an object in bytes."""
        return int(self._send("HEAD", f"/{quote(key)}", (200,)).headers["Content-Length"])

    def fetch_listing(self, parameters: dict[str, Any], list_versions: bool) -> bytes:
        """Return the body of one listing page. `parameters` has botocore's names."""
        query = {"versions": ""} if list_versions else {"list-type": "2"}
        query["encoding-type"] = "url"  # XML cannot hold every character of a key
        query |= {_QUERY_NAMES[name]: value for name, value in parameters.items()}
        path = "/" if self.address.is_virtual_hosted else ""
        return self._send("GET", f"{path}?{urlencode(query, quote_via=quote)}", (200,)).data

    def put(self, key: str, data: bytes, exclusive: bool = False) -> None:
        """Upload with a checksum, which buckets with Object Lock require.

        CRC32 takes less CPU time than MD5, but some S3-compatible servers reject its header.
        """
        target, condition = f"/{quote(key)}", {"If-None-Match": "*"} if exclusive else {}
        if not self._requires_md5:
            checksum = base64.b64encode(zlib.crc32(data).to_bytes(4, "big")).decode()
            headers = {"x-amz-sdk-checksum-algorithm": "CRC32", "x-amz-checksum-crc32": checksum}
            try:
                self._send("PUT", target, (200,), condition | headers, data)
                return
            except HttpStatusError as error:
                if error.status not in (400, 501):
                    raise
        self._send("PUT", target, (200,), condition | {"Content-MD5": compute_content_md5(data)}, data)
        self._requires_md5 = True

    def delete(self, key: str) -> None:
        self._send("DELETE", f"/{quote(key)}", (200, 204))

    def _send(
        self,
        method: str,
        target: str,
        expected_statuses: tuple[int, ...],
        headers: dict[str, str] | None = None,
        data: bytes = b"",
    ) -> urllib3.BaseHTTPResponse:
        """Send a request, following one redirect to the bucket's region. `target` is the URL after the bucket."""
        address = self.address
        response = self._send_once(address, method, target, headers, data)
        region = response.headers.get("x-amz-bucket-region", address.region)
        if response.status in (301, 307, 400) and region != address.region:
            self.address = self._config.resolve_bucket_address(self._bucket, region) or address
            response = self._send_once(self.address, method, target, headers, data)
        if response.status in expected_statuses:
            return response
        if method == "HEAD":
            raise HttpStatusError(response.status, CODES_BY_HEAD_STATUS.get(response.status, ""))
        code = message = ""
        if response.status not in (206, 412):
            with suppress(ParseError):  # a gateway's error page
                document = fromstring(response.data)
                code, message = document.findtext("{*}Code", ""), document.findtext("{*}Message", "")
        raise HttpStatusError(response.status, code, message)

    def _send_once(
        self, address: BucketAddress, method: str, target: str, headers: dict[str, str] | None, data: bytes
    ) -> urllib3.BaseHTTPResponse:
        """Sign and send one request. The body of a 206 response is left unread, so that the caller can stream it."""
        request = AWSRequest(method, address.url + target, headers, data)
        if self.credentials:
            S3SigV4Auth(self.credentials.get_frozen_credentials(), "s3", address.region).add_auth(request)
        # The timeout applies to each send call, so a large body on a slow link must be sent in chunks.
        body = [memoryview(data)[offset : offset + _CHUNK_BYTES] for offset in range(0, len(data), _CHUNK_BYTES)]
        if method == "PUT":
            request.headers["Content-Length"] = str(len(data))
        with _translate_network_errors():
            response = self._pool.urlopen(
                method, request.url, body=body or None, headers=dict(request.headers), **_RAW_RESPONSE_OPTIONS
            )
            if response.status == 412:  # MinIO may close the connection after rejecting a body
                response.close()
                response.release_conn()
            elif response.status != 206:
                response.read(cache_content=True)
        return response


def compute_content_md5(data: bytes) -> str:
    """Return the value of the Content-MD5 header for `data`."""
    return base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()


@contextmanager
def _translate_network_errors() -> Iterator[None]:
    """Delay forks while a request is in OpenSSL, and convert urllib3's errors to ConnectionError."""
    try:
        with native_call_guard:
            yield
    except urllib3.exceptions.HTTPError as error:
        cause = next((argument for argument in error.args if isinstance(argument, ssl.SSLCertVerificationError)), error)
        raise ConnectionError(error) from cause
