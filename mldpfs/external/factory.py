"""Selects the client class for the remote external files of a bucket or host."""

from typing import Any

from mldpfs.external.bucket_files import AzureFiles, GcsFiles
from mldpfs.external.fsspec_files import RemoteFiles
from mldpfs.external.s3_files import S3Files
from mldpfs.store.cloud import azure, gcs


def open_remote_files(root_url: str, storage_options: dict[str, Any]) -> RemoteFiles:
    """Return a client for the files under `root_url`, which is a protocol and a bucket or host."""
    protocol = root_url.partition("://")[0]
    if protocol == "s3":
        return S3Files(root_url, storage_options)
    if protocol in gcs.PROTOCOLS:
        return GcsFiles(root_url, storage_options)
    if protocol in azure.PROTOCOLS:
        return AzureFiles(root_url, storage_options)
    return RemoteFiles(root_url, storage_options)
