"""Provenance from a saved state alone: for `mldpfs trace`, and for the runs that `erase` reports."""

from collections.abc import Mapping
from itertools import product
from typing import Any

import pyarrow as pa

from mldpfs.arrow.hashing import Indices
from mldpfs.errors import InvalidArgument, MldpfsError
from mldpfs.governance.run_exposure import Exposure
from mldpfs.spec.refs import Ref
from mldpfs.stream.checkpoint import StreamState, format_without_store, parse_state
from mldpfs.stream.config.options import StreamOptions
from mldpfs.stream.engine import StreamEngine
from mldpfs.stream.plan.restoring import restore_options
from mldpfs.stream.provenance.tracing import find_key_steps, find_row_positions, plan_traced_epoch, trace_step
from mldpfs.versions.settings import Settings

_MAX_SEARCHES = 256  # of one row in one epoch, for each recorded stream


def trace_state(
    state: Any, step: int | None, key: Any, epoch: int | None, drop_last: bool, settings: Settings
) -> "pa.Table | list[int]":
    """Return the rows of `step`, or the steps of `key`, in the run that saved `state`."""
    if (step is None) == (key is None):
        raise InvalidArgument(f"pass either `step=` or `key=`, got step={step!r} and key={key!r}")
    engine = open_saved_stream(state, drop_last, settings)
    epoch = engine.cursor.current.epoch if epoch is None else epoch
    return find_key_steps(engine, key, epoch) if step is None else trace_step(engine, step, epoch)


def open_saved_stream(state: Any, drop_last: bool, settings: Settings) -> StreamEngine:
    """Return an engine with the order and position of `state`, on one rank."""
    parsed = parse_state(state)
    ref, keywords = restore_options(parsed)
    defaults: dict[str, Any] = {"batch_size": parsed.global_batch_size, "drop_last": drop_last}
    engine = StreamEngine(ref, StreamOptions(**defaults | keywords, rank=0, world_size=1), settings)
    engine.load_state(parsed)
    return engine


def find_exposure(settings: Settings, stream: Mapping[str, Any], ref: Ref, row_indices: Indices) -> Exposure:
    """Return whether a run's recorded `stream` had read any of the rows at `row_indices` of `ref`.

    If that cannot be determined, as when a source is purged or in another store, the rows count as read.
    """
    try:
        engine = open_saved_stream(stream["state"], stream["drop_last"], settings)
        if _has_untraceable_reads(parse_state(stream["state"]), ref):
            return "read"
        rows = [
            (source_index, row_index)
            for source_index, (version, source) in enumerate(zip(engine.inputs.versions, engine.inputs.sources))
            if (version.ref.full_name, version.ref.version) == (ref.full_name, ref.version)
            for row_index in row_indices.tolist()
            if source.view.contains_row(row_index)
        ]
        if not rows:
            return "excluded"
        return "read" if _may_have_read(engine, rows) else "pending"
    except MldpfsError:
        return "read"


def _has_untraceable_reads(state: StreamState, ref: Ref) -> bool:
    """Return whether the run may have read `ref` in an order that `state` lacks, or as a source since removed."""
    removed = [source.removed.version for source in state.plan.sources if source.removed] if state.plan else []
    return any(state.history_start) or format_without_store(ref) in removed


def _may_have_read(engine: StreamEngine, rows: list[tuple[int, int]]) -> bool:
    """Return False only if none of `rows`, as (source index, row index), precedes the position of `engine`."""
    current = engine.cursor.current
    epoch_count = current.epoch + 1 if current.position else current.epoch
    if epoch_count * len(rows) > _MAX_SEARCHES or (engine.is_endless and current.epoch):
        return True
    for epoch_number, (source_index, row_index) in product(range(epoch_count), rows):
        epoch = plan_traced_epoch(engine, epoch_number)
        stop = current.position if epoch_number == current.epoch else epoch.schedule.row_count
        if len(find_row_positions(epoch, source_index, row_index, stop)):
            return True
    return False
