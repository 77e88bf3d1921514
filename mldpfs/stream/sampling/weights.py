"""The sampling weight of each row of a view, and the total of each block."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mldpfs.arrow.arrays import Bytes, combine_chunks, to_numpy
from mldpfs.arrow.ipc import deserialize_table, serialize_table
from mldpfs.arrow.types import get_decoded_type, is_number, is_sortable
from mldpfs.cache.disk import derive_cache_key
from mldpfs.errors import BadData, InvalidArgument
from mldpfs.runtime.pools import map_with_prefetch
from mldpfs.table.query.view import View

Weights = NDArray[np.float64]

_MIN_MERGED_CLASSES = 1 << 16  # the blocks' class counts are merged when this many are pending


class RowWeights(ABC):
    """Derives weights from one column. Construction scans the column, once on each machine."""

    option: str  # the name of the stream's option

    def __init__(self, view: View, column: str) -> None:
        self._view = replace(view, columns=View.from_table(view.table).check_columns([column]))
        self._column = column
        self._data_type = get_decoded_type(self._view.schema.field(0).type)
        self._check_type()
        self.block_totals: Weights = self._load_cached("totals", self._compute_block_totals).view(np.float64).copy()

    def read_cumulative(self, block: int) -> Weights:
        """Return, for each of the view's rows in `block`, the sum of the weights up to and including its own."""
        with np.errstate(over="ignore"):  # `_compute_block_totals` reports it
            return np.cumsum(self._to_weights(self._read_values(block), block))

    @abstractmethod
    def _check_type(self) -> None:
        """Raise InvalidArgument if the column's type is not supported."""

    @abstractmethod
    def _to_weights(self, values: pa.Array, block: int) -> Weights:
        """Return the weights of the rows of `block`, which have `values`."""

    def _load_cached(self, name: str, produce: Callable[[], Bytes]) -> Bytes:
        key = derive_cache_key(self._view.identity, self.option, self._column, name)
        return self._view.table.objects.cache.get_or_create(key, produce)

    def _scan_blocks(self, function: Callable[[int], Any]) -> Iterator[Any]:
        return map_with_prefetch("blocks", function, self._view.list_blocks(), max_pending=8)

    def _compute_block_totals(self) -> Bytes:
        totals = np.zeros(len(self._view.block_row_counts))
        totals[self._view.list_blocks()] = list(self._scan_blocks(lambda block: self.read_cumulative(block)[-1]))
        with np.errstate(over="ignore"):
            total = totals.sum()
        if len(self._view) and not 0 < total < np.inf:
            remedy = "scale them down" if total else "give at least one row a weight above 0"
            raise BadData(f"{self.option}={self._column!r}: the selected rows' weights sum to {total:g}: {remedy}")
        return totals.view(np.uint8)

    def _read_values(self, block: int) -> pa.Array:
        """Return the column's values in `block`. Raise BadData if one is null."""
        values = combine_chunks(self._view.read_stored_block(block)[0].cast(self._data_type))
        if values.null_count:
            raise self._make_row_error(block, int(to_numpy(values.is_null()).argmax()), "null", "IS NOT NULL")
        return values

    def _make_row_error(self, block: int, index: int, value: str, condition: str) -> BadData:
        return BadData(
            f"{self.option}={self._column!r}: row {self._view.list_block_row_indices(block)[index]} has the value "
            f"{value}: correct it, or exclude such rows, as with `where='{self._column} {condition}'`"
        )

    def _make_type_error(self, expected: str) -> InvalidArgument:
        return InvalidArgument(f"{self.option} needs a column of {expected}, and {self._column!r} is {self._data_type}")


class ColumnWeights(RowWeights):
    """The weights that a column holds."""

    option = "weight_by"

    def _check_type(self) -> None:
        data_type = self._data_type
        if not (is_number(data_type) or pa.types.is_boolean(data_type) or pa.types.is_decimal(data_type)):
            raise self._make_type_error("numbers")

    def _to_weights(self, values: pa.Array, block: int) -> Weights:
        weights = to_numpy(values.cast(pa.float64(), safe=False))
        if not (is_valid := (weights >= 0) & (weights < np.inf)).all():
            index = int(is_valid.argmin())
            value = f"{weights[index]:g}, but a weight must be finite and not negative"
            raise self._make_row_error(block, index, value, "BETWEEN 0 AND 1e30")
        return weights


class ClassWeights(RowWeights):
    """Weights that sum to 1 for each class of a column."""

    option = "balance_by"

    @cached_property
    def _class_counts(self) -> pa.Table:
        return deserialize_table(self._load_cached("class counts", self._count_classes).copy())

    def _check_type(self) -> None:
        is_class_type = is_sortable(self._data_type) or pa.types.is_boolean(self._data_type)
        if not is_class_type or self._column in self._view.table.manifest.packed_columns:
            raise self._make_type_error("classes, such as integers or text")

    def _compute_block_totals(self) -> Bytes:
        if len(self._view):
            _ = self._class_counts  # its scan must not start inside the scan of the totals
        return super()._compute_block_totals()

    def _to_weights(self, values: pa.Array, block: int) -> Weights:
        import pyarrow.compute as pc

        # The hash table holds the block's classes, which may be far fewer than the view's.
        encoded, counts = values.dictionary_encode(), self._class_counts
        matches = combine_chunks(pc.index_in(counts["values"], encoded.dictionary))
        is_in_block = to_numpy(matches.is_valid())
        class_weights = np.empty(len(encoded.dictionary))
        class_weights[to_numpy(matches)[is_in_block]] = 1 / to_numpy(counts["counts"])[is_in_block]
        return class_weights.take(to_numpy(encoded.indices))

    def _count_classes(self) -> Bytes:
        """Return a serialized table of the classes' `values` and their row `counts`."""
        pending: list[pa.Table] = []
        pending_count = 0
        for counts in self._scan_blocks(lambda block: self._read_values(block).value_counts()):
            pending.append(pa.Table.from_struct_array(counts))
            pending_count += len(counts)
            if pending_count > max(_MIN_MERGED_CLASSES, len(pending[0])):
                pending, pending_count = [_merge_counts(pending)], 0
        return serialize_table(_merge_counts(pending))


def _merge_counts(tables: list[pa.Table]) -> pa.Table:
    merged = pa.concat_tables(tables).group_by("values", use_threads=False).aggregate([("counts", "sum")])
    return pa.table({"values": merged["values"], "counts": merged["counts_sum"]})
