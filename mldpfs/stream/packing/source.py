"""What the packing strategies share: a source whose rows are sequences."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mldpfs.arrow.arrays import combine_chunks, to_numpy
from mldpfs.arrow.hashing import Indices
from mldpfs.cache.disk import derive_cache_key
from mldpfs.errors import Corrupt
from mldpfs.runtime.pools import map_all
from mldpfs.stream.config.pack import Pack
from mldpfs.stream.loading.blocks import Block, RowLocations
from mldpfs.stream.loading.prefetcher import Prefetcher
from mldpfs.stream.loading.row_source import StreamSource, estimate_row_bytes
from mldpfs.stream.loading.strided_gather import ArrayWithAddress
from mldpfs.stream.packing.documents import Documents, read_documents
from mldpfs.stream.packing.sequences import BlockFragments, SequenceBuilder, merge_fragments
from mldpfs.table.query.view import View

TOKEN_COUNT = "_token_count"  # in a block of sequences, but not in a batch: each one's tokens without padding

LoadBlocks = Callable[[list[int], Indices], list[Any]]  # from blocks and the windows that need them


class FragmentRows(NamedTuple):
    """Where the fragments of some sequences come from. A fragment that is only an eos has an empty token range."""

    sequence: Indices  # the index among the requested positions
    row_index: Indices
    token_start: Indices
    token_stop: Indices


class PackedSource(StreamSource):
    """A source that yields sequences packed from the columns of its view."""

    def __init__(self, view: View, pack: Pack, builder: SequenceBuilder) -> None:
        super().__init__(view)
        self.pack, self.length, self._builder = pack, int(pack.length), builder
        self.token_counts = self._count_tokens()  # for each block: with eos, and after truncation
        self.row_bytes = float(builder.sequence_bytes)
        stored_bytes = estimate_row_bytes(view)[1] * len(view)
        self.stored_row_bytes = stored_bytes / max(int(self.token_counts.sum()) / self.length, 1)

    @abstractmethod
    def find_row_sequences(self, order: Any, row_index: int) -> tuple[Indices, Indices]:
        """Return the block of `order`, and the index in that block, of each sequence that holds part of a row."""

    @abstractmethod
    def _find_fragments(
        self, order: Any, positions: Indices, load_blocks: LoadBlocks
    ) -> tuple[list[BlockFragments], Indices]:
        """Return the fragments of the sequences at `positions`, and each sequence's index before the shuffle."""

    def locate_rows(self, order: Any, positions: Indices, prefetcher: Prefetcher[Any]) -> RowLocations:
        blocks, sequence_indices = self._find_fragments(
            order, positions, lambda block_indices, windows: prefetcher.get_blocks(block_indices, order, windows)
        )
        # `blocks` keeps the memory at the fragments' addresses alive.
        fragments = merge_fragments(blocks, self.length)
        columns = self._builder.build_sequences(fragments, self.view.schema)
        columns[TOKEN_COUNT] = np.bincount(fragments.sequence, fragments.length).astype(np.int64)
        sequences = Block(
            {name: ArrayWithAddress(values) for name, values in columns.items()},
            copied_rows=ArrayWithAddress(sequence_indices),
            is_single_use=True,
        )
        return RowLocations([sequences], np.zeros(len(positions), np.int64), np.arange(len(positions)))

    def trace_fragments(self, order: Any, positions: Indices) -> FragmentRows:
        """Return the row and token range of each fragment of the sequences at `positions` of `order`."""
        blocks, _ = self._find_fragments(
            order, positions, lambda block_indices, _: map_all("blocks", self.load, block_indices)
        )
        fragments = merge_fragments(blocks, self.length)
        token_stops = fragments.start + fragments.stored_length
        return FragmentRows(fragments.sequence, fragments.row_index, fragments.start, token_stops)

    def _find_row_block(self, row_index: int) -> int:
        return int(self.view.table.block_starts.searchsorted(row_index, "right")) - 1

    def _compute_counts_once(self, name: str, compute_count: Callable[[int], int], items: Indices) -> Indices:
        """Return `compute_count` of each of `items`. Each machine computes them once, and caches them as `name`."""

        def compute_counts() -> Any:
            return np.array(map_all("blocks", compute_count, items.tolist()), np.int64).view(np.uint8)

        if not len(items):
            return np.zeros(0, np.int64)
        pack = self.pack
        key = derive_cache_key(self.view.identity, name, pack.columns, self.length, pack.eos is None, pack.overlong)
        return self.view.table.objects.cache.get_or_create(key, compute_counts).view(np.int64)

    def _count_tokens(self) -> Indices:
        """Return the packed length of each block. A block is read only if the manifest does not imply that."""
        view, column = self.view, self.pack.columns[0]
        blocks, counts = view.table.blocks, np.zeros(len(view.block_row_counts), np.int64)
        is_unknown = view.block_row_counts > 0
        has_items = "items" in blocks.column_names and column in blocks.schema.field("items").type.names
        if has_items and self.pack.overlong == "split":
            items = combine_chunks(blocks["items"]).field(column)
            is_known = (view.block_row_counts == to_numpy(blocks["rows"])) & to_numpy(items.is_valid())
            is_known &= to_numpy(items) > 0  # no sequence loads a block without tokens, so it is validated here
            eos_counts = view.block_row_counts * int(self.pack.eos is not None)
            counts[is_known] = (to_numpy(items) + eos_counts)[is_known]
            is_unknown &= ~is_known
        counts[is_unknown] = self._compute_counts_once(
            "token counts",
            lambda block: int(read_documents(view, self.pack, block).lengths.sum()),
            np.flatnonzero(is_unknown),
        )
        return counts

    def _read_block(self, block: int) -> Documents:
        """Read one block, and verify the token count on which the order depends."""
        documents = read_documents(self.view, self.pack, block)
        if documents.lengths.sum() != self.token_counts[block]:
            raise Corrupt(f"the tokens of the column {self.pack.columns[0]!r} do not match this version's manifest")
        return documents
