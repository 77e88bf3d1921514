"""Drafts: unpublished changes that many processes make by key."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

import pyarrow as pa

from mldpfs.arrow.cast import cast_lossless
from mldpfs.arrow.detach import detach_rows
from mldpfs.catalog.dataset_writer import commit_upsert
from mldpfs.drafts.base_version import BaseVersion
from mldpfs.drafts.change_table import Change, ChangeTable
from mldpfs.drafts.database import open_database
from mldpfs.drafts.merge import (
    DraftSnapshot,
    build_snapshot,
    cast_draft_rows,
    filter_labelled_rows,
    merge_pending_rows,
    try_convert_dicts,
    unify_draft_schemas,
)
from mldpfs.errors import BadData, InvalidArgument, KeyNotFound, NotFound, format_values
from mldpfs.formats.python.data import convert_to_tables
from mldpfs.spec.refs import Ref, RefLike
from mldpfs.table.index.key_conversion import KeyOutOfRange, convert_keys, infer_key_field, list_keys
from mldpfs.table.index.key_lookup import ABSENT, find_first_indices
from mldpfs.table.write.layout import check_key_column, to_storable_schema
from mldpfs.versions.commit.erased_keys import encode_keys
from mldpfs.versions.commit.publisher import open_publisher
from mldpfs.versions.settings import Settings

log = logging.getLogger("mldpfs")
_MAX_ACCEPTED_SCHEMAS = 16


class Draft:
    """Unpublished changes to the newest version of a dataset or an annotation, returned by `draft`.

    A change is durable once its call returns. Threads may share a draft, and it can be forked and pickled.

    Attributes:
        ref: The name that the draft changes.
        key: The name of the key column.
    """

    def __init__(
        self,
        ref: RefLike,
        key: str | None,
        schema: pa.Schema | None,
        drafts: str | os.PathLike[str] | None,
        settings: Settings,
    ) -> None:
        self.ref, objects = settings.connect(ref)
        if self.ref.version:
            raise InvalidArgument(
                f"a draft always changes the newest version, got {self.ref}: open {replace(self.ref, version=())}"
            )
        self._settings = settings
        self._given_schema = schema and to_storable_schema(schema)
        self._table = ChangeTable(open_database(objects.store, drafts), self.ref.full_name)
        self._base = BaseVersion(self.ref, settings, self._given_schema, self._table.read_generation())
        key_column = self._base.key or self._table.read_key_column() or key
        if key_column is None:
            raise InvalidArgument(f"{self.ref} has no version and no draft: create one with `mldpfs.draft(..., key=)`")
        if key not in (None, key_column):
            raise InvalidArgument(f"{self.ref} has the key {key_column!r}, and a draft cannot change it to {key!r}")
        self.key: str = key_column
        self._table.register_key_column(key_column)
        self._accepted_schemas: list[pa.Schema] = []  # schemas already checked, for a draft without a base

    def __enter__(self) -> "Draft":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the database connection. The changes stay in the draft."""
        self._table.database.close()

    @property
    def pending(self) -> int:
        """The number of keys that were put or deleted since the last publish."""
        return self._table.count_changes()

    def put(self, rows: Any) -> None:
        """Add or replace whole rows, atomically.

        Args:
            rows: A dict for one row, or a list of dicts, an Arrow table or a DataFrame.

        Raises:
            BadData: A row lacks the key or a column, or has a value that its column cannot hold.
        """
        rows = [rows] if isinstance(rows, Mapping) else _make_replayable(rows)
        self._write_changes(
            lambda base: [
                Change(False, base.validate_rows(table, self.key)) for table in self._convert_rows(rows, base)
            ]
        )

    def delete(self, key: Any) -> None:
        """Delete rows by key. In an annotation, this removes their labels.

        Args:
            key: One key, or a list of keys.

        Raises:
            InvalidArgument: A key is None or has another type than the key column.
        """
        if keys := list_keys(key):
            self._write_changes(lambda base: [Change(True, self._make_key_table(keys, base))])

    def get(self, key: Any) -> dict[str, Any]:
        """Read one row from the draft, or else from the newest version.

        Args:
            key: A value of the key column's type.

        Returns:
            A dict of Python values by column name.

        Raises:
            KeyNotFound: No row has this key. It is a `KeyError`.
        """
        try:
            keys = self._make_key_table([key], self._base)[0]
        except KeyOutOfRange:
            raise KeyNotFound(f"the draft of {self.ref} has no row with the key {key!r}") from None
        change = self._table.read(encode_keys(keys)[0])
        base = self._get_current_base()  # read second: a row that has left the draft is in the base by now
        if change is None:
            rows = base.lookup_row(keys)
        else:
            rows = None if change.deleted else cast_draft_rows(change.rows, self._get_schema(base, self._table))
        if rows is None or (self.ref.part and not len(filter_labelled_rows(rows, self.key))):
            raise KeyNotFound(f"the draft of {self.ref} has no row with the key {key!r}")
        row: dict[str, Any] = rows.to_pylist()[0]
        return row

    def to_arrow(self, columns: Sequence[str] | None = None) -> pa.Table:
        """Read all rows as `publish` would write them.

        Args:
            columns: The columns to read. By default, all.

        Returns:
            The rows. For an annotation, only those that have a label.

        Raises:
            InvalidArgument: A column does not exist.
        """
        with self._table.database.lock_exclusive(self._table.id):
            base = self._reload_base()
            pending = self._read_snapshot(base, [])
        schema = pending.rows.schema
        if unknown := [name for name in columns or () if name not in schema.names]:
            raise InvalidArgument(
                f"there is no column {format_values(unknown)}: choose from {format_values(schema.names, 20)}"
            )
        names = schema.names if columns is None or self.ref.part else list(dict.fromkeys([self.key, *columns]))
        rows = pa.concat_tables(
            merge_pending_rows(base.scan(names), pending._replace(rows=pending.rows.select(names)), self.key)
        )
        rows = filter_labelled_rows(rows, self.key) if self.ref.part else rows
        return detach_rows(rows.select(schema.names if columns is None else columns))

    def publish(self, message: str = "", single_writer: bool = False) -> Ref:
        """Publish the changes made so far. Other writers can continue during the call.

        Args:
            message: A note for the new version's log entry.
            single_writer: Promise that no other process writes this name, on a store without create-only writes.

        Returns:
            The pinned reference of the new version, or of the newest version if nothing changed.

        Raises:
            NotFound: The name has no version, and its draft has no rows.
            Conflict: A concurrent writer made a conflicting change. Nothing was published.
        """
        included_changes: list[tuple[bytes, int]] = []
        # Hold the lock, or an older snapshot could be committed over a newer one.
        with self._table.database.lock_exclusive(self._table.id):
            base = self._reload_base()
            rows, deleted = self._read_snapshot(base, included_changes)
            if not included_changes and base.version is not None:
                log.warning("the draft of %s has no changes: if you expected some, check MLDPFS_DRAFTS", self.ref)
                return base.version
            if not len(rows) and base.version is None:
                raise NotFound(f"{self.ref} has no version, and its draft has no rows: put some first")
            with open_publisher(self.ref, self._settings, single_writer, message) as publisher:
                schema = self._given_schema if self._given_schema and base.version is None else rows.schema
                tables = (cast_lossless(pa.table(batch), schema) for batch in rows.to_batches())
                published = commit_upsert(publisher, self._settings, schema, tables, delete=deleted, key=self.key)
            self._table.delete_published(included_changes)
        return published

    def discard(self) -> None:
        """Drop all unpublished changes, including those of other writers."""
        self._table.discard()

    def _write_changes(self, make_changes: Callable[[BaseVersion], list[Change]]) -> None:
        """Store `make_changes(base)`. The write detects an outdated base itself, which saves a query."""
        base = self._base
        with suppress(BadData):  # the newest version may have the column or the key that this one lacks
            if base.is_current() and self._table.write(make_changes(base), self.key, base.generation):
                return
        while True:
            base = self._reload_base()
            if self._table.write(make_changes(base), self.key, base.generation):
                return

    def _get_current_base(self) -> BaseVersion:
        """Return the cached base, reloading it if another version was published."""
        base = self._base
        return base if self._table.read_generation() == base.generation and base.is_current() else self._reload_base()

    def _reload_base(self) -> BaseVersion:
        """Load and cache the newest version as the base."""
        base = BaseVersion(self.ref, self._settings, self._given_schema, self._table.read_generation())
        if base.key not in (None, self.key):
            raise InvalidArgument(f"the key of {self.ref} is now {base.key!r}: discard its draft, and open it again")
        self._table.register_key_column(self.key)
        self._base, self._accepted_schemas = base, []
        return base

    def _get_schema(self, base: BaseVersion, table: ChangeTable) -> pa.Schema:
        """Return the schema of `base`, or without one the unified schema of the draft's rows."""
        return base.schema or unify_draft_schemas(
            [*table.read_schemas(), pa.schema({self.key: base.key_type or pa.null()})]
        )

    def _read_snapshot(self, base: BaseVersion, included_changes: list[tuple[bytes, int]]) -> DraftSnapshot:
        """Read all changes in one transaction, and append the key and revision of each to `included_changes`."""
        with closing(self._table.database.clone()) as database, database.open_transaction(snapshot=True):
            snapshot = ChangeTable(database, self.ref.full_name)
            schema = self._get_schema(base, snapshot)
            if pa.types.is_null(schema.field(self.key).type):
                return DraftSnapshot(pa.schema({self.key: pa.string()}).empty_table(), pa.array([], pa.string()))
            pending = build_snapshot(snapshot.iter_changes(included_changes), self.key, schema)
        if not len(orphans := base.find_orphan_keys(pending.rows, self.key)):
            return pending
        log.warning(
            "%s: %s label(s) wait in the draft until the dataset has their rows again, or they are deleted: %s",
            *(self.ref, f"{len(orphans):,}", format_values(orphans[:9].to_pylist())),
        )
        orphan_keys = set(encode_keys(orphans))
        included_changes[:] = [change for change in included_changes if change[0] not in orphan_keys]
        return pending._replace(rows=pending.rows.filter(find_first_indices(pending.rows[self.key], orphans) == ABSENT))

    def _convert_rows(self, rows: Any, base: BaseVersion) -> Iterator[pa.Table]:
        """Convert the argument of `put` to Arrow tables."""
        if isinstance(rows, list):
            if not rows:
                return
            base.check_complete_rows(row for row in rows if isinstance(row, dict | Mapping))
            expected_schema = base.schema or next(iter(self._accepted_schemas), None)
            if (
                expected_schema is not None
                and (table := try_convert_dicts(rows, expected_schema, base.schema is None)) is not None
            ):
                yield table
                return
        schema, tables = convert_to_tables(rows, base.schema)
        if base.schema is not None:
            base.check_complete_rows([dict.fromkeys(schema.names)])
        yield from tables if base.schema is not None else self._check_new_schema(schema, tables, base)

    def _check_new_schema(self, schema: pa.Schema, tables: Iterable[pa.Table], base: BaseVersion) -> Iterator[pa.Table]:
        """Check rows for a draft without a base, where columns may be added and types may widen."""
        if self.key not in schema.names:
            raise BadData(f"each row needs the key {self.key!r}, and these have only {format_values(schema.names)}")
        candidate_schema = base.normalize_schema(schema, self.key)
        if candidate_schema not in self._accepted_schemas:
            if not pa.types.is_null(candidate_schema.field(self.key).type):
                check_key_column(candidate_schema, self.key)
            unify_draft_schemas([*self._table.read_schemas(), candidate_schema])
            self._accepted_schemas = [candidate_schema, *self._accepted_schemas][:_MAX_ACCEPTED_SCHEMAS]
        return (cast_lossless(table, candidate_schema) for table in tables)

    def _make_key_table(self, keys: list[Any], base: BaseVersion) -> pa.Table:
        """Convert `keys` to a table with only the key column."""
        if any(key is None for key in keys):
            raise InvalidArgument("a key cannot be None")
        key_type = base.key_type or self._get_schema(base, self._table).field(self.key).type
        key_field = infer_key_field(self.key, keys[0]) if pa.types.is_null(key_type) else pa.field(self.key, key_type)
        check_key_column(pa.schema([key_field]), self.key)
        return pa.table({self.key: convert_keys(keys, key_field)})


def _make_replayable(rows: Any) -> Any:
    """Return `rows` in a form that can be read again, because `put` retries if the base has changed."""
    if isinstance(rows, pa.RecordBatchReader):
        return rows.read_all()
    return list(rows) if isinstance(rows, Iterator | tuple) else rows
