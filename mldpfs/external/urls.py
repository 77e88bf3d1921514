"""The URLs of external files. A local file's URL is its absolute path."""

import os
import re
from typing import Any

# Protocols whose URLs name a bucket, and whose server comes from the options.
_BUCKET_SERVICES = {"s3": "s3", "gs": "gcs", "gcs": "gcs", "az": "azure", "abfs": "azure", "abfss": "azure"}
_S3_ACCESS_POINT = re.compile(r"s3://arn:.*?accesspoint[/:][^/]+")  # stands for a bucket, and contains slashes


def is_local(url: str) -> bool:
    """Return whether a normalized URL is a local path."""
    return url.startswith("/")


def strip_url_query(url: str) -> str:
    """Return `url` without an HTTP query, which may hold a signature, for use in messages and records."""
    return url.partition("?")[0] if url.startswith("http") else url


def normalize_url(location: str) -> str:
    """Return `location` as an absolute path or a URL, without a trailing slash."""
    protocol, separator, path = location.partition("://")
    if not separator or protocol in ("file", "local"):
        return os.path.abspath(os.path.expanduser(path or location))
    return f"{'s3' if protocol == 's3a' else protocol}://{path.rstrip('/')}"


def get_root_url(url: str) -> str:
    """Return the prefix of a remote `url` that names its bucket or host."""
    if url.startswith("s3://arn:") and (match := _S3_ACCESS_POINT.match(url)):
        return match[0]
    return "/".join(url.split("/", 3)[:3])


def select_storage_options(file_url: str, store_url: str, storage_options: dict[str, Any] | None) -> dict[str, Any]:
    """Return the fsspec options for `file_url`. A remote store's options go only to its own endpoint."""
    if "://" not in store_url or _get_origin(store_url) == _get_origin(file_url):
        return storage_options or {}
    return {}


def _get_origin(url: str) -> tuple[str, str]:
    """Return the protocol of `url` and the part of its authority that selects a server."""
    protocol, _, path = normalize_url(url).partition("://")
    authority = path.partition("/")[0]
    if protocol not in _BUCKET_SERVICES:
        return protocol, authority
    return _BUCKET_SERVICES[protocol], authority.partition("@")[2]  # abfs://container@account names a server
