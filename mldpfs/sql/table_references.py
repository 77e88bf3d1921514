"""Finds the tables that a SELECT names, and the conditions that restrict which of their rows it needs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa

from mldpfs.errors import InvalidArgument
from mldpfs.table.query.predicates import extract_predicate
from mldpfs.table.query.pruning import CompoundPredicate, Predicate
from mldpfs.table.query.sql_parser import SqlNode, walk_nodes


class TableUse(NamedTuple):
    """One occurrence of a table in a statement."""

    alias: str
    condition: SqlNode | None  # rows that fail it cannot affect the result


def find_table_uses(statement: SqlNode) -> dict[str, list[TableUse]]:
    """Return the occurrences of each table name in `statement`, excluding common table expressions."""
    uses = defaultdict(list)
    conditions: dict[int, SqlNode] = {}
    pending: list[tuple[object, frozenset[str]]] = [(statement, frozenset())]
    while pending:
        node, cte_names = pending.pop()
        if isinstance(node, list):
            pending += ((child, cte_names) for child in reversed(node))
        if not isinstance(node, dict):
            continue
        if node.get("type") == "BASE_TABLE" and (node["schema_name"] or node["table_name"].lower() not in cte_names):
            if node["schema_name"]:
                raise InvalidArgument(f"put the reference in quotes: FROM '{node['schema_name']}.{node['table_name']}'")
            uses[node["table_name"]].append(TableUse(node["alias"] or node["table_name"], conditions.get(id(node))))
        if node.get("type") == "SELECT_NODE" and node["where_clause"] and not node["sample"]:
            conditions.update(
                {id(table): node["where_clause"] for table in _iter_filterable_tables(node["from_table"])}
            )
        if node.get("type") == "RECURSIVE_CTE_NODE":
            cte_names |= {node["cte_name"].lower()}
        for entry in node.get("cte_map", {}).get("map", ()):  # each CTE can refer only to the CTEs before it
            pending.append((entry["value"], cte_names))
            cte_names |= {entry["key"].lower()}
        pending += ((child, cte_names) for name, child in reversed(node.items()) if name != "cte_map")
    return uses


def extract_table_predicate(uses: Sequence[TableUse], schema: pa.Schema) -> Predicate:
    """Return a predicate that holds for every row that any of `uses` needs."""
    return CompoundPredicate([extract_predicate(use.condition, schema, use.alias) for use in uses], by_and=False)


def is_count_only(statement: SqlNode) -> bool:
    """Return whether `statement` reads one table and none of its columns, as `SELECT count(*) FROM pets` does."""
    select = statement["node"]
    if select["type"] != "SELECT_NODE" or select["from_table"]["type"] != "BASE_TABLE":
        return False
    tables = [node for node in walk_nodes(statement) if node.get("type") == "BASE_TABLE"]
    expression_classes = {node["class"] for node in walk_nodes(statement) if "class" in node}
    return (
        len(tables) == 1 and not tables[0].get("column_name_alias") and expression_classes <= {"FUNCTION", "CONSTANT"}
    )


def _iter_filterable_tables(source: SqlNode) -> Iterator[SqlNode]:
    """Yield the tables of a FROM clause whose rows reach its WHERE unchanged and do not affect other rows."""
    if source["sample"] or source.get("column_name_alias"):
        return
    if source["type"] == "BASE_TABLE":
        yield source
    elif source["type"] == "JOIN" and source["ref_type"] in ("REGULAR", "CROSS") and not source["alias"]:
        if source["join_type"] in ("INNER", "LEFT", "SEMI", "ANTI"):
            yield from _iter_filterable_tables(source["left"])
        if source["join_type"] == "INNER":
            yield from _iter_filterable_tables(source["right"])
