"""The strategy "best_fit". docs/packing.md specifies its order.

The documents of each *group* of consecutive blocks are binned by their lengths alone. A group's sequences are then the
same in every epoch, and the order treats the group as a block whose rows they are.
"""

from functools import cached_property

import numpy as np

from mldpfs.arrow.arrays import compute_offsets
from mldpfs.arrow.hashing import Indices
from mldpfs.stream.config.pack import Pack
from mldpfs.stream.order.shuffle import EpochOrder, ShuffleParameters, permute_blocks
from mldpfs.stream.packing.binning import assign_bins
from mldpfs.stream.packing.documents import Documents, concatenate_documents
from mldpfs.stream.packing.ranges import expand_ranges, group_indices
from mldpfs.stream.packing.sequences import BlockFragments, SequenceBuilder
from mldpfs.stream.packing.source import LoadBlocks, PackedSource
from mldpfs.table.query.view import View

_GROUP_SEQUENCES = 256  # a group's last sequence is half empty on average, which then wastes 0.2%
_MAX_GROUP_BLOCKS = 256  # a sequence waits for all the blocks of its group


class _BinnedGroup:
    """The documents of one group, and their fragments in the order of the sequences."""

    def __init__(self, documents: Documents, sequence_length: int) -> None:
        self.documents = documents
        fragment_counts = -(-documents.lengths // sequence_length)
        document_indices, fragment_indices = expand_ranges(np.zeros_like(fragment_counts), fragment_counts)
        starts = fragment_indices * sequence_length
        lengths = np.minimum(documents.lengths[document_indices] - starts, sequence_length)
        sequences = assign_bins(lengths, sequence_length)
        order = np.argsort(sequences, kind="stable")
        self._document_indices, self._starts, self._lengths = document_indices[order], starts[order], lengths[order]
        self._sequences = sequences[order]
        self._first_fragments = compute_offsets(np.bincount(sequences))
        offsets = compute_offsets(self._lengths)
        self._offsets_in_sequence = offsets[:-1] - offsets[self._first_fragments[self._sequences]]
        self.sequence_count = len(self._first_fragments) - 1

    def get_fragments(self, sequences: Indices, targets: Indices) -> BlockFragments:
        """Return the fragments of this group's `sequences`, which begin at `targets`."""
        first_fragments = self._first_fragments[sequences]
        indices, fragments = expand_ranges(first_fragments, self._first_fragments[sequences + 1] - first_fragments)
        return BlockFragments(
            self.documents,
            self._document_indices[fragments],
            self._starts[fragments],
            self._lengths[fragments],
            targets[indices] + self._offsets_in_sequence[fragments],
        )

    def find_row_sequences(self, row_index: int) -> Indices:
        sequences: Indices = self._sequences[self.documents.row_indices[self._document_indices] == row_index]
        return sequences


class BestFitSource(PackedSource):
    """Bins whole documents into sequences. What its order and its prefetcher call a block is a group."""

    def __init__(self, view: View, pack: Pack, builder: SequenceBuilder) -> None:
        super().__init__(view, pack, builder)
        self._blocks = np.flatnonzero(self.token_counts)
        group_tokens = _GROUP_SEQUENCES * self.length
        weights = np.maximum(self.token_counts[self._blocks], group_tokens // _MAX_GROUP_BLOCKS)
        offsets = compute_offsets(weights)
        # The blocks after the last whole multiple of `group_tokens` join the group before them.
        quotients = np.minimum(offsets[:-1] // group_tokens, max(offsets[-1] // group_tokens - 1, 0))
        self._group_starts = np.append(np.flatnonzero(np.diff(quotients, prepend=-1)), len(self._blocks))
        self.block_count = len(self._group_starts) - 1
        self._sequence_counts = self._compute_counts_once(
            "best-fit sequence counts", lambda group: self._bin_group(group).sequence_count, np.arange(self.block_count)
        )
        self._first_sequences = compute_offsets(self._sequence_counts)
        self.row_count = int(self._first_sequences[-1])

    def make_order(self, shuffle: ShuffleParameters | None, epoch: int) -> EpochOrder:
        groups = permute_blocks(self._sequence_counts, shuffle, epoch)
        return EpochOrder(groups, self._sequence_counts[groups], shuffle, epoch)

    def load(self, block: int) -> _BinnedGroup:
        group = self._bin_group(block)
        group.documents.touch_pages()
        return group

    def find_row_sequences(self, order: EpochOrder, row_index: int) -> tuple[Indices, Indices]:
        block = self._find_row_block(row_index)
        if not self.token_counts[block]:
            return np.zeros(0, np.int64), np.zeros(0, np.int64)
        group = int(self._group_starts.searchsorted(self._blocks.searchsorted(block), "right")) - 1
        sequences = self._bin_group(group).find_row_sequences(row_index)
        return np.full(len(sequences), group), sequences

    @cached_property
    def _block_sizes(self) -> Indices:
        sizes: Indices = np.diff(compute_offsets(super()._block_sizes[self._blocks])[self._group_starts])
        return sizes

    def _bin_group(self, group: int) -> _BinnedGroup:
        blocks = self._blocks[self._group_starts[group] : self._group_starts[group + 1]]
        return _BinnedGroup(concatenate_documents(list(map(self._read_block, blocks.tolist()))), self.length)

    def _find_fragments(
        self, order: EpochOrder, positions: Indices, load_blocks: LoadBlocks
    ) -> tuple[list[BlockFragments], Indices]:
        windows, pieces, sequences = order.locate(positions)
        groups = order.piece_blocks[pieces]
        distinct_groups, indices_by_group = group_indices(groups)
        fragments = [
            group.get_fragments(sequences[indices], indices * self.length)
            for group, indices in zip(load_blocks(distinct_groups, windows), indices_by_group)
        ]
        return fragments, self._first_sequences[groups] + sequences
