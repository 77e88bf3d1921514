"""Deriving from a SQL condition the predicates on single columns that statistics and indexes can evaluate.

A comparison counts only if its meaning in DuckDB is certain. Where DuckDB rounds, the range is widened.
"""

import math
import re
from collections.abc import Callable
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any

import pyarrow as pa

from mldpfs.arrow.types import get_decoded_type, is_text
from mldpfs.table.query.pruning import CompoundPredicate, NullPredicate, Predicate, RangePredicate
from mldpfs.table.query.sql_parser import SqlNode
from mldpfs.table.storage.row_hashes import TICKS_PER_SECOND

Bounds = tuple[Any, Any]  # the stored values that enclose a literal

# Whether `column OP literal` has a lower bound and an upper bound.
_COMPARISON_BOUNDS = {
    "COMPARE_EQUAL": (True, True),
    "COMPARE_GREATERTHAN": (True, False),
    "COMPARE_GREATERTHANOREQUALTO": (True, False),
    "COMPARE_LESSTHAN": (False, True),
    "COMPARE_LESSTHANOREQUALTO": (False, True),
}
_TIME_PATTERN = re.compile(r"\d{4}-\d\d-\d\d(?P<time>[ T]\d\d:\d\d(:\d\d(\.\d{3}|\.\d{6})?)?)?")
_EXACT_NUMBER_PATTERN = re.compile(r"-?\d{1,20}(\.\d{1,12})?")
_LAST_CHARACTER = "\U0010ffff"


def extract_predicate(condition: SqlNode | None, schema: pa.Schema, table_name: str = "") -> Predicate:
    """Return a predicate that every row matching `condition` satisfies. `table_name` may qualify column names."""
    fields: dict[str, pa.Field | None] = {}
    for field in schema:
        fields[field.name.lower()] = None if field.name.lower() in fields else field  # ambiguous in SQL

    def resolve_field(node: SqlNode) -> pa.Field | None:
        *qualifiers, name = [part.lower() for part in node.get("column_names", [""])]
        return fields.get(name) if "column_names" in node and qualifiers in ([], [table_name.lower()]) else None

    return _convert_node(condition, resolve_field) if condition else None


def _convert_node(node: SqlNode, resolve_field: Callable[[SqlNode], pa.Field | None]) -> Predicate:
    """Return the predicate that `node` implies, or None if it implies none."""
    node_type = node["type"]
    if node_type in ("CONJUNCTION_AND", "CONJUNCTION_OR"):
        return CompoundPredicate(
            [_convert_node(child, resolve_field) for child in node["children"]], node_type == "CONJUNCTION_AND"
        )
    if node_type in _COMPARISON_BOUNDS:
        for column, literal, step in ((node["left"], node["right"], 1), (node["right"], node["left"], -1)):
            if (field := resolve_field(column)) and (bounds := _get_literal_bounds(field, literal)):
                low, high = (
                    bound if is_bounded else None
                    for bound, is_bounded in zip(bounds, _COMPARISON_BOUNDS[node_type][::step], strict=True)
                )
                return RangePredicate(field.name, [low], [high])
    if node_type == "COMPARE_BETWEEN" and (field := resolve_field(node["input"])):
        lower, upper = _get_literal_bounds(field, node["lower"]), _get_literal_bounds(field, node["upper"])
        return lower and upper and RangePredicate(field.name, [lower[0]], [upper[1]])
    if node_type == "COMPARE_IN" and (field := resolve_field(node["children"][0])):
        literal_bounds = [_get_literal_bounds(field, literal) for literal in node["children"][1:]]
        known_bounds = sorted(filter(None, literal_bounds))
        return (
            RangePredicate(field.name, *map(sorted, zip(*known_bounds)))
            if len(known_bounds) == len(literal_bounds)
            else None
        )
    if node_type in ("OPERATOR_IS_NULL", "OPERATOR_IS_NOT_NULL") and (field := resolve_field(node["children"][0])):
        return NullPredicate(field.name, node_type == "OPERATOR_IS_NULL")
    if node_type == "FUNCTION" and node["function_name"] in ("~~", "starts_with", "prefix", "^@"):
        return _convert_prefix_match(node, resolve_field)
    if (field := resolve_field(node)) and field.type == pa.bool_():
        return RangePredicate(field.name, [True], [True])
    return None


def _convert_prefix_match(node: SqlNode, resolve_field: Callable[[SqlNode], pa.Field | None]) -> Predicate:
    """Return the range of text that a `LIKE` or `starts_with` call can match."""
    arguments = node.get("children") or [argument["expression"] for argument in node.get("arguments", ())]
    if len(arguments) != 2 or not (field := resolve_field(arguments[0])) or not is_text(get_decoded_type(field.type)):
        return None
    if not (bounds := _get_literal_bounds(field, arguments[1])):
        return None
    prefix = re.split(r"[%_\\]", bounds[0])[0] if node["function_name"] == "~~" else bounds[0]
    stem = prefix.rstrip(_LAST_CHARACTER)
    return RangePredicate(field.name, [prefix], [stem[:-1] + chr(ord(stem[-1]) + 1) if stem else None])


def _parse_literal(node: SqlNode) -> tuple[str | None, str, str | None]:
    """Return a literal's kind as DuckDB 2 names it (None for another node), its text, and the type of its cast."""
    if node["type"] == "OPERATOR_CAST":
        literal_kind, text, inner_cast = _parse_literal(node["child"])
        cast = (node.get("type_expr") or {}).get("type_name") or (node.get("cast_type") or {}).get("id", "")
        if (cast, literal_kind, inner_cast) == ("BOOLEAN", "STRING", None) and text in (
            "t",
            "f",
        ):  # DuckDB 1's true and false
            return "BOOLEAN", "true" if text == "t" else "false", None
        return None if inner_cast else literal_kind, text, cast.lower()
    if node["type"] != "VALUE_CONSTANT":
        return None, "", None
    if "literal" in node:
        return node["literal"]["kind"], node["literal"].get("text", ""), None
    value_type, value = (
        node["value"]["type"],
        node["value"].get("value"),
    )  # DuckDB 1 gives the value in place of the text
    if value_type["id"] == "DECIMAL" and isinstance(value, int):
        return "NUMERIC", f"{Decimal(value).scaleb(-value_type['type_info']['scale']):f}", None
    if value_type["id"] == "DOUBLE":
        return "NUMERIC", f"{value:.17e}", None
    return {"VARCHAR": "STRING", "INTEGER": "INTEGER", "BIGINT": "INTEGER"}.get(value_type["id"]), str(value), None


def _get_literal_bounds(field: pa.Field, node: SqlNode) -> Bounds | None:
    """Return stored values of `field` that enclose the literal `node`, or None if its meaning is uncertain."""
    data_type = get_decoded_type(field.type)
    literal_kind, text, cast = _parse_literal(node)
    if pa.types.is_temporal(data_type) and literal_kind == "STRING":
        return _get_time_bounds(data_type, text, cast)
    if cast is not None:
        return None
    if literal_kind == "STRING" and is_text(data_type):
        return text, text
    if literal_kind == "BOOLEAN" and data_type == pa.bool_():
        return text == "true", text == "true"
    if literal_kind not in ("INTEGER", "NUMERIC"):
        return None
    if pa.types.is_floating(data_type) and re.fullmatch(r"-?[\d.]+(e[-+]?\d+)?", text.lower()):
        tolerance = abs(number := float(text)) * 1e-6 + 1e-37
        return (number - tolerance, number + tolerance) if math.isfinite(number) and abs(number) < 1e38 else None
    if (pa.types.is_integer(data_type) or pa.types.is_decimal(data_type)) and _EXACT_NUMBER_PATTERN.fullmatch(text):
        return (
            (int(text), int(text))
            if literal_kind == "INTEGER"
            else (math.floor(Decimal(text)), math.ceil(Decimal(text)))
        )
    return None


def _get_time_bounds(data_type: pa.DataType, text: str, cast: str | None) -> Bounds | None:
    """Return the stored integers that enclose a date or time literal, or None if its meaning is uncertain."""
    match = _TIME_PATTERN.fullmatch(text)
    if not match or cast not in (
        None,
        "timestamp",
        "timestamptz",
        "timestamp with time zone",
        *(() if match["time"] else ("date",)),
    ):
        return None
    try:
        seconds = (datetime.fromisoformat(text) - datetime(1970, 1, 1)) // timedelta(seconds=1)
    except ValueError:
        return None
    if pa.types.is_date32(data_type):
        return seconds // 86400, -(-(seconds + bool(match["time"])) // 86400)
    if pa.types.is_timestamp(data_type):
        return (seconds - 1) * TICKS_PER_SECOND[data_type.unit], (seconds + 2) * TICKS_PER_SECOND[data_type.unit]
    return None
