"""The plan of a new stream, and of a resumed one whose global batch size differs."""

from msgspec.structs import replace

from mldpfs.stream.checkpoint import StreamState
from mldpfs.stream.config.mix import Mix
from mldpfs.stream.config.phases import StepCounter, apply_schedule
from mldpfs.stream.config.records import SourcePlan, StreamPlan
from mldpfs.stream.inputs import ENDLESS_ROW_COUNT, StreamInputs
from mldpfs.stream.order.epoch_lengths import EpochLengths
from mldpfs.stream.order.shuffle import ShuffleParameters
from mldpfs.stream.plan.matching import get_saved_plan, list_schedule

_MAX_UNDIVIDED_BLOCKS = 256  # up to here, every source keeps the whole window
_MAX_SOURCE_LANES = 512  # over all sources, apart from each one's first: a rank may hold a block of each


def make_plan(
    inputs: StreamInputs, mix: Mix | None, shuffle: ShuffleParameters | None, global_batch_size: int
) -> StreamPlan:
    """Return the plan of a stream that starts without a state."""
    plan = StreamPlan(sources=plan_sources(inputs, shuffle), row_count=inputs.row_count)
    if not mix:
        return plan
    schedule = list_schedule(mix, [source.name for source in plan.sources])
    counter = make_step_counter(plan, inputs, global_batch_size)
    return replace(plan, schedule=schedule, phases=apply_schedule([], schedule, counter))


def plan_sources(inputs: StreamInputs, shuffle: ShuffleParameters | None) -> list[SourcePlan]:
    """Return each source's initial plan. A large mixture divides the blocks of its windows among them by weight."""
    sources = [SourcePlan(name=each.name, split=each.split, where=each.where) for each in inputs.named_sources]
    if not shuffle or not inputs.weights or inputs.options.window:
        return sources
    budget = shuffle.lanes * shuffle.window
    if sum(min(source.block_count, budget) for source in inputs.sources) <= max(2 * budget, _MAX_UNDIVIDED_BLOCKS):
        return sources
    divisors = [count for count in range(1, shuffle.lanes + 1) if shuffle.lanes % count == 0]
    divided = []
    for source, weight in zip(sources, inputs.weights):
        weight = weight or 1 / len(sources)  # a resume may give it one
        max_lane_count = max(1.0, weight * max(_MAX_SOURCE_LANES, budget))
        lane_count = max(count for count in divisors if count <= max_lane_count)
        window = max(1, round(weight * budget / lane_count))
        divided.append(replace(source, lanes=None if lane_count == shuffle.lanes else lane_count, window=window))
    return divided


def get_epoch_lengths(plan: StreamPlan, row_count: int) -> EpochLengths:
    """Return the lengths of a stream's epochs, of which those after the last change have `row_count` rows."""
    return EpochLengths(plan.epoch_lengths if plan.phases else plan.sources[0].epoch_lengths, row_count)


def make_step_counter(plan: StreamPlan, inputs: StreamInputs, global_batch_size: int) -> StepCounter:
    """Return the numbering of the steps of a mixture, whose epochs have `plan.row_count` rows."""
    row_count = inputs.row_count if plan.row_count is None else plan.row_count
    drop_last = inputs.options.drop_last or row_count == ENDLESS_ROW_COUNT
    return StepCounter(EpochLengths(plan.epoch_lengths, row_count), global_batch_size, drop_last, plan.step_origin)


def get_counted_epoch(state: StreamState) -> int:
    """Return the epoch of `state` as phases count it. An endless mixture has only one, whatever its number."""
    return 0 if state.options.mixture_row_count == "endless" else state.epoch


def change_global_batch_size(state: StreamState, inputs: StreamInputs, global_batch_size: int) -> StreamPlan:
    """Return the plan of `state`, with the later steps of its schedule counted in batches of `global_batch_size`."""
    plan = get_saved_plan(state)
    sources = list(plan.sources)
    for index, named in zip(plan.list_active_indices(), inputs.named_sources, strict=True):
        sources[index] = replace(sources[index], name=named.name)
    plan = replace(plan, sources=sources, row_count=inputs.row_count)
    if not plan.phases or global_batch_size == state.global_batch_size:
        return plan
    epoch = get_counted_epoch(state)
    step = make_step_counter(plan, inputs, state.global_batch_size).find_step(epoch, state.position)
    plan = replace(plan, step_origin=(step, epoch, state.position))
    counter = make_step_counter(plan, inputs, global_batch_size)
    return replace(plan, phases=apply_schedule(plan.phases, plan.schedule, counter, epoch, state.position))
