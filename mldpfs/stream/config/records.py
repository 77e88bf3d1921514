"""The plan as a state stores it. The `name` of each field is part of the format: see docs/format-mixtures.md."""

from itertools import pairwise
from typing import Annotated

from msgspec import Meta, Struct, field

from mldpfs.stream.order.mixture import Count, Phase, Weights

PositiveCount = Annotated[int, Meta(ge=1, le=1 << 62)]
EarlierLengths = list[tuple[PositiveCount, Count]]  # see `EpochLengths`
WeightSchedule = list[tuple[Count, Weights]]  # ascending optimizer steps, each with the weights by source index


class Generation(Struct, frozen=True, omit_defaults=True):
    """What a source read between two changes."""

    version: str = field(name="version")
    digest: str = field(name="digest")
    pack_length: PositiveCount | None = field(name="pack_length", default=None)


class SourceChange(Struct, frozen=True, omit_defaults=True):
    """A move to the next generation, which has either another version or another pack length."""

    previous: Generation = field(name="previous")
    epoch: Count = field(name="epoch")  # the last epoch of the source that began before the change
    start: Count = field(name="start")  # the position in that epoch of the rows that it added or repacked
    # For another pack length: position p had been read if p < unread_positions[p mod len(unread_positions)].
    unread_positions: list[Count] = field(name="unread", default_factory=list)


class SourcePlan(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One source that a stream reads or has read."""

    name: str = field(name="name")
    split: str | None = field(name="split", default=None)
    where: str | None = field(name="where", default=None)
    lanes: PositiveCount | None = field(name="lanes", default=None)  # None for those of the stream
    window: PositiveCount | None = field(name="window", default=None)
    changes: list[SourceChange] = field(name="changes", default_factory=list)
    epoch_lengths: EarlierLengths = field(name="epoch_lengths", default_factory=list)
    removed: Generation | None = field(name="removed", default=None)  # what it last read, if the stream now lacks it


class StreamPlan(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The sources and weights of a stream over time. A stream that is no mixture has one source and no phases."""

    sources: list[SourcePlan] = field(name="sources")
    row_count: Count | None = field(name="rows", default=None)  # of an epoch; None if a format 1 state implies the plan
    schedule: WeightSchedule = field(name="schedule", default_factory=list)
    phases: list[Phase] = field(name="phases", default_factory=list)
    epoch_lengths: EarlierLengths = field(name="epoch_lengths", default_factory=list)  # of the mixture
    # An optimizer step, and the epoch and position at which it starts.
    step_origin: tuple[Count, Count, Count] = field(name="step_origin", default=(0, 0, 0))

    def __post_init__(self) -> None:
        all_weights = [weights for _, weights in self.schedule] + [phase.weights for phase in self.phases]
        if any(len(weights) != len(self.sources) or not any(weights) for weights in all_weights):
            raise ValueError("`weights` must have a number for each source, not all 0")
        if any(index >= len(self.sources) for phase in self.phases for index in phase.aligned_sources):
            raise ValueError("`aligned` has an index past the sources")
        for starts in (
            [step for step, _ in self.schedule],
            [phase.start for phase in self.phases],
            [0, *(stop for stop, _ in self.epoch_lengths)],
            *([0, *(stop for stop, _ in source.epoch_lengths)] for source in self.sources),
        ):
            if any(starts[:1]) or any(first >= second for first, second in pairwise(starts)):
                raise ValueError("`schedule`, `phases` and `epoch_lengths` must ascend from 0")

    def list_active_indices(self) -> list[int]:
        """Return the indices of the sources that are not removed. The stream's inputs are in this order."""
        return [index for index, source in enumerate(self.sources) if source.removed is None]

    def fits_format_1(self) -> bool:
        """Return whether the other fields of a state imply this plan, apart from the names of its sources."""
        return (
            all(source == SourcePlan(name=source.name) for source in self.sources)
            and self.phases == [Phase(0, weights) for _, weights in self.schedule]
            and all(all(phase.weights) for phase in self.phases)
            and not self.epoch_lengths
            and self.step_origin == (0, 0, 0)
        )
