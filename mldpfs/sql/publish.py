"""Publishes the result of a query as a dataset, an annotation or a split."""

from collections.abc import Sequence
from typing import Any

from mldpfs.catalog.annotations import commit_annotation
from mldpfs.catalog.dataset_writer import commit_rows, commit_upsert, write_rows
from mldpfs.catalog.members import open_dataset_of_part
from mldpfs.spec.refs import Ref
from mldpfs.sql.query import Query
from mldpfs.versions.access.resolved_version import ResolvedVersion
from mldpfs.versions.commit.publisher import Publisher


def publish_query(
    publisher: Publisher,
    query: Query,
    provided_versions: Sequence[ResolvedVersion],
    limit: int | None,
    key: str | None,
    upsert: bool,
) -> Ref:
    """Run `query` and publish its rows. `provided_versions` are the datasets among its `tables`."""
    target = publisher.ref
    inputs = [*query.inputs, *provided_versions]
    entry_fields: dict[str, Any] = {"inputs": [version.ref for version in inputs], "query": query.sql}
    with query.run(limit) as (schema, tables):
        if target.part:
            dataset_ref = None if upsert else _find_queried_dataset(inputs, target)
            dataset = open_dataset_of_part(target, publisher.settings, dataset_ref)
            return commit_annotation(publisher, dataset, schema, tables, upsert, **entry_fields)
        if upsert:
            return commit_upsert(publisher, publisher.settings, schema, tables, key=key, **entry_fields)
        manifest = write_rows(publisher, schema, tables, key, append=False)
        return commit_rows(publisher, manifest, append=False, **entry_fields)


def _find_queried_dataset(inputs: Sequence[ResolvedVersion], part: Ref) -> Ref | None:
    """Return the newest version of the dataset of `part` among `inputs`, if there is one."""
    versions = [version for version in inputs if (version.ref.store, version.ref.full_name) == (part.store, part.name)]
    return max(versions, key=lambda version: version.record.order_index).ref if versions else None
