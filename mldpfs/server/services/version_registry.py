"""The versions that a server has open. Every response that contains data is authorized here."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

from mldpfs.cache.object_reader import ObjectReader
from mldpfs.catalog.search import Card, read_cards
from mldpfs.errors import Corrupt, InvalidArgument, NotFound, NotPermitted
from mldpfs.runtime.pools import map_all, submit_task
from mldpfs.server.http.responses import encode_json
from mldpfs.server.services.filter_process import FilterRunner
from mldpfs.server.services.namespaced_cache import NamespacedCache
from mldpfs.server.services.object_index import ObjectIndex
from mldpfs.server.services.ttl_value import TtlValue
from mldpfs.spec.objects import ObjectId
from mldpfs.spec.redaction import ByteRange, PackRedacted, merge_ranges
from mldpfs.spec.refs import Ref
from mldpfs.table.query.view import View
from mldpfs.versions.access.policy import AccessPolicy
from mldpfs.versions.access.read_audit import record_read
from mldpfs.versions.access.resolved_version import ResolvedVersion
from mldpfs.versions.log.history import History
from mldpfs.versions.log.log import Log, list_names
from mldpfs.versions.log.offline_cache import OPEN_TIMEOUT_SECONDS
from mldpfs.versions.log.store_histories import make_version_ref
from mldpfs.versions.settings import Settings

LOG_TTL_SECONDS = 2.0  # the maximum delay before a server sees a purge or new terms
CATALOGUE_TTL_SECONDS = 5.0
_AUDIT_INTERVAL_SECONDS = 3600
_MAX_OPEN_VERSIONS = 128
_MAX_CACHED_LOGS = 16_384
_MAX_AUDIT_KEYS = 100_000


class ClientInfo(NamedTuple):
    """The sender of a request. `author` and `purpose` are stated by the client, and not verified."""

    author: str
    address: str
    purpose: str


class Grant(NamedTuple):
    """The bytes of an object that a client may receive, and whether a version that lists them has terms."""

    object_id: ObjectId
    byte_ranges: list[ByteRange]
    has_terms: bool

    @property
    def is_complete(self) -> bool:
        return self.byte_ranges == [(0, self.object_id.size)]

    def check_complete(self) -> None:
        if not self.is_complete:
            raise PackRedacted(
                f"the pack {self.object_id.name} contains bytes that no live, permitted version lists, "
                "so it is only sent redacted: upgrade mldpfs on the client to read it"
            )


@dataclass(frozen=True)
class _SharedReaderSettings(Settings):
    """Settings that give every version the same ObjectReader, so that they share its memory and traffic counters."""

    objects: ObjectReader | None = None

    def open_reader(self, url: str | None = None) -> ObjectReader:
        assert self.objects is not None
        return self.objects


class SharedVersion(ResolvedVersion):
    """A version that is open for all clients, so its terms are checked per request. `local_ref` omits the store."""

    def __init__(self, ref: Ref, settings: Settings) -> None:
        super().__init__(ref, settings, metadata_only=True)
        self.local_ref = replace(self.ref, store=None)
        self._periodic_recheck = TtlValue(None, self.refresh_access, LOG_TTL_SECONDS)

    @cached_property
    def view(self) -> View:
        return View.from_table(self.table)

    def check_not_purged(self) -> None:
        """Reread the logs if they have expired, and raise NotPermitted if the version has been purged."""
        self._periodic_recheck.get()
        self._apply_policy()

    def check_purpose(self, purpose: str) -> None:
        """Raise NotPermitted unless the terms of use allow a read for `purpose`, which may be empty."""
        AccessPolicy(self.local_ref, self._policy.histories, purpose or None).check()


class VersionRegistry:
    """Opens and caches the versions of one store, enforces their terms of use, and audits reads. Thread-safe."""

    def __init__(self, settings: Settings, timeout_seconds: float) -> None:
        self.objects = replace(settings, cache_servers=()).open_reader()  # a server must not read through itself
        self.objects.cache = NamespacedCache(self.objects.cache, self.objects.store.url)
        self.store = self.objects.store.with_retry_timeout(OPEN_TIMEOUT_SECONDS)
        self.filter_runner = FilterRunner(timeout_seconds)
        self._object_index = ObjectIndex(self.objects)
        shared_settings = _SharedReaderSettings(objects=self.objects)
        self._get_version = lru_cache(_MAX_OPEN_VERSIONS)(lambda ref: SharedVersion(ref, shared_settings))
        self._get_open_lock = lru_cache(_MAX_OPEN_VERSIONS)(lambda _: threading.Lock())
        self._get_cached_history = lru_cache(_MAX_CACHED_LOGS)(self._create_cached_history)
        self._next_audit_times: dict[tuple[Ref, ClientInfo], float] = {}
        self._audit_lock = threading.Lock()

    def read_history(self, name: str) -> History:
        """Return the current history of `name` from the store. Raise NotFound if it has no versions."""
        history = self._get_cached_history(name).reload()
        if not history.records:
            raise NotFound(f"there is no {name} in this store")
        return history

    def get_catalogue(self) -> list[Card]:
        """Return a summary of the newest version of each name."""
        return self._catalogue.get()

    def open_metadata(self, ref_text: str) -> SharedVersion:
        """Return a version for a response without rows. Only a purge forbids that."""
        ref = parse_local_ref(ref_text)
        if not ref.pinned:
            cached_history = self._get_cached_history(ref.full_name)
            record = cached_history.get().get_newest(ref.version)
            if record is None:
                record = cached_history.reload().resolve(replace(ref, store=self.store.url))
            ref = replace(ref, version=tuple(record.version))
        with self._get_open_lock(ref):
            version = self._get_version(ref)
        version.check_not_purged()
        return version

    def open_data(self, ref_text: str, client: ClientInfo) -> SharedVersion:
        """Return a version for a response with rows, after checking its terms and auditing the read."""
        version = self.open_metadata(ref_text)
        version.check_purpose(client.purpose)
        self._record_read(version, client)
        return version

    def authorize_object(self, object_name: str, ref_hint: str, client: ClientInfo) -> Grant:
        """Return the bytes of an object that `client` may receive. `ref_hint` is the version being read, or empty."""
        first_error = None
        for ref_text, manifest_id in self._iter_candidate_versions(object_name, ref_hint, client):
            try:
                if object_id := self._object_index.find_object(manifest_id, object_name):
                    version = self.open_data(ref_text, client)
                    byte_ranges = self._object_index.get_listed_ranges(manifest_id, object_id)
                    grant = Grant(object_id, byte_ranges, bool(version.terms))
                    return grant if grant.is_complete else self._extend_grant(grant, version, client)
            except (NotPermitted, Corrupt) as error:  # another version may still reference it
                first_error = first_error or error
        if first_error is not None:
            raise first_error
        if ref_hint:
            raise NotFound(f"{ref_hint} does not reference the object {object_name}")
        raise NotFound(f"no live version references the object {object_name}")

    def _extend_grant(self, grant: Grant, version: SharedVersion, client: ClientInfo) -> Grant:
        """Add the ranges listed by the permitted versions of the names that `version` has or pins.

        Other names are not searched, so the cost does not grow with the store.
        """
        for name in dict.fromkeys(ref.full_name for ref in (*version.record.pins, version.local_ref)):
            for record in reversed(self._get_cached_history(name).get().list_versions()):
                with suppress(NotPermitted, Corrupt):
                    if byte_ranges := self._object_index.get_listed_ranges(record.manifest_id, grant.object_id):
                        related = self.open_metadata(str(make_version_ref(name, record)))
                        related.check_purpose(client.purpose)
                        byte_ranges = merge_ranges(grant.byte_ranges + byte_ranges)
                        grant = Grant(grant.object_id, byte_ranges, grant.has_terms or bool(related.terms))
                if grant.is_complete:
                    return grant
        return grant

    def _iter_candidate_versions(
        self, object_name: str, ref_hint: str, client: ClientInfo
    ) -> Iterator[tuple[str, ObjectId]]:
        """Yield the reference and manifest id of the hinted version, or else of every live version.

        Versions whose manifest is the object come first, and then the newest version of each name.
        """
        if ref_hint:
            version = self.open_metadata(ref_hint)
            version.check_purpose(client.purpose)
            yield str(version.local_ref), version.record.manifest_id
            return
        candidates = [
            (record.manifest_id.name != object_name, age, str(make_version_ref(name, record)), record.manifest_id)
            for name, history in self._read_all_histories().items()
            for age, record in enumerate(reversed(history.list_versions()))
        ]
        for *_, ref_text, manifest_id in sorted(candidates):
            yield ref_text, manifest_id

    def _record_read(self, version: SharedVersion, client: ClientInfo) -> None:
        """Write an audit record, at most once per interval for each version and client."""
        key, now = (version.local_ref, client), time.monotonic()
        with self._audit_lock:
            if now < self._next_audit_times.get(key, now):
                return
            if len(self._next_audit_times) >= _MAX_AUDIT_KEYS:
                self._next_audit_times.clear()
            self._next_audit_times[key] = now + _AUDIT_INTERVAL_SECONDS
        fields = {"author": client.author or "unnamed", "host": client.address, "purpose": client.purpose or None}
        # Also printed, because the server may lack write permission on its store.
        sys.stderr.write(encode_json({"read": str(version.local_ref), **fields}).decode() + "\n")
        submit_task("objects", lambda: record_read(self.store, version.ref, via="server", **fields))

    def _create_cached_history(self, name: str) -> TtlValue[History]:
        log = Log(self.store, name)

        def load_history() -> History:
            return History(log.refresh().entries)

        return TtlValue(load_history(), load_history, LOG_TTL_SECONDS)

    def _read_all_histories(self) -> dict[str, History]:
        names = list_names(self.store)
        histories = map_all("objects", lambda name: self._get_cached_history(name).reload(), names)
        return {name: history for name, history in zip(names, histories) if history.records}

    @cached_property
    def _catalogue(self) -> TtlValue[list[Card]]:
        def load_catalogue() -> list[Card]:
            summaries = read_cards(self.objects, self._read_all_histories())
            return [summary | {"ref": f"{summary['name']}@{summary['version']}"} for summary in summaries]

        return TtlValue(load_catalogue(), load_catalogue, CATALOGUE_TTL_SECONDS)


def parse_local_ref(text: str) -> Ref:
    """Parse a reference, and reject one that names a store."""
    ref = Ref.parse(text)
    if ref.store is not None:
        raise InvalidArgument("a server reads only its own store: write the reference as NAME[:PART][@VERSION]")
    return ref
