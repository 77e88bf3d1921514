"""Writing a column group: its segments, and their statistics."""

from collections import deque
from concurrent.futures import Future
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from mldpfs.arrow.arrays import Bytes, combine_chunks
from mldpfs.arrow.detach import copy_rows
from mldpfs.arrow.ipc import deserialize_table, serialize_table
from mldpfs.arrow.types import get_decoded_type, is_sortable
from mldpfs.runtime.pools import submit_task
from mldpfs.spec.manifest import Group
from mldpfs.spec.packs import CELL_TYPE, drop_unused_packs
from mldpfs.store.uploader import Uploader
from mldpfs.table.storage.categories import drop_unshared_entries
from mldpfs.table.storage.pages import SEGMENTS_PER_PAGE, write_pages

_MAX_BOUND_LENGTH = 256  # bytes; a longer minimum or maximum is recorded as unknown
_MAX_PENDING_UPLOADS = 12


def serialize_segment(rows: pa.Table) -> Bytes:
    """Serialize `rows` deterministically, without the pack names and unshared dictionary values of other rows."""
    for index, field in enumerate(rows.schema):
        if field.type == CELL_TYPE:
            rows = rows.set_column(index, field, drop_unused_packs(combine_chunks(rows.column(index))))
    return serialize_table(drop_unshared_entries(rows))


class GroupWriter:
    """Uploads segments in the background. Writers that share `uploads` share one bound on memory."""

    def __init__(
        self,
        uploader: Uploader,
        schema: pa.Schema,
        max_compression_ratio: float,
        uploads: deque[Future[Any]] | None = None,
        exact_bounds: bool = False,
    ) -> None:
        self._uploader = uploader
        self._schema = schema
        self._max_compression_ratio = max_compression_ratio
        self._uploads = deque() if uploads is None else uploads
        self._exact_bounds = exact_bounds
        self._statistics_fields = [
            pa.field(field.name, get_decoded_type(field.type))
            for field in schema
            if is_sortable(get_decoded_type(field.type))
        ]
        self._buffered: list[pa.Table] = []
        self._entries: list[Future[dict[str, Any]]] = []
        self.buffered_bytes = 0

    def add(self, rows: pa.Table, size_bytes: int = 0) -> None:
        """Add `rows` to the current segment, and `size_bytes` to `buffered_bytes`."""
        # A narrow column can keep its whole input batch alive, and its segment spans many batches.
        if self._buffered:
            self._buffered[-1] = copy_rows(self._buffered[-1], self._buffered[-2] if len(self._buffered) > 1 else None)
        self._buffered.append(rows.select(self._schema.names))
        self.buffered_bytes += size_bytes

    def end_segment(self) -> None:
        """Start uploading the current segment, and wait while too many uploads are pending."""
        if self._buffered:
            self._entries.append(submit_task("objects", self._write, pa.concat_tables(self._buffered)))
            self._uploads.append(self._entries[-1])
            self._buffered, self.buffered_bytes = [], 0
        while len(self._uploads) > _MAX_PENDING_UPLOADS:
            self._uploads.popleft().result()

    @property
    def segment_count(self) -> int:
        return len(self._entries)

    def finish(self) -> Group:
        """Wait for all uploads, write the pages, and return the group."""
        return Group(tuple(self._schema.names), write_pages(self._uploader, self.collect_entries(), SEGMENTS_PER_PAGE))

    def collect_entries(self) -> pa.Table:
        """Wait for all uploads, and return the page entry of each segment."""
        self.end_segment()
        bounds, counts = (
            pa.struct(self._statistics_fields),
            pa.struct([(field.name, pa.int64()) for field in self._statistics_fields]),
        )
        schema = pa.schema({"rows": pa.int64(), "object": pa.string(), "min": bounds, "max": bounds, "nulls": counts})
        return pa.Table.from_pylist([entry.result() for entry in self._entries], schema)

    def _write(self, rows: pa.Table) -> dict[str, Any]:
        """Upload one segment, and return its page entry."""
        serialized = serialize_segment(rows)
        rows = deserialize_table(serialized, trusted=True)
        entry: dict[str, Any] = {"rows": len(rows), "min": {}, "max": {}, "nulls": {}}
        for field in self._statistics_fields:
            column = rows[field.name]
            column = column if column.type == field.type else column.cast(field.type)
            entry["nulls"][field.name] = column.null_count
            entry["min"][field.name], entry["max"][field.name] = self._compute_bounds(column)
        entry["object"] = str(self._uploader.put(serialized, self._max_compression_ratio))
        return entry

    def _compute_bounds(self, column: pa.ChunkedArray) -> list[Any]:
        """Return the minimum and maximum of `column`, with None for a bound that is not recorded."""
        if pa.types.is_floating(column.type) and pc.any(pc.is_nan(column)).as_py():
            return [None, None]
        if pa.types.is_temporal(column.type):
            column = column.cast(pa.int64() if column.type.bit_width == 64 else pa.int32())
        bounds = pc.min_max(column).as_py().values()
        return [
            None
            if isinstance(bound, str | bytes) and len(bound) > _MAX_BOUND_LENGTH and not self._exact_bounds
            else bound
            for bound in bounds
        ]
