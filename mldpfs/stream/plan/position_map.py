"""The mapping between the positions of an epoch and those of its sources' orders. It reads no rows."""

from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from mldpfs.arrow.hashing import Indices, derive_key
from mldpfs.errors import InvalidArgument
from mldpfs.stream.config.records import StreamPlan
from mldpfs.stream.inputs import ENDLESS_ROW_COUNT, StreamInputs
from mldpfs.stream.loading.row_source import StreamSource
from mldpfs.stream.order.mixture import MixtureOrder
from mldpfs.stream.order.shuffle import EpochOrder, ShuffleParameters
from mldpfs.stream.packing.ranges import group_indices
from mldpfs.stream.plan.planning import get_epoch_lengths
from mldpfs.stream.plan.timeline import Section, SourceTimeline

Subset = Indices | slice


class SourcePositions(NamedTuple):
    """The requested positions at `indices` are the `positions` of `order`, which is an order of `source`."""

    source_index: int  # in the stream's inputs
    source: StreamSource
    order: EpochOrder
    indices: Indices
    positions: Indices


def make_mixture_order(plan: StreamPlan, lane_count: int, seed: int) -> MixtureOrder:
    """Return the assignment of the positions of a mixture to the sources of `plan`."""
    return MixtureOrder(plan.phases, lane_count, [source.lanes or lane_count for source in plan.sources], seed)


def make_timeline(
    inputs: StreamInputs,
    plan: StreamPlan,
    plan_index: int,
    input_index: int,
    shuffle: ShuffleParameters | None,
    epoch: int,
) -> SourceTimeline:
    """Return the epochs of one source, as the stream's `epoch` reads them. In a mixture, each has its own seed."""
    source = plan.sources[plan_index]
    if shuffle and plan.phases:
        shuffle = shuffle._replace(
            seed=derive_key("source", shuffle.seed, plan_index),
            lanes=source.lanes or shuffle.lanes,
            window=source.window or shuffle.window,
        )
    # The epochs of an endless mixture start its sources far apart.
    first_epoch = epoch * ENDLESS_ROW_COUNT if inputs.row_count == ENDLESS_ROW_COUNT else 0
    return SourceTimeline(inputs, input_index, source, shuffle, first_epoch)


class _SourceOrders:
    """Divides a source's positions by epoch and section, and caches the orders of its current epochs."""

    def __init__(self, input_index: int, timeline: SourceTimeline, name: str, include_repacked: bool) -> None:
        self.input_index, self.timeline, self._name = input_index, timeline, name
        self._include_repacked = include_repacked
        self._epochs: dict[int, list[tuple[Section, EpochOrder]]] = {}

    def load_epoch(self, epoch: int) -> list[tuple[Section, EpochOrder]]:
        """Return the sections of `epoch` with their orders."""
        if epoch not in self._epochs:
            self._epochs = {cached: sections for cached, sections in self._epochs.items() if cached == epoch - 1}
            sections = self.timeline.list_sections(epoch, self._include_repacked)
            self._epochs[epoch] = [(section, self.timeline.make_order(section.source, epoch)) for section in sections]
        return self._epochs[epoch]

    def split_epoch(self, epoch: int, indices: Indices, positions: Indices) -> Iterator[SourcePositions]:
        """Yield `positions` of `epoch` by section."""
        sections = self.load_epoch(epoch)
        if not sections or (sections[0][0].start and positions.min() < sections[0][0].start):
            raise InvalidArgument(
                f"the source {self._name!r} had another pack length at this position: "
                "to read it, use a state and a Pack from before the change"
            )
        for section, order in sections:
            subset: Subset = slice(None)
            if len(sections) > 1:
                subset = np.flatnonzero((section.start <= positions) & (positions < section.stop))
            if len(section_indices := indices[subset]):
                yield SourcePositions(
                    self.input_index, section.source, order, section_indices, positions[subset] - section.start
                )

    def split(self, indices: Indices, positions: Indices) -> Iterator[SourcePositions]:
        """Yield `positions` of the source's concatenated epochs by epoch and section."""
        epochs, epoch_positions = self.timeline.lengths.split_positions(positions)
        for epoch, subset in zip(*group_indices(epochs)):
            yield from self.split_epoch(epoch, indices[subset], epoch_positions[subset])


class PositionMap:
    """Maps the positions of one epoch of a stream. One thread uses it.

    With `include_repacked`, it also maps those that were read with another pack length, which only tracing can use.
    """

    def __init__(
        self,
        inputs: StreamInputs,
        plan: StreamPlan,
        shuffle: ShuffleParameters | None,
        seed: int,
        epoch: int,
        include_repacked: bool,
    ) -> None:
        self._plan, self._epoch = plan, epoch
        self._plan_indices = plan.list_active_indices()
        self._sources = {
            plan_index: _SourceOrders(
                input_index,
                make_timeline(inputs, plan, plan_index, input_index, shuffle, epoch),
                plan.sources[plan_index].name,
                include_repacked,
            )
            for input_index, plan_index in enumerate(self._plan_indices)
        }
        self._mixture = make_mixture_order(plan, shuffle.lanes if shuffle else 1, seed) if plan.phases else None
        # A mixture's sources continue across its epochs.
        is_endless = inputs.row_count == ENDLESS_ROW_COUNT
        self._start = 0 if is_endless else get_epoch_lengths(plan, inputs.row_count).get_start(epoch)

    def list_phase_starts(self, stop: int) -> list[int]:
        """Return the positions between 0 and `stop` at which the weights change."""
        return [phase.start - self._start for phase in self._plan.phases if 0 < phase.start - self._start < stop]

    def compute_shortest_pass(self, stop: int) -> int:
        """Return the fewest positions in which the weights between 0 and `stop` read all rows of a source."""
        starts = [0, *self.list_phase_starts(stop)]
        all_weights = [self._mixture.get_weights(self._start + start) for start in starts if self._mixture]
        pass_lengths = [
            int(orders.timeline.lengths.final * sum(map(Fraction, weights)) / Fraction(weights[plan_index]))
            for weights in all_weights
            for plan_index, orders in self._sources.items()
            if weights[plan_index]
        ]
        return min([ENDLESS_ROW_COUNT, *pass_lengths])

    def list_idle_sources(self, position: int) -> list[int]:
        """Return the indices of the inputs that have the weight 0 at `position`."""
        weights = self._mixture.get_weights(self._start + position) if self._mixture else [1.0]
        return [index for index, plan_index in enumerate(self._plan_indices) if not weights[plan_index]]

    def iter_source_positions(self, positions: Indices) -> Iterator[SourcePositions]:
        """Yield `positions`, divided by source, by that source's epoch, and by section."""
        if self._mixture is None:
            yield from self._sources[0].split_epoch(self._epoch, np.arange(len(positions)), positions)
            return
        for plan_index, indices, source_positions in self._mixture.assign_sources(positions + self._start):
            if plan_index not in self._sources:
                raise InvalidArgument(
                    f"this position belongs to the source {self._plan.sources[plan_index].name!r}, which the Mix no "
                    "longer has: to read or trace it, add that source with the weight 0"
                )
            yield from self._sources[plan_index].split(indices, source_positions)

    def find_positions(
        self, source_index: int, find_in_order: Callable[[StreamSource, EpochOrder], Indices], stop: int
    ) -> Indices:
        """Return the ascending positions below `stop` of what `find_in_order` finds in the orders of one source."""
        plan_index, mixture = self._plan_indices[source_index], self._mixture
        orders = self._sources[plan_index]
        lengths = orders.timeline.lengths
        epochs = range(self._epoch, self._epoch + 1)
        if mixture:
            first = int(mixture.list_unread_positions(self._start)[plan_index].min())
            end = int(mixture.list_unread_positions(self._start + stop)[plan_index].max())
            epochs = range(lengths.find_epoch(first), lengths.find_epoch(end) + 1)
        found = [np.zeros(0, np.int64)]
        for epoch in epochs:
            for section, order in orders.load_epoch(epoch):
                positions = section.start + find_in_order(section.source, order)
                found.append(lengths.get_start(epoch) + positions[positions < section.stop])
        positions = np.sort(np.concatenate(found))
        if mixture:
            positions = mixture.find_positions(plan_index, positions, self._start, self._start + stop)
        positions = positions - self._start
        return positions[positions < stop]
