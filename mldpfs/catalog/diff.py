"""Compares two versions."""

from dataclasses import dataclass

import pyarrow as pa

from mldpfs.catalog.members import Member
from mldpfs.spec.refs import Ref
from mldpfs.store.base import split_large_reads
from mldpfs.table.inspect.diff import diff_rows


@dataclass(frozen=True)
class Diff:
    """The differences between two versions, returned by `diff`. It is true if there are any.

    If the versions have no common key, rows are identified by index, and no row counts as changed.

    Attributes:
        old: The first version.
        new: The second version.
        key: The common key column, or None.
        added_columns: The type of each column that only `new` has.
        removed_columns: The type of each column that only `old` has.
        retyped_columns: The old and the new type of each column whose type changed.
        added: The keys that only `new` has.
        removed: The keys that only `old` has.
        changed: The keys whose rows differ in a column that both versions have.
    """

    old: Ref
    new: Ref
    key: str | None
    added_columns: dict[str, pa.DataType]
    removed_columns: dict[str, pa.DataType]
    retyped_columns: dict[str, tuple[pa.DataType, pa.DataType]]
    added: pa.Array
    removed: pa.Array
    changed: pa.Array

    def __bool__(self) -> bool:
        columns = self.added_columns, self.removed_columns, self.retyped_columns
        return any(map(len, (*columns, self.added, self.removed, self.changed)))


def diff_members(old: Member, new: Member) -> Diff:
    """Compare the schemas and the rows of two open versions."""
    old_types, new_types = ({field.name: field.type for field in member.table.manifest.schema} for member in (old, new))
    key = old.table.manifest.key if old.table.manifest.key == new.table.manifest.key else None
    with split_large_reads():
        rows = diff_rows(old.table, new.table, key)
    return Diff(
        old.ref,
        new.ref,
        key,
        {name: data_type for name, data_type in new_types.items() if name not in old_types},
        {name: data_type for name, data_type in old_types.items() if name not in new_types},
        {
            name: (old_types[name], data_type)
            for name, data_type in new_types.items()
            if old_types.get(name, data_type) != data_type
        },
        *rows,
    )
