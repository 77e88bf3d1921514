"""Converting a schedule of weights by optimizer step into phases by position."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

from mldpfs.stream.config.records import WeightSchedule
from mldpfs.stream.order.epoch_lengths import EpochLengths
from mldpfs.stream.order.mixture import Phase, Weights
from mldpfs.stream.order.schedule import Schedule


@dataclass(frozen=True)
class StepCounter:
    """Numbers the optimizer steps of a mixture over all its epochs, from `origin` on."""

    lengths: EpochLengths
    global_batch_size: int
    drop_last: bool
    origin: tuple[int, int, int]  # a step, and the epoch and position at which it starts

    def find_step(self, epoch: int, position: int) -> int:
        """Return the first step that starts at or after `position` of `epoch`."""
        step, first_epoch, first_position = self.origin
        if epoch > first_epoch:
            step += self._divide_epoch(first_epoch, first_position).micro_batch_count
            step += (epoch - first_epoch - 1) * self._divide_epoch(first_epoch + 1, 0).micro_batch_count
        steps = self._divide_epoch(epoch, first_position if epoch == first_epoch else 0)
        return step + bisect_left(range(steps.micro_batch_count), position, key=steps.get_start_position)

    def get_position(self, step: int) -> int | None:
        """Return the position in the concatenated epochs at which `step` starts, or None if it never does."""
        first_step, epoch, position = self.origin
        step, steps = step - first_step, self._divide_epoch(epoch, position)
        if step >= steps.micro_batch_count:
            step, steps = step - steps.micro_batch_count, self._divide_epoch(epoch + 1, 0)
            if not steps.micro_batch_count:
                return None
            skipped_epochs, step = divmod(step, steps.micro_batch_count)
            epoch += 1 + skipped_epochs
        start = self.lengths.get_start(epoch) + steps.get_start_position(step)
        return start if start < 1 << 62 else None

    def _divide_epoch(self, epoch: int, position: int) -> Schedule:
        """Return a schedule whose micro-batches are the steps of `epoch` from `position` on."""
        size, length = self.global_batch_size, self.lengths.get_length(epoch)
        return Schedule(length, size, 1, size, self.drop_last, min(position, length))


def apply_schedule(
    phases: Sequence[Phase],
    schedule: WeightSchedule,
    counter: StepCounter,
    epoch: int = 0,
    position: int = 0,
    aligned_sources: Sequence[int] = (),
) -> list[Phase]:
    """Return `phases` up to `position` of `epoch`, followed by those that `schedule` gives from there on."""
    start, current_step = counter.lengths.get_start(epoch) + position, counter.find_step(epoch, position)
    weights_by_start = {
        max(start, step_start): weights
        for step, weights in schedule
        if (step_start := start if step < current_step else counter.get_position(step)) is not None
    }
    aligned = {
        *aligned_sources,
        *(index for phase in phases if phase.start == start for index in phase.aligned_sources),
    }
    result = [phase for phase in phases if phase.start < start]
    for phase_start, weights in weights_by_start.items():
        if phase_start == start and aligned:
            result.append(Phase(start, weights, sorted(aligned)))
        elif not result or not is_same_ratio(result[-1].weights, weights):
            result.append(Phase(phase_start, weights))
    return result


def is_same_ratio(first: Weights, second: Weights) -> bool:
    """Return whether two lists of weights differ only by a factor and by rounding."""
    return all(map(math.isclose, normalize_weights(first), normalize_weights(second)))


def normalize_weights(weights: Weights) -> Weights:
    """Return `weights` scaled to a sum of 1."""
    scaled = [weight / max(weights) for weight in weights] if math.isinf(sum(weights)) else weights
    total = sum(scaled)
    return [weight / total for weight in scaled]
