"""Planning an erasure: which versions contain bytes of the keys' rows, and which copies it cannot reach."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mldpfs.arrow.arrays import combine_chunks
from mldpfs.arrow.hashing import Indices
from mldpfs.arrow.types import get_decoded_type, is_sortable
from mldpfs.cache.object_reader import ObjectReader
from mldpfs.errors import Corrupt, InvalidArgument, format_values
from mldpfs.governance.gc import ReachableSet
from mldpfs.governance.lineage import LineageGraph, find_training_runs
from mldpfs.governance.run_exposure import ExposureFinder, group_models_by_exposure
from mldpfs.spec.objects import ObjectId
from mldpfs.spec.refs import Ref, Version
from mldpfs.table.erase.dictionaries import list_unused_dictionary_values, list_used_dictionary_values
from mldpfs.table.erase.pack_rewriter import PackRewriter
from mldpfs.table.erase.scrub import find_rows_with_values
from mldpfs.table.index.key_conversion import convert_keys, select_convertible_keys
from mldpfs.table.storage.table import Table
from mldpfs.table.update.edit import NO_ROWS
from mldpfs.versions.access.cache_eviction import load_table
from mldpfs.versions.commit.erased_keys import encode_keys
from mldpfs.versions.commit.source_names import KeySearch, mask_keys
from mldpfs.versions.log.history import History, VersionRecord
from mldpfs.versions.log.store_histories import find_pinning_packages, make_version_ref, read_confirmed_histories

ALWAYS_OUT_OF_REACH = (
    "exports, checkpoints and the sources that were imported",
    "the caches of other machines, until each next reads this dataset's log, and those of cache servers",
    "earlier copies of objects, if the bucket keeps versions, backups or replicas",
    "drafts in other databases or on other machines (they skip erased keys when published), and a database's backups",
    "keys quoted in messages, queries and conditions",
)


@dataclass
class AffectedVersion:
    """A live version of the dataset, of one of its parts, or of a package of either."""

    ref: Ref  # without its store
    record: VersionRecord
    table: Table
    row_indices: Indices  # the stored rows to erase
    reason: str = ""  # why it must be replaced; empty if it need not be


class ErasurePlan:
    """The versions that one round of an erasure replaces. `previous_plan` is the last round's, already executed."""

    def __init__(
        self,
        objects: ObjectReader,
        ref: Ref,
        keys: Sequence[Any],
        column: str | None,
        previous_plan: "ErasurePlan | None" = None,
    ) -> None:
        self._objects = objects
        self._keys = keys
        self._unsearchable_refs: list[Ref] = []
        self.histories = read_confirmed_histories(objects.store)
        self.dataset = ref.name
        self.column = self._choose_key_column(ref, column)
        self.related_versions = [self._inspect_version(related_ref) for related_ref in self._list_related_refs()]
        self._has_unknown_bytes = self._has_unsearchable_history(is_first_round=previous_plan is None)
        erased_rows = [(affected.table, affected.row_indices) for affected in self.related_versions]
        dirty_packs = previous_plan.pack_rewriter.dirty_packs if previous_plan else ()
        self.pack_rewriter: PackRewriter = PackRewriter(erased_rows, self._has_unknown_bytes, dirty_packs)
        self._erased_values: set[object] = set(previous_plan._erased_values if previous_plan else ())
        for table, row_indices in erased_rows:
            self._erased_values.update(list_used_dictionary_values(table, row_indices))
        self._key_search = KeySearch(key for keys in self.get_typed_keys() for key in encode_keys(keys))
        replaced_refs: set[Ref] = set()
        for affected in self.related_versions:
            affected.reason = self._explain_replacement(affected, replaced_refs)
            if affected.reason:
                replaced_refs.add(affected.ref)
        self.versions_to_replace = [affected for affected in self.related_versions if affected.reason]

    def get_record(self, ref: Ref) -> VersionRecord:
        return self.histories[ref.full_name].records[Version(*ref.version)]

    def resolve_successor(self, ref: Ref) -> Ref:
        """Return the last successor of `ref`, or `ref` itself if it has none or is in another store."""
        if ref.store or ref.full_name not in self.histories:
            return ref
        successor = self.histories[ref.full_name].get_last_successor(self.get_record(ref))
        return replace(ref, version=tuple(successor.version))

    def get_typed_keys(self) -> list[pa.Array]:
        """Return one array of the keys for each type that the key column has in a related version."""
        schemas = (affected.table.manifest.schema for affected in self.related_versions)
        key_types = {
            get_decoded_type(schema.field(self.column).type) for schema in schemas if self.column in schema.names
        }
        return [select_convertible_keys(self._keys, pa.field(self.column, key_type)) for key_type in key_types]

    def mask_sources(self, record: VersionRecord) -> dict[str, list[str]]:
        """Return the log field `sources` for the successor of `record`, without the keys."""
        names = [mask_keys(name, self._key_search.keys) for name in record.entry.get("sources", [])]
        return {"sources": names} if names else {}

    def find_absent_keys(self) -> list[Any]:
        """Return the keys that no live version has."""
        present_keys = set()
        for affected in self.related_versions:
            if len(affected.row_indices) and self.column in affected.table.reader_by_column:
                present_keys.update(encode_keys(affected.table.take(affected.row_indices, [self.column])[0]))
        keys_by_type = [encode_keys(keys) for keys in self.get_typed_keys() if len(keys) == len(self._keys)]
        return [key for key, *encodings in zip(self._keys, *keys_by_type) if present_keys.isdisjoint(encodings)]

    def describe_out_of_reach(self, find_exposure: ExposureFinder) -> list[str]:
        """Return one line for each category of copy that the erasure does not remove."""
        related_refs = {affected.ref for affected in self.related_versions}
        graph = LineageGraph(self.histories)
        names = self._list_dataset_and_parts()
        source_refs = [make_version_ref(name, record) for name in names for record in self._list_purged_records(name)]
        source_refs += [affected.ref for affected in self.versions_to_replace]
        descendants = dict.fromkeys(edge.child for edge in graph.walk(source_refs, up=False))
        derived_refs = [ref for ref in descendants if ref not in related_refs and graph.records[ref].is_live]
        runs = find_training_runs(self._objects.store, [*source_refs, *derived_refs])
        erased_rows = {affected.ref: affected.row_indices for affected in self.versions_to_replace}
        models = group_models_by_exposure(runs, erased_rows, find_exposure)
        items_by_category = {
            "derived datasets, which need an erasure of their own": derived_refs,
            f"versions without a column {self.column!r} that can be searched (see `on=`)": self._unsearchable_refs,
            "the same content under other keys": self._find_keys_with_same_content(),
            "the same content under other names": self._find_names_sharing_objects(related_refs),
            "linked files outside the store": [link.rpartition("\0")[2] for link in sorted(self.pack_rewriter.links)],
            "log entries whose `sources` name a key, which is not erased from them": [
                make_version_ref(name, record)
                for name in names
                for record in self.histories[name].records.values()
                if self._key_search.matches_any(record.entry.get("sources", []))
            ],
            "models trained on these rows": models["read"],
            "models whose runs had not reached these rows when they were recorded, but may have since": models[
                "pending"
            ],
        }
        lines = [
            f"{category}: {format_values(map(str, items), 50)}"
            for category, items in items_by_category.items()
            if items
        ]
        return [*lines, *ALWAYS_OUT_OF_REACH]

    def _choose_key_column(self, ref: Ref, column: str | None) -> str:
        """Return `column`, or by default the newest key column, after checking that the keys fit its type."""
        history = self.histories.get(ref.name, History([]))
        live_records = history.list_versions()
        if not live_records:  # parts outlive their dataset
            part_names = self._list_dataset_and_parts()[1:]
            live_records = [record for name in part_names for record in self.histories[name].list_versions()]
        if not live_records:
            history.resolve(ref)  # raises the error for a missing or purged name
        if any(record.role == "package" for record in live_records):
            raise InvalidArgument(f"{ref.name} is a package: erase from its dataset, which covers the package too")
        manifests = [load_table(self._objects, record).manifest for record in reversed(live_records)]
        keyed_manifests = [manifest for manifest in manifests if manifest.key and column in (None, manifest.key)]
        if not keyed_manifests:
            problem = "no key" if column is None else f"no version with the key {column!r}"
            raise InvalidArgument(f"{ref.name} has {problem}: publish it once with `key=` set to the key column")
        key = str(keyed_manifests[0].key)
        convert_keys(self._keys, keyed_manifests[0].schema.field(key))  # raises InvalidArgument for another type
        return key

    def _list_dataset_and_parts(self) -> list[str]:
        return [self.dataset, *(name for name in self.histories if name.startswith(f"{self.dataset}:"))]

    def _list_purged_records(self, name: str) -> list[VersionRecord]:
        return self.histories[name].list_versions((), "purged")

    def _list_related_refs(self) -> list[Ref]:
        """Return the live versions of the dataset, its parts and their packages, each after the versions it pins."""
        all_refs, live_refs = [], []
        for name in self._list_dataset_and_parts():
            all_refs += [make_version_ref(name, record) for record in self.histories[name].records.values()]
            live_refs += [make_version_ref(name, record) for record in self.histories[name].list_versions()]
        return live_refs + find_pinning_packages(self.histories, all_refs)

    def _has_unsearchable_history(self, is_first_round: bool) -> bool:
        """Return whether a purged version may have left bytes of these keys in shared packs or dictionaries.

        A purged version cannot be searched, so all unused bytes must then be removed. That applies after a plain
        purge, and after an interrupted erasure, which leaves pins to replaced versions.
        """
        for name in self._list_dataset_and_parts():
            if any(record.successor is None for record in self._list_purged_records(name)):
                return True
        pins = (pin for affected in self.related_versions for pin in affected.record.pins)
        return is_first_round and any(self.resolve_successor(pin) != pin for pin in pins)

    def _inspect_version(self, ref: Ref) -> AffectedVersion:
        """Find the keys' rows in one version, or record that it cannot be searched."""
        record = self.get_record(ref)
        table = load_table(self._objects, record)
        row_indices = self._find_row_indices(table)
        if row_indices is None and record.pins and not record.pins[0].store:
            with suppress(Corrupt):  # a part without a key has the same row indices as the version that it pins
                pinned_table = load_table(self._objects, self.get_record(record.pins[0]))
                if pinned_table.manifest.row_count == table.manifest.row_count:
                    row_indices = self._find_row_indices(pinned_table)
        if row_indices is None:
            self._unsearchable_refs.append(ref)
        return AffectedVersion(ref, record, table, NO_ROWS if row_indices is None else row_indices)

    def _find_row_indices(self, table: Table) -> Indices | None:
        """Return the rows that have the keys, or None if the key column is missing or cannot be searched."""
        if self.column not in table.reader_by_column:
            return None
        key_type = get_decoded_type(table.manifest.schema.field(self.column).type)
        if not is_sortable(key_type):
            return None
        keys = select_convertible_keys(self._keys, pa.field(self.column, key_type))
        return find_rows_with_values(table, self.column, keys)

    def _explain_replacement(self, affected: AffectedVersion, replaced_refs: set[Ref]) -> str:
        """Return why `affected` needs a successor, or an empty string if it does not."""
        if len(affected.row_indices):
            return f"holds {len(affected.row_indices):,} of the rows"
        if self.pack_rewriter.has_dirty_pack(affected.table) or self._has_erased_dictionary_value(affected.table):
            return "shares storage with deleted rows"
        if self._key_search.matches_imported(affected.table):
            return "has a key in the name of an imported file"
        if any(pin in replaced_refs or self.resolve_successor(pin) != pin for pin in affected.record.pins):
            return "pins a version that is replaced"
        return ""

    def _has_erased_dictionary_value(self, table: Table) -> bool:
        """Return whether a dictionary of `table` has an unused value that may belong to an erased row."""
        if self._has_unknown_bytes:
            return bool(list_unused_dictionary_values(table))
        return bool(self._erased_values and list_unused_dictionary_values(table) & self._erased_values)

    def _find_keys_with_same_content(self) -> list[Any]:
        """Return the other keys whose packed cells equal an erased cell, in each name's newest affected version."""
        removed_digests = pa.array(sorted(self.pack_rewriter.removed_digests), pa.binary(16))
        if not len(removed_digests):
            return []
        keys: dict[Any, None] = {}
        newest = {affected.ref.full_name: affected for affected in self.related_versions if len(affected.row_indices)}
        for affected in newest.values():
            table = affected.table
            if self.column not in table.reader_by_column:
                continue
            for column in table.manifest.packed_columns:
                reader = table.reader_by_column[column]
                for segment, cells in zip(reader.iter_segments(), reader.scan(), strict=True):
                    digests = combine_chunks(cells[0]).flatten()[0]
                    is_duplicate = pc.is_in(digests, value_set=removed_digests).to_numpy(False)
                    row_indices = np.setdiff1d(np.flatnonzero(is_duplicate) + segment.start, affected.row_indices)
                    keys.update(dict.fromkeys(table.take(row_indices, [self.column])[0].to_pylist()))
        return list(keys)

    def _find_names_sharing_objects(self, related_refs: set[Ref]) -> list[str]:
        """Return the names whose unrelated versions reference an object with erased bytes, so that gc retains it."""
        dirty_objects = {ObjectId.parse(pack).name for pack in self.pack_rewriter.dirty_packs}
        for affected in self.versions_to_replace:
            for reader in affected.table.group_readers:
                dirty_objects.update(
                    segment.object.name for segment, _ in reader.group_by_segment(affected.row_indices)
                )
        if not dirty_objects:
            return []
        names = []
        for name, history in self.histories.items():
            reachable = ReachableSet(self._objects)
            records = (
                record for record in history.list_versions() if make_version_ref(name, record) not in related_refs
            )
            if any(dirty_objects & reachable.add_version(name, record) for record in records):
                names.append(name)
        return names
