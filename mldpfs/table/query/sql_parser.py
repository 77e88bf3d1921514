"""The DuckDB sandbox, and parsing SQL into DuckDB's syntax tree."""

import json
from collections.abc import Iterator
from typing import Any

import duckdb

from mldpfs.errors import InvalidArgument
from mldpfs.runtime.fork import ProcessLocal

SqlNode = dict[str, Any]  # of DuckDB's syntax tree

# SQL can reach no file, network or Python variable.
_SANDBOX_CONFIG = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "python_enable_replacements": False,
}


def open_sandbox(**config: Any) -> duckdb.DuckDBPyConnection:
    """Return a connection without external access. It uses UTC, so that all machines select the same rows."""
    connection = duckdb.connect(config=config | _SANDBOX_CONFIG)
    connection.execute("SET GLOBAL TimeZone = 'UTC'").fetchall()
    connection.execute("SET GLOBAL Calendar = 'gregorian'").fetchall()  # the default follows the locale
    return connection


# Connecting takes longer than a lookup. With one thread DuckDB starts none of its own, so a fork does no harm.
_shared_connection = ProcessLocal(lambda: open_sandbox(threads=1))


def open_cursor() -> duckdb.DuckDBPyConnection:
    """Return a new cursor on the sandbox that this process shares."""
    return _shared_connection.get().cursor()


def parse_sql(sql: str) -> SqlNode:
    """Return the syntax tree of SELECT statements. For invalid SQL, the tree describes the error."""
    with open_cursor() as cursor:
        [(text,)] = cursor.execute(f"SELECT json_serialize_sql({duckdb.ConstantExpression(sql)})").fetchall()
    try:
        tree: SqlNode = json.loads(text)
    except RecursionError:
        raise InvalidArgument("this SQL is nested too deeply: simplify it") from None
    return tree


def find_column_names(tree: SqlNode) -> set[str]:
    """Return the lowercase names in all column references of `tree`."""
    return {name.lower() for node in walk_nodes(tree) for name in node.get("column_names", ())}


def walk_nodes(tree: object) -> Iterator[SqlNode]:
    """Yield every node of a syntax tree, without recursion."""
    pending = [tree]
    while pending:
        node = pending.pop()
        if isinstance(node, dict):
            yield node
            pending.extend(node.values())
        elif isinstance(node, list):
            pending.extend(node)
