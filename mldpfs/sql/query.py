"""Runs one SELECT over references in a DuckDB sandbox."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa

from mldpfs.arrow.arrays import to_numpy
from mldpfs.arrow.detach import detach_rows
from mldpfs.arrow.json_type import contains_json
from mldpfs.errors import InvalidArgument, MldpfsError
from mldpfs.spec.refs import Ref
from mldpfs.sql.json_columns import restore_json_types
from mldpfs.sql.table_references import extract_table_predicate, find_table_uses, is_count_only
from mldpfs.sql.version_source import VersionSource
from mldpfs.table.query.pruning import Predicate
from mldpfs.table.query.sql_expression import reject_ambiguous_columns, summarize_error
from mldpfs.table.query.sql_parser import SqlNode, find_column_names, open_sandbox, parse_sql
from mldpfs.table.query.sql_types import to_sql_table
from mldpfs.table.query.view import View
from mldpfs.table.storage.table import Table
from mldpfs.versions.access.resolved_version import ResolvedVersion
from mldpfs.versions.settings import Settings

_MIN_BATCH_ROWS, _MAX_BATCH_ROWS = 16, 65536
_MAX_BATCH_BYTES = 256 << 20  # DuckDB fails on a batch with 2 GiB in one column
_PLACEHOLDER_BATCH_ROWS = 1 << 20
# DuckDB 1 passes comparisons of floats to Arrow, where NaN fails them all. In SQL, NaN is the greatest number.
# It also passes comparisons of JSON, for which Arrow has no kernel.
_PUSHES_DOWN_UNSAFE_FILTERS = duckdb.__version__.startswith("1.")


class Query:
    """One SELECT with its references resolved. It can access no other file or network address.

    Attributes:
        inputs: The versions that the statement names.
    """

    def __init__(self, sql: str, settings: Settings, tables: Mapping[str, Any] | None = None) -> None:
        statement = _parse_select(sql)
        self.sql = sql
        self.inputs: list[ResolvedVersion] = []
        self._read_errors: list[MldpfsError] = []
        self._row_size_bytes = 0
        self._reads_json = False
        self._tables = {name: self._adapt_table(table) for name, table in (tables or {}).items()}
        provided_names = {name.lower() for name in self._tables}
        for name, uses in find_table_uses(statement).items():
            if name.lower() in provided_names:
                continue
            version = ResolvedVersion(Ref.parse(name), settings)
            self.inputs.append(version)
            schema = version.table.manifest.schema
            reject_ambiguous_columns(schema, find_column_names(statement))
            if is_count_only(statement):
                self._tables[name] = _make_placeholder_rows(len(View.from_table(version.table)))
            else:
                self._tables[name] = self._open_source(version, extract_table_predicate(uses, schema))
        if len({name.lower() for name in self._tables}) < len(self._tables):
            raise InvalidArgument(
                f"SQL cannot distinguish table names that differ only in case, got {sorted(self._tables)}: "
                "use the same spelling for each table"
            )

    @contextmanager
    def run(self, limit: int | None = None) -> Iterator[tuple[pa.Schema, Iterator[pa.Table]]]:
        """Execute the statement, and yield the schema of the result and an iterator over its first `limit` rows."""
        with open_sandbox() as connection, self._translate_errors():
            for name, table in self._tables.items():
                if _PUSHES_DOWN_UNSAFE_FILTERS and isinstance(table, VersionSource | pa.Table):
                    _block_unsafe_pushdown(connection.from_arrow(table), table.schema).create_view(name)
                else:
                    connection.register(name, table)
            result = connection.sql(self.sql)
            if limit is not None:
                result = result.limit(limit)
            batch_row_count = _MAX_BATCH_BYTES // max(self._row_size_bytes, 1)
            reader = result.to_arrow_reader(min(max(batch_row_count, _MIN_BATCH_ROWS), _MAX_BATCH_ROWS))
            schema = restore_json_types(reader.schema, result.types) if self._reads_json else reader.schema

            def iter_tables() -> Iterator[pa.Table]:
                with self._translate_errors(OSError):
                    for batch in reader:
                        rows = detach_rows(pa.table(batch))
                        yield rows.cast(schema) if self._reads_json else rows

            yield schema, iter_tables()

    def _adapt_table(self, table: Any) -> Any:
        """Return a value of `tables` with types that DuckDB reads exactly."""
        if isinstance(table, ResolvedVersion):
            return self._open_source(table, None)
        if not isinstance(table, pa.Table | pa.RecordBatch):
            return table
        self._reads_json |= any(map(contains_json, table.schema.types))
        return to_sql_table(pa.table(table))

    def _open_source(self, version: ResolvedVersion, predicate: Predicate) -> VersionSource:
        self._row_size_bytes += _estimate_max_row_size(version.table)
        self._reads_json |= any(map(contains_json, version.table.manifest.schema.types))
        return VersionSource(version, predicate, self._read_errors)

    @contextmanager
    def _translate_errors(self, *extra_error_types: type[Exception]) -> Iterator[None]:
        """Raise the original error of a failed read, of which DuckDB keeps only the text, or else InvalidArgument."""
        try:
            yield
        except (duckdb.Error, pa.ArrowException, *extra_error_types) as error:
            if self._read_errors:
                raise self._read_errors[0] from None
            raise InvalidArgument(f"the query failed: {summarize_error(error)}") from error


def _parse_select(sql: str) -> SqlNode:
    """Return the syntax tree of `sql`, which must be a single SELECT."""
    parsed = parse_sql(sql)
    if parsed["error"] and parsed["error_type"] == "parser":
        raise InvalidArgument(
            f"the query is not valid SQL: {parsed['error_message']} (a reference goes in quotes: FROM 'pets@1')"
        )
    if parsed["error"] or len(parsed["statements"]) != 1:
        raise InvalidArgument("the query must be one SELECT statement: to publish its result, use `into=REF`")
    statement: SqlNode = parsed["statements"][0]
    return statement


def _block_unsafe_pushdown(relation: duckdb.DuckDBPyRelation, schema: pa.Schema) -> duckdb.DuckDBPyRelation:
    """Wrap each column with floats or JSON in an identity expression, through which DuckDB pushes no filter."""
    expressions = []
    for name, data_type in zip(relation.columns, schema.types, strict=True):
        quoted = '"' + name.replace('"', '""') + '"'
        expressions.append(f"[{quoted}][1] AS {quoted}" if _is_unsafe_to_filter(data_type) else quoted)
    return relation.project(", ".join(expressions))


def _is_unsafe_to_filter(data_type: pa.DataType) -> bool:
    if pa.types.is_struct(data_type):
        return any(_is_unsafe_to_filter(field.type) for field in data_type)
    value_type = data_type.value_type if pa.types.is_dictionary(data_type) else data_type
    return bool(pa.types.is_floating(value_type) or value_type == pa.json_())


def _estimate_max_row_size(table: Table) -> int:
    """Return the largest mean size of a block's rows, in bytes."""
    return int((to_numpy(table.blocks["bytes"]) // np.diff(table.block_starts)).max(initial=0))


def _make_placeholder_rows(row_count: int) -> pa.RecordBatchReader:
    """Return `row_count` null rows for `count(*)`, for which DuckDB would otherwise read a whole column."""
    batch = pa.record_batch({"blank": pa.nulls(_PLACEHOLDER_BATCH_ROWS)})
    batches = (batch[: row_count - start] for start in range(0, row_count, len(batch)))
    return pa.RecordBatchReader.from_batches(batch.schema, batches)
