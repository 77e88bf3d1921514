"""Finding the parts of a SQL expression whose result depends on more than the row: the clock, chance or the session."""

from collections import defaultdict
from collections.abc import Collection
from functools import cache
from typing import NamedTuple

from mldpfs.table.query.sql_parser import SqlNode, open_cursor, parse_sql, walk_nodes

_NON_ROW_CLASSES = {"SUBQUERY", "WINDOW", "STAR", "POSITIONAL_REFERENCE"}
# DuckDB parses these as column names, and binds them as functions if there is no such column.
_KEYWORD_FUNCTIONS = {
    *("current_date", "current_time", "current_timestamp", "localtime", "localtimestamp"),
    *("current_catalog", "current_schema"),
}
# DuckDB's catalog lists these as consistent in some versions, or not at all.
_UNLISTED_FUNCTIONS = {
    *("current_localtime", "current_localtimestamp", "current_setting", "getvariable", "getenv", "version"),
    *("json_serialize_plan", "unnest", "unlist"),
}
# An overload for zoned times is listed as inconsistent because it reads the time zone, which the sandbox fixes.
_UNREPEATABLE_FUNCTIONS_SQL = """
    SELECT function_name, macro_definition, parameters FROM duckdb_functions()
    WHERE function_type = 'macro'
       OR stability = 'VOLATILE' AND function_name != 'error'
       OR stability = 'CONSISTENT_WITHIN_QUERY'
          AND (len(parameters) = 0 OR NOT regexp_matches(parameter_types::VARCHAR || return_type, 'TIME|DATE'))
"""


class _Catalog(NamedTuple):
    unrepeatable_functions: frozenset[str]
    macros: dict[str, list[tuple[str, list[str]]]]  # the definition and the parameter names of each overload


def find_unrepeatable(tree: SqlNode, column_names: Collection[str]) -> set[str]:
    """Return the names of the constructs in `tree` that can give different results for the same row."""
    classes = {node["class"].lower() for node in walk_nodes(tree) if node.get("class") in _NON_ROW_CLASSES}
    return classes | _find_unrepeatable_calls(tree, column_names, frozenset())


def _find_unrepeatable_calls(tree: SqlNode, variables: Collection[str], enclosing_macros: frozenset[str]) -> set[str]:
    keywords = _KEYWORD_FUNCTIONS - {name.lower() for name in variables}
    names = set()
    for node in walk_nodes(tree):
        names |= keywords & {name.lower() for name in node.get("column_names", ())[-1:]}
        if node.get("class") == "FUNCTION" and _is_unrepeatable_call(node, enclosing_macros):
            names.add(node["function_name"].lower())
    return names


def _is_unrepeatable_call(call: SqlNode, enclosing_macros: frozenset[str]) -> bool:
    name = call["function_name"].lower()
    if not name.isidentifier() or name in enclosing_macros:  # operators need no catalog, which is slow to load
        return False
    if name == "age":  # with one argument, it counts from today
        return len(call.get("children") or call.get("arguments", ())) < 2
    catalog = _load_catalog()
    if name in _UNLISTED_FUNCTIONS or name in catalog.unrepeatable_functions:
        return True
    for definition, parameters in catalog.macros.get(name, ()):
        body = parse_sql(f"SELECT {definition}")
        reads_table = any(node.get("type") in ("BASE_TABLE", "TABLE_FUNCTION") for node in walk_nodes(body))
        if body["error"] or reads_table or _find_unrepeatable_calls(body, parameters, enclosing_macros | {name}):
            return True
    return False


@cache
def _load_catalog() -> _Catalog:
    functions, macros = set(), defaultdict(list)
    with open_cursor() as cursor:
        for name, definition, parameters in cursor.execute(_UNREPEATABLE_FUNCTIONS_SQL).fetchall():
            if definition is None:
                functions.add(name)
            else:
                macros[name].append((definition, parameters))
    return _Catalog(frozenset(functions), dict(macros))
