"""The published version under a draft, and the validation of rows against it."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from mldpfs.arrow.cast import cast_lossless
from mldpfs.arrow.types import strip_dictionaries
from mldpfs.drafts.key_lookup import KeyLookup
from mldpfs.errors import BadData, InvalidArgument, NotFound, NotPermitted, format_values
from mldpfs.spec.refs import Ref
from mldpfs.table.index.key_lookup import ABSENT, lookup_row_indices
from mldpfs.table.update.upsert import check_new_paths, derive_file_sizes
from mldpfs.table.write.layout import to_storable_schema
from mldpfs.versions.commit.erased_keys import ErasedKeys
from mldpfs.versions.settings import Settings


class BaseVersion:
    """The newest version of a draft's name, if there is one. For an annotation, also its dataset's newest version.

    Read `generation` from the draft before constructing this, so that a publish in between is detected.
    """

    def __init__(self, ref: Ref, settings: Settings, schema: pa.Schema | None, generation: int) -> None:
        self._ref = ref
        self.generation = generation
        self._dataset = KeyLookup(replace(ref, part=None), settings) if ref.part else None
        try:
            self._newest: KeyLookup | None = KeyLookup(ref, settings)
        except NotFound:
            self._newest = None
        self._lookups = [lookup for lookup in (self._dataset, self._newest) if lookup is not None]
        self.version = self._newest.resolved_version.ref if self._newest else None
        key_source = self._dataset or self._newest
        self.key = key_source.key if key_source else None
        self.key_type = key_source.key_type if key_source else None
        erasures = key_source.resolved_version.history.erasures if key_source else []
        self._erased_keys = ErasedKeys(settings.open_reader(ref.store), ref.name, erasures)
        manifest = self._newest.resolved_version.table.manifest if self._newest else None
        if manifest and ("recipe" in manifest.meta or "rule" in manifest.meta):
            raise InvalidArgument(f"{ref} is a package or a split by rule: a draft changes a dataset or an annotation")
        self._is_file_dataset = manifest is not None and manifest.kind == "files"
        schema = manifest.schema if manifest else schema
        self.schema = schema and _strip_schema_dictionaries(schema)  # if None, the rows determine the columns
        self._required_columns = set(self.schema.names if self.schema else ())
        if self._is_file_dataset:
            self._required_columns.discard("size")

    def is_current(self) -> bool:
        """Return False once a newer version is known, or this one may no longer be read."""
        try:
            return all(lookup.is_newest() for lookup in self._lookups)
        except NotPermitted:
            return False

    def normalize_schema(self, schema: pa.Schema, key: str) -> pa.Schema:
        """Return the schema in which a draft without a fixed schema stores rows of `schema`."""
        schema = _strip_schema_dictionaries(to_storable_schema(schema))
        if self.key_type is None:
            return schema
        return schema.set(schema.get_field_index(key), pa.field(key, self.key_type))

    def check_complete_rows(self, rows: Iterable[Mapping[str, Any]]) -> None:
        """Raise BadData if a row lacks a column of the schema."""
        for row in rows:
            if not row.keys() >= self._required_columns:
                missing = format_values(sorted(self._required_columns - row.keys()))
                raise BadData(f"put replaces a whole row, and this one lacks {missing}: pass None for a null")

    def validate_rows(self, rows: pa.Table, key: str) -> pa.Table:
        """Return `rows` cast to the schema and without erased keys. Raise BadData if a publish would reject them."""
        if self.schema is not None:
            rows = cast_lossless(derive_file_sizes(rows) if self._is_file_dataset else rows, self.schema)
        if key not in rows.column_names or rows[key].null_count:
            raise BadData(f"each row needs a value in the key {key!r}")
        rows = self._erased_keys.drop_erased_rows(rows, key)
        self._erased_keys.log_skipped_keys(self._ref)
        if self._is_file_dataset and self._newest:
            check_new_paths(self._newest.resolved_version.table, rows[key].to_pylist())
        if self._dataset and (missing_keys := self._dataset.find_missing_keys(rows[key])):
            dataset_ref = self._dataset.resolved_version.ref
            raise BadData(f"{dataset_ref} has no row with the key {format_values(missing_keys)}: add the rows first")
        return rows

    def find_orphan_keys(self, rows: pa.Table, key: str) -> pa.ChunkedArray:
        """Return the keys of labels whose rows have left the dataset, except erased keys, which a publish skips."""
        keys = rows[key]
        if self._dataset is None:
            return keys[:0]
        keys = keys.filter(lookup_row_indices(self._dataset.resolved_version.table, keys) == ABSENT)
        keys = keys.filter(~self._erased_keys.compute_mask(keys))
        self._erased_keys.skipped_keys.clear()
        return keys

    def lookup_row(self, keys: pa.ChunkedArray) -> pa.Table | None:
        """Return the published row for the single key in `keys`, or None."""
        if self._newest is None:
            return None
        row_index = self._newest.lookup_row_index(keys[0].as_py())
        return None if row_index == ABSENT else self._newest.view.take_rows(np.array([row_index]))

    def scan(self, columns: list[str]) -> Iterator[pa.Table]:
        """Yield the published rows, checking the terms of use before each table."""
        if self._newest is not None:
            for rows in self._newest.view.select(columns).scan():
                self._newest.resolved_version.check_access()
                yield rows


def _strip_schema_dictionaries(schema: pa.Schema) -> pa.Schema:
    """Return `schema` with value types in place of dictionaries, which a serialized single row cannot include."""
    return pa.schema(field.with_type(strip_dictionaries(field.type)) for field in schema)
