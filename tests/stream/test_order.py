"""Properties of the shuffle, the schedule and the mixture."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mldpfs.arrow.arrays import compute_offsets
from mldpfs.arrow.hashing import hash_indices
from mldpfs.errors import InvalidArgument
from mldpfs.stream.order.mixture import MixtureOrder, Phase
from mldpfs.stream.order.permutation import Permutations
from mldpfs.stream.order.schedule import Schedule
from mldpfs.stream.order.shuffle import EpochOrder, ShuffleParameters, permute_blocks


def compute_row_order(counts, shuffle, epoch):
    counts = np.array(counts)
    blocks = permute_blocks(counts, shuffle, epoch)
    order = EpochOrder(blocks, counts[blocks], shuffle, epoch)
    _, pieces, indices = order.locate(np.arange(counts.sum()))
    assert (indices >= 0).all() and (indices < counts[order.piece_blocks[pieces]]).all()
    return compute_offsets(counts)[order.piece_blocks[pieces]] + indices


@given(
    st.lists(st.integers(0, 40), min_size=1, max_size=120).filter(any),
    st.builds(ShuffleParameters, st.integers(0, 9), st.integers(1, 20), st.integers(1, 40)),
    st.integers(0, 2),
)
def test_order_is_permutation(counts, shuffle, epoch):
    assert sorted(compute_row_order(counts, shuffle, epoch)) == list(range(sum(counts)))
    assert compute_row_order(counts, None, epoch).tolist() == list(range(sum(counts)))


def test_seeds_and_epochs_give_unrelated_orders():
    orders = [
        compute_row_order([50] * 20, ShuffleParameters(seed, 1, 32), epoch) for seed in range(3) for epoch in range(3)
    ]
    correlations = np.corrcoef([*orders, np.arange(1000)]) - np.eye(10)
    assert np.abs(correlations).max() < 0.12


@pytest.mark.parametrize("size", [2, 3, 5, 12, 100])
def test_small_permutations_are_uniform(size):
    trials = 40 * size * size
    permutations = Permutations(np.full(trials, size), hash_indices(np.arange(trials), 7))
    first, second = (permutations.apply(np.arange(trials), np.full(trials, index)) for index in (0, 1))
    pairs = np.bincount(first * size + second, minlength=size * size).reshape(size, size)[~np.eye(size, dtype=bool)]
    chi_square = ((pairs - pairs.mean()) ** 2 / pairs.mean()).sum()
    assert chi_square < len(pairs) + 10 * (2 * len(pairs)) ** 0.5


def compute_steps(row_count, batch_size, world_size, accumulation, lanes, drop_last=False):
    schedule = Schedule(row_count, batch_size, world_size, batch_size * world_size * accumulation, drop_last)
    steps = [[] for _ in range(-(-schedule.micro_batch_count // accumulation))]
    for rank in range(world_size) if schedule.micro_batch_count else ():
        positions, bounds = schedule.get_rank_positions(np.arange(schedule.micro_batch_count), rank, lanes)
        assert np.diff(bounds).min() >= 1 and np.diff(bounds).max() <= batch_size
        for micro_batch, batch in enumerate(np.split(positions, bounds[1:-1])):
            steps[micro_batch // accumulation] += batch.tolist()
    return [sorted(step) for step in steps]


@given(st.integers(1, 700), st.integers(1, 7), st.integers(1, 7), st.integers(1, 3), st.integers(1, 9), st.booleans())
def test_steps_are_independent_of_world_size(row_count, batch_size, world_size, accumulation, lanes, drop_last):
    size = batch_size * world_size * accumulation
    try:
        steps = compute_steps(row_count, batch_size, world_size, accumulation, lanes, drop_last)
    except InvalidArgument as error:
        assert "drop_last" in str(error) and not drop_last
        assert row_count < world_size or (batch_size == 1 and row_count % size)
        return
    assert [position for step in steps for position in step] == list(range(row_count - row_count % size * drop_last))
    assert steps == compute_steps(row_count, size, 1, 1, lanes, drop_last)


def test_last_two_steps_divide_short_remainder():
    assert list(map(len, compute_steps(100, 32, 1, 1, 1))) == [32, 32, 18, 18]
    assert list(map(len, compute_steps(112, 32, 1, 1, 1))) == [32, 32, 32, 16]


@given(st.lists(st.floats(0.01, 10), min_size=1, max_size=5), st.integers(1, 8), st.integers(0, 3))
def test_mixture_follows_weights_and_skips_no_row(weights, lanes, seed):
    total = 300 * lanes
    assignments = list(
        MixtureOrder([Phase(0, list(weights))], lanes, [lanes] * len(weights), seed).assign_sources(np.arange(total))
    )
    assert sorted(np.concatenate([indices for _, indices, _ in assignments])) == list(range(total))
    for source, indices, source_positions in assignments:
        assert abs(len(source_positions) - total * weights[source] / sum(weights)) <= lanes * len(weights)
        assert (source_positions % lanes == indices % lanes).all()
        per_lane = Counter((source_positions % lanes).tolist())
        assert sorted(source_positions) == sorted(
            lane + lanes * n for lane, count in per_lane.items() for n in range(count)
        )
