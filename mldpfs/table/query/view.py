"""A view: selected columns and rows of a table. Streams, mounts and exports read only through views."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from mldpfs.arrow.arrays import combine_chunks, compute_offsets, from_indices, to_numpy
from mldpfs.arrow.detach import RetainedValues, collect_dictionary_values, has_ordered_dictionary
from mldpfs.arrow.hashing import Indices
from mldpfs.arrow.intervals import Intervals
from mldpfs.arrow.types import is_text
from mldpfs.cache.disk import derive_cache_key
from mldpfs.errors import Corrupt, InvalidArgument, format_values
from mldpfs.runtime.pools import map_with_prefetch
from mldpfs.spec.objects import compute_digest
from mldpfs.table.query.selection import Mask, Selection, StoredSelection, load_cached_selection
from mldpfs.table.storage.group_reader import GroupReader
from mldpfs.table.storage.table import Table

if TYPE_CHECKING:
    from mldpfs.table.query.pruning import Predicate

SPLIT_COLUMN = "split"
SELECTIVITY_KEY = "share"  # in a manifest's `meta`: the fraction of its packs' rows that it holds
_MIN_RANGE_BLOCKS = 0.25  # the minimum size of a row range, as a fraction of a block


@dataclass(frozen=True, eq=False)
class View:
    """Selected columns and rows of a table.

    A *row index* counts all rows of the table, and a *view index* counts only the rows of the view.
    """

    table: Table
    columns: tuple[str, ...]
    selection: Selection | None
    identity: str  # the same for the same rows, whatever the columns

    @classmethod
    def from_table(cls, table: Table) -> "View":
        """Return the view of all columns, and of the rows that the manifest selects."""
        manifest = table.manifest
        stored = StoredSelection(table, GroupReader(table.objects, manifest.selection)) if manifest.selection else None
        return cls(table, tuple(manifest.schema.names), stored, compute_digest(manifest.to_bytes()))

    def select(
        self, columns: Sequence[str] | None = None, where: str | None = None, split: str | None = None
    ) -> "View":
        """Return the view of `columns` for the rows that match the SQL condition `where` and are in `split`."""
        view = self if split is None else self._filter_by_split(split)
        view = view if where is None else view._filter_by_sql(where)
        return view if columns is None else replace(view, columns=self.check_columns(columns))

    def check_columns(self, columns: Sequence[str]) -> tuple[str, ...]:
        """Return `columns` as a tuple, or raise InvalidArgument unless they are distinct columns of the view."""
        if isinstance(columns, str) or not len(columns) or len(set(columns)) != len(columns):
            raise InvalidArgument(f"`columns` must be a list of one or more different names, not {columns!r}")
        known = set(self.columns)
        if unknown := [column for column in columns if column not in known]:
            raise InvalidArgument(
                f"there is no column {format_values(unknown)}: choose from {format_values(self.columns, 20)}"
            )
        return tuple(columns)

    @cached_property
    def schema(self) -> pa.Schema:
        schema = self.table.manifest.schema
        return pa.schema([schema.field(column) for column in self.columns], schema.metadata)

    @cached_property
    def block_row_counts(self) -> Indices:
        """The number of rows of the view in each block."""
        return np.diff(self.table.block_starts) if self.selection is None else self.selection.counts

    def __len__(self) -> int:
        return self.table.manifest.row_count if self.selection is None else int(self.block_row_counts.sum())

    @property
    def selectivity(self) -> float:
        """The fraction of the rows in its segments and packs that belong to the view."""
        manifest = self.table.manifest
        return len(self) / max(manifest.row_count, 1) * float(manifest.meta.get(SELECTIVITY_KEY, 1))

    @cached_property
    def whole_packs(self) -> bool:
        """Whether a reader of this view should fetch packs whole, even for a few of their cells."""
        return self.selectivity > 0.5 and self.table.manifest.size < self.table.objects.cache.max_bytes

    def get_block_range(self, block_index: int) -> tuple[int, int]:
        """Return the start and stop row index of a block."""
        start, stop = self.table.block_starts[block_index : block_index + 2].tolist()
        return start, stop

    def get_block_selection(self, block_index: int) -> Indices | None:
        """Return the indices of the view's rows within a block, or None if it has all of them."""
        start, stop = self.get_block_range(block_index)
        if self.selection is None or self.block_row_counts[block_index] == stop - start:
            return None
        if len(selected := np.flatnonzero(self.selection.mask(start, stop))) != self.block_row_counts[block_index]:
            raise Corrupt("this version's selection of rows does not match its manifest")
        return selected

    def read_stored_block(self, block_index: int) -> pa.Table:
        """Return the view's rows in a block, in stored form."""
        rows, selected = (
            self.table.read(*self.get_block_range(block_index), self.columns),
            self.get_block_selection(block_index),
        )
        return rows if selected is None else rows.take(from_indices(selected))

    def read_block(self, block_index: int) -> pa.Table:
        """Return the view's rows in a block, materialized."""
        stored = self.read_stored_block(block_index)
        return self.table.materialize(stored, self.get_block_range(block_index), self.whole_packs, self.ordered_values)

    @cached_property
    def ordered_values(self) -> RetainedValues:
        """The values of ordered dictionaries that the rows use. Every block retains them, and so their order."""
        columns = tuple(field.name for field in self.schema if has_ordered_dictionary(field.type))
        if not columns:
            return {}
        return collect_dictionary_values(map(replace(self, columns=columns).read_stored_block, self.list_blocks()))

    def list_blocks(self) -> list[int]:
        """Return the indices of the blocks that hold rows of the view."""
        block_indices: list[int] = np.flatnonzero(self.block_row_counts).tolist()
        return block_indices

    def scan(self, stored: bool = False, max_pending: int = 16) -> Iterator[pa.Table]:
        """Yield the blocks in order, materialized or in `stored` form, prefetching up to `max_pending`."""
        return map_with_prefetch(
            "blocks", self.read_stored_block if stored else self.read_block, self.list_blocks(), max_pending
        )

    def to_row_indices(self, view_indices: Indices) -> Indices:
        """Convert view indices to row indices."""
        if self.selection is None:
            return view_indices
        blocks = self.block_view_starts.searchsorted(view_indices, "right") - 1
        offsets = view_indices - self.block_view_starts[blocks]
        for block in np.unique(blocks).tolist():
            if (selected := self.get_block_selection(block)) is not None:
                offsets[blocks == block] = selected[offsets[blocks == block]]
        return offsets + self.table.block_starts[blocks]

    def contains_row(self, row_index: int) -> bool:
        """Return whether the view holds the row at `row_index`."""
        return self.selection is None or bool(self.selection.mask(row_index, row_index + 1)[0])

    def take_rows(self, row_indices: Indices, whole_packs: bool = False) -> pa.Table:
        """Return the rows at `row_indices`, materialized."""
        row_range = (int(row_indices.min()), int(row_indices.max()) + 1) if len(row_indices) else (0, 0)
        return self.table.materialize(self.table.take(row_indices, self.columns), row_range, whole_packs)

    def iter_row_ranges(self, columns: Sequence[str]) -> Iterator[tuple[int, int]]:
        """Yield row ranges that cover the table, each as long as is cheap to read for `columns`."""
        if any(column in self.table.manifest.packed_columns for column in columns):
            return map(self.get_block_range, self.list_blocks())
        finest_reader = max(
            (self.table.reader_by_column[column] for column in columns),
            key=lambda reader: sum(page.entry_count for page in reader.group.pages),
        )
        starts, table = finest_reader.read_segment_starts(), self.table
        # Small appends leave small segments, and each range costs a call of DuckDB or the like.
        bytes_before = np.interp(starts, table.block_starts, compute_offsets(to_numpy(table.blocks["bytes"])))
        is_range_start = np.diff(bytes_before // (table.manifest.block_bytes * _MIN_RANGE_BLOCKS), prepend=-1) > 0
        is_range_start[-1] = True
        return pairwise(starts[is_range_start].tolist())

    @cached_property
    def block_view_starts(self) -> Indices:
        """The first view index of each block, followed by the row count."""
        return compute_offsets(self.block_row_counts)

    def _apply_filter(self, rule: tuple[str, str], evaluate_masks: Callable[[], Iterator[tuple[int, Mask]]]) -> "View":
        """Return the view of the rows in `evaluate_masks`, which is cached under this view's identity and `rule`."""
        identity = derive_cache_key(self.identity, *rule)
        return replace(self, selection=load_cached_selection(self.table, identity, evaluate_masks), identity=identity)

    def iter_masks(
        self, columns: Sequence[str], condition: Callable[[pa.Table], pa.ChunkedArray], predicate: "Predicate" = None
    ) -> Iterator[tuple[int, Mask]]:
        """Yield masks of the view's rows that match `condition`, each after the index of its first row.

        `condition` must imply `predicate`, which decides the rows that are read.
        """
        from mldpfs.table.query.pruning import find_candidate_rows

        def evaluate(candidates: Intervals) -> tuple[int, Mask]:
            row_range = int(candidates.starts[0]), int(candidates.stops[-1])
            row_indices = candidates.to_indices() if len(candidates.starts) > 1 else None
            stored = (
                self.table.read(*row_range, columns) if row_indices is None else self.table.take(row_indices, columns)
            )
            result = combine_chunks(condition(self.table.read_packed_cells(stored, row_range)))
            mask = np.zeros(row_range[1] - row_range[0], np.bool_)
            mask[slice(None) if row_indices is None else row_indices - row_range[0]] = to_numpy(result) & to_numpy(
                result.is_valid()
            )
            return row_range[0], mask if self.selection is None else mask & self.selection.mask(*row_range)

        candidate_rows = find_candidate_rows(self.table, predicate)
        by_range = (candidate_rows.clamp(*row_range) for row_range in self.iter_row_ranges(columns))
        return map_with_prefetch(
            "blocks", evaluate, (candidates for candidates in by_range if len(candidates.starts)), max_pending=8
        )

    def list_row_indices(self) -> Indices:
        """Return the row index of each row of the view."""
        by_block = [np.zeros(0, np.int64), *map(self.list_block_row_indices, self.list_blocks())]
        return np.concatenate(by_block)

    def list_block_row_indices(self, block_index: int) -> Indices:
        """Return the row index of each of the view's rows in a block."""
        (start, stop), selected = self.get_block_range(block_index), self.get_block_selection(block_index)
        return np.arange(start, stop) if selected is None else selected + start

    def _filter_by_sql(self, sql: str) -> "View":
        def evaluate_masks() -> Iterator[tuple[int, Mask]]:
            from mldpfs.table.query.predicates import extract_predicate
            from mldpfs.table.query.sql_expression import Condition  # DuckDB is slow to import

            condition = Condition(sql, self.table.manifest.schema)
            return self.iter_masks(
                condition.columns, condition.evaluate, extract_predicate(condition.tree, self.table.manifest.schema)
            )

        return self._apply_filter(("where", sql), evaluate_masks)

    def _filter_by_split(self, name: str) -> "View":
        """Return the view of the rows in the split `name`, or raise InvalidArgument if there are none."""
        if SPLIT_COLUMN not in self.table.reader_by_column:
            raise InvalidArgument(f"split={name!r} needs a column named {SPLIT_COLUMN!r}, and this dataset has none")

        def evaluate_masks() -> Iterator[tuple[int, Mask]]:
            import pyarrow.compute as pc

            from mldpfs.table.query.pruning import RangePredicate

            text = str(name).encode()
            offsets = np.array([0, len(text)], np.int32)
            name_scalar = pa.Array.from_buffers(pa.string(), 1, [None, pa.py_buffer(offsets), pa.py_buffer(text)])[0]
            is_text_column = is_text(self.table.manifest.schema.field(SPLIT_COLUMN).type)
            predicate = RangePredicate(SPLIT_COLUMN, [str(name)], [str(name)]) if is_text_column else None
            return self.iter_masks(
                [SPLIT_COLUMN], lambda rows: pc.equal(rows[0].cast(pa.string()), name_scalar), predicate
            )

        view = self._apply_filter(("split", name), evaluate_masks)
        if not len(view):
            names = {
                value
                for row_range in self.iter_row_ranges([SPLIT_COLUMN])
                for value in self.table.read(*row_range, [SPLIT_COLUMN])[0].drop_null().unique().to_pylist()
            }
            raise InvalidArgument(f"no row is in the split {name!r}: the splits are {format_values(sorted(names))}")
        return view
