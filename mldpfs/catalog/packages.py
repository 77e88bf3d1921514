"""Packages. A package's manifest references the segments of a dataset and its parts, so it reads like any dataset."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mldpfs.catalog.map_inputs import clear_stale_results, get_dependencies
from mldpfs.catalog.members import MADE_ON_KEY, RECIPE_KEY, RULE_KEY, Member, apply_default_store, copy_description
from mldpfs.catalog.part_storage import drop_key_column, realign_part
from mldpfs.catalog.splits import write_split
from mldpfs.errors import InvalidArgument, format_values
from mldpfs.spec.manifest import Manifest
from mldpfs.spec.refs import Ref, RefLike
from mldpfs.store.uploader import Uploader
from mldpfs.table.classes.numbering import inherit_classes
from mldpfs.table.query.view import View
from mldpfs.table.storage.table import Table
from mldpfs.table.update.columns import FILE_COLUMNS
from mldpfs.table.update.subset import write_subset
from mldpfs.table.write.join_columns import join_columns
from mldpfs.table.write.layout import select_columns
from mldpfs.versions.commit.publisher import Publisher

log = logging.getLogger("mldpfs")


def create_package(
    publisher: Publisher, dataset: RefLike, parts: Sequence[RefLike | Sequence[RefLike]], where: str | None
) -> Ref:
    """Resolve the references of the members, and publish their package. An item of `parts` may be a list."""
    refs: list[Any] = [dataset]
    for part in parts:
        refs += part if isinstance(part, list | tuple) else [part]
    members = Member.open_all([apply_default_store(ref, publisher.ref) for ref in refs], publisher.settings)
    return commit_package(publisher, members[0], members[1:], where)


def refresh_package(publisher: Publisher) -> Ref:
    """Publish the existing package again, with the newest version of each member."""
    if publisher.base is None or not (recipe := publisher.base.manifest.meta.get(RECIPE_KEY)):
        raise InvalidArgument(f"there is no package {publisher.ref} to refresh: name its dataset and parts")
    dataset, *parts = (replace(Ref.parse(name), version=()) for name in [recipe["dataset"], *recipe["parts"]])
    return create_package(publisher, dataset, parts, recipe["where"])


def commit_package(
    publisher: Publisher, dataset: Member, parts: Sequence[Member], where: str | None, **entry_fields: Any
) -> Ref:
    """Publish a package of `dataset` and `parts`, filtered by `where`. `entry_fields` go into the log entry."""
    _check_members(publisher.ref, dataset, parts)
    manifest = _assemble_manifest(publisher.uploader, dataset, parts, where)
    if manifest.row_count and where and not len(View.from_table(Table(publisher.objects, manifest))):
        log.warning("%s is empty: no row passes %r", publisher.ref, where)

    def build_manifest(base: Table | None) -> Manifest:
        if base is not None and RECIPE_KEY not in base.manifest.meta:
            raise InvalidArgument(f"{publisher.ref} is a dataset: give the package another name")
        return copy_description(base, manifest)

    return publisher.commit(
        build_manifest, role="package", pins=[member.ref for member in (dataset, *parts)], **entry_fields
    )


def _check_members(package: Ref, dataset: Member, parts: Sequence[Member]) -> None:
    """Raise InvalidArgument unless `dataset` and `parts` can form a package named `package`."""
    if package.part or package.name == dataset.ref.name:
        raise InvalidArgument(
            f"a package needs a name of its own, such as {dataset.ref.name}-v1, got {package.full_name}"
        )
    if dataset.ref.part or RECIPE_KEY in dataset.table.manifest.meta:
        raise InvalidArgument(f"`dataset` must be a dataset, but {dataset.ref} is a part or a package")
    for member in (dataset, *parts):
        if member.ref.store != package.store:
            raise InvalidArgument(
                f"a package must be in the store of its members, but {member.ref} is not in {package.store}"
            )
    for part in parts:
        if part.ref.part is None or part.ref.name != dataset.ref.name:
            raise InvalidArgument(f"{part.ref} is not an annotation or a split of {dataset.ref.name}")
    column_counts = Counter(name for part in parts for name in drop_key_column(part.table.manifest).schema.names)
    if duplicates := [name for name, count in column_counts.items() if count > 1]:
        raise InvalidArgument(
            f"more than one part has the column {format_values(duplicates)}: leave one out, or rename its column"
        )
    source = dataset.table.manifest
    if reserved := column_counts.keys() & {source.key, *(FILE_COLUMNS if source.kind == "files" else ())}:
        raise InvalidArgument(
            f"a part cannot replace the dataset's column {format_values(sorted(reserved))}: rename the part's"
        )


def _assemble_manifest(uploader: Uploader, dataset: Member, parts: Sequence[Member], where: str | None) -> Manifest:
    """Return a manifest with the columns of `dataset` and `parts`, and the rows that pass `where`."""
    objects, source = dataset.table.objects, dataset.table.manifest
    part_manifests = [drop_key_column(part.table.manifest) for part in _align_parts(uploader, dataset, parts)]
    retained_columns = set(source.schema.names).difference(*(manifest.schema.names for manifest in part_manifests))
    if replaced := [name for name in source.schema.names if name not in retained_columns]:
        log.warning("in this package, %s comes from a part and not from %s", format_values(replaced), dataset.name)
    joined = join_columns(
        uploader, [Table(objects, manifest) for manifest in (select_columns(source, retained_columns), *part_manifests)]
    )
    recipe = {"dataset": dataset.name, "parts": [part.name for part in parts], "where": where}
    tables = {name: pages for name, pages in source.tables.items() if name == "tree"}
    joined = replace(joined, tables=tables, meta={RECIPE_KEY: recipe})
    selected = (
        joined if where is None else write_subset(uploader, View.from_table(Table(objects, joined)).select(where=where))
    )
    return inherit_classes(uploader, Table(objects, selected), [member.table for member in (dataset, *parts)], "forget")


def _align_parts(uploader: Uploader, dataset: Member, parts: Sequence[Member]) -> list[Member]:
    """Return the parts aligned with `dataset`, with null for each `map` result whose inputs differ in this package."""
    objects = dataset.table.objects
    members = {dataset.ref.full_name: dataset}
    members |= {
        part.ref.full_name: Member(part.ref, Table(objects, _align_part(uploader, part, dataset))) for part in parts
    }
    visited = {dataset.ref.full_name}

    def clear_stale(name: str) -> None:  # inputs first: a result that is computed from a stale one is stale too
        if name in visited or name not in members:
            return
        visited.add(name)
        ref, table = members[name]
        for dependency in get_dependencies(table.manifest):
            clear_stale(Ref.parse(dependency["version"]).full_name)
        members[name] = Member(ref, Table(objects, clear_stale_results(uploader, table, members)))

    for part in parts:
        clear_stale(part.ref.full_name)
    return [members[part.ref.full_name] for part in parts]


def _align_part(uploader: Uploader, part: Member, dataset: Member) -> Manifest:
    """Return `part` aligned with `dataset`: a split rule is applied again, and other parts are matched by key."""
    manifest = part.table.manifest
    if RULE_KEY in manifest.meta and manifest.meta[MADE_ON_KEY] != dataset.name:
        return write_split(uploader, dataset, manifest.meta[RULE_KEY], part.table)
    return realign_part(uploader, part.table, dataset)
