"""Properties of the assignment of a mixture's positions to its sources."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mldpfs.stream.order.mixture import MixtureOrder, Phase

weight_lists = st.lists(st.sampled_from([0.0, 0.1, 1.0, 7.0]), min_size=3, max_size=3).filter(any)


@given(weight_lists, st.dictionaries(st.integers(1, 399), weight_lists, max_size=4), st.sampled_from([1, 4, 6]))
def test_phases_continue_each_lane_and_have_an_inverse(first_weights, later_weights, lane_count):
    phases = [Phase(start, weights) for start, weights in sorted({0: first_weights, **later_weights}.items())]
    order = MixtureOrder(phases, lane_count, [lane_count, 1, max(lane_count // 2, 1)], seed=3)
    sources, source_positions = np.full(400, -1), np.full(400, -1)
    for source_index, indices, positions in order.assign_sources(np.arange(400)):
        assert (sources[indices] == -1).all()
        sources[indices], source_positions[indices] = source_index, positions
    assert all(order.get_weights(position)[source] > 0 for position, source in enumerate(sources))
    for source_index, unread in enumerate(order.list_unread_positions(400)):
        read = source_positions[sources == source_index]
        expected = [position for stop in unread.tolist() for position in range(stop % lane_count, stop, lane_count)]
        assert sorted(read) == sorted(expected)
        found = order.find_positions(source_index, np.arange(0, 500, 3), 0, 400)
        assert found.tolist() == np.flatnonzero((sources == source_index) & (source_positions % 3 == 0)).tolist()
