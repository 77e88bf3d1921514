"""A store on Azure Blob Storage. adlfs resolves the options and credentials; its Azure SDK client sends the requests.

adlfs's own file operations are not used, because they cannot turn off the SDK's retries.
"""

import asyncio
import os
import re
import threading
import weakref
from contextlib import suppress
from typing import Any

from mldpfs.errors import InvalidArgument, MissingDependency, MldpfsError
from mldpfs.store.cloud.bucket import (
    CONNECT_TIMEOUT_SECONDS,
    READ_TIMEOUT_SECONDS,
    BucketStore,
    ListingPage,
    ObjectInfo,
    merge_fsspec_config,
)
from mldpfs.store.retry import ErrorKind, classify_error, classify_status

PROTOCOLS = ("abfs", "az", "abfss")
_ACCOUNT_URL = re.compile(r"\w+://(?:(?P<container>[^/@]+)@)?(?P<account>[^/@.]+)\.(?:dfs|blob)\.core\.[^/]+")
_REQUEST_OPTIONS = {
    "retry_total": 0,
    "connection_timeout": CONNECT_TIMEOUT_SECONDS,
    "read_timeout": READ_TIMEOUT_SECONDS,
}


def resolve_endpoint(url: str, options: dict[str, Any]) -> str:
    """Return the account's blob endpoint, by adlfs's order of precedence and without credentials."""
    options = merge_fsspec_config(PROTOCOLS, _add_account_name(url, options))
    account, suffix = options.get("account_name") or os.environ.get("AZURE_STORAGE_ACCOUNT_NAME"), None
    if connection_string := options.get("connection_string") or os.environ.get("AZURE_STORAGE_CONNECTION_STRING"):
        pairs = (pair.partition("=") for pair in connection_string.split(";"))
        fields = {name.strip().lower(): value for name, _, value in pairs}
        if "blobendpoint" in fields:
            return str(fields["blobendpoint"].partition("?")[0].rstrip("/"))
        account, suffix = fields.get("accountname"), fields.get("endpointsuffix")
    elif options.get("account_host"):
        return f"https://{options['account_host']}"
    return f"https://{account}.blob.{suffix or 'core.windows.net'}" if account else ""


def _add_account_name(url: str, options: dict[str, Any]) -> dict[str, Any]:
    """Return `options` with the account that `url` names, unless they already name one."""
    match = _ACCOUNT_URL.match(url)
    return {"account_name": match["account"], **options} if match else options


class AzureStore(BucketStore):
    """A store at an `az://`, `abfs://` or `abfss://` URL."""

    _VARIABLE_PREFIXES = ("AZURE_",)

    def _resolve_endpoint(self) -> str:
        return resolve_endpoint(self.url, self._options)

    def _get_root(self) -> str:
        if match := _ACCOUNT_URL.match(self.url):
            return (match["container"] or "") + self.url[match.end() :]
        return super()._get_root()

    def _connect(self) -> tuple[Any, str]:
        try:
            from adlfs import AzureBlobFileSystem
        except ImportError as error:
            raise MissingDependency(f"{self.url} needs adlfs ({error}): pip install 'mldpfs[azure]'") from error
        try:
            fs = AzureBlobFileSystem(**{**_add_account_name(self.url, self._options), "skip_instance_cache": True})
        except (ValueError, TypeError) as error:
            raise InvalidArgument(f"{self.url} cannot be opened: {error}") from error
        _replace_finalizers(fs)
        return fs, self._get_root()

    def _classify_error(self, error: Exception) -> ErrorKind:
        if isinstance(error, MldpfsError):  # the import below may be what failed
            return classify_error(error)
        from azure.core import exceptions

        if isinstance(error, exceptions.ServiceRequestError | exceptions.ServiceResponseError):
            return ErrorKind.TRANSIENT
        if not isinstance(error, exceptions.HttpResponseError):
            return classify_error(error)
        status, code = error.status_code or 0, getattr(error, "error_code", None)
        if code == "BlobAlreadyExists":
            return ErrorKind.PRECONDITION_FAILED
        if code == "AuthenticationFailed":
            return ErrorKind.CREDENTIALS_REJECTED
        if status == 404 and not code:  # from a gateway: the service always sends a code
            return ErrorKind.TRANSIENT
        if status >= 300:
            return classify_status(status)
        if isinstance(error, exceptions.ClientAuthenticationError):
            return ErrorKind.CREDENTIALS_UNAVAILABLE
        return ErrorKind.TRANSIENT  # a body that is truncated or cannot be decoded

    async def _download(self, fs: Any, bucket: str, key: str, start: int, stop: int, version: ObjectInfo) -> bytes:
        from azure.core import MatchConditions
        from azure.core.exceptions import HttpResponseError

        condition = {"etag": version["etag"], "match_condition": MatchConditions.IfNotModified} if version else {}
        blob = fs.service_client.get_blob_client(bucket, key)
        try:
            download = await blob.download_blob(start, stop - start, decompress=False, **condition, **_REQUEST_OPTIONS)
        except HttpResponseError as error:
            if error.status_code == 416:
                return b""
            raise
        return bytes(await download.readall())

    async def _upload(self, fs: Any, bucket: str, key: str, data: bytes, create_only: bool) -> None:
        blob = fs.service_client.get_blob_client(bucket, key)
        await blob.upload_blob(data, overwrite=not create_only, **_REQUEST_OPTIONS)

    async def _delete_object(self, fs: Any, bucket: str, key: str) -> None:
        await fs.service_client.get_blob_client(bucket, key).delete_blob(**_REQUEST_OPTIONS)

    async def _fetch_info(self, fs: Any, bucket: str, key: str) -> ObjectInfo:
        return _convert_blob(
            await fs.service_client.get_blob_client(bucket, key).get_blob_properties(**_REQUEST_OPTIONS)
        )

    async def _fetch_page(self, fs: Any, bucket: str, prefix: str, recursive: bool, token: str | None) -> ListingPage:
        from azure.core.exceptions import DeserializationError

        container = fs.service_client.get_container_client(bucket)
        list_blobs = container.list_blobs if recursive else container.walk_blobs
        pages = list_blobs(name_starts_with=prefix, include=["metadata"], **_REQUEST_OPTIONS).by_page(token)
        with suppress(AttributeError, TypeError, DeserializationError):  # an empty body, or another document
            blobs = [blob async for blob in await anext(pages)]
            if pages.container:
                return ListingPage(list(map(_convert_blob, blobs)), pages.continuation_token)
        raise ConnectionError("the response to List Blobs is not an EnumerationResults document")


def _convert_blob(blob: Any) -> ObjectInfo:
    """Convert a BlobPrefix or BlobProperties. A hierarchical namespace marks its directories in their metadata."""
    metadata = {name.lower(): value for name, value in (blob.get("metadata") or {}).items()}
    if not blob.get("etag") or "true" in (metadata.get("hdi_isfolder"), metadata.get("is_directory")):
        return {"name": blob.name.rstrip("/") + "/", "size": 0, "type": "directory"}
    etag = blob.etag.strip('"')  # quoted in a header, and not in a listing
    return {"name": blob.name, "size": blob.size, "type": "file", "etag": f'"{etag}"'}


def _replace_finalizers(fs: Any) -> None:
    """Replace adlfs's finalizers, which block a forked child at exit and keep `fs` from being freed."""
    for reference in weakref.getweakrefs(fs):
        if isinstance(reference.__callback__, weakref.finalize):
            reference.__callback__.detach()
    owns_credential = fs.sync_credential is not None
    clients = [fs.service_client, fs.credential] if owns_credential else [fs.service_client]
    weakref.finalize(fs, _close_clients, os.getpid(), fs.loop, clients)


def _close_clients(owner_pid: int, loop: asyncio.AbstractEventLoop, clients: list[Any]) -> None:
    """Close the SDK clients on their event loop, unless this is a forked child, which does not own them."""
    if os.getpid() != owner_pid:
        return
    for client in clients:
        closing = asyncio.run_coroutine_threadsafe(client.close(), loop)
        if threading.current_thread() is threading.main_thread():  # at exit, the loop's thread is about to be killed
            with suppress(Exception):
                closing.result(timeout=1)
