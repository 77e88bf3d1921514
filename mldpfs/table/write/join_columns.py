"""Joining the columns of tables that have the same rows. Their segments are shared, not copied."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pyarrow as pa

from mldpfs.arrow.arrays import combine_chunks, to_numpy
from mldpfs.arrow.hashing import Indices
from mldpfs.arrow.types import is_ragged
from mldpfs.runtime.pools import map_with_prefetch
from mldpfs.spec.manifest import Manifest
from mldpfs.store.uploader import Uploader
from mldpfs.table.storage.pages import write_pages
from mldpfs.table.storage.row_sizes import count_list_items, get_fixed_width, measure_row_sizes
from mldpfs.table.storage.table import Table
from mldpfs.table.write.writer import build_block_entries


def join_columns(uploader: Uploader, tables: Sequence[Table]) -> Manifest:
    """Return the first table with the columns of the others, and with block boundaries that suit all of them."""
    first, manifests = tables[0].manifest, [table.manifest for table in tables]
    finest = max(tables, key=lambda table: len(table.block_starts))
    # The first table's boundaries follow its packs and segments, so they stay unless its blocks would be too large.
    starts = (finest if len(finest.block_starts) > 2 * len(tables[0].block_starts) else tables[0]).block_starts
    measurements = [_measure_blocks(table, starts) for table in tables]
    sizes = np.sum([sizes for sizes, _ in measurements], axis=0)
    items = {column: counts for _, table_items in measurements for column, counts in table_items.items()}
    return replace(
        first,
        schema=pa.schema([field for manifest in manifests for field in manifest.schema], first.schema.metadata),
        size=int(sizes.sum()),
        packed_columns=tuple(column for manifest in manifests for column in manifest.packed_columns),
        blocks=write_pages(uploader, build_block_entries(np.diff(starts), sizes, items)),
        groups=tuple(group for manifest in manifests for group in manifest.groups),
        indexes={column: runs for manifest in manifests for column, runs in manifest.indexes.items()},
    )


def _measure_blocks(table: Table, starts: Indices) -> tuple[Indices, dict[str, Indices]]:
    """Return the size in bytes of each block between `starts`, and its item count for each list column."""
    schema = table.manifest.schema
    list_columns = [field.name for field in schema if is_ragged(field.type)]
    if len(starts) > 1 and np.array_equal(starts, table.block_starts):
        items = combine_chunks(table.blocks["items"])
        return to_numpy(table.blocks["bytes"]), {name: to_numpy(items.field(name)) for name in list_columns}
    widths = {field.name: get_fixed_width(field.type) for field in schema}
    variable_columns = [name for name, width in widths.items() if width is None]

    def measure_block(row_range: tuple[int, int]) -> list[int]:
        rows = table.read(*row_range, variable_columns)
        return [
            int(measure_row_sizes(rows, variable_columns).sum()),
            *(int(count_list_items(rows, name).sum()) for name in list_columns),
        ]

    counts = np.zeros((1 + len(list_columns), len(starts) - 1), np.int64)
    for block, block_counts in enumerate(
        map_with_prefetch("blocks", measure_block, pairwise(starts.tolist()), max_pending=4) if variable_columns else ()
    ):
        counts[:, block] = block_counts
    return counts[0] + np.diff(starts) * sum(filter(None, widths.values())), dict(
        zip(list_columns, counts[1:], strict=True)
    )
