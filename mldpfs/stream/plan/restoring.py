"""The reference and options of a stream that can resume a given state."""

from typing import Any

from mldpfs.stream.checkpoint import StreamState
from mldpfs.stream.config.mix import Mix, Source
from mldpfs.stream.config.pack import Pack
from mldpfs.stream.plan.matching import get_saved_plan


def restore_options(state: StreamState) -> tuple[str | Mix, dict[str, Any]]:
    """Return the reference or `Mix` of `state`, without a store, and the keywords that determine its order."""
    saved = state.options
    keywords: dict[str, Any] = {
        "shuffle": saved.shuffle,
        "seed": saved.seed or 0,
        "where": saved.where,
        "split": saved.split,
        "balance_by": saved.balance_by,
        "weight_by": saved.weight_by,
        "bucket_by": saved.bucket_by,
    }
    if saved.pack:
        column, length, eos, keywords["drop_last"] = saved.pack
        overlong: Any = "truncate" if saved.truncate else "split"
        keywords["pack"] = Pack(column, length, eos, strategy=saved.strategy, overlong=overlong)
    if saved.weights is None:
        return state.versions[0], keywords
    plan = get_saved_plan(state)
    sources = {
        index: Source(version, plan.sources[index].split, plan.sources[index].where, plan.sources[index].name)
        for index, version in zip(plan.list_active_indices(), state.versions)
    }
    schedule = {step: {source: weights[index] for index, source in sources.items()} for step, weights in plan.schedule}
    row_count = saved.mixture_row_count
    is_endless = row_count == "endless"
    rows = row_count if isinstance(row_count, int) else None
    return Mix(schedule.pop(0), schedule=schedule, rows=rows, endless=is_endless), keywords
