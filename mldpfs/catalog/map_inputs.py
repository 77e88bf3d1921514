"""Tracks the inputs of `map` results, so that a result becomes null in each row whose inputs have changed."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypedDict

import numpy as np

from mldpfs.arrow.hashing import Indices
from mldpfs.cache.object_reader import ObjectReader
from mldpfs.catalog.input_hashes import (
    find_rows_with_other_hash,
    make_hash_table_name,
    prune_input_hashes,
    update_input_hashes,
)
from mldpfs.catalog.label_matching import Labels
from mldpfs.catalog.members import COMPUTED_FROM_KEY, RECIPE_KEY, Member
from mldpfs.catalog.part_storage import set_rows_null
from mldpfs.errors import Corrupt, format_values
from mldpfs.spec.json_validation import matches_type
from mldpfs.spec.manifest import Manifest
from mldpfs.spec.refs import Ref
from mldpfs.store.uploader import Uploader
from mldpfs.table.index.key_lookup import lookup_row_indices
from mldpfs.table.inspect.diff import diff_rows
from mldpfs.table.inspect.equality import has_equal_rows
from mldpfs.table.storage.pages import read_pages
from mldpfs.table.storage.table import Table
from mldpfs.table.update.edit import NO_ROWS
from mldpfs.table.write.layout import select_columns
from mldpfs.versions.access.cache_eviction import load_table
from mldpfs.versions.log.store_histories import read_histories

log = logging.getLogger("mldpfs")

# {"results": columns of the part, "version": a version of the dataset or of another part, "inputs": its columns}
Dependency = dict[str, Any]


class _StoredDependency(TypedDict):
    results: list[str]
    version: str
    inputs: list[str]


def list_dependencies(source: Member, inputs: Sequence[str], results: Sequence[str], target: Ref) -> list[Dependency]:
    """Return the versions that the columns `inputs` of `source` come from, ignoring the key and `target` itself."""
    recipe = source.table.manifest.meta.get(RECIPE_KEY)
    version_by_column = dict.fromkeys(inputs, recipe["dataset"] if recipe else source.name)
    for name in recipe["parts"] if recipe else ():
        part = _load_version(source.table.objects, name)
        version_by_column |= {column: name for column in inputs if part is not None and column in part.reader_by_column}
    version_by_column.pop(source.table.manifest.key or "", None)
    return [
        {
            "results": list(results),
            "version": name,
            "inputs": [column for column in version_by_column if version_by_column[column] == name],
        }
        for name in dict.fromkeys(version_by_column.values())
        if Ref.parse(name).full_name != target.full_name
    ]


def get_dependencies(part: Manifest) -> list[Dependency]:
    """Return the validated `meta.computed_from` of `part`."""
    dependencies: list[Dependency] = part.meta.get(COMPUTED_FROM_KEY, [])
    if not matches_type(dependencies, list[_StoredDependency]):
        raise Corrupt(f"the version's manifest is malformed: meta.{COMPUTED_FROM_KEY} has the wrong shape")
    return dependencies


def set_dependencies(part: Manifest, dependencies: Sequence[Dependency]) -> Manifest:
    """Return `part` with these dependencies, each once."""
    distinct = [dependency for index, dependency in enumerate(dependencies) if dependency not in dependencies[:index]]
    meta = {name: value for name, value in part.meta.items() if name != COMPUTED_FROM_KEY}
    return replace(part, meta=meta | {COMPUTED_FROM_KEY: distinct} if distinct else meta)


def clear_stale_results(
    uploader: Uploader, part: Table, current: Mapping[str, Member], row_indices: Indices | None = None
) -> Manifest:
    """Return `part` with null for each result whose inputs differ in `current`, the members by name without version.

    `part` and the tables of `current` hold the same keys in the same rows. If given, only `row_indices` are checked.
    """
    dependencies = []
    for dependency in get_dependencies(part.manifest):
        if not (results := [column for column in dependency["results"] if column in part.reader_by_column]):
            continue
        if (member := current.get(Ref.parse(dependency["version"]).full_name)) is not None:
            if member.ref.part or member.name != dependency["version"]:  # a part may itself have stale results
                stale = _find_changed_rows(part, dependency, member)
                stale = stale if row_indices is None else np.intersect1d(stale, row_indices)
                part = Table(part.objects, set_rows_null(uploader, part, stale, results))
            dependency = dependency | {"version": member.name}
        dependencies.append(dependency)
    return set_dependencies(part.manifest, dependencies)


def record_input_hashes(uploader: Uploader, part: Table, previous: Table | None, labels: Labels | None) -> Manifest:
    """Return `part` with the input hashes of `previous`, updated for the rows that `labels` has written."""
    key = part.manifest.key
    dependencies = get_dependencies(part.manifest)
    if key is None or not dependencies:
        return replace(part.manifest, tables={})
    tables = {}
    for dependency in dependencies:
        name = make_hash_table_name(dependency)
        tables[name] = previous.manifest.tables.get(name, ()) if previous else ()
        if labels is None or set(labels.rows.column_names).isdisjoint(dependency["results"]):
            continue
        source = _load_version(part.objects, dependency["version"])
        if (
            source is not None
            and source.manifest.key == key
            and set(dependency["inputs"]) <= source.reader_by_column.keys()
        ):
            keys = part.take(labels.row_indices, [key])[0]
            tables[name] = update_input_hashes(uploader, tables[name], source, dependency["inputs"], keys)
        else:  # the entries of the written rows cannot be updated
            del tables[name]
    manifest = replace(part.manifest, tables=tables)
    if previous is None or previous.manifest.indexes.get(key) == manifest.indexes[key]:
        return manifest
    return prune_input_hashes(uploader, Table(part.objects, manifest))


def open_input_parts(objects: ObjectReader, dependencies: Sequence[Dependency]) -> list[Member]:
    """Return the live versions of parts that `dependencies` name."""
    refs = dict.fromkeys(Ref.parse(dependency["version"]) for dependency in dependencies)
    return [Member(ref, table) for ref in refs if ref.part and (table := _load_version(objects, str(ref)))]


def _find_changed_rows(part: Table, dependency: Dependency, member: Member) -> Indices:
    """Return the rows of `member` whose inputs differ from the dependency's version. Ignore dropped inputs."""
    table, key = member.table, member.table.manifest.key
    if not (inputs := [column for column in dependency["inputs"] if column in table.reader_by_column]):
        return NO_ROWS
    origin = _load_version(table.objects, dependency["version"])
    if origin is None and inputs == dependency["inputs"]:
        entries = read_pages(part.objects, part.manifest.tables.get(make_hash_table_name(dependency), ()))
        if entries is not None:
            return find_rows_with_other_hash(entries, table, inputs)
    if origin is None or origin.manifest.key != key:
        log.warning(
            "%s is null: it was computed from %s, which was purged or has another key; run map again",
            format_values(dependency["results"]),
            dependency["version"],
        )
        return np.arange(table.manifest.row_count)
    old, new = (
        Table(version.objects, select_columns(version.manifest, {key or "", *inputs})) for version in (origin, table)
    )
    if key is None:
        is_same = old.manifest.schema == new.manifest.schema and has_equal_rows(old, new)
        return NO_ROWS if is_same else np.arange(table.manifest.row_count)
    changes = diff_rows(old, new, key)
    return np.union1d(
        *(lookup_row_indices(table, keys) if len(keys) else NO_ROWS for keys in (changes.changed, changes.added))
    )


def _load_version(objects: ObjectReader, name: str) -> Table | None:
    """Return the pinned version `name`, or its successor after an erasure; None if it was purged."""
    ref = Ref.parse(name)
    history = read_histories(objects.store, [ref.full_name])[ref.full_name]
    record = history.get_last_successor(history.resolve(ref))
    return load_table(objects, record) if record.is_live else None
