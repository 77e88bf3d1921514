"""Split rules. A rule depends on one row at a time, so a row's split name is independent of all other rows."""

import math
from collections.abc import Callable, Mapping
from itertools import accumulate
from numbers import Real
from typing import Any

import numpy as np
import pyarrow as pa

from mldpfs.arrow.arrays import combine_chunks, to_numpy
from mldpfs.arrow.hashing import Indices
from mldpfs.arrow.types import get_decoded_type, is_bytes, is_number, is_text
from mldpfs.catalog.members import RULE_KEY, Member
from mldpfs.catalog.part_storage import has_only_grown, write_part
from mldpfs.errors import InvalidArgument, format_values
from mldpfs.spec.manifest import Group, Manifest
from mldpfs.store.uploader import Uploader
from mldpfs.table.index.key_lookup import ABSENT
from mldpfs.table.query.view import SPLIT_COLUMN, View
from mldpfs.table.storage.row_hashes import hash_rows
from mldpfs.table.storage.table import Table
from mldpfs.table.update.columns import scan_columns

Rule = dict[str, Any]  # `sides` ([name, weight or condition], in order), `by`, `tfx` and, once stored, `hashes`

MAX_SPLIT_NAMES = 1000
_TFX_DEFAULT_WEIGHTS = {"train": 2, "eval": 1}
_CSV_NULLS_KEY = "csv_nulls"  # a TFX rule without this key hashes an empty CSV cell as a Feature with no list
_SPLIT_SCHEMA = pa.schema({SPLIT_COLUMN: pa.string()})


def make_split_rule(sides: Mapping[str, float | str], by: str | None, tfx: bool) -> Rule:
    """Validate the arguments of `mldpfs.split`, and return the rule in its stored form."""
    sides = sides or (_TFX_DEFAULT_WEIGHTS if tfx else {})
    if not 0 < len(sides) <= MAX_SPLIT_NAMES or not all(isinstance(name, str) and name for name in sides):
        raise InvalidArgument(
            f"a split needs 1 to {MAX_SPLIT_NAMES:,} non-empty split names, as in train=8 eval=2, "
            f"got {format_values(sides) or None}"
        )
    if all(isinstance(value, str) for value in sides.values()):
        if by or tfx:
            raise InvalidArgument("`by=` and `tfx=True` need weights such as train=8, got SQL conditions")
        return {"sides": [[name, value] for name, value in sides.items()], "by": None, "tfx": False}
    weights = [float(value) for value in sides.values() if isinstance(value, Real) and 0 < float(value) < math.inf]
    if len(weights) != len(sides):
        raise InvalidArgument(
            f"a split's values must all be weights above 0 or all be SQL conditions, got {dict(sides)}"
        )
    if tfx and not all(weight.is_integer() for weight in weights):
        raise InvalidArgument(f"TFX weights count hash buckets and must be whole numbers, got {dict(sides)}")
    rule = {"sides": [[name, weight] for name, weight in zip(sides, weights, strict=True)], "by": by, "tfx": tfx}
    return rule | {_CSV_NULLS_KEY: "empty_list"} if tfx else rule


def write_split(uploader: Uploader, dataset: Member, rule: Rule, previous: Table | None = None) -> Manifest:
    """Apply `rule` to `dataset` and write the split.

    `previous` is the result of the same rule on another version. Its rows are reused if rows were only appended since.
    """
    if dataset.table.manifest.key == SPLIT_COLUMN:
        raise InvalidArgument(
            f"the key of {dataset.ref} is named {SPLIT_COLUMN!r}, which a split uses for its own column"
        )
    names = pa.array([name for name, _ in rule["sides"]], pa.string())
    make_assigner = _make_condition_assigner if _has_conditions(rule) else _make_hash_assigner
    columns, assign_splits = make_assigner(dataset, rule)
    rule = _record_hashed_type_family(dataset, rule, columns)
    is_reusable = previous and columns == [dataset.table.manifest.key] and has_only_grown(previous, dataset.table)
    prefix = previous if is_reusable else None
    assignments = map(assign_splits, scan_columns(dataset.table, columns, prefix.manifest.row_count if prefix else 0))
    tables = (
        pa.table([names.take(pa.array(indices, mask=indices == ABSENT))], schema=_SPLIT_SCHEMA)
        for indices in assignments
    )
    layout = Manifest(_SPLIT_SCHEMA, groups=(Group((SPLIT_COLUMN,)),), meta={RULE_KEY: rule})
    return write_part(uploader, dataset, layout, tables, prefix)


def _has_conditions(rule: Rule) -> bool:
    return isinstance(rule["sides"][0][1], str)


def _record_hashed_type_family(dataset: Member, rule: Rule, columns: list[str]) -> Rule:
    """Return `rule` with the type family of its hashed column, or raise if that family has changed.

    7 and "7" hash differently, so rows would silently change splits if a new import turned one into the other.
    """
    manifest = dataset.table.manifest
    if _has_conditions(rule) or columns != [rule["by"] or manifest.key]:
        return rule
    data_type = get_decoded_type(manifest.schema.field(columns[0]).type)
    if is_number(data_type):
        family = "floats" if rule["tfx"] and pa.types.is_floating(data_type) else "numbers"
    elif is_text(data_type) or is_bytes(data_type):
        family = "text"
    else:
        family = "timestamps" if pa.types.is_timestamp(data_type) else str(data_type)
    if rule.get("hashes", family) != family:
        raise InvalidArgument(
            f"the split hashes {rule['hashes']}, but {columns[0]!r} holds {family} in {dataset.name}, so rows would "
            "change splits: restore the column's type, or split again"
        )
    return rule | {"hashes": family}


def _make_condition_assigner(dataset: Member, rule: Rule) -> tuple[list[str], Callable[[pa.Table], Indices]]:
    """Return the input columns, and a function that gives each row the index of its first true condition."""
    from mldpfs.table.query.sql_expression import Condition  # DuckDB is slow to import

    conditions = [Condition(sql, dataset.table.manifest.schema) for _, sql in rule["sides"]]

    def assign_splits(rows: pa.Table) -> Indices:
        split_indices = np.full(len(rows), ABSENT)
        for split_index, condition in reversed(list(enumerate(conditions))):
            split_indices[to_numpy(combine_chunks(condition.evaluate(rows)).fill_null(False))] = split_index
        return split_indices

    return list(dict.fromkeys(column for condition in conditions for column in condition.columns)), assign_splits


def _make_hash_assigner(dataset: Member, rule: Rule) -> tuple[list[str], Callable[[pa.Table], Indices]]:
    """Return the input columns, and a function that gives each row the split index that its hash selects."""
    manifest, by = dataset.table.manifest, rule["by"]
    cumulative_weights = np.array(list(accumulate(weight for _, weight in rule["sides"])))
    hashed_column = by or (None if rule["tfx"] else manifest.key)
    columns = (
        list(View.from_table(dataset.table).check_columns([hashed_column])) if hashed_column else manifest.schema.names
    )
    schema = manifest.schema
    if rule["tfx"]:
        from mldpfs.formats.tfrecord import tfx_hash as tfx

        if _CSV_NULLS_KEY in rule and tfx.is_from_csv(schema):
            schema = tfx.mark_nulls_as_empty_lists(schema, scan_columns(dataset.table, columns, 0))

    def assign_splits(rows: pa.Table) -> Indices:
        if rule["tfx"]:
            buckets = tfx.compute_buckets(rows, int(cumulative_weights[-1]), by, schema)
            return cumulative_weights[:-1].searchsorted(buckets, "right")
        fractions = (hash_rows(rows, sorted(columns), "split") >> np.uint64(11)) / 2**53
        return np.asarray(np.searchsorted(cumulative_weights[:-1] / cumulative_weights[-1], fractions, "right"))

    return columns, assign_splits
