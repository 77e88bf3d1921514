"""Verified reads of objects through the caches."""

import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, TypeVar
from weakref import WeakValueDictionary

import pyarrow as pa

from mldpfs.arrow.arrays import Bytes, as_bytes
from mldpfs.arrow.ipc import deserialize_table
from mldpfs.cache.disk import DiskCache, derive_cache_key
from mldpfs.cache.mmap_files import MAX_VERIFIED_COUNT, map_file
from mldpfs.errors import Corrupt
from mldpfs.external.reader import ExternalFileReader
from mldpfs.runtime.fork import ProcessLocal
from mldpfs.runtime.single_flight import SingleFlight
from mldpfs.spec.objects import ObjectId, compute_checksum, decode_object, make_corrupt_object_error
from mldpfs.spec.redaction import PackRedacted, get_redacted_path
from mldpfs.spec.refs import Ref
from mldpfs.store.base import Store
from mldpfs.store.http.headers import ClientIdentity

if TYPE_CHECKING:
    from mldpfs.cache.shared_client import SharedCache

R = TypeVar("R")


class _ProcessState:
    """The per-process state of one reader."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.referenced_objects: WeakValueDictionary[str, Bytes] = WeakValueDictionary()
        self.loads: SingleFlight[str, Bytes] = SingleFlight()
        self.traffic: Counter[str] = Counter()
        self.validated_hashes: set[int] = set()
        self.redacted_digests: set[str] = set()


class ObjectReader:
    """Reads objects from memory, the disk cache, the cache servers or the store, in that order.

    It is thread-safe, and survives forks and pickling.
    """

    def __init__(
        self,
        store: Store,
        cache: DiskCache,
        shared_cache: "SharedCache | None" = None,
        identity: ClientIdentity | None = None,
        external_reader: ExternalFileReader | None = None,
    ) -> None:
        self.store = store
        self.cache = cache
        self.external_reader = external_reader or ExternalFileReader()
        self._shared_cache = shared_cache
        self._identity = identity or ClientIdentity()
        self._state = ProcessLocal(_ProcessState)

    @property
    def traffic(self) -> Counter[str]:
        """This process's `hits`, `misses`, `store_bytes`, `shared_bytes`, `cache_bytes` and `local_bytes`."""
        with self._state.get().lock:
            return self._state.get().traffic.copy()

    def record_traffic(self, **amounts: int) -> None:
        """Add `amounts` to the `traffic` counters."""
        state = self._state.get()
        with state.lock:
            for name, amount in amounts.items():
                state.traffic[name] += amount

    def set_current_ref(self, ref: Ref) -> None:
        """Set the reference that requests to servers declare. Servers check access to it and audit the read."""
        self._identity.ref = str(Ref(None, ref.name, ref.part, ref.version))

    def can_map_in_place(self, object_id: ObjectId) -> bool:
        """Return whether the object is an uncompressed file of a local store, which needs no cached copy."""
        return not object_id.is_compressed and self.store.get_local_path(object_id.path) is not None

    def is_cached(self, object_id: ObjectId) -> bool:
        """Return whether the object is in this process's memory or in the disk cache."""
        return object_id.digest in self._state.get().referenced_objects or object_id.digest in self.cache

    def get_referenced(self, object_id: ObjectId) -> Bytes | None:
        """Return the uncompressed bytes if anything in this process references them, without loading them."""
        data = self._state.get().referenced_objects.get(object_id.digest)
        return data if data is not None and len(data) == object_id.uncompressed_size else None

    def has_redacted_copy(self, pack: ObjectId) -> bool:
        """Return whether the disk cache has a redacted copy of `pack` from this store."""
        return not self.can_map_in_place(pack) and self._get_redacted_key(pack) in self.cache

    def _get_redacted_key(self, pack: ObjectId) -> str:
        return derive_cache_key(pack.digest, "redacted", self.store.url)

    def read(self, object_id: ObjectId) -> Bytes:
        """Return the uncompressed bytes. They are not loaded again while anything in this process references them.

        Raise PackRedacted if a server sends the pack only in redacted form. `read_range` then reads from that copy.
        """
        data = self._read_by_digest(object_id)
        # One object's stored bytes can be another's uncompressed bytes, and the two then have one digest.
        return data if len(data) == object_id.uncompressed_size else self.download(object_id)

    def read_table(self, object_id: ObjectId) -> pa.Table:
        """Return the Arrow table in an object. Each process validates its structure once."""
        validated = self._state.get().validated_hashes
        table = deserialize_table(self.read(object_id), trusted=hash(object_id) in validated)
        if len(validated) >= MAX_VERIFIED_COUNT:
            validated.clear()
        validated.add(hash(object_id))
        return table

    def _read_by_digest(self, object_id: ObjectId) -> Bytes:
        """Return the object that this process already references, or load it once for all concurrent callers."""
        state, key = self._state.get(), object_id.digest
        with state.lock:
            if (data := state.referenced_objects.get(key)) is not None:
                return data

        def load_and_register() -> Bytes:
            with state.lock:
                data = state.referenced_objects.get(key)
            if data is None:
                # A new base array, because a NumPy view keeps only its base alive.
                data = as_bytes(self._load(object_id).data)
                with state.lock:
                    state.referenced_objects[key] = data
            return data

        return state.loads.run(key, load_and_register)

    def read_range(self, object_id: ObjectId, start: int, stop: int, check: Callable[[Bytes], R]) -> R:
        """Return `check` of a range of a pack, without caching it. `check` must raise Corrupt for the wrong bytes."""
        if (
            self.has_redacted_copy(object_id)
            and (copy := self.cache.get(self._get_redacted_key(object_id))) is not None
        ):
            with suppress(Corrupt):  # the copy may have been redacted for another version
                return check(copy[start:stop])
        if object_id.digest not in self._state.get().redacted_digests:
            with suppress(PackRedacted):
                return self._fetch_range(object_id, start, stop, check)
        return self._read_store(object_id, start, stop, check, get_redacted_path(object_id))

    def _fetch_range(self, object_id: ObjectId, start: int, stop: int, check: Callable[[Bytes], R]) -> R:
        """Return `check` of a range of the stored bytes, from a cache server or else from the store."""
        if self._shared_cache is not None and (result := self._shared_cache.read(object_id, start, stop, check)):
            self.record_traffic(shared_bytes=stop - start)
            return result[0]
        return self._read_store(object_id, start, stop, check)

    def _read_store(
        self, object_id: ObjectId, start: int, stop: int, check: Callable[[Bytes], R], path: str | None = None
    ) -> R:
        """Return `check` of a range from the store, retrying once if it is corrupt. `path` overrides the object's."""

        def read_once() -> R:
            try:
                data = self.store.read(path or object_id.path, start, stop)
            except FileNotFoundError:
                raise make_corrupt_object_error(object_id, "missing") from None
            self.record_traffic(**{"local_bytes" if self.can_map_in_place(object_id) else "store_bytes": len(data)})
            if len(data) != stop - start:
                raise make_corrupt_object_error(object_id, "truncated")
            return check(data)

        with suppress(Corrupt):  # it may have been corrupted in transit
            return read_once()
        return read_once()

    def download(self, object_id: ObjectId) -> Bytes:
        """Return the uncompressed bytes from the store, bypassing all caches."""
        return self._read_store(object_id, 0, object_id.size, partial(decode_object, object_id))

    def download_redacted(self, pack: ObjectId) -> Bytes:
        """Return a served store's redacted copy of `pack`. It is unverified: check each extent before using it."""
        return self._read_store(pack, 0, pack.size, lambda data: data, get_redacted_path(pack))

    def read_cached(self, key: str, produce: Callable[[], Bytes]) -> Bytes:
        """Return the disk cache's entry for `key`, creating it with `produce`, and count a hit or a miss."""
        missed = False

        def produce_on_miss() -> Bytes:
            nonlocal missed
            missed = True
            return produce()

        data = self.cache.get_or_create(key, produce_on_miss, overflow=True)
        self.record_traffic(misses=int(missed), hits=int(not missed), cache_bytes=0 if missed else len(data))
        return data

    def _fetch_whole(self, object_id: ObjectId) -> Bytes:
        """Download and verify an object. For a redacted pack, cache the redacted copy and raise PackRedacted."""
        redacted_digests = self._state.get().redacted_digests
        if object_id.digest in redacted_digests or self.has_redacted_copy(object_id):
            raise PackRedacted(f"{self.store.url} sends {object_id.path} only redacted")
        try:
            return self._fetch_range(object_id, 0, object_id.size, partial(decode_object, object_id))
        except PackRedacted:
            self.read_cached(self._get_redacted_key(object_id), partial(self.download_redacted, object_id))
            redacted_digests.add(object_id.digest)
            raise

    def _load(self, object_id: ObjectId) -> Bytes:
        """Map the object from a local store, or read it through the disk cache."""
        path = None if object_id.is_compressed else self.store.get_local_path(object_id.path)
        if path is None:
            return self.read_cached(object_id.digest, partial(self._fetch_whole, object_id))
        try:
            data = map_file(path, lambda mapped: compute_checksum(mapped) == object_id.checksum)
        except FileNotFoundError:
            raise make_corrupt_object_error(object_id, "missing") from None
        if data is None:
            raise make_corrupt_object_error(object_id)
        self.record_traffic(hits=1, local_bytes=len(data))
        return data
