"""SQL expressions over one row's columns, such as a `where` condition, evaluated by DuckDB in a sandbox."""

from collections import Counter

import duckdb
import pyarrow as pa

from mldpfs.arrow.json_type import contains_json
from mldpfs.errors import InvalidArgument, format_values
from mldpfs.table.query.json_fields import rewrite_json_fields
from mldpfs.table.query.repeatability import find_unrepeatable
from mldpfs.table.query.sql_parser import SqlNode, find_column_names, open_cursor, parse_sql
from mldpfs.table.query.sql_types import to_sql_table


def reject_ambiguous_columns(schema: pa.Schema, mentioned: set[str]) -> None:
    """Reject `mentioned` columns that differ only in case: DuckDB takes the first for either, even in quotes."""
    counts = Counter(name.lower() for name in schema.names)
    if ambiguous := [name for name in schema.names if counts[name.lower()] > 1 and name.lower() in mentioned]:
        raise InvalidArgument(
            f"SQL cannot distinguish the columns {format_values(ambiguous)}, which differ only in case: rename one"
        )


def summarize_error(error: Exception) -> str:
    """Return the first paragraph of a DuckDB error, on one line."""
    return str(error).split("\n\n")[0].replace("\n", " ")


class Expression:
    """A validated SQL expression over the columns of one row. Threads may share it."""

    _name = "the expression"

    def __init__(self, sql: str, schema: pa.Schema) -> None:
        self.sql = sql
        self.tree = self._parse()
        mentioned = find_column_names(self.tree)
        reject_ambiguous_columns(schema, mentioned)
        self.columns = [name for name in schema.names if name.lower() in mentioned]
        self._reject_unrepeatable()
        self._executed_sql = sql
        if any(contains_json(schema.field(name).type) for name in self.columns):
            with open_cursor() as cursor:
                self._executed_sql = rewrite_json_fields(sql, schema, cursor)
        self._hint = f" (the columns are {format_values(schema.names, 20)})"
        self._is_constant = not self.columns
        if self._is_constant:  # one column is still read, for the row count
            self.columns = schema.names[:1]
        self.type = self.evaluate(pa.Table.from_batches([], schema).select(self.columns)).type

    def evaluate(self, rows: pa.Table) -> pa.ChunkedArray:
        """Return a value for each of the materialized `rows`, which must include `columns`."""
        rows = (
            pa.table([pa.nulls(len(rows))], ["blank"]) if self._is_constant else to_sql_table(rows.select(self.columns))
        )
        try:
            with open_cursor() as cursor:
                result = cursor.from_arrow(rows).select(duckdb.SQLExpression(self._executed_sql)).to_arrow_table()
        except duckdb.Error as error:
            hint = self._hint if isinstance(error, duckdb.BinderException) else ""
            raise InvalidArgument(
                f"{self._name} {self.sql!r} cannot be evaluated: {summarize_error(error)}{hint}"
            ) from error
        if result.num_columns != 1 or len(result) != len(rows):
            raise InvalidArgument(f"{self._name} {self.sql!r} must give one value for each row")
        return result.column(0)

    def _parse(self) -> SqlNode:
        """Return the syntax tree of `sql`, or raise InvalidArgument unless it is one expression."""
        if not isinstance(self.sql, str):
            raise InvalidArgument(f"{self._name} must be SQL text, not a {type(self.sql).__name__}")
        try:
            duckdb.SQLExpression(self.sql)
        except duckdb.Error as error:
            raise InvalidArgument(f"{self._name} {self.sql!r} cannot be evaluated: {summarize_error(error)}") from error
        parsed = parse_sql(f"SELECT ({self.sql}\n)")
        if parsed["error"]:
            raise InvalidArgument(f"{self._name} {self.sql!r} is not one SQL expression: {parsed['error_message']}")
        tree: SqlNode = parsed["statements"][0]["node"]["select_list"][0]
        return tree

    def _reject_unrepeatable(self) -> None:
        if unrepeatable := find_unrepeatable(self.tree, self.columns):
            raise InvalidArgument(
                f"{self._name} {self.sql!r} must depend on its row alone, so that it always gives the same result: "
                f"remove {', '.join(sorted(unrepeatable))} (to sample, use hash(column) % 100 < 10)"
            )


class Condition(Expression):
    """An expression that is true, false or null for each row."""

    _name = "where"

    def __init__(self, sql: str, schema: pa.Schema) -> None:
        super().__init__(sql, schema)
        if self.type != pa.bool_():
            raise InvalidArgument(f"where {sql!r} must be true or false for each row, like \"label = 'cat'\"")
