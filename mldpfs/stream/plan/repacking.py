"""Another pack length in mid-epoch: the tokens that are still unread, as a source of their own.

A block is unread, read or partly read. In a partly read one, each unread range of a document counts as a document.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from mldpfs.arrow.hashing import Indices
from mldpfs.cache.disk import derive_cache_key
from mldpfs.runtime.pools import map_all
from mldpfs.stream.inputs import StreamInputs
from mldpfs.stream.order.shuffle import EpochOrder
from mldpfs.stream.packing.best_fit import BestFitSource
from mldpfs.stream.packing.concatenation import ConcatenatedSource, SequenceOrder
from mldpfs.stream.packing.documents import Documents
from mldpfs.stream.packing.sequences import merge_fragments
from mldpfs.stream.packing.source import FragmentRows, PackedSource

_MAX_CACHED_BLOCKS = 8
_HAS_READ, _HAS_UNREAD = 1, 2  # flags of a block
_TOKEN_START = "\0start"  # an entry of `Documents.addresses`: each document's offset in its row


@dataclass(frozen=True)
class UnreadTokens:
    """What is left of `order`, which begins at the position `start` of its epoch. See `SourceChange`."""

    source: PackedSource
    order: EpochOrder
    start: int
    unread_positions: Sequence[int]

    @cached_property
    def block_flags(self) -> Indices:
        """For each stored block, whether it has read tokens and whether it has unread ones."""
        order, row_count = self.order, self.source.row_count
        first, last = (max(0, bound(self.unread_positions) - self.start) for bound in (min, max))
        # Each lane that has unread sequences has one at these positions.
        windows = np.unique(order.locate(np.arange(min(first, row_count), min(last + order.lane_count, row_count)))[0])
        piece_flags = np.full(len(order.piece_blocks), _HAS_READ)
        for window in windows.tolist():
            current, later = order.get_pieces(window), order.get_later_pieces(window)
            piece_flags[current.start : current.stop] = _HAS_UNREAD | (_HAS_READ if last else 0)
            piece_flags[later.start : later.stop] = _HAS_UNREAD
        owner_flags = np.zeros(len(self.source.token_counts), np.int64)
        np.bitwise_or.at(owner_flags, order.piece_blocks, piece_flags)
        flags: Indices = np.bitwise_or.reduce(owner_flags[list_block_owners(self.source, order)])
        if isinstance(self.source, _RepackedSource):
            flags |= self.source.unread.block_flags & _HAS_READ
        flags[self.source.token_counts == 0] = _HAS_READ
        return flags

    @cached_property
    def _load(self) -> Callable[[int], Any]:
        """Loads a block of `order`. Neighbouring stored blocks need the same ones."""
        return lru_cache(_MAX_CACHED_BLOCKS)(self.source.load)

    def read_documents(self, block: int) -> Documents:
        """Return the unread ranges of a partly read block, with adjacent ones joined."""
        source = self.source
        positions = list_block_positions(source, self.order, block)
        epoch_positions = positions + self.start
        unread = np.array(self.unread_positions)
        positions = positions[epoch_positions >= unread[epoch_positions % len(unread)]]
        if not len(positions):
            empty = np.zeros(0, np.int64)
            return Documents(empty, empty, empty, dict.fromkeys([*source.view.columns, _TOKEN_START], empty), [])
        blocks, _ = source._find_fragments(self.order, positions, lambda indices, _: list(map(self._load, indices)))
        fragments = merge_fragments(blocks, source.length)
        starts = fragments.start + fragments.addresses.get(_TOKEN_START, 0)
        first_row, stop_row = source.view.get_block_range(block)
        indices = np.lexsort((starts, fragments.row_index))
        indices = indices[(first_row <= fragments.row_index[indices]) & (fragments.row_index[indices] < stop_row)]
        row_indices, starts, lengths = fragments.row_index[indices], starts[indices], fragments.length[indices]
        is_first = np.diff(row_indices, prepend=-1) != 0
        is_first[1:] |= starts[1:] != (starts + lengths)[:-1]
        range_starts = np.flatnonzero(is_first)
        firsts = indices[range_starts]
        addresses = {
            field.name: fragments.addresses[field.name][firsts]
            + fragments.start[firsts] * np.dtype(field.type.value_type.to_pandas_dtype()).itemsize
            for field in source.view.schema
        }
        return Documents(
            row_indices[range_starts],
            np.add.reduceat(fragments.stored_length[indices], range_starts),
            np.add.reduceat(lengths, range_starts),
            addresses | {_TOKEN_START: starts[range_starts]},
            [buffer for each in blocks for buffer in each.documents.buffers],
        )


def list_block_owners(source: PackedSource, order: EpochOrder) -> Indices:
    """Return, in two rows, the blocks of `order` whose sequences hold the tokens of each stored block."""
    owners = np.zeros((2, len(source.token_counts)), np.int64)
    if isinstance(source, BestFitSource):
        owners[:, source._blocks] = np.repeat(np.arange(source.block_count), np.diff(source._group_starts))
    elif isinstance(order, SequenceOrder) and source.row_count:
        first_sequences = np.minimum(order.token_starts[:-1] // source.length, source.row_count - 1)
        heads = order.blocks[order.sequence_starts.searchsorted(first_sequences, "right") - 1]
        owners[:, order.blocks] = heads, np.where(np.diff(order.sequence_starts) > 0, order.blocks, heads)
    return owners


def list_block_positions(source: PackedSource, order: EpochOrder, block: int) -> Indices:
    """Return positions of `order` that include every sequence with tokens of the stored `block`."""
    positions = []
    for owner in np.unique(list_block_owners(source, order)[:, block]).tolist():
        if isinstance(source, BestFitSource):
            count = int(source._sequence_counts[owner])
        else:
            count = int(source.token_counts[owner]) // source.length + 1
        positions.append(order.find_positions(np.full(count, owner), np.arange(count)))
    return np.concatenate(positions)


class _RepackedSource(PackedSource):
    """Replaces the documents of a packing strategy with `unread`."""

    def __init__(self, unread: UnreadTokens, *arguments: Any) -> None:
        self.unread = unread
        super().__init__(*arguments)

    def trace_fragments(self, order: Any, positions: Indices) -> FragmentRows:
        blocks, _ = self._find_fragments(order, positions, lambda indices, _: map_all("blocks", self.load, indices))
        fragments = merge_fragments(blocks, self.length)
        starts = fragments.start + fragments.addresses[_TOKEN_START]
        return FragmentRows(fragments.sequence, fragments.row_index, starts, starts + fragments.stored_length)

    def find_row_sequences(self, order: Any, row_index: int) -> tuple[Indices, Indices]:
        block, positions = self._find_row_block(row_index), np.zeros(0, np.int64)
        if self.token_counts[block] and len(positions := list_block_positions(self, order, block)):
            fragments = self.trace_fragments(order, positions)
            positions = positions[np.unique(fragments.sequence[fragments.row_index == row_index])]
        _, pieces, indices = order.locate(positions)
        return order.piece_blocks[pieces], indices

    def _count_tokens(self) -> Indices:
        flags = self.unread.block_flags
        counts = np.where(flags == _HAS_UNREAD, super()._count_tokens(), 0)
        partly_read = np.flatnonzero(flags == _HAS_READ | _HAS_UNREAD)
        counts[partly_read] = self._compute_counts_once(
            "unread token counts", lambda block: int(self.unread.read_documents(block).lengths.sum()), partly_read
        )
        return counts

    def _read_block(self, block: int) -> Documents:
        if self.unread.block_flags[block] & _HAS_READ:
            return self.unread.read_documents(block)
        documents = super()._read_block(block)
        return replace(documents, addresses=documents.addresses | {_TOKEN_START: np.zeros_like(documents.lengths)})


class _RepackedConcatenation(_RepackedSource, ConcatenatedSource):
    pass


class _RepackedBestFit(_RepackedSource, BestFitSource):
    pass


def repack_unread_tokens(
    inputs: StreamInputs, unread: UnreadTokens, order_key: object, length: int | None
) -> PackedSource:
    """Return the source of `unread` in sequences of `length`. `order_key` identifies its order in cache keys."""
    earlier = unread.source
    identity = derive_cache_key(
        earlier.view.identity,
        "unread",
        earlier.length,
        earlier.row_count,
        earlier.pack.strategy,
        order_key,
        unread.start,
        unread.unread_positions,
    )
    view, (pack, builder) = replace(earlier.view, identity=identity), inputs.get_packing(length)
    if pack.strategy == "best_fit":
        return _RepackedBestFit(unread, view, pack, builder)
    return _RepackedConcatenation(unread, view, pack, builder, inputs.options.drop_last)
