"""Selects the store class for a URL or a path."""

import os
from typing import Any

import platformdirs

from mldpfs.runtime.environment import read_variable
from mldpfs.spec.refs import reject_url_password
from mldpfs.store.base import Store
from mldpfs.store.cloud import azure, gcs
from mldpfs.store.fsspec_store import FsspecStore
from mldpfs.store.http.headers import ClientIdentity
from mldpfs.store.local import LocalStore


def open_store(
    url: str | None = None, storage_options: dict[str, Any] | None = None, identity: ClientIdentity | None = None
) -> Store:
    """Return the store at `url`: by default, MLDPFS_STORE or a directory in the user's data directory.

    This does no I/O on the store: the first write creates a local directory. Only a server's URL uses `identity`.
    """
    url = url or read_variable("MLDPFS_STORE") or str(platformdirs.user_data_path("mldpfs") / "store")
    reject_url_password(url, is_store=True)
    protocol, separator, path = url.partition("://")
    if not separator or protocol in ("file", "local"):
        return LocalStore(os.path.abspath(os.path.expanduser(path or url)))
    url = f"{protocol}://{path.rstrip('/')}"
    if protocol in ("s3", "s3a"):
        from mldpfs.store.s3.store import S3Store  # slow to import

        return S3Store(url, storage_options or {})
    if protocol in gcs.PROTOCOLS:
        return gcs.GcsStore(url, storage_options or {})
    if protocol in azure.PROTOCOLS:
        return azure.AzureStore(url, storage_options or {})
    if protocol in ("http", "https"):
        from mldpfs.store.http.store import HttpStore

        return HttpStore(url, identity or ClientIdentity())
    return FsspecStore(url, storage_options or {})
