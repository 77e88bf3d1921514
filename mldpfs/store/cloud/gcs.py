"""A store on Google Cloud Storage, through gcsfs and the JSON API."""

import json
import os
from typing import Any

from mldpfs.errors import InvalidArgument, MissingDependency, MldpfsError
from mldpfs.store.cloud.bucket import BucketStore, ListingPage, ObjectInfo, merge_fsspec_config
from mldpfs.store.retry import ErrorKind, HttpStatusError, classify_error, list_causes

PROTOCOLS = ("gs", "gcs")
_DEFAULT_UNIVERSE = "googleapis.com"


def resolve_endpoint(options: dict[str, Any]) -> str:
    """Return the endpoint that gcsfs uses with `options`, or "" for Google's public one."""
    emulator = os.environ.get("STORAGE_EMULATOR_HOST", "")
    universe = os.environ.get("GOOGLE_CLOUD_UNIVERSE_DOMAIN") or _DEFAULT_UNIVERSE
    endpoint = merge_fsspec_config(PROTOCOLS, options).get("endpoint_url")
    if not endpoint and emulator not in ("", "default"):
        endpoint = emulator if "://" in emulator else f"http://{emulator}"
    endpoint = str(endpoint or f"https://storage.{universe}").rstrip("/")
    return "" if endpoint == f"https://storage.{_DEFAULT_UNIVERSE}" else endpoint


class GcsStore(BucketStore):
    """A store at a `gs://` or `gcs://` URL."""

    _VARIABLE_PREFIXES = ("GOOGLE_", "GCSFS_", "CLOUDSDK_", "STORAGE_EMULATOR_HOST")

    def _resolve_endpoint(self) -> str:
        return resolve_endpoint(self._options)

    def _connect(self) -> tuple[Any, str]:
        try:
            from mldpfs.store.cloud.gcs_client import SingleAttemptFileSystem
        except ImportError as error:
            raise MissingDependency(f"{self.url} needs gcsfs ({error}): pip install 'mldpfs[gcs]'") from error
        options = self._options | ({"endpoint_url": self.endpoint} if self.endpoint else {})
        try:
            return SingleAttemptFileSystem(**{**options, "skip_instance_cache": True}), self._get_root()
        except (ValueError, TypeError, FileNotFoundError) as error:
            # The message of a token that is not a file's path would print the token.
            cause = "the token or key file does not exist" if isinstance(error, FileNotFoundError) else error
            raise InvalidArgument(f"{self.url} cannot be opened: {cause}") from None

    def _classify_error(self, error: Exception) -> ErrorKind:
        if isinstance(error, MldpfsError):  # the imports below may be what failed
            return classify_error(error)
        from gcsfs.retry import HttpError
        from google.auth.exceptions import GoogleAuthError, TransportError

        for cause in list_causes(error):
            if isinstance(cause, TransportError):
                return ErrorKind.TRANSIENT
            if isinstance(cause, GoogleAuthError):
                return ErrorKind.CREDENTIALS_UNAVAILABLE if cause.retryable else ErrorKind.CREDENTIALS_REJECTED
        if isinstance(error, HttpError):  # raised only by the credential refresh
            return ErrorKind.CREDENTIALS_UNAVAILABLE
        return classify_error(error)

    async def _download(self, fs: Any, bucket: str, key: str, start: int, stop: int, version: ObjectInfo) -> bytes:
        # With gzip accepted, GCS sends a range of the stored bytes; otherwise it decompresses and ignores the range.
        headers = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "gzip"}
        url, generation = f"{fs._location}/download/storage/v1/b/{{}}/o/{{}}", version.get("generation")
        try:
            status, _, _, body = await fs._request(
                "GET", url, bucket, key, headers=headers, alt="media", ifGenerationMatch=generation
            )
        except HttpStatusError as error:
            if error.status == 416:
                return b""
            raise
        return bytes(body if status == 206 else body[start:stop])

    async def _upload(self, fs: Any, bucket: str, key: str, data: bytes, create_only: bool) -> None:
        from gcsfs.core import simple_upload

        mode = "create" if create_only else "overwrite"
        try:
            await simple_upload(fs, bucket, key, data, consistency=fs.consistency, mode=mode)
        except json.JSONDecodeError as error:
            raise ConnectionError("the response to an upload is not JSON") from error

    async def _delete_object(self, fs: Any, bucket: str, key: str) -> None:
        await fs._request("DELETE", "b/{}/o/{}", bucket, key)

    async def _fetch_info(self, fs: Any, bucket: str, key: str) -> ObjectInfo:
        _, _, _, body = await fs._request("GET", "b/{}/o/{}", bucket, key)
        return _convert_resource(fs, _parse_resource(body, "storage#object", ("size",)))

    async def _fetch_page(self, fs: Any, bucket: str, prefix: str, recursive: bool, token: str | None) -> ListingPage:
        delimiter = None if recursive else "/"
        _, _, _, body = await fs._request("GET", "b/{}/o", bucket, prefix=prefix, delimiter=delimiter, pageToken=token)
        page = _parse_resource(body, "storage#objects", ("items", "prefixes"))
        objects = [_convert_resource(fs, resource) for resource in page.get("items", [])]
        objects += [{"name": name, "size": 0, "type": "directory"} for name in page.get("prefixes", [])]
        return ListingPage(objects, page.get("nextPageToken"))


def _parse_resource(body: bytes, kind: str, typical_fields: tuple[str, ...]) -> dict[str, Any]:
    """Parse a JSON resource that has this `kind`, or one of `typical_fields` (some emulators omit `kind`)."""
    try:
        resource = json.loads(body)
    except ValueError:
        resource = None
    if isinstance(resource, dict) and (resource.get("kind") == kind or resource.keys() & set(typical_fields)):
        return resource
    raise ConnectionError(f"expected a {kind} resource, got {body[:100]!r}")


def _convert_resource(fs: Any, resource: dict[str, Any]) -> ObjectInfo:
    """Convert a JSON object resource to fsspec's `info` form, named by its key."""
    return {**fs._process_object("", resource), "name": resource["name"]}
