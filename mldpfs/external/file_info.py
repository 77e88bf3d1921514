"""Identifies one version of an external file.

A file has a URL and a *version*, which is a string that changes whenever its bytes do. Every read names the version
that it expects.
"""

import os
from typing import NamedTuple

from mldpfs.errors import MldpfsError
from mldpfs.external.urls import strip_url_query


class SourceChanged(MldpfsError, OSError):
    """An external file was modified or deleted after it was listed."""


class ExternalFile(NamedTuple):
    """An external file as it was listed. `size` is in bytes."""

    url: str  # a directory's URL ends with a slash
    size: int
    version: str  # empty if the filesystem reports no ETag, modification time or equivalent


def make_source_changed_error(url: str, change: str = "has changed") -> SourceChanged:
    """Return the error for a file that no longer matches its listing. `change` completes the message."""
    return SourceChanged(
        f"{strip_url_query(url)} {change} since it was listed: import it again when nothing is writing to it"
    )


def format_local_version(file_stat: os.stat_result) -> str:
    """Return the version of a local file: its modification time, change time and inode."""
    return f"stat:{file_stat.st_mtime_ns}:{file_stat.st_ctime_ns}:{file_stat.st_ino}"
