"""Assigning a version number to a manifest, and committing it to a name's log."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import pyarrow as pa

from mldpfs.arrow.types import is_dictionary_overflow
from mldpfs.cache.object_reader import ObjectReader
from mldpfs.errors import BadData, Conflict, InvalidArgument
from mldpfs.runtime.pools import submit_task
from mldpfs.spec.manifest import Manifest
from mldpfs.spec.objects import compute_digest
from mldpfs.spec.refs import Ref, RefLike, Version
from mldpfs.store.uploader import METADATA_RATIO, Uploader
from mldpfs.table.classes.numbering import inherit_classes
from mldpfs.table.inspect.equality import has_equal_rows
from mldpfs.table.query.view import View
from mldpfs.table.storage.table import Table
from mldpfs.versions.access.cache_eviction import load_table
from mldpfs.versions.commit.claims import acquire_claim, check_atomic, check_claim
from mldpfs.versions.commit.erased_keys import ErasedKeys
from mldpfs.versions.commit.upstream import UpstreamLogs, make_relative_ref
from mldpfs.versions.log.history import History, VersionRecord
from mldpfs.versions.log.log import Log, create_entry
from mldpfs.versions.log.offline_cache import cache_log
from mldpfs.versions.settings import Settings

MAX_MESSAGE_LENGTH = 10_000


class Publisher:
    """One publish to one name. Write objects with `uploader`, then `commit`."""

    def __init__(
        self,
        ref: Ref,
        objects: ObjectReader,
        log: Log,
        uploader: Uploader,
        claim_id: str,
        message: str,
        settings: Settings,
    ) -> None:
        self.ref = ref
        self.objects = objects
        self.uploader = uploader
        self.settings = settings
        self.claim_id = claim_id
        self._message = message
        self._log = log
        self._has_loaded_erased_keys = False
        self.history = History(self._log.entries)  # when the publish began
        self._base_record = self.history.get_newest()
        self.base = (
            load_table(objects, self._base_record) if self._base_record else None
        )  # the newest version at that time

    @cached_property
    def erased_keys(self) -> ErasedKeys:
        """The keys that `commit` excludes. Drop them from the input too, so that their bytes are never stored."""
        dataset = UpstreamLogs(self.ref, self.objects.store, self.settings, ()).dataset_history
        self._has_loaded_erased_keys = True
        return ErasedKeys(self.objects, self.ref.name, self.history.erasures + dataset.erasures)

    def commit(
        self,
        build: Callable[[Table | None], Manifest],
        relayout: bool = False,
        pins: Iterable[RefLike] = (),
        inputs: Iterable[RefLike] = (),
        **fields: Any,
    ) -> Ref:
        """Publish `build(newest version)`, calling it again after each conflict. `fields` go into the log entry.

        `pins` are a package's members or the version that a part is aligned with. `inputs` are other versions that it
        was computed from. A change of layout alone publishes nothing, unless `relayout` is set.
        """
        links = {
            field: list(dict.fromkeys(make_relative_ref(ref, self.ref.store) for ref in refs))
            for field, refs in {"pins": pins, "inputs": inputs}.items()
        }
        fields = {name: value for name, value in fields.items() if value is not None}
        fields.update({field: list(map(str, refs)) for field, refs in links.items() if refs})
        for _ in self._log.iter_commit_attempts():
            history = History(self._log.entries)
            self._check_can_commit(history)
            newest = history.get_newest()
            base = self._load_base(newest)
            table = Table(self.objects, build(base))
            role = fields.get("role") or (newest.role if newest else "dataset")
            # A part outlives the version that it is aligned with, so an existing pin may be purged.
            previous_pins = newest.pins if newest and role != "package" else []
            upstream_refs = [pin for pin in links["pins"] if pin not in previous_pins] + links["inputs"]
            upstream = UpstreamLogs(self.ref, self.objects.store, self.settings, upstream_refs)
            if not links["pins"]:  # with pins, the rows are the pinned version's, and `erase` replaces both
                table = self._remove_erased_rows(table, base, history)
            if role != "package":  # a package has the class numbers of its members
                table = self._assign_class_numbers(table, base, history)
            # A package is rebuilt from its members. Any other version may contain rows of its parent.
            inherits = upstream.collect_inherited_terms(None if role == "package" else newest)
            has_same_upstream = not newest or inherits.keys() == newest.entry.get("inherits", {}).keys()
            version = _choose_version(history, newest, base, table, relayout, has_same_upstream)
            if version in history.records:  # nothing changed
                break
            entry = create_entry(
                "publish",
                version=str(version),
                parent=str(newest.version) if newest else None,
                message=self._message,
                **store_manifest(self.uploader, table),
                **(fields | {"role": role}),
            )
            if inherits:
                entry["inherits"] = inherits
            if self._log.append(entry):
                break
        cache_log(self.objects, self._log)
        if self._has_loaded_erased_keys:
            self.erased_keys.log_skipped_keys(self.ref)
        return replace(self.ref, version=tuple(version))

    def _load_base(self, newest: VersionRecord | None) -> Table | None:
        """Return the table of `newest`, which differs from `base` only after another writer's commit."""
        if newest == self._base_record:
            return self.base
        return load_table(self.objects, newest) if newest else None

    def _assign_class_numbers(self, table: Table, base: Table | None, history: History) -> Table:
        """Return `table` with the class numbers of the last version, even if that one is archived."""
        source, same_schema = base, False
        if (live := history.list_versions()) and live[-1].entry["schema"] == _compute_schema_digest(table.manifest):
            source = base if live[-1] is history.get_newest() else load_table(self.objects, live[-1])
            same_schema = True
        sources = [source] if source else []
        manifest = inherit_classes(self.uploader, table, sources, "keep" if same_schema else "restart")
        return table if manifest.classes == table.manifest.classes else Table(self.objects, manifest)

    def _remove_erased_rows(self, table: Table, base: Table | None, history: History) -> Table:
        """Return `table` without the rows that have an erased key, including keys erased during this publish."""
        if history.erasures != self.history.erasures:
            self.erased_keys.load_erasures(history.erasures)
        if not len(rows := self.erased_keys.find_erased_rows(table, base)):
            return table
        from mldpfs.table.erase.scrub import erase_rows  # slow to import, and seldom needed

        return Table(self.objects, erase_rows(self.uploader, table, rows, any_pack=False))

    def _check_can_commit(self, history: History) -> None:
        """Raise Conflict if gc revoked the claim, or if the base version was purged."""
        check_claim(self.claim_id, history, self.ref)
        if self._base_record and not history.records[self._base_record.version].is_live:
            raise Conflict(f"{self.ref}@{self._base_record.version} was purged during this publish: run it again")


@contextmanager
def open_publisher(
    ref: RefLike, settings: Settings, single_writer: bool = False, message: str = ""
) -> Iterator[Publisher]:
    """Hold a claim on the name in `ref`, and yield a `Publisher` for its next version."""
    target, objects = settings.connect(ref)
    if target.version:
        raise InvalidArgument(f"versions are numbered when they are published: write to {replace(target, version=())}")
    if len(message) > MAX_MESSAGE_LENGTH:
        raise InvalidArgument(f"`message=` must have at most {MAX_MESSAGE_LENGTH:,} characters, got {len(message):,}")
    check_atomic(objects.store, single_writer)
    # The log may be read before the claim exists: a commit follows the last entry, so it sees any later purge.
    log = submit_task("objects", _read_log, objects, target.full_name)
    with acquire_claim(objects.store, target.full_name, single_writer) as (claim_id, uploader):
        try:
            yield Publisher(target, objects, log.result(), uploader, claim_id, message, settings)
        except pa.ArrowInvalid as error:
            if not is_dictionary_overflow(error):  # any step that concatenates batches may raise it
                raise
            raise BadData(
                "a dictionary column has more values than its index type can number: give it int32 indices"
            ) from error


def _read_log(objects: ObjectReader, name: str) -> Log:
    """Read the whole log, and prefetch the newest version's manifest into the cache."""
    log = Log(objects.store, name).refresh(confirm_end=True)
    if newest := History(log.entries).get_newest():
        objects.read(newest.manifest_id)  # into the cache
    return log


def store_manifest(uploader: Uploader, table: Table) -> dict[str, Any]:
    """Store the table's manifest, and return the fields that describe it in a `publish` entry."""
    manifest = table.manifest
    return {
        "manifest": str(uploader.put(manifest.to_bytes(), METADATA_RATIO, is_new=True)),
        "kind": manifest.kind,
        "schema": _compute_schema_digest(manifest),
        "rows": len(View.from_table(table)),
        "size": manifest.size,
    }


def _compute_schema_digest(manifest: Manifest) -> str:
    """Return the stored digest of the kind, key and columns. A change of it increments the schema number."""
    # Arrow's text of a type names a list's items, which Parquet and Arrow name differently.
    fields = [(field.name, str(field.type).replace("<element:", "<item:"), field.nullable) for field in manifest.schema]
    return compute_digest(repr((manifest.kind, manifest.key, fields)).encode())[:16]


def _choose_version(
    history: History,
    newest: VersionRecord | None,
    base: Table | None,
    new: Table,
    relayout: bool,
    has_same_upstream: bool,
) -> Version:
    """Return the number for the table `new`, which is the newest version's own if nothing changed."""
    if not history.records:
        return Version(1, 0, 0)
    highest = history.records[max(history.records)]
    schema = _compute_schema_digest(new.manifest)
    unchanged_rows = newest and base and newest.entry["schema"] == schema and has_equal_rows(base, new)
    if (
        newest
        and base
        and unchanged_rows
        and has_same_upstream
        and _has_equal_metadata(base.manifest, new.manifest, relayout)
    ):
        return newest.version
    if highest.entry["schema"] != schema:
        return Version(highest.version.schema + 1, 0, 0)
    if unchanged_rows and newest is highest:
        return highest.version._replace(patch=highest.version.patch + 1)
    return Version(highest.version.schema, highest.version.revision + 1, 0)


def _has_equal_metadata(old: Manifest, new: Manifest, relayout: bool) -> bool:
    """Return whether two manifests with equal rows are equivalent. With `relayout`, the layout counts too."""
    if relayout:
        return old == new
    if "recipe" in new.meta and old.classes != new.classes:
        return False
    return (old.meta, set(old.indexes), old.tables.get("tree", ()), old.schema.metadata or {}) == (
        new.meta,
        set(new.indexes),
        new.tables.get("tree", ()),
        new.schema.metadata or {},
    )
