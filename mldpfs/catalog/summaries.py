"""Summaries and previews of versions, for display."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from mldpfs.arrow.arrays import combine_chunks
from mldpfs.arrow.detach import detach_rows
from mldpfs.arrow.text import format_cells
from mldpfs.spec.byte_sizes import format_size
from mldpfs.spec.packs import ExtentArrays
from mldpfs.spec.refs import Ref
from mldpfs.table.query.view import View
from mldpfs.versions.access.resolved_version import ResolvedVersion
from mldpfs.versions.log.history import VersionRecord


def format_out_of_range_times(column: pa.ChunkedArray) -> "pa.Array | pa.ChunkedArray":
    """Return `column`, as text if it has times that Python's datetime types cannot represent."""
    try:
        column.to_pylist()
    except (OverflowError, ValueError):
        return format_cells(column)
    return column


def summarize_version(name: Ref, record: VersionRecord) -> dict[str, Any]:
    """Return the fields of a version that `ls`, `log` and `show` report."""
    entry = record.entry
    return {
        "ref": str(replace(name, version=tuple(record.version))),
        "version": str(record.version),
        "status": record.status,
        "role": record.role,
        **{field: entry.get(field) for field in ("kind", "rows", "size", "time", "author", "message", "parent")},
        **{field: entry.get(field, []) for field in ("sources", "inputs", "pins")},
        **({"function": entry["function"]} if "function" in entry else {}),
    }


def describe_version(version: ResolvedVersion) -> dict[str, Any]:
    """Return the report of `show`."""
    manifest = version.table.manifest
    return {
        **summarize_version(version.ref, version.record),
        "digest": version.record.manifest_id.digest,
        "key": manifest.key,
        "blocks": len(View.from_table(version.table).list_blocks()),
        "indexes": list(manifest.indexes),
        "columns": {field.name: str(field.type) for field in manifest.schema},
        "terms": {name: terms.to_dict() for name, terms in version.terms.items() if terms},
        "meta": manifest.meta,
    }


def preview_rows(view: View, count: int) -> pa.Table:
    """Return the first `count` rows of `view`, with each packed cell replaced by its size."""
    rows = detach_rows(view.table.take(view.to_row_indices(np.arange(min(count, len(view)))), view.columns))
    for name in set(view.columns).intersection(view.table.manifest.packed_columns):
        cells = combine_chunks(rows[name])
        sizes = zip(ExtentArrays(cells).compute_cell_sizes().tolist(), cells.is_valid().to_pylist(), strict=True)
        size_texts = pa.array([f"<{format_size(size)}>" if valid else None for size, valid in sizes], pa.string())
        rows = rows.set_column(rows.column_names.index(name), name, size_texts)
    return pa.table(list(map(format_out_of_range_times, rows.columns)), rows.column_names)
