"""Moving a stream forward by optimizer steps, without reading them."""

from collections.abc import Callable, Iterator
from typing import Any

from mldpfs.stream.config.validation import check_integer
from mldpfs.stream.cursor import Cursor, StreamPosition
from mldpfs.stream.engine import StreamEngine
from mldpfs.stream.order.schedule import Schedule

MAX_STEP_COUNT = 1 << 40


def get_accumulation_count(schedule: Schedule) -> int:
    """Return the number of micro-batches in a full optimizer step."""
    return schedule.global_batch_size // (schedule.batch_size * schedule.world_size)


def count_steps(schedule: Schedule) -> int:
    """Return the number of optimizer steps in `schedule`. The last may have fewer micro-batches."""
    return -(-schedule.micro_batch_count // get_accumulation_count(schedule))


def advance_position(engine: StreamEngine, start: StreamPosition, step_count: int) -> StreamPosition:
    """Return the position `step_count` optimizer steps after `start`. The end of an epoch is the start of the next."""
    epoch = engine.plan_epoch(start)
    schedule, epoch_number = epoch.schedule, start.epoch
    accumulation_count = get_accumulation_count(schedule)
    step, micro_batch_offset = divmod(epoch.micro_batches.start, accumulation_count)
    if not epoch.micro_batches:
        step, micro_batch_offset = count_steps(schedule), 0
    step += step_count
    if step >= count_steps(schedule):
        step -= count_steps(schedule)
        schedule = engine.make_schedule()
        epoch_count, step = divmod(step, max(count_steps(schedule), 1))
        epoch_number += 1 + epoch_count
    index = min(step * accumulation_count + micro_batch_offset, schedule.micro_batch_count)
    return StreamPosition(epoch_number, schedule.get_start_position(index), schedule.origin)


def skip_steps(engine: StreamEngine, step_count: int) -> None:
    """Move the cursor `step_count` optimizer steps forward from the last batch yielded."""
    check_integer("step_count", step_count, minimum=0, maximum=MAX_STEP_COUNT, optional=False)
    if step_count:
        cursor = engine.cursor
        cursor.seek(advance_position(engine, cursor.current, int(step_count)))
        cursor.skipped_to = cursor.current


def follow_skips(cursor: Cursor, start_iteration: Callable[[], Iterator[Any]]) -> Iterator[Any]:
    """Return the batches of `start_iteration()`, and call it again after each `skip_steps` within the same epoch."""

    def generate_batches(batches: Any, skipped_to: StreamPosition | None) -> Iterator[Any]:
        epoch_number = cursor.current.epoch
        while True:
            if cursor.skipped_to is skipped_to:
                for batch in batches:
                    epoch_number = cursor.current.epoch
                    yield batch
                    if cursor.skipped_to is not skipped_to:
                        break
                else:
                    return
            batches.close()
            if cursor.next_start.epoch != epoch_number:
                return
            batches, skipped_to = start_iteration(), cursor.skipped_to

    return generate_batches(start_iteration(), cursor.skipped_to)
