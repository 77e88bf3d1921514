"""The rows of a step and the steps of a row, computed from the order and its inverse."""

from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import pyarrow as pa

from mldpfs.arrow.arrays import combine_chunks, from_indices
from mldpfs.arrow.hashing import Indices
from mldpfs.arrow.types import get_decoded_type
from mldpfs.errors import InvalidArgument, KeyNotFound, format_values
from mldpfs.stream.config.validation import check_integer
from mldpfs.stream.cursor import StreamPosition
from mldpfs.stream.engine import StreamEngine
from mldpfs.stream.epoch import Epoch
from mldpfs.stream.loading.row_source import StreamSource
from mldpfs.stream.order.shuffle import EpochOrder
from mldpfs.stream.packing.source import PackedSource
from mldpfs.table.index.key_conversion import select_convertible_keys
from mldpfs.table.index.key_lookup import ABSENT, lookup_sorted_keys
from mldpfs.table.storage.table import Table

_POSITION_INDEX = "position_index"
_MAX_LATER_EPOCHS = 2  # of a source, when an endless mixture is searched past its position


def trace_step(engine: StreamEngine, step: int, epoch_number: int) -> pa.Table:
    """Return the table that `get_step_rows` documents."""
    epoch = plan_traced_epoch(engine, epoch_number)
    check_integer("step", step, minimum=0, maximum=epoch.schedule.step_count - 1, optional=False)
    step_range = epoch.schedule.get_step_positions(int(step))
    _check_history(engine, epoch.number, step_range.start)
    positions = np.arange(step_range.start, step_range.stop)
    if epoch.shuffle:  # as in a batch
        positions = positions[np.argsort(positions % epoch.shuffle.lanes, kind="stable")]
    tables = []
    for source_index, source, order, indices, source_positions in epoch.iter_source_positions(positions):
        version = epoch.inputs.versions[source_index]
        columns = _trace_source(source, order, source_positions)
        columns[_POSITION_INDEX] = indices[columns[_POSITION_INDEX]]
        rows = pa.table({name: from_indices(values) for name, values in columns.items()})
        rows = rows.add_column(1, "key", _read_keys(version.table, columns["row_index"]))
        tables.append(rows.add_column(0, "ref", pa.repeat(str(version.ref), len(rows))))
    return pa.concat_tables(_unify_key_types(tables)).sort_by(_POSITION_INDEX).drop_columns(_POSITION_INDEX)


def find_key_steps(engine: StreamEngine, key: Any, epoch_number: int) -> list[int]:
    """Return the steps that `find_row_steps` documents."""
    epoch = plan_traced_epoch(engine, epoch_number)
    row_indices = [_find_row_index(version.table, key) for version in epoch.inputs.versions]
    if all(row_index == ABSENT for row_index in row_indices):
        refs = format_values(str(version.ref) for version in epoch.inputs.versions)
        raise KeyNotFound(f"no row of {refs} has the key {key!r} (without a key column, pass a row index)")
    positions = [
        _search_endless_epoch(epoch, source_index, row_index)
        if engine.is_endless
        else find_row_positions(epoch, source_index, row_index, epoch.schedule.row_count)
        for source_index, row_index in enumerate(row_indices)
        if row_index != ABSENT
    ]
    found, (first_epoch, first_position) = np.concatenate(positions), engine.get_history_start()
    if epoch.number == first_epoch:
        found = found[found >= first_position]
    steps: list[int] = epoch.schedule.find_steps(found).tolist()
    return steps


def plan_traced_epoch(engine: StreamEngine, epoch_number: int) -> Epoch:
    """Return the plan of an epoch, with the steps that the stream takes in it."""
    check_integer("epoch", epoch_number, minimum=0, maximum=1 << 31, optional=False)
    engine.inputs.check_access()
    current = engine.cursor.current
    start = current if current.epoch == epoch_number else StreamPosition(int(epoch_number))
    _check_history(engine, start.epoch, start.position)
    return engine.plan_epoch(start)


def _check_history(engine: StreamEngine, epoch_number: int, position: int) -> None:
    """Raise InvalidArgument if the run passed `position` of that epoch with an order or steps that are now unknown."""
    first_epoch, first_position = engine.get_history_start()
    if (epoch_number, position) < (first_epoch, first_position):
        raise InvalidArgument(
            f"cannot trace epoch={epoch_number} from position {position:,}: the run resumed at position "
            f"{first_position:,} of epoch {first_epoch} with another global batch size, version or pack length. "
            "Pass a state from that part of the run to mldpfs.trace"
        )


def find_row_positions(epoch: Epoch, source_index: int, row_index: int, stop: int) -> Indices:
    """Return the positions of `epoch` below `stop` that hold the row at `row_index` of one source."""
    return epoch.find_positions(source_index, partial(_find_in_order, row_index), stop)


def _search_endless_epoch(epoch: Epoch, source_index: int, row_index: int) -> Indices:
    """Return the positions of a row before the stream's own, and the next one if the source's next epochs have it."""
    current = epoch.get_position_after(0).position
    order_counts: list[int] = []  # the source's orders that each search covered

    def find_in_order(source: StreamSource, order: EpochOrder) -> Indices:
        order_counts[-1] += 1
        return _find_in_order(row_index, source, order)

    distance = 0
    while True:
        order_counts.append(0)
        stop = min(current + distance, epoch.schedule.row_count)
        positions = np.sort(epoch.find_positions(source_index, find_in_order, stop))
        earlier_count = int(positions.searchsorted(current))
        is_exhausted = order_counts[-1] > order_counts[0] + _MAX_LATER_EPOCHS or stop == epoch.schedule.row_count
        if earlier_count < len(positions) or is_exhausted:
            return positions[: earlier_count + 1]
        distance = 2 * (distance or epoch.inputs.sources[source_index].row_count)


def _trace_source(source: StreamSource, order: EpochOrder, positions: Indices) -> dict[str, Indices]:
    """Return the rows at `positions` of `order`, each with the index of its position."""
    if isinstance(source, PackedSource):
        columns: dict[str, Indices] = source.trace_fragments(order, positions)._asdict()
        columns[_POSITION_INDEX] = columns.pop("sequence")
        return columns
    _, pieces, indices = order.locate(positions)
    row_indices = source.view.to_row_indices(source.view.block_view_starts[order.piece_blocks[pieces]] + indices)
    return {"row_index": row_indices, _POSITION_INDEX: np.arange(len(positions))}


def _find_in_order(row_index: int, source: StreamSource, order: EpochOrder) -> Indices:
    """Return the positions of `order` that hold the row at `row_index`."""
    view = source.view
    if row_index >= view.table.block_starts[-1] or not view.contains_row(row_index):
        return np.zeros(0, np.int64)
    if isinstance(source, PackedSource):
        return order.find_positions(*source.find_row_sequences(order, row_index))
    blocks = view.table.block_starts.searchsorted([row_index], "right") - 1
    return order.find_positions(blocks, view.list_block_row_indices(int(blocks[0])).searchsorted([row_index]))


def _find_row_index(table: Table, key: Any) -> int:
    """Return the row index of `key`, or `ABSENT`. In a table without a key column, `key` is the row index."""
    manifest = table.manifest
    if manifest.key is None:
        is_integer = isinstance(key, Integral) and not isinstance(key, bool)
        row_index = int(key) if is_integer or (isinstance(key, str) and key.isdecimal()) else ABSENT
        return row_index if 0 <= row_index < manifest.row_count else ABSENT
    keys = select_convertible_keys([key], manifest.schema.field(manifest.key))
    return int(lookup_sorted_keys(table, keys)[0]) if len(keys) else ABSENT


def _read_keys(table: Table, row_indices: Indices) -> pa.Array:
    """Return the key of each row, or nulls if `table` has no key column."""
    if table.manifest.key is None:
        return pa.nulls(len(row_indices))
    keys = table.materialize(table.take(row_indices, [table.manifest.key]), (0, table.manifest.row_count))[0]
    return combine_chunks(keys.cast(get_decoded_type(keys.type)))


def _unify_key_types(tables: list[pa.Table]) -> list[pa.Table]:
    """Return `tables` with one type of key: text, if their sources' types differ."""
    data_types = {rows["key"].type for rows in tables} - {pa.null()} or {pa.null()}
    data_type = data_types.pop() if len(data_types) == 1 else pa.large_string()
    return [rows.set_column(rows.column_names.index("key"), "key", rows["key"].cast(data_type)) for rows in tables]
