"""Views that divide a newer version into the rows that an earlier version had, and the rows added since."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import msgspec
import numpy as np
import pyarrow as pa

from mldpfs.arrow.hashing import Indices
from mldpfs.cache.disk import derive_cache_key
from mldpfs.errors import InvalidArgument
from mldpfs.runtime.pools import map_all
from mldpfs.table.query.selection import Mask, load_cached_selection
from mldpfs.table.query.view import View
from mldpfs.table.storage.table import Table


class _ReblockedTable(Table):
    """The rows that a table shares with its `earlier` version, in that version's blocks."""

    def __init__(self, table: Table, earlier: Table) -> None:
        super().__init__(table.objects, table.manifest)
        self._earlier = earlier

    def __reduce__(self) -> tuple[object, ...]:
        return _ReblockedTable, (Table(self.objects, self.manifest), self._earlier)

    @cached_property
    def blocks(self) -> pa.Table:
        return self._earlier.blocks

    @cached_property
    def block_starts(self) -> Indices:
        return self._earlier.block_starts


@dataclass(frozen=True)
class _RangeSelection:
    """The rows from `first_row_index` on."""

    counts: Indices
    first_row_index: int

    def mask(self, start: int, stop: int) -> Mask:
        return np.arange(start, stop) >= self.first_row_index


def rebase_view(earlier: View, current: View) -> View:
    """Return a view with the rows and blocks of `earlier`, and the columns and values of `current`."""
    selection = earlier.selection or _RangeSelection(earlier.block_row_counts, 0)
    identity = derive_cache_key(current.identity, "rows of", earlier.identity)
    return View(_ReblockedTable(current.table, earlier.table), current.columns, selection, identity)


def select_added_rows(earlier: View, later: View) -> View:
    """Return the view of the rows that `later` has and `earlier` lacks."""
    identity = derive_cache_key(later.identity, "without", earlier.identity)
    if earlier.selection is None and later.selection is None:
        counts = np.diff(np.maximum(later.table.block_starts, len(earlier)))
        return replace(later, selection=_RangeSelection(counts, len(earlier)), identity=identity)

    def iter_masks() -> Iterator[tuple[int, Mask]]:
        for start, stop in map(later.get_block_range, later.list_blocks()):
            yield start, _get_mask(later, start, stop) & ~_get_mask(earlier, start, stop)

    return replace(later, selection=load_cached_selection(later.table, identity, iter_masks), identity=identity)


def check_rows_kept(earlier: View, later: View, order_columns: Sequence[str], description: str) -> None:
    """Raise InvalidArgument unless each row of `earlier` is in `later`, at the same row index.

    The key identifies a row; without a key, all columns that both versions have do. The values of `order_columns`
    determine the order, so they must be equal too.
    """
    old, new = earlier.table, later.table

    def make_error(cause: str) -> InvalidArgument:
        return InvalidArgument(
            f"cannot move {description} in mid-epoch: {cause}. allow_changes=True needs every earlier row at its row "
            "index: pass the saved version, or start the new one without a state (in a Mix, under a new name)"
        )

    if new.manifest.row_count < old.manifest.row_count:
        raise make_error(f"it has {new.manifest.row_count:,} stored rows instead of {old.manifest.row_count:,}")
    common = [column for column in old.reader_by_column if column in new.reader_by_column]
    key_columns = [column for column in common if column == old.manifest.key] or common
    if not key_columns:
        raise make_error("the versions have no column in common")
    for column in dict.fromkeys([*key_columns, *order_columns]):
        if column not in common:
            raise make_error(f"the earlier version lacks the column {column!r}")
        ranges = _list_rewritten_ranges(old, new, column)
        for (start, stop), is_equal in zip(ranges, map_all("blocks", partial(_is_equal, old, new, column), ranges)):
            if not is_equal:
                raise make_error(f"the column {column!r} differs in the rows {start:,} to {stop:,}")
    if later.selection is not None:
        for start, stop in map(earlier.get_block_range, earlier.list_blocks()):
            if len(missing := np.flatnonzero(_get_mask(earlier, start, stop) & ~_get_mask(later, start, stop))):
                raise make_error(f"row {start + missing[0]:,} is no longer selected")


def _get_mask(view: View, start: int, stop: int) -> Mask:
    """Return whether `view` has each of the rows `start` to `stop`, which may lie past its last block."""
    mask = np.zeros(stop - start, np.bool_)
    if start < (end := min(stop, int(view.table.block_starts[-1]))):
        mask[: end - start] = True if view.selection is None else view.selection.mask(start, end)
    return mask


def _list_rewritten_ranges(old: Table, new: Table, column: str) -> list[tuple[int, int]]:
    """Return the row ranges of the segments of `column` in `old` that `new` does not share."""
    if old.reader_by_column[column].group == new.reader_by_column[column].group:
        return []
    shared = set(new.reader_by_column[column].iter_segments(0, old.manifest.row_count))
    return [segment[:2] for segment in old.reader_by_column[column].iter_segments() if segment not in shared]


def _is_equal(old: Table, new: Table, column: str, row_range: tuple[int, int]) -> bool:
    """Return whether both tables have the same values of `column` in `row_range`. NaN equals NaN."""
    first, second = (table.read(*row_range, [column]) for table in (old, new))
    if first.equals(second):
        return True
    first, second = old.materialize(first, row_range), new.materialize(second, row_range)
    return bool(first.equals(second) or _describe_values(first) == _describe_values(second))


def _describe_values(rows: pa.Table) -> bytes:
    """Return bytes that are equal for equal values, whatever their dictionaries, chunks and integer widths."""
    return msgspec.msgpack.encode(rows[0].to_pylist(), enc_hook=repr)
