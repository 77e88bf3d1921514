"""The `MLDPFS_*` environment variables. Each is read when it is needed, so a program may set it after the import."""

import os
from collections.abc import Sequence
from typing import Literal

Variable = Literal[
    "MLDPFS_ALLOW_LINKS",
    "MLDPFS_AUDIT_READS",
    "MLDPFS_AUTHOR",
    "MLDPFS_CACHE_DIR",
    "MLDPFS_CACHE_LOCAL",
    "MLDPFS_CACHE_SERVERS",
    "MLDPFS_CACHE_SIZE",
    "MLDPFS_DRAFTS",
    "MLDPFS_PURPOSE",
    "MLDPFS_RETRY_SECONDS",
    "MLDPFS_SERVER_URLS",
    "MLDPFS_STORE",
    "MLDPFS_TOKEN",
    "MLDPFS_TRACEBACK",
]


def read_variable(name: Variable, override: str | None = None) -> str:
    """Return `override` unless it is None, and otherwise the variable's value, which is "" if it is unset."""
    return os.environ.get(name, "") if override is None else override


def read_list_variable(name: Variable, override: str | Sequence[str] | None = None) -> list[str]:
    """Like `read_variable`, but split a string at commas and whitespace."""
    value = read_variable(name) if override is None else override
    return value.replace(",", " ").split() if isinstance(value, str) else list(value)
