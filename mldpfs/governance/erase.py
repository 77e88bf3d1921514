"""Permanent erasure of rows. Each step is idempotent, so running it again completes an interrupted erasure."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import groupby
from typing import Any

from mldpfs.cache.object_reader import ObjectReader
from mldpfs.catalog.input_hashes import prune_input_hashes
from mldpfs.drafts.change_table import erase_from_drafts
from mldpfs.errors import Conflict, InvalidArgument, format_values
from mldpfs.governance.erase_plan import AffectedVersion, ErasurePlan
from mldpfs.governance.gc import collect_garbage
from mldpfs.governance.run_exposure import ExposureFinder
from mldpfs.spec.log_entries import Entry
from mldpfs.spec.refs import Ref, Version
from mldpfs.spec.terms import validate_text
from mldpfs.store.uploader import Uploader
from mldpfs.table.classes.numbering import find_erased_classes, inherit_classes
from mldpfs.table.erase.scrub import scrub_table
from mldpfs.table.storage.table import Table
from mldpfs.table.update.edit import IndexRunCache
from mldpfs.versions.commit.claims import acquire_claim, check_claim, wait_for_claims
from mldpfs.versions.commit.erased_keys import encode_keys, hash_keys, load_erased_hashes, store_erased_hashes
from mldpfs.versions.commit.lifecycle import commit_entry
from mldpfs.versions.commit.publisher import store_manifest
from mldpfs.versions.commit.source_names import hash_imported_urls
from mldpfs.versions.log.history import History
from mldpfs.versions.log.log import create_entry, get_name_directory

MAX_ERASED_KEYS = 100_000
_MAX_ROUNDS = 10


@dataclass
class Erasure:
    """The result of `erase`, or its plan in a dry run. References include the store.

    Attributes:
        purged: The reason for purging each version, by reference.
        absent_keys: The keys that no live version had. Later imports skip them too.
        out_of_reach: Descriptions of the copies that an erasure cannot remove.
        successors: The reference that replaces each purged version. Empty in a dry run.
        draft_rows: The number of rows removed from drafts.
        freed_bytes: The number of bytes that gc deleted.
    """

    purged: dict[str, str]
    absent_keys: list[Any]
    out_of_reach: list[str]
    successors: dict[str, str] = field(default_factory=dict)
    draft_rows: int = 0
    freed_bytes: int = 0


class Eraser:
    """Plans an erasure when constructed, and executes it in `run`. `erasure` is the plan, and then the result."""

    def __init__(
        self, objects: ObjectReader, ref: Ref, keys: Sequence[Any], column: str | None, find_exposure: ExposureFinder
    ) -> None:
        if ref.part or ref.version:
            raise InvalidArgument(f"an erasure covers every version and part of a dataset: give just {ref.name}")
        if not 0 < len(keys) <= MAX_ERASED_KEYS:
            raise InvalidArgument(f"an erasure takes 1 to {MAX_ERASED_KEYS:,} keys, not {len(keys):,}")
        self._objects = objects
        self._ref = ref
        self._keys = keys
        self._plan = plan = ErasurePlan(objects, ref, keys, column)
        purged = {self._format_full_ref(affected.ref): affected.reason for affected in plan.versions_to_replace}
        self.erasure = Erasure(purged, plan.find_absent_keys(), plan.describe_out_of_reach(find_exposure))

    def run(self, reason: str, wait_seconds: float, drafts: str | None, single_writer: bool) -> Erasure:
        """Record the keys, delete them from drafts, replace the affected versions, and collect garbage."""
        store, name, plan = self._objects.store, self._ref.name, self._plan
        self._reason = validate_text(reason, "a reason")
        self._single_writer = single_writer
        self._record_erased_keys()  # first, so that no publish that starts from now on can add them again
        encoded_keys = {key for keys in plan.get_typed_keys() for key in encode_keys(keys)}
        self.erasure.draft_rows = erase_from_drafts(store, drafts, name, encoded_keys)
        # A publish that was already running may commit another version with the keys, so plan again until none does.
        for _ in range(_MAX_ROUNDS):
            self._replace_versions(plan)
            active_claims = wait_for_claims(store, wait_seconds)
            plan = ErasurePlan(self._objects, self._ref, self._keys, plan.column, plan)
            if not plan.versions_to_replace:
                break
        else:
            raise Conflict(
                f"versions of {name} that contain the keys keep being published: stop the publishers, and erase again"
            )
        store.delete(get_name_directory("hints", name))
        erase_from_drafts(store, drafts, name, encoded_keys)  # again, to move open drafts to the successors
        gc_result = collect_garbage(self._objects, wait_seconds=0 if active_claims else wait_seconds)
        if blocking_publishes := gc_result.deferred_by or [claim["name"] for claim in active_claims]:
            raise Conflict(
                "the rows can no longer be read, but their bytes stay while these publishes run: "
                f"{format_values(blocking_publishes)}; run the same erase again when they have ended"
            )
        self.erasure.freed_bytes = gc_result.bytes
        return self.erasure

    def _record_erased_keys(self) -> None:
        """Commit a log entry with the hashes of the keys that no earlier erasure recorded."""
        objects, name, column = self._objects, self._ref.name, self._plan.column
        key_hashes = {key_hash for keys in self._plan.get_typed_keys() for key_hash in hash_keys(name, keys)}

        def build_entry(history: History) -> Entry | None:
            erasures = [erasure for erasure in history.erasures if erasure["column"] == column]
            new_hashes = key_hashes - load_erased_hashes(objects, erasures)
            return store_erased_hashes(objects.store, column, new_hashes, self._reason) if new_hashes else None

        with acquire_claim(objects.store, name, self._single_writer):  # also probes the store's create-only writes
            commit_entry(objects, name, build_entry)

    def _replace_versions(self, plan: ErasurePlan) -> None:
        """Publish a successor of each version to replace, with the versions that it pins first."""
        successors: dict[Ref, Ref] = {}
        erased_rows = [(affected.table, affected.row_indices) for affected in plan.related_versions]
        self._get_erased_classes: Callable[..., Any] = cache(partial(find_erased_classes, erased_rows))
        for name, versions in groupby(plan.versions_to_replace, key=lambda affected: affected.ref.full_name):
            self._replace_versions_of_name(name, list(versions), plan, successors)

    def _replace_versions_of_name(
        self, name: str, versions: list[AffectedVersion], plan: ErasurePlan, successors: dict[Ref, Ref]
    ) -> None:
        """Replace `versions` and add their replacements to `successors`.

        One log entry both publishes the successors and purges the versions, so a reader always finds one of the two.
        """
        successor_versions: dict[Version, Version] = {}
        with acquire_claim(self._objects.store, name, self._single_writer) as (claim_id, uploader):
            run_cache: IndexRunCache = {}
            entries = {
                affected.record.version: self._write_successor(uploader, affected, plan, successors, run_cache)
                for affected in versions
            }

            def build_entry(history: History) -> Entry | None:
                nonlocal successor_versions
                check_claim(claim_id, history, Ref.parse(name))
                live_versions = [version for version in entries if history.records[version].is_live]
                successor_versions = _assign_successor_versions(history, live_versions)
                if not successor_versions:
                    return None
                return create_entry(
                    "purge",
                    versions=list(map(str, live_versions)),
                    reason=f"rows were erased: {self._reason}".removesuffix(": "),
                    successors=[entries[old] | {"version": str(new)} for old, new in successor_versions.items()],
                )

            commit_entry(self._objects, name, build_entry)
        for affected in versions:
            if affected.record.version in successor_versions:
                successor = replace(affected.ref, version=tuple(successor_versions[affected.record.version]))
                successors[affected.ref] = successor
                self.erasure.purged[self._format_full_ref(affected.ref)] = affected.reason
                self.erasure.successors[self._format_full_ref(affected.ref)] = self._format_full_ref(successor)

    def _write_successor(
        self,
        uploader: Uploader,
        affected: AffectedVersion,
        plan: ErasurePlan,
        successors: dict[Ref, Ref],
        run_cache: IndexRunCache,
    ) -> Entry:
        """Upload a copy of `affected` without the erased rows, and return its log entry, which is not yet numbered."""
        new_pins = {}
        for pin in affected.record.pins:
            current_pin = plan.resolve_successor(pin)
            new_pins[str(pin)] = str(successors.get(current_pin, current_pin))
        manifest = scrub_table(uploader, affected.table, affected.row_indices, plan.pack_rewriter, run_cache)
        scrubbed = Table(self._objects, manifest)
        manifest = inherit_classes(uploader, scrubbed, [affected.table], get_erased=self._get_erased_classes)
        manifest = replace(manifest, meta=_replace_strings(manifest.meta, new_pins))
        manifest = hash_imported_urls(uploader, Table(self._objects, manifest))
        manifest = prune_input_hashes(uploader, Table(self._objects, manifest))
        fields = store_manifest(uploader, Table(self._objects, manifest))
        fields |= plan.mask_sources(affected.record)
        if new_pins:
            fields["pins"] = list(new_pins.values())
        fields |= {"parent": None, "succeeds": str(affected.record.version)}
        return affected.record.entry | create_entry("publish", **fields)

    def _format_full_ref(self, ref: Ref) -> str:
        return str(replace(ref, store=self._ref.store))


def _assign_successor_versions(history: History, versions: list[Version]) -> dict[Version, Version]:
    """Map each of `versions` to the next unused revision of its schema number."""
    successor_versions: dict[Version, Version] = {}
    for version in versions:
        used_versions = [*history.records, *successor_versions.values()]
        last_revision = max(used.revision for used in used_versions if used.schema == version.schema)
        successor_versions[version] = Version(version.schema, last_revision + 1, 0)
    return successor_versions


def _replace_strings(value: Any, replacements: dict[str, str]) -> Any:
    """Return a copy of the JSON `value` in which each string that is a key of `replacements` is replaced."""
    if isinstance(value, dict):
        return {name: _replace_strings(item, replacements) for name, item in value.items()}
    if isinstance(value, list):
        return [_replace_strings(item, replacements) for item in value]
    return replacements.get(value, value) if isinstance(value, str) else value
