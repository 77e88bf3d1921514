"""Resolution of a reference to one pinned version, with periodic checks that it may still be read."""

import time
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import replace

from mldpfs.errors import AccessDenied, NotFound, NotPermitted, StoreUnavailable, UnsupportedFormat
from mldpfs.runtime.environment import read_variable
from mldpfs.runtime.fork import ProcessLocal
from mldpfs.runtime.pools import map_all, submit_task
from mldpfs.spec.refs import RefLike
from mldpfs.spec.terms import Terms
from mldpfs.versions.access.cache_eviction import evict_purged_versions, evict_versions
from mldpfs.versions.access.cache_eviction import load_table as load_table
from mldpfs.versions.access.policy import AccessPolicy
from mldpfs.versions.access.read_audit import record_read_in_background
from mldpfs.versions.log.history import History
from mldpfs.versions.log.log import Log
from mldpfs.versions.log.offline_cache import cache_log, read_log, read_upstream_log
from mldpfs.versions.settings import Settings

RECHECK_SECONDS = 60.0
_STALE_WAIT_SECONDS = 5.0


class ResolvedVersion:
    """An open version: its pinned reference, log record and table. It survives forks and pickling.

    With `metadata_only`, terms are not enforced and no read is recorded. It is for callers that return no rows.
    """

    def __init__(self, ref: RefLike, settings: Settings, metadata_only: bool = False) -> None:
        self.settings = settings
        self.purpose = read_variable("MLDPFS_PURPOSE", settings.purpose) or None
        self.requested_ref, self._objects = settings.connect(ref)
        self._metadata_only = metadata_only
        self._checked_at = time.time()
        self._rechecks: ProcessLocal[list[Future[None]]] = ProcessLocal(list)
        self._is_evicted = False
        self._format_error: UnsupportedFormat | None = None

        log, online = read_log(self._objects, self.requested_ref)
        self._is_online = online
        history = History(log.entries)
        try:
            self.record = history.resolve(self.requested_ref)
        except NotFound:
            evict_purged_versions(self._objects, [history])
            raise
        self.ref = replace(self.requested_ref, version=tuple(self.record.version))
        self._objects.set_current_ref(self.ref)
        inherited = [name for name in self.record.entry.get("inherits", ()) if "/" not in name]
        self._logs = [log, *map_all("objects", lambda name: read_upstream_log(self._objects, name, online), inherited)]
        self._evaluate_access()
        self._apply_policy()
        self.table = load_table(self._objects, self.record)
        if online and not metadata_only:
            record_read_in_background(self._objects, self.ref, self.purpose)

    @classmethod
    def open_successor(cls, ref: RefLike, settings: Settings) -> "ResolvedVersion":
        """Open the version that `erase` published in place of `ref`, or `ref` itself if it was never replaced."""
        requested, objects = settings.connect(ref)
        history = History(read_log(objects, requested)[0].entries)
        return cls(
            replace(requested, version=tuple(history.get_last_successor(history.resolve(requested)).version)), settings
        )

    @property
    def history(self) -> History:
        return self._policy.history

    @property
    def terms(self) -> dict[str, Terms]:
        """The terms that govern this version, by the name that they were set on."""
        return self._policy.terms

    def is_readable(self) -> bool:
        """Return whether the terms allow reading rows, which `metadata_only` does not check."""
        try:
            self._policy.check()
        except NotPermitted:
            return False
        return True

    def check_access(self) -> None:
        """Raise NotPermitted if the version may no longer be read. Logs are refreshed in the background."""
        age = abs(time.time() - self._checked_at)
        if age > RECHECK_SECONDS or Log.last_change_time > self._checked_at:
            rechecks = self._rechecks.get()
            if all(recheck.done() for recheck in rechecks):
                # After a long idle period or a change by this process, wait rather than use stale state.
                is_stale = age > 2 * RECHECK_SECONDS or Log.last_change_time > self._checked_at
                self._checked_at = time.time()
                rechecks[:] = [submit_task("blocks", self.refresh_access)]
                if is_stale and self._is_online:
                    wait(list(rechecks), _STALE_WAIT_SECONDS)
        self._apply_policy()

    def refresh_access(self) -> None:
        """Reread the logs now. If the store is unavailable, the last state read still applies."""

        def refresh(log: Log) -> bool:
            with suppress(StoreUnavailable, AccessDenied, NotPermitted):
                cache_log(self._objects, log.refresh())
                return True
            return False

        try:
            self._is_online = map_all("objects", refresh, self._logs)[0]
            self._evaluate_access()
        except UnsupportedFormat as error:  # the new entry may be one that forbids reading
            self._format_error = error

    def _evaluate_access(self) -> None:
        """Rebuild the policy from the logs, and evict purged versions from the cache."""
        histories = {log.name: History(log.entries) for log in self._logs}
        self._policy = AccessPolicy(self.ref, histories, self.purpose)
        evict_purged_versions(self._objects, histories.values())

    def _apply_policy(self) -> None:
        """Raise if the policy denies access, after evicting a revoked version from the cache."""
        policy = self._policy
        if self._format_error is not None:
            raise UnsupportedFormat(str(self._format_error))
        if policy.is_revoked and not self._is_evicted:
            self._is_evicted = True
            evict_versions(self._objects, *policy.plan_eviction())
        if not self._metadata_only or policy.purge_message is not None:
            policy.check()
