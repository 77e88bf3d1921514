"""Chooses the format of an export, and writes a view to its destination."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from mldpfs.errors import InvalidArgument, format_values
from mldpfs.external.urls import normalize_url, select_storage_options
from mldpfs.formats.registry import WRITABLE_FORMATS, get_format_by_suffix
from mldpfs.runtime.progress import track_progress
from mldpfs.spec.refs import reject_url_password
from mldpfs.store.fsspec_store import open_filesystem
from mldpfs.table.query.view import View
from mldpfs.versions.access.resolved_version import ResolvedVersion
from mldpfs.vfs.export import export_files

_FORMAT_CHOICES = format_values(WRITABLE_FORMATS, 20)


def resolve_destination(destination: str | os.PathLike[str]) -> str:
    """Return `destination` as an absolute path or a URL."""
    if os.fspath(destination) in ("", "-"):
        raise InvalidArgument(f"`destination` must name a directory or file, got {os.fspath(destination)!r}")
    url = normalize_url(os.fspath(destination))
    reject_url_password(url)
    return url


def choose_export_format(
    version: ResolvedVersion, url: str, format: str | None, tfx: bool, columns: Sequence[str] | None
) -> str:
    """Validate `format`, or derive it from `tfx`, the suffix of `url` and the kind of dataset."""
    if format not in (None, "files", *WRITABLE_FORMATS):
        raise InvalidArgument(f"cannot export as {format!r}: choose from 'files', {_FORMAT_CHOICES}")
    if tfx and format not in (None, "tfrecord"):
        raise InvalidArgument(f"`tfx=True` writes TFRecords, and cannot be used with `format={format!r}`")
    is_files = version.table.manifest.kind == "files"
    format = format or ("tfrecord" if tfx else get_format_by_suffix(url))
    if format is None:
        if not is_files and re.search(r"\.[A-Za-z]+$", url):
            raise InvalidArgument(f"the suffix of {url} names no format: set `format=` to one of {_FORMAT_CHOICES}")
        format = "files" if is_files else "parquet"
    if format == "files" and not is_files:
        raise InvalidArgument(f"{version.ref} is a table, not files: set `format=` to one of {_FORMAT_CHOICES}")
    if format == "files" and columns is not None:
        raise InvalidArgument("`columns=` needs a table's format, such as `format='parquet'`")
    return format


def export_view(
    version: ResolvedVersion,
    view: View,
    url: str,
    format: str,
    *,
    tfx: bool,
    formulas: str | None,
    include_empty_directories: bool,
    progress: bool,
) -> None:
    """Write `view` to `url`, checking access to `version` as the rows are read."""
    storage_options = select_storage_options(url, version.ref.store or "", version.settings.storage_options)
    filesystem, path = _open_empty_destination(url, storage_options)
    with track_progress(progress, "Exporting", " rows", len(view)) as advance:

        def report_rows(row_count: int) -> None:
            version.check_access()
            advance(row_count)

        def iter_tables() -> Iterator[pa.Table]:
            for rows in view.scan():
                report_rows(len(rows))
                yield rows

        if format == "files":
            export_files(view, filesystem, path, report_rows, include_empty_directories)
        else:
            from mldpfs.formats.write import write_tables  # slow to import

            write_tables(format, view.schema, iter_tables(), filesystem, path, tfx, formulas)


def _open_empty_destination(url: str, options: dict[str, Any]) -> tuple[Any, str]:
    """Return the filesystem and the path of `url`, which must be absent or an empty directory."""
    from fsspec.implementations.local import LocalFileSystem

    if "://" in url:
        filesystem, path = open_filesystem(url, options)
    else:
        filesystem, path = LocalFileSystem(), os.path.realpath(url)
    if filesystem.exists(path) and (
        not filesystem.isdir(path) or any(entry.rstrip("/") != path for entry in filesystem.ls(path, detail=False))
    ):
        raise InvalidArgument(f"{url} exists and is not an empty directory: export to a new or empty one")
    if "://" not in url:
        os.makedirs(os.path.dirname(path), exist_ok=True)
    return filesystem, path
