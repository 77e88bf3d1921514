"""The source of each position of a mixture. Pure, and part of the format: see docs/format-mixtures.md.

Each lane is mixed separately and reads the same lane of every source, so a rank still needs only its own blocks. Within
a lane, each source takes its fraction of what the earlier ones left, spread evenly as in Bresenham's line algorithm.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Annotated, NamedTuple

import numpy as np
from msgspec import Meta, Struct, field

from mldpfs.arrow.hashing import Indices, derive_key

_BITS = 30  # of the fixed-point fractions
_ONE = 1 << _BITS
_GOLDEN = 663608943  # of _ONE: neighbouring lanes get offsets far apart

Count = Annotated[int, Meta(ge=0, le=1 << 62)]
Weights = list[Annotated[float, Meta(ge=0)]]


class Phase(Struct, frozen=True, omit_defaults=True):
    """The weights of the sources from one position of the mixture until the next phase. States store it."""

    start: Count = field(name="start")
    weights: Weights = field(name="weights")  # by source index
    # The sources whose lanes all advance to their most advanced one at `start`.
    aligned_sources: list[Count] = field(name="aligned", default_factory=list)


class _Selector(NamedTuple):
    """Selects one source's indices among those of a lane that the earlier sources left."""

    source_index: int
    fraction: int  # of _ONE
    key: int

    def get_offsets(self, lanes: Indices) -> Indices:
        return (lanes * _GOLDEN + self.key) % _ONE

    def select(self, indices: Indices, lanes: Indices) -> tuple[Indices, np.ndarray]:
        """Return how many indices the source takes before each of `indices`, and whether it takes that one."""
        accumulator = (indices & (_ONE - 1)) * self.fraction + self.get_offsets(lanes)
        taken_counts = (indices >> _BITS) * self.fraction + (accumulator >> _BITS)
        return taken_counts, (accumulator & (_ONE - 1)) + self.fraction >= _ONE


class MixtureOrder:
    """Maps the positions of a mixture to positions in the concatenated epochs of its sources, and back.

    Each of `source_lane_counts` divides `lane_count`. Adjacent lanes of the mixture share a lane of such a source.
    """

    def __init__(self, phases: Sequence[Phase], lane_count: int, source_lane_counts: Sequence[int], seed: int) -> None:
        self._phases, self._starts = phases, [phase.start for phase in phases]
        self._lane_count, self._source_lane_counts = lane_count, source_lane_counts
        self._keys = [derive_key("mix", seed, index) % _ONE for index in range(len(source_lane_counts))]
        self._cached_phase: tuple[int, list[_Selector], Indices] | None = None

    def get_weights(self, position: int) -> Weights:
        """Return the weights in effect at `position`."""
        return self._phases[bisect_right(self._starts, position) - 1].weights

    def assign_sources(self, positions: Indices) -> Iterator[tuple[int, Indices, Indices]]:
        """Yield a source's index, the indices of the `positions` that it fills, and its own positions for them.

        A source is yielded once for each phase in which it fills any.
        """
        phase_indices = np.searchsorted(self._starts, positions, "right") - 1
        for phase_index in np.flatnonzero(np.bincount(phase_indices)).tolist():
            selectors, shifts = self._load_phase(phase_index)
            indices = np.flatnonzero(phase_indices == phase_index)
            lane_indices, lanes = np.divmod(positions[indices], self._lane_count)
            for selector in selectors:
                taken_counts, is_taken = selector.select(lane_indices, lanes)
                if is_taken.any():
                    source_index, taken_lanes = selector.source_index, lanes[is_taken]
                    counts = taken_counts[is_taken] + shifts[source_index, taken_lanes]
                    yield source_index, indices[is_taken], self._to_source_positions(source_index, counts, taken_lanes)
                is_left = ~is_taken
                lane_indices, lanes, indices = (lane_indices - taken_counts)[is_left], lanes[is_left], indices[is_left]
                if not len(indices):
                    break

    def list_unread_positions(self, position: int) -> list[Indices]:
        """Return, for each source and lane, the first source position that the mixture has not read at `position`."""
        selectors, shifts = self._load_phase(bisect_right(self._starts, position) - 1)
        lanes = np.arange(self._lane_count)
        counts = shifts + self._count_taken(selectors, position)
        return [self._to_source_positions(index, lane_counts, lanes) for index, lane_counts in enumerate(counts)]

    def find_positions(self, source_index: int, source_positions: Indices, start: int, stop: int) -> Indices:
        """Return the positions from `start` to `stop` at which the mixture reads `source_positions`, ascending."""
        counts, source_lanes = np.divmod(source_positions, self._lane_count)
        all_lanes = np.arange(self._lane_count)
        lanes = np.argsort(self._to_source_positions(source_index, 0 * all_lanes, all_lanes))[source_lanes]
        found = [np.zeros(0, np.int64)]
        for phase_index, phase_stop in enumerate([*self._starts[1:], stop]):
            first, end = max(start, self._starts[phase_index]), min(stop, phase_stop)
            if first >= end or not self._phases[phase_index].weights[source_index]:
                continue
            selectors, shifts = self._load_phase(phase_index)
            own, *earlier = reversed([selector for selector in selectors if selector.source_index <= source_index])
            indices = (counts - shifts[source_index, lanes]).astype(object)  # the products exceed 64 bits
            indices = ((indices + 1) * _ONE - own.get_offsets(lanes) - 1) // own.fraction
            for selector in earlier:
                indices = (indices * _ONE + selector.get_offsets(lanes)) // (_ONE - selector.fraction)
            positions = indices * self._lane_count + lanes
            found.append(positions[(first <= positions) & (positions < end)].astype(np.int64))
        return np.sort(np.concatenate(found))

    def _to_source_positions(self, source_index: int, counts: Indices, lanes: Indices) -> Indices:
        """Return the source position that each of `lanes` reads after `counts` others."""
        source_lane_count = self._source_lane_counts[source_index]
        if source_lane_count != self._lane_count:
            source_lanes, index_in_group = np.divmod(lanes, self._lane_count // source_lane_count)
            lanes = index_in_group * source_lane_count + source_lanes
        return counts * self._lane_count + lanes

    def _load_phase(self, phase_index: int) -> tuple[list[_Selector], Indices]:
        """Return a phase's selectors, and by source and lane what to add to their counts for the earlier phases."""
        cached = self._cached_phase
        if cached is None or cached[0] > phase_index:
            cached = -1, [], np.zeros((len(self._keys), self._lane_count), np.int64)
        cached_index, selectors, shifts = cached
        for phase in self._phases[cached_index + 1 : phase_index + 1]:
            counts = shifts + self._count_taken(selectors, phase.start)
            counts[phase.aligned_sources] = counts[phase.aligned_sources].max(axis=1, keepdims=True)
            selectors = self._make_selectors(phase.weights)
            shifts = counts - self._count_taken(selectors, phase.start)
        self._cached_phase = phase_index, selectors, shifts
        return selectors, shifts

    def _count_taken(self, selectors: Sequence[_Selector], position: int) -> Indices:
        """Return by source and lane how many of the positions before `position` the `selectors` take."""
        lanes = np.arange(self._lane_count)
        indices = position // self._lane_count + (lanes < position % self._lane_count)
        counts = np.zeros((len(self._keys), self._lane_count), np.int64)
        for selector in selectors:
            counts[selector.source_index] = selector.select(indices, lanes)[0]
            indices = indices - counts[selector.source_index]
        return counts

    def _make_selectors(self, weights: Weights) -> list[_Selector]:
        selectors, remaining_weight = [], sum(map(Fraction, weights))
        for source_index, weight in enumerate(map(Fraction, weights)):
            if weight:
                fraction = max(1, round(weight / remaining_weight * _ONE))
                remaining_weight -= weight
                fraction = min(fraction, _ONE - 1) if remaining_weight else fraction
                selectors.append(_Selector(source_index, fraction, self._keys[source_index]))
        return selectors
