"""Log entries that create no version: archive, restore, purge and terms."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from mldpfs.cache.object_reader import ObjectReader
from mldpfs.errors import InvalidArgument, NotFound, format_values
from mldpfs.spec.log_entries import Entry
from mldpfs.spec.refs import Ref, Version
from mldpfs.spec.terms import Terms, validate_text
from mldpfs.versions.access.cache_eviction import evict_purged_versions
from mldpfs.versions.commit.checkpoint_files import hash_source, try_delete_checkpoints
from mldpfs.versions.commit.claims import acquire_claim, check_atomic
from mldpfs.versions.log.history import History, Status, VersionRecord
from mldpfs.versions.log.log import Log, create_entry
from mldpfs.versions.log.offline_cache import cache_log
from mldpfs.versions.log.store_histories import find_pinning_packages, make_version_ref, read_confirmed_histories


class Lifecycle:
    """Changes the status of one name's versions, and its terms. `ref` must include the store's full URL."""

    def __init__(self, ref: Ref, objects: ObjectReader, reason: str = "", single_writer: bool = False) -> None:
        check_atomic(objects.store, single_writer)
        self._single_writer = single_writer
        self._ref = ref
        self._objects = objects
        self._reason = validate_text(reason, "`reason=`")

    def archive(self, all_versions: bool) -> list[Ref]:
        """Archive the newest matching published version, or all of them, and return their references."""
        return self._set_status("archive", "published", all_versions)

    def restore(self, all_versions: bool) -> list[Ref]:
        """Restore the newest matching archived version, or all of them, and return their references."""
        return self._set_status("restore", "archived", all_versions)

    def plan_purge(self, all_versions: bool, cascade: bool) -> list[Ref]:
        """Return the versions to purge. Packages come first, so that a crash leaves none with a purged member."""
        ref, histories = self._ref, read_confirmed_histories(self._objects.store)
        history = histories.get(ref.full_name, History([]))
        if not (selected := history.list_versions(ref.version)):
            history.resolve(ref)  # raises unless it is purged already
        if len(selected) > 1 and not all_versions:
            numbers = format_values(str(record.version) for record in reversed(selected))
            raise InvalidArgument(
                f"{ref} matches {len(selected)} versions ({numbers}): pin the one to purge, or pass `all_versions=True`"
            )
        versions = [make_version_ref(ref.full_name, record) for record in selected]
        packages = find_pinning_packages(histories, versions)
        if packages and not cascade:
            raise InvalidArgument(
                f"{ref} is pinned by {format_values(map(str, packages))}: "
                "purge those packages first, or pass `cascade=True` to purge them too"
            )
        return [replace(version, store=ref.store) for version in [*reversed(packages), *versions]]

    def purge(self, versions: Sequence[Ref]) -> None:
        """Commit one `purge` entry for each name in `versions`, in order, and delete their checkpoints."""
        for name in dict.fromkeys(ref.full_name for ref in versions):
            numbers = [".".join(map(str, ref.version)) for ref in versions if ref.full_name == name]
            self._commit(name, create_entry("purge", versions=numbers, reason=self._reason))
        sources = {hash_source(ref.full_name, Version(*ref.version)) for ref in versions}
        try_delete_checkpoints(self._objects.store, lambda file: file.source in sources)

    def set_terms(self, changes: dict[str, Any]) -> None:
        """Apply `changes`, by field of `Terms`. Commit nothing if the terms are unchanged."""

        def build_entry(history: History) -> Entry | None:
            if not history.records:
                history.resolve(self._ref)
            terms: Terms = replace(history.terms, **changes)
            return None if terms == history.terms else create_entry("terms", terms=terms.to_dict(), reason=self._reason)

        self._commit(self._ref.full_name, build_entry)

    def _set_status(self, operation: str, status: Status, all_versions: bool) -> list[Ref]:
        """Apply `operation` to the newest matching version that has `status`, or to all of them."""
        ref = self._ref
        selected: list[VersionRecord] = []

        def build_entry(history: History) -> Entry | None:
            matches = history.list_versions(ref.version, status)
            selected[:] = matches if all_versions else matches[-1:]
            if selected:
                return create_entry(
                    operation, versions=[str(record.version) for record in selected], reason=self._reason
                )
            history.check_readable(ref)
            if not ref.pinned:
                raise NotFound(f"{ref} matches no {status} version: `mldpfs log {ref.full_name}` lists them all")
            selected[:] = [history.resolve(ref)]  # it already has the requested status
            return None

        self._commit(ref.full_name, build_entry)
        return [make_version_ref(ref.full_name, record, ref.store) for record in selected]

    def _commit(self, name: str, entry: Entry | Callable[[History], Entry | None]) -> None:
        with acquire_claim(self._objects.store, name, self._single_writer):  # tests the store's create-only writes
            commit_entry(self._objects, name, entry)


def commit_entry(objects: ObjectReader, name: str, entry: Entry | Callable[[History], Entry | None]) -> None:
    """Commit an entry, or the one that a function builds from the history, and update the disk cache to match."""
    log = Log(objects.store, name)
    log.commit_with_retry(lambda entries: entry(History(entries)) if callable(entry) else entry)
    cache_log(objects, log)
    evict_purged_versions(objects, [History(log.entries)])
