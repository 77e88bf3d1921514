"""Types of the keyword arguments that public functions share, for use as `**settings: Unpack[...]`."""

from collections.abc import Sequence
from typing import Any, TypedDict


class SettingsKeywordsWithoutStore(TypedDict, total=False):
    """The settings of a function that has its own parameter `store`. See `SettingsKeywords`."""

    storage_options: dict[str, Any] | None
    cache_dir: str | None
    cache_size: int | str | None
    purpose: str | None
    cache_servers: str | Sequence[str] | None
    allow_links: str | Sequence[str] | None
    token: str | None


class SettingsKeywords(SettingsKeywordsWithoutStore, total=False):
    """The settings that every public function accepts. None selects the environment variable, or else the default.

    Attributes:
        store: URL or directory of the store, for references that name none (`MLDPFS_STORE`).
        storage_options: fsspec options for the store, such as credentials and an endpoint.
        cache_dir: Directory of the local disk cache (`MLDPFS_CACHE_DIR`).
        cache_size: Size limit of the cache, in bytes or as text such as "50GB" (`MLDPFS_CACHE_SIZE`).
        purpose: Declared purpose of the access, checked against the dataset's terms (`MLDPFS_PURPOSE`).
        cache_servers: URLs of shared cache servers, as a list or separated by commas (`MLDPFS_CACHE_SERVERS`).
        allow_links: URL prefixes of the external files that linked cells may be read from (`MLDPFS_ALLOW_LINKS`).
        token: Bearer token for an mldpfs server (`MLDPFS_TOKEN`).
    """

    store: str | None
