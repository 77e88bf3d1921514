"""Histograms and class counts of a version's columns, computed from a bounded sample of rows."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mldpfs.arrow.arrays import Bytes, as_bytes
from mldpfs.arrow.types import get_decoded_type
from mldpfs.cache.disk import derive_cache_key
from mldpfs.server.http.responses import encode_json
from mldpfs.server.services.label_column import choose_label_column, rank_label_name
from mldpfs.server.services.row_pages import get_packed_sizes
from mldpfs.table.query.view import SPLIT_COLUMN, View

_MAX_COLUMNS = 100
_MAX_SEGMENTS_PER_GROUP = 8
_MAX_TOTAL_SEGMENTS = 48
_BIN_COUNT = 24
_MAX_LISTED_CLASSES = 20
_MAX_CLASS_NAME_LENGTH = 80
_MAX_CLASSES_BY_SPLIT = 1000


def compute_profile(view: View) -> dict[str, Any]:
    """Return the row count and a summary of each column. The summaries are cached on disk."""
    label = choose_label_column(view.table.manifest)

    def summarize_columns() -> Bytes:
        columns = [name for index, name in enumerate(view.columns) if index < _MAX_COLUMNS or name == label]
        group_count = len({view.table.reader_by_column[column] for column in columns})
        segment_count = max(1, min(_MAX_SEGMENTS_PER_GROUP, _MAX_TOTAL_SEGMENTS // group_count))
        summaries = [_summarize_column(view, column, segment_count, column == label) for column in columns]
        return as_bytes(encode_json(summaries))

    cache_key = derive_cache_key(view.identity, "profile", view.columns, label)
    encoded_summaries = view.table.objects.cache.get_or_create(cache_key, summarize_columns)
    return {"rows": len(view), "columns": json.loads(encoded_summaries.tobytes())}


def _sample_rows(view: View, columns: Sequence[str], segment_count: int) -> pa.Table:
    """Return the view's stored rows in up to `segment_count` evenly spaced segments of the first column."""
    segments = list(view.table.reader_by_column[columns[0]].iter_segments())
    if view.selection is not None:
        segments = [segment for segment in segments if view.selection.mask(segment.start, segment.stop).any()]
    segment_indices = np.linspace(0, len(segments) - 1, min(len(segments), segment_count)).round().astype(int)
    tables = [view.table.read(0, 0, columns)]
    for segment_index in segment_indices.tolist():
        start, stop, _ = segments[segment_index]
        table = view.table.read(start, stop, columns)
        tables.append(table if view.selection is None else table.filter(view.selection.mask(start, stop)))
    return pa.concat_tables(tables)


def _summarize_column(view: View, column: str, segment_count: int, is_label: bool) -> dict[str, Any]:
    """Return a column's row and null counts, with class counts if it is categorical and a histogram otherwise."""
    values = _sample_rows(view, [column], segment_count)[0]
    summary = {"name": column, "rows": len(values), "nulls": values.null_count}
    if column in view.table.manifest.packed_columns:
        sizes = [get_packed_sizes(chunk.drop_null()) for chunk in values.chunks]
        return summary | _compute_histogram(np.concatenate([np.zeros(0, np.int64), *sizes]), "bytes")
    data_type = get_decoded_type(values.type)
    values = values.cast(data_type)
    summary["nulls"] = values.null_count  # now includes nulls inside a dictionary
    values = values.drop_null()
    is_string = _is_string(data_type)
    if len(values) and (is_string or pa.types.is_integer(data_type) or pa.types.is_boolean(data_type)):
        counts = pc.value_counts(values)
        has_repeats = 2 * len(counts) <= len(values) or pa.types.is_boolean(data_type)
        if is_label or (has_repeats and (is_string or len(counts) <= 2 or rank_label_name(column))):
            summary |= {"is_label": is_label, **_list_classes(counts)}
            if is_label and len(counts) <= _MAX_CLASSES_BY_SPLIT:
                summary |= _count_classes_by_split(view, column, segment_count)
            return summary
    return summary | _summarize_distribution(values)


def _summarize_distribution(values: pa.ChunkedArray) -> dict[str, Any]:
    """Return a histogram of the values or their lengths, or an empty dict for a type that has neither."""
    data_type = values.type
    if _is_string(data_type):
        return _compute_histogram(pc.utf8_length(values).to_numpy(), "characters")
    if pa.types.is_integer(data_type) or pa.types.is_floating(data_type) or pa.types.is_decimal(data_type):
        return _compute_histogram(values.cast(pa.float64(), safe=False).to_numpy(), "value")
    if pa.types.is_timestamp(data_type) or pa.types.is_date(data_type):
        timestamps = values.cast(pa.timestamp("ms", getattr(data_type, "tz", None)), safe=False)
        return _compute_histogram(timestamps.cast(pa.int64()).to_numpy(), "time")
    if pa.types.is_binary(data_type) or pa.types.is_large_binary(data_type):
        return _compute_histogram(pc.binary_length(values).to_numpy(), "bytes")
    if pa.types.is_list(data_type) or pa.types.is_large_list(data_type):
        return _compute_histogram(pc.list_value_length(values).to_numpy(), "items")
    return {}


def _compute_histogram(numbers: Any, unit: str) -> dict[str, Any]:
    """Return the `histogram` field for the finite values of `numbers`, or an empty dict if there are none."""
    finite = numbers[np.isfinite(numbers)].astype(np.float64)
    if not len(finite):
        return {}
    minimum, maximum = float(finite.min()), float(finite.max())
    if (finite == finite.round()).all() and maximum - minimum < 1e6:
        # An integer width, so that every bin covers the same number of integers.
        width = float(np.ceil((maximum - minimum + 1) / _BIN_COUNT))
    else:
        width = maximum / _BIN_COUNT - minimum / _BIN_COUNT
    bin_indices = (finite / 2 - minimum / 2) // (width / 2 or 1)  # halved, because the difference can overflow
    counts = np.bincount(np.minimum(bin_indices, _BIN_COUNT - 1).astype(np.int64)).tolist()
    mean = float((finite / len(finite)).sum())
    return {"histogram": {"of": unit, "min": minimum, "max": maximum, "mean": mean, "width": width, "counts": counts}}


def _list_classes(counts: pa.StructArray) -> dict[str, Any]:
    """Return the number of distinct values, and the commonest values with their counts."""
    sort_keys = [("counts", "descending"), ("values", "ascending")]
    top_classes = pa.Table.from_struct_array(counts).sort_by(sort_keys).slice(0, _MAX_LISTED_CLASSES).to_pylist()
    classes = [[_format_class_name(entry["values"]), entry["counts"]] for entry in top_classes]
    return {"distinct": len(counts), "classes": classes}


def _count_classes_by_split(view: View, column: str, segment_count: int) -> dict[str, Any]:
    """Return the `by_split` field: row counts by class and split name. It is omitted without a usable split column."""
    if SPLIT_COLUMN not in view.columns:
        return {}
    split_type = get_decoded_type(view.table.read(0, 0, [SPLIT_COLUMN])[0].type)
    if not _is_string(split_type):
        return {}
    classes, splits = _sample_rows(view, [column, SPLIT_COLUMN], segment_count).drop_null().columns
    table = pa.table({"class": classes.cast(get_decoded_type(classes.type)), "split": splits.cast(split_type)})
    if len(table["split"].unique()) > _MAX_LISTED_CLASSES:
        return {}
    counts: dict[str, dict[str, int]] = {}
    for group in table.group_by(["class", "split"]).aggregate([([], "count_all")]).to_pylist():
        counts.setdefault(_format_class_name(group["class"]), {})[group["split"]] = group["count_all"]
    return {"by_split": counts}


def _is_string(data_type: pa.DataType) -> bool:
    return bool(pa.types.is_string(data_type) or pa.types.is_large_string(data_type))


def _format_class_name(value: object) -> str:
    text = json.dumps(value) if isinstance(value, bool) else str(value)
    return text if len(text) <= _MAX_CLASS_NAME_LENGTH else text[:_MAX_CLASS_NAME_LENGTH] + "…"
