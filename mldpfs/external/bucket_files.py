"""External files on GCS and Azure: import sources and link targets. Each read is conditional on the listed version."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from mldpfs.arrow.arrays import BytesLike
from mldpfs.external.file_info import ExternalFile, make_source_changed_error
from mldpfs.external.fsspec_files import RemoteFiles
from mldpfs.store.cloud.azure import AzureStore
from mldpfs.store.cloud.bucket import BucketStore
from mldpfs.store.cloud.gcs import GcsStore


class BucketFiles(BucketStore, RemoteFiles):
    """Lists and reads the objects of one GCS bucket or Azure container."""

    def stat_file(self, url: str, pin_versions: bool = False) -> ExternalFile | None:
        path = self._get_key(url)
        if self._split_path(path)[1]:
            with suppress(FileNotFoundError):
                info = self._retry(lambda: self._run_metadata_request(self._fetch_info, path), path)
                if info["type"] != "directory":
                    return self._convert_info(url, info)
        return None

    def walk(self, url: str, pin_versions: bool, name_prefix: str) -> Iterator[list[ExternalFile]]:
        directory = self._get_key(f"{url}/")
        key_prefix = self._split_path(directory)[1]
        for page in self._list_pages(directory + name_prefix, recursive=True):
            yield [self._convert_info(f"{url}/{info['name'].removeprefix(key_prefix)}", info) for info in page.objects]

    def read_version(self, file: ExternalFile, start: int, stop: int) -> BytesLike:
        path, version = self._get_key(file.url), _parse_version(file.version)
        try:
            data = self._retry(lambda: self._run_request(self._download, path, start, stop, version), path)
        except FileNotFoundError:
            raise make_source_changed_error(file.url, "has gone") from None
        except FileExistsError:
            raise make_source_changed_error(file.url) from None
        if len(data) != stop - start:
            raise make_source_changed_error(file.url)
        return data


class GcsFiles(GcsStore, BucketFiles):
    """External files at `gs://` URLs."""


class AzureFiles(AzureStore, BucketFiles):
    """External files at `az://`, `abfs://` and `abfss://` URLs."""


def _parse_version(version: str) -> dict[str, Any]:
    """Return the fields of a version of the form `info:NAME=VALUE,NAME=VALUE`."""
    pairs = (field.partition("=") for field in version.removeprefix("info:").split(",") if field)
    return {name: value for name, _, value in pairs}
