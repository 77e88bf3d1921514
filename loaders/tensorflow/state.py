"""The state of a `tf.data` stream at a trainer's step. TensorFlow prefetches, so the stream's own position is later."""

from dataclasses import dataclass

from mldpfs.errors import InvalidArgument
from mldpfs.stream.checkpoint import State, serialize_state, to_json_values
from mldpfs.stream.config.validation import check_integer
from mldpfs.stream.cursor import StreamPosition
from mldpfs.stream.engine import StreamEngine
from mldpfs.stream.step_skipping import MAX_STEP_COUNT, advance_position

_STEP_KEY = "trainer_step"  # stored in users' checkpoints; a stream ignores it


@dataclass(frozen=True)
class StepCounter:
    """Maps a trainer's count of optimizer steps to positions: step `first_step` begins at `first_position`."""

    engine: StreamEngine
    first_position: StreamPosition
    first_step: int

    def get_state(self, step: int) -> State:
        """Return the state after `step` optimizer steps of the whole run, including those before a resume."""
        step = step.numpy() if hasattr(step, "numpy") else step  # such as `optimizer.iterations`
        step = step.item() if hasattr(step, "item") else step
        check_integer("step", step, minimum=0, maximum=MAX_STEP_COUNT, optional=False)
        if step < self.first_step:
            raise InvalidArgument(
                f"step={step} precedes step {self.first_step}, at which this dataset starts: pass the number of "
                "optimizer steps since the run began, including those before a resume"
            )
        position = advance_position(self.engine, self.first_position, step - self.first_step)
        return {**serialize_state(self.engine.save_state(position)), _STEP_KEY: step}


def count_completed_steps(engine: StreamEngine, state: State | None) -> int:
    """Return the trainer's step count at the cursor: the one in `state`, or else that of a run that skipped nothing."""
    saved = to_json_values(state or {})
    if _STEP_KEY in saved:
        check_integer(f"the state's {_STEP_KEY}", saved[_STEP_KEY], minimum=0, maximum=MAX_STEP_COUNT, optional=False)
        return int(saved[_STEP_KEY])
    step_size = saved.get("global_batch_size") or engine.make_schedule().global_batch_size
    full_step_count, remaining_rows = divmod(0 if engine.is_endless else engine.inputs.row_count, step_size)
    steps_per_epoch = full_step_count + int(remaining_rows > 0 and not engine.options.drop_last)
    start = engine.cursor.next_start
    return int(start.epoch * steps_per_epoch + -(-start.position // step_size))
