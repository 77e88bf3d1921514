"""Selections: the rows of a table that a view holds."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from mldpfs.arrow.arrays import Bytes, to_numpy, unpack_bits
from mldpfs.arrow.hashing import Indices
from mldpfs.cache.disk import derive_cache_key
from mldpfs.table.storage.group_reader import GroupReader
from mldpfs.table.storage.table import Table

Mask = NDArray[np.bool_]
_EVALUATION_VERSION = 2  # increment it when a filter's result changes, so that cached selections are not reused


class Selection(Protocol):
    """A subset of the rows of a table."""

    @property
    def counts(self) -> Indices:
        """The number of selected rows in each block."""

    def mask(self, start: int, stop: int) -> Mask:
        """Return whether each of the rows `start` to `stop` is selected."""


class StoredSelection:
    """The selection that a manifest stores."""

    def __init__(self, table: Table, reader: GroupReader) -> None:
        self.counts: Indices = to_numpy(table.blocks["selected"])
        self._reader = reader

    def mask(self, start: int, stop: int) -> Mask:
        return to_numpy(self._reader.read(start, stop, ["selected"])["selected"])


@dataclass(frozen=True, eq=False)
class BitmapSelection:
    """A selection with one bit for each row."""

    counts: Indices
    bits: Bytes

    def mask(self, start: int, stop: int) -> Mask:
        return unpack_bits(self.bits, start, stop)


def load_cached_selection(
    table: Table, key: str, evaluate_masks: Callable[[], Iterable[tuple[int, Mask]]]
) -> BitmapSelection:
    """Return the selection cached as `key`, which one process of the machine computes on a miss.

    `evaluate_masks` yields each mask after the index of its first row. Rows in no mask are not selected.
    """
    starts = table.block_starts
    counts_bytes = 8 * (len(starts) - 1)

    def evaluate() -> Bytes:
        entry = np.zeros(counts_bytes + -(-table.manifest.row_count // 8), np.uint8)
        counts, bits = entry[:counts_bytes].view(np.int64), entry[counts_bytes:]
        for start, mask in evaluate_masks():
            mask_bits = np.packbits(np.concatenate([np.zeros(start % 8, np.bool_), mask]), bitorder="little")
            bits[start // 8 :][: len(mask_bits)] |= mask_bits
            first, end = starts.searchsorted(start, "right") - 1, starts.searchsorted(start + len(mask))
            counts[first:end] += np.add.reduceat(mask, np.maximum(starts[first:end] - start, 0), dtype=np.int64)
        return entry

    entry = table.objects.cache.get_or_create(derive_cache_key(key, _EVALUATION_VERSION), evaluate)
    return BitmapSelection(entry[:counts_bytes].view(np.int64), entry[counts_bytes:])
