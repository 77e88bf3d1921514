"""Chooses between the two fast S3 clients for each read.

Arrow's C++ client carries concurrent bulk reads, because it downloads without the GIL. A Python client must acquire
the GIL for each TLS record, so a busy training loop can slow it more than tenfold. SignedRequests carries all other
requests: Arrow sends a HEAD before each GET, has no create-only write, and does not report the HTTP status.
"""

import time
from typing import Any

import pyarrow as pa
import pyarrow.fs

from mldpfs.arrow.arrays import Bytes, as_bytes
from mldpfs.runtime.buffers import allocate_download_buffer
from mldpfs.runtime.fork import native_call_guard
from mldpfs.runtime.pools import POOL_SIZES, map_all
from mldpfs.store.s3.config import CONNECT_TIMEOUT_SECONDS, READ_TIMEOUT_SECONDS, BucketAddress, S3Config
from mldpfs.store.s3.signed_requests import SignedRequests

_MIN_BULK_READ_BYTES = 1 << 20
_MAX_SIGNED_DOWNLOADS = 2  # with more in progress, avoiding the GIL outweighs Arrow's extra HEAD request
_MAX_SPLIT_DOWNLOADS = 8  # with more in progress, `split_large_reads` has no effect
_REQUESTS_PER_SPLIT_READ = 4
_ARROW_BACKOFF_SECONDS = 10  # after an error, so that each retry does not wait for two clients to time out


class FastClient:
    """The fast clients for one bucket in one process. It is thread-safe."""

    def __init__(self, config: S3Config, bucket: str, address: BucketAddress) -> None:
        self.failure_count = 0
        self.signed = SignedRequests(config, bucket, address)
        self._config = config
        self._bucket = bucket
        self._arrow_client_key: object = None
        self._arrow_client: Any = None
        self._arrow_resume_time = 0.0
        self._active_downloads: list[str] = []

    def read(self, key: str, start: int, stop: int, split_read: bool) -> Bytes:
        """Return a byte range, truncated at the object's end. `split_read` allows several parallel requests."""
        if stop - start < _MIN_BULK_READ_BYTES:
            return self._read_signed(key, start, stop)
        self._active_downloads.append(key)
        try:
            if split_read and len(self._active_downloads) <= _MAX_SPLIT_DOWNLOADS:
                return self._read_signed(key, start, stop, _REQUESTS_PER_SPLIT_READ)
            if len(self._active_downloads) > _MAX_SIGNED_DOWNLOADS and time.monotonic() >= self._arrow_resume_time:
                try:
                    return self._read_with_arrow(key, start, stop)
                except (OSError, pa.ArrowException):  # these have no HTTP status, so the signed request reports it
                    self._arrow_resume_time = time.monotonic() + _ARROW_BACKOFF_SECONDS
            return self._read_signed(key, start, stop)
        finally:
            self._active_downloads.pop()

    def _read_with_arrow(self, key: str, start: int, stop: int) -> Bytes:
        """Read a byte range with Arrow's client, which sends a HEAD and a GET."""
        client = self._get_arrow_client()
        with native_call_guard, client.open_input_file(f"{self._bucket}/{key}") as file:
            file.seek(start)
            buffer = allocate_download_buffer(stop - start)
            return as_bytes(buffer[: file.readinto(buffer)])

    def _read_signed(self, key: str, start: int, stop: int, request_count: int = 1) -> Bytes:
        """Read a byte range with up to `request_count` parallel requests, directly into one buffer."""
        buffer = allocate_download_buffer(stop - start)
        range_bytes = max(_MIN_BULK_READ_BYTES, -(-len(buffer) // request_count))

        def read_range(offset: int) -> int:
            return self.signed.read_into(key, start + offset, buffer[offset : offset + range_bytes])

        return as_bytes(buffer[: sum(map_all("parts", read_range, range(0, len(buffer), range_bytes)))])

    def _get_arrow_client(self) -> Any:
        """Return an Arrow filesystem with the current credentials, which botocore renews before they expire."""
        credentials, address = self.signed.credentials, self.signed.address
        keys = credentials and credentials.get_frozen_credentials()
        if (keys, address) != self._arrow_client_key:
            signing = (
                {"access_key": keys.access_key, "secret_key": keys.secret_key, "session_token": keys.token}
                if keys
                else {"anonymous": True}
            )
            pa.set_io_thread_count(max(pa.io_thread_count(), POOL_SIZES["requests"]))  # sizes Arrow's connection pool
            with native_call_guard:
                self._arrow_client = pyarrow.fs.S3FileSystem(
                    **signing,
                    endpoint_override=address.service_url,
                    force_virtual_addressing=address.is_virtual_hosted,
                    region=address.region,
                    tls_ca_file_path=self._config.ca_bundle,
                    connect_timeout=CONNECT_TIMEOUT_SECONDS,
                    request_timeout=READ_TIMEOUT_SECONDS,
                    retry_strategy=pyarrow.fs.AwsStandardS3RetryStrategy(max_attempts=1),
                )
            self._arrow_client_key = (keys, address)
        return self._arrow_client
