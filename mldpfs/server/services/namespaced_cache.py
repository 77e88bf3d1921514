"""A separate key namespace for a server in the machine's disk cache."""

from collections.abc import Callable

from mldpfs.arrow.arrays import Bytes
from mldpfs.cache.disk import DiskCache
from mldpfs.spec.objects import compute_digest

_NAMESPACE_SLICE = slice(32, 48)  # after the key prefix by which a purge finds an entry


class NamespacedCache(DiskCache):
    """Shares its directory and size limit with the machine's readers, but no keys.

    A reader holds an entry's lock while it requests the bytes, so a server that needed the same lock would deadlock
    with its own client.
    """

    def __init__(self, cache: DiskCache, store_url: str) -> None:
        vars(self).update(vars(cache))
        self._init_arguments = cache, store_url
        self._namespace = compute_digest(store_url.encode())[_NAMESPACE_SLICE]

    def __reduce__(self) -> tuple[object, ...]:
        return NamespacedCache, self._init_arguments

    def _add_namespace(self, key: str) -> str:
        """Return `key` in this namespace. This is idempotent, because the base class's methods call one another."""
        return key[: _NAMESPACE_SLICE.start] + self._namespace + key[_NAMESPACE_SLICE.stop :]

    def __contains__(self, key: str) -> bool:
        return super().__contains__(self._add_namespace(key))

    def get(self, key: str) -> Bytes | None:
        return super().get(self._add_namespace(key))

    def get_or_create(self, key: str, produce: Callable[[], Bytes], overflow: bool = False) -> Bytes:
        return super().get_or_create(self._add_namespace(key), produce, overflow)

    def discard(self, key: str) -> None:
        super().discard(self._add_namespace(key))
