"""Struct syntax for the fields of a `json` column: `meta.lang = 'en'` works whichever of the two types `meta` has.

A JSON field has no declared type, so it takes the type of the constants that it is compared with.
"""

import json
from typing import Any

import duckdb
import pyarrow as pa

from mldpfs.arrow.json_type import is_json
from mldpfs.errors import InvalidArgument

_COMPARISON_CLASSES = ("COMPARISON", "BETWEEN")
_COMPARISON_TYPES = ("COMPARE_IN", "COMPARE_NOT_IN", "OPERATOR_IS_NULL", "OPERATOR_IS_NOT_NULL")
_TEXT_FUNCTIONS = ("~~", "!~~", "~~*", "!~~*", "lower", "upper", "starts_with", "ends_with", "regexp_matches")
_MAX_EXACT_DOUBLE = 2**53


def rewrite_json_fields(sql: str, schema: pa.Schema, cursor: duckdb.DuckDBPyConnection) -> str:
    """Return the expression `sql` with each dotted reference to a JSON field replaced by its extraction.

    Raises:
        InvalidArgument: The expression does not determine the type of such a field.
    """
    statement = _parse_select(f"({sql}\n)", cursor)
    if not _rewrite_node(_get_select_list(statement), None, schema, cursor):
        return sql
    return _deserialize_select(statement, cursor).removeprefix("SELECT ")


def _rewrite_node(node: Any, parent: Any, schema: pa.Schema, cursor: duckdb.DuckDBPyConnection) -> bool:
    """Rewrite `node`, an operand of the expression `parent`, in place. Return whether it changed."""
    if not isinstance(node, dict | list):
        return False
    if not (isinstance(node, dict) and node.get("class") == "COLUMN_REF"):
        if isinstance(node, dict) and "class" in node:
            parent = node
        children = node.values() if isinstance(node, dict) else node
        return any([_rewrite_node(child, parent, schema, cursor) for child in children])  # noqa: C419
    names = node["column_names"]
    depth = _find_json_depth(names, schema)
    if depth is None or len(names) == 1:
        return False
    column = ".".join('"' + name.replace('"', '""') + '"' for name in names[:depth])
    pointer = "".join("/" + name.replace("~", "~0").replace("/", "~1") for name in names[depth:]) or "$"
    extraction = f"({column}->>{duckdb.ConstantExpression(pointer)})"
    sql_type = _infer_operand_type(node, parent, cursor)
    if sql_type is None:
        if depth == len(names):
            return False
        raise InvalidArgument(
            f"the type of the JSON field {'.'.join(names)} is unknown in this expression: "
            f"write {extraction} for text, or cast that, as in {extraction}::DOUBLE"
        )
    [replacement] = _get_select_list(_parse_select(f"CAST({extraction} AS {sql_type})", cursor))
    node.clear()
    node.update(replacement)
    return True


def _find_json_depth(names: list[str], schema: pa.Schema) -> int | None:
    """Return how many of the dotted `names` lead to a JSON value, or None if they lead to another type."""
    fields = schema
    for depth, name in enumerate(names, 1):
        data_type = next((field.type for field in fields if field.name.lower() == name.lower()), pa.null())
        if is_json(data_type):
            return depth
        fields = data_type if pa.types.is_struct(data_type) else ()
    return None


def _infer_operand_type(operand: Any, parent: Any, cursor: duckdb.DuckDBPyConnection) -> str | None:
    """Return the SQL type that the expression `parent` requires of `operand`, or None if that is ambiguous."""
    if parent is None:
        return None
    if parent.get("function_name") in _TEXT_FUNCTIONS:
        return "VARCHAR"
    if parent["class"] not in _COMPARISON_CLASSES and parent["type"] not in _COMPARISON_TYPES:
        return None
    operands = parent.get("children") or [parent.get(key) for key in ("left", "right", "input", "lower", "upper")]
    constants = [node for node in operands if node is not None and node is not operand]
    if any(node.get("child", node)["class"] != "CONSTANT" for node in constants):
        return None
    statement = _parse_select("NULL", cursor)
    _get_select_list(statement).extend(constants)
    [values] = cursor.execute(_deserialize_select(statement, cursor)).fetchall()
    sql_types = {_get_sql_type(value) for value in values if value is not None} or {"VARCHAR"}
    return sql_types.pop() if len(sql_types) == 1 else None


def _get_sql_type(constant: Any) -> str | None:
    if isinstance(constant, str):
        return "VARCHAR"
    if isinstance(constant, bool):
        return "BOOLEAN"
    return "DOUBLE" if hasattr(constant, "__float__") and abs(constant) < _MAX_EXACT_DOUBLE else None


def _parse_select(expression: str, cursor: duckdb.DuckDBPyConnection) -> Any:
    [(text,)] = cursor.execute("SELECT json_serialize_sql(?::VARCHAR)", [f"SELECT {expression}"]).fetchall()
    return json.loads(text)


def _deserialize_select(statement: Any, cursor: duckdb.DuckDBPyConnection) -> str:
    [(sql,)] = cursor.execute("SELECT json_deserialize_sql(?::JSON)", [json.dumps(statement)]).fetchall()
    return str(sql)


def _get_select_list(statement: Any) -> list[Any]:
    select_list: list[Any] = statement["statements"][0]["node"]["select_list"]
    return select_list
