"""Finding the rows that can satisfy a predicate from statistics and indexes. The result may hold extra rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mldpfs.arrow.arrays import combine_chunks
from mldpfs.arrow.intervals import Intervals
from mldpfs.table.index.runs import IndexReader
from mldpfs.table.index.search import find_overlapping_ranges, to_comparable_values
from mldpfs.table.storage.group_reader import GroupReader, Segment
from mldpfs.table.storage.table import Table


@dataclass(frozen=True)
class RangePredicate:
    """The column lies in one of the sorted, inclusive ranges. None is unbounded; times are their stored integers."""

    column: str
    lows: Sequence[Any]
    highs: Sequence[Any]


@dataclass(frozen=True)
class NullPredicate:
    """The column is null, or is not null."""

    column: str
    is_null: bool


@dataclass(frozen=True)
class CompoundPredicate:
    """`predicates` joined by AND if `by_and` is true, and otherwise by OR."""

    predicates: Sequence["Predicate"]
    by_and: bool


Predicate = RangePredicate | NullPredicate | CompoundPredicate | None  # None allows every row


def find_candidate_rows(table: Table, predicate: Predicate) -> Intervals:
    """Return a superset of the rows that satisfy `predicate`. An index is used if that reads fewer bytes."""
    all_rows = Intervals.from_ranges([0], [table.manifest.row_count])
    if predicate is None:
        return all_rows
    if isinstance(predicate, CompoundPredicate):
        row_sets = [find_candidate_rows(table, operand) for operand in predicate.predicates]
        return Intervals.intersect(row_sets) if predicate.by_and else Intervals.merge(row_sets)
    segments = _find_candidate_segments(table.reader_by_column[predicate.column], predicate.column, predicate)
    if segments is None:
        return all_rows
    if isinstance(predicate, RangePredicate) and len(segments) > 1 and predicate.column in table.manifest.indexes:
        index = IndexReader(table.objects, table.manifest.indexes[predicate.column])
        if index.measure_search(predicate.lows, predicate.highs) < sum(segment.object.size for segment in segments):
            row_indices = index.find_row_indices(predicate.lows, predicate.highs)
            return Intervals.from_ranges(row_indices, row_indices + 1)
    return Intervals.from_ranges([segment.start for segment in segments], [segment.stop for segment in segments])


def _find_candidate_segments(
    reader: GroupReader, column: str, predicate: RangePredicate | NullPredicate
) -> list[Segment] | None:
    """Return the segments whose statistics allow `predicate`, or None if `column` has no statistics."""
    statistics = reader.read_statistics(column)
    if statistics is None:
        return None
    lows, highs, null_counts = (
        to_comparable_values(combine_chunks(statistics[name])).to_pylist() for name in ("min", "max", "nulls")
    )
    starts = reader.read_segment_starts()
    has_values = (np.diff(starts) > null_counts).tolist()
    if isinstance(predicate, NullPredicate):
        candidate_flags = null_counts if predicate.is_null else has_values
    else:
        candidate_flags = [
            has_value and find_overlapping_ranges(predicate.lows, predicate.highs, low, high)
            for has_value, low, high in zip(has_values, lows, highs, strict=True)
        ]
    return [reader.find_segment(start) for start, is_candidate in zip(starts.tolist(), candidate_flags) if is_candidate]
