"""The settings that every public function accepts, and the readers that they configure."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from mldpfs.cache.disk import DiskCache
from mldpfs.cache.object_reader import ObjectReader
from mldpfs.external.reader import ExternalFileReader
from mldpfs.runtime.environment import read_list_variable
from mldpfs.spec.refs import Ref, RefLike
from mldpfs.store.factory import open_store
from mldpfs.store.http.headers import ClientIdentity
from mldpfs.versions.log.log import get_current_author


@dataclass(frozen=True)
class Settings:
    """The values of `SettingsKeywords`. None selects the environment variable, or else the default."""

    store: str | None = None
    storage_options: dict[str, Any] | None = field(default=None, repr=False)
    cache_dir: str | None = None
    cache_size: int | str | None = None
    purpose: str | None = None
    cache_servers: str | Sequence[str] | None = None  # URLs; in one string, separated by commas
    allow_links: str | Sequence[str] | None = None
    token: str | None = field(default=None, repr=False)

    def connect(self, ref: RefLike) -> tuple[Ref, ObjectReader]:
        """Return `ref` with its store's full URL, and a reader of that store."""
        parsed = Ref.parse(ref)
        objects = self.open_reader(parsed.store)
        objects.set_current_ref(parsed)
        return replace(parsed, store=objects.store.url), objects

    def open_reader(self, url: str | None = None) -> ObjectReader:
        """Return a reader of the store at `url`, or of the configured store."""
        identity = ClientIdentity(self.token, self.purpose, get_current_author())
        store = open_store(url or (self.store and str(self.store)), self.storage_options, identity)
        cache, shared_cache = DiskCache(self.cache_dir, self.cache_size), None
        if (servers := read_list_variable("MLDPFS_CACHE_SERVERS", self.cache_servers)) and store.get_local_path(
            ""
        ) is None:
            from mldpfs.cache.shared_client import SharedCache  # its HTTP client is slow to import

            shared_cache = SharedCache(servers, identity, cache)
        external_reader = ExternalFileReader(self.storage_options, self.allow_links, store.url)
        return ObjectReader(store, cache, shared_cache, identity, external_reader)
