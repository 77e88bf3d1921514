"""The strategy "concatenate". docs/packing.md specifies its order.

An epoch's documents are concatenated: the blocks in their permuted order, and the documents of each block shuffled. The
manifest counts each block's tokens, so any sequence is found without reading what precedes it. A sequence belongs to
the block in which it starts, and sequences are then shuffled like rows.
"""

import numpy as np

from mldpfs.arrow.arrays import compute_offsets
from mldpfs.arrow.hashing import Indices, derive_key, hash_indices
from mldpfs.stream.config.pack import Pack
from mldpfs.stream.order.shuffle import EpochOrder, ShuffleParameters, permute_blocks
from mldpfs.stream.packing.documents import Documents
from mldpfs.stream.packing.ranges import group_indices, split_ranges
from mldpfs.stream.packing.sequences import BlockFragments, SequenceBuilder
from mldpfs.stream.packing.source import LoadBlocks, PackedSource
from mldpfs.table.query.view import View


class _ShuffledBlock:
    """The documents of one block, with their order in the current epoch."""

    def __init__(self, documents: Documents) -> None:
        self.documents = documents
        self._cached_layout: tuple[int | None, tuple[Indices, Indices]] | None = None

    def get_layout(self, key: int | None) -> tuple[Indices, Indices]:
        """Return the order of the documents that `key` seeds, and their offsets when concatenated in that order."""
        cached = self._cached_layout
        if cached is None or cached[0] != key:
            order = np.arange(len(self.documents.lengths))
            order = order if key is None else np.argsort(hash_indices(order, key))
            self._cached_layout = cached = key, (order, compute_offsets(self.documents.lengths[order]))
        return cached[1]


class SequenceOrder(EpochOrder):
    """An epoch's order of sequences, with the offset of each block in the concatenated tokens."""

    def __init__(self, source: "ConcatenatedSource", shuffle: ShuffleParameters | None, epoch: int) -> None:
        self.blocks = permute_blocks(source.token_counts, shuffle, epoch)
        self.token_starts = compute_offsets(source.token_counts[self.blocks])
        self.sequence_starts = np.minimum(-(-self.token_starts // source.length), source.row_count)
        self.first_sequence = np.zeros(len(source.token_counts), np.int64)
        self.first_sequence[self.blocks] = self.sequence_starts[:-1]
        self._key = shuffle and derive_key("documents", shuffle.seed, epoch)
        super().__init__(self.blocks, np.diff(self.sequence_starts), shuffle, epoch)

    def get_document_key(self, block: int) -> int | None:
        """Return the seed of the order of a block's documents, or None for their stored order."""
        return None if self._key is None else (self._key + block) % 2**64


class ConcatenatedSource(PackedSource):
    """Cuts the concatenated documents into sequences."""

    def __init__(self, view: View, pack: Pack, builder: SequenceBuilder, drop_last: bool) -> None:
        super().__init__(view, pack, builder)
        token_count = int(self.token_counts.sum())
        self.row_count = token_count // self.length if drop_last else -(-token_count // self.length)

    def make_order(self, shuffle: ShuffleParameters | None, epoch: int) -> SequenceOrder:
        return SequenceOrder(self, shuffle, epoch)

    def load(self, block: int) -> _ShuffledBlock:
        documents = self._read_block(block)
        documents.touch_pages()
        return _ShuffledBlock(documents)

    def find_row_sequences(self, order: SequenceOrder, row_index: int) -> tuple[Indices, Indices]:
        block, sequences = self._find_row_block(row_index), np.zeros(0, np.int64)
        if self.token_counts[block] and self.view.contains_row(row_index):
            documents = self._read_block(block)
            document_order, offsets = _ShuffledBlock(documents).get_layout(order.get_document_key(block))
            [index] = np.flatnonzero(documents.row_indices[document_order] == row_index)
            start, stop = offsets[index : index + 2] + order.token_starts[:-1][order.blocks == block]
            if start < stop:
                sequences = np.arange(start // self.length, min(-(-stop // self.length), self.row_count))
        blocks = order.blocks[order.sequence_starts.searchsorted(sequences, "right") - 1]
        return blocks, sequences - order.first_sequence[blocks]

    def _find_fragments(
        self, order: SequenceOrder, positions: Indices, load_blocks: LoadBlocks
    ) -> tuple[list[BlockFragments], Indices]:
        windows, pieces, indices = order.locate(positions)
        sequence_indices = order.first_sequence[order.piece_blocks[pieces]] + indices
        sequence_starts = sequence_indices * self.length
        # First split the sequences at the boundaries of blocks, and then each of those ranges at the documents'.
        sequences, permuted_indices, starts, stops = split_ranges(
            order.token_starts, sequence_starts, sequence_starts + self.length
        )
        block_starts = order.token_starts[permuted_indices]
        target_shifts = sequences * self.length - sequence_starts[sequences] + block_starts
        starts, stops = starts - block_starts, stops - block_starts
        block_indices, ranges_by_block = group_indices(order.blocks[permuted_indices])
        fragments = []
        for block_index, block, ranges in zip(block_indices, load_blocks(block_indices, windows), ranges_by_block):
            document_order, offsets = block.get_layout(order.get_document_key(block_index))
            range_indices, documents, first, stop = split_ranges(offsets, starts[ranges], stops[ranges])
            targets = target_shifts[ranges[range_indices]] + first
            fragments.append(
                BlockFragments(
                    block.documents, document_order[documents], first - offsets[documents], stop - first, targets
                )
            )
        return fragments, sequence_indices
