"""The sources of a stream: each maps the positions of any epoch to rows of one view."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any

import numpy as np

from mldpfs.arrow.arrays import to_numpy
from mldpfs.arrow.hashing import Indices
from mldpfs.runtime.fork import ProcessLocal
from mldpfs.stream.loading.block_layouts import BlockLoader
from mldpfs.stream.loading.blocks import BatchColumns, Block, RowLocations, locate_view_rows
from mldpfs.stream.loading.prefetcher import PrefetchBudget, Prefetcher, find_distinct
from mldpfs.stream.order.shuffle import EpochOrder, ShuffleParameters, permute_blocks
from mldpfs.table.query.view import View


class StreamSource(ABC):
    """Orders, loads and locates the rows of one view."""

    row_count: int  # in an epoch
    row_bytes: float  # of a row as it is yielded, roughly
    stored_row_bytes: float  # what the store holds of the columns read, for each such row

    def __init__(self, view: View) -> None:
        self.view = view
        self.block_count = int(np.count_nonzero(view.block_row_counts))
        self._retained_blocks: ProcessLocal[list[Any]] = ProcessLocal(list)

    @abstractmethod
    def make_order(self, shuffle: ShuffleParameters | None, epoch: int) -> EpochOrder:
        """Return the order of `epoch`."""

    @abstractmethod
    def load(self, block: int) -> Any:
        """Load one block. This runs on a pool thread."""

    def make_prefetcher(self, budget: PrefetchBudget) -> Prefetcher[Any]:
        """Return a prefetcher for one iteration."""
        return Prefetcher(self.load, self._block_sizes, budget, self._retained_blocks.get())

    @cached_property
    def _block_sizes(self) -> Indices:
        """The estimated bytes that loading each block maps or allocates."""
        table = self.view.table
        stored_sizes = to_numpy(table.blocks["bytes"])
        read_fraction = estimate_row_bytes(self.view)[0] * table.manifest.row_count / max(stored_sizes.sum(), 1)
        sizes: Indices = (stored_sizes * min(read_fraction, 1)).astype(np.int64)
        return sizes

    @abstractmethod
    def locate_rows(self, order: Any, positions: Indices, prefetcher: Prefetcher[Any]) -> RowLocations:
        """Load the blocks that hold `positions` of `order`, and return where each row lies."""


class RowSource(StreamSource):
    """A source that yields the rows of its view."""

    def __init__(self, view: View, columns: BatchColumns) -> None:
        super().__init__(view)
        self._loader = BlockLoader(view, columns)
        self.row_count = len(view)
        self.row_bytes, self.stored_row_bytes = estimate_row_bytes(view)

    def make_order(self, shuffle: ShuffleParameters | None, epoch: int) -> EpochOrder:
        blocks = permute_blocks(self.view.block_row_counts, shuffle, epoch)
        return EpochOrder(blocks, self.view.block_row_counts[blocks], shuffle, epoch)

    def load(self, block: int) -> Block:
        return self._loader.load(block)

    def locate_rows(self, order: EpochOrder, positions: Indices, prefetcher: Prefetcher[Any]) -> RowLocations:
        windows, pieces, row_indices = order.locate(positions)
        distinct_pieces, get_inverse = find_distinct(pieces)
        return locate_view_rows(
            prefetcher.get_blocks(order.piece_blocks[distinct_pieces].tolist(), order, windows),
            get_inverse(),
            row_indices,
        )


def estimate_row_bytes(view: View) -> tuple[float, float]:
    """Estimate a row's size in memory and in the store, from the first segment of each group that is read."""
    table, manifest = view.table, view.table.manifest
    if not manifest.row_count:
        return 1.0, 1.0
    uncompressed = stored = 0.0
    groups = {table.reader_by_column[column] for column in view.columns}
    for group in groups:
        segment = group.find_segment(0)
        uncompressed += segment.object.uncompressed_size / segment.stop
        stored += segment.object.size / segment.stop
    if not set(manifest.packed_columns).isdisjoint(view.columns):
        return uncompressed + manifest.size / manifest.row_count, manifest.size / manifest.row_count
    # If every group is read, the manifest's total shows whether later rows are larger.
    scale = (
        max(1.0, manifest.size / manifest.row_count / uncompressed) if len(groups) == len(table.group_readers) else 1.0
    )
    return uncompressed * scale, stored * scale
