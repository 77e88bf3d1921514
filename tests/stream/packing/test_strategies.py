"""What each packing strategy yields, its guarantees on several ranks, and the provenance of its sequences."""

import numpy as np
import pytest

import mldpfs
from mldpfs import BadData, InvalidArgument, Mix, Pack, Stream
from mldpfs.stream.order.shuffle import ShuffleParameters
from mldpfs.stream.packing.binning import assign_bins
from mldpfs.stream.packing.ranges import copy_ranges, get_address
from tests.support.documents import (
    ROW_STRIDE,
    concatenate_batches,
    draw_lognormal_lengths,
    read_global_steps,
    write_constant_documents,
    write_token_documents,
)

STRATEGIES = ["concatenate", "best_fit"]


def write_random_documents(name="text", count=400, seed=0, **options):
    return write_token_documents(name, np.random.default_rng(seed).integers(0, 40, count), **options)


def list_fragments(columns):
    """Return the tokens of each segment of each sequence."""
    return [
        tokens[segments == segment].tolist()
        for tokens, segments in zip(columns["tokens"], columns["segment_ids"])
        for segment in range(1, segments.max() + 1)
    ]


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("overlong", ["split", "truncate"])
@pytest.mark.parametrize(
    ("length", "eos", "modulus", "shuffle"),
    [(1, None, 1, True), (8, 1, 2, True), (25, 1, 1, False), (64, None, 7, True)],
)
def test_every_token_is_yielded_once_with_its_aligned_value(strategy, overlong, length, eos, modulus, shuffle):
    documents = [[*tokens, eos] if eos else tokens for tokens in write_random_documents()[::modulus]]
    documents = [tokens[:length] if overlong == "truncate" else tokens for tokens in documents]
    pack = Pack(["tokens", "weights"], length, eos, {"tokens": -1}, strategy=strategy, overlong=overlong)
    stream = Stream("text", 64, shuffle, where=f"id % {modulus} = 0", pack=pack)
    batches = list(stream)
    columns = concatenate_batches(batches)
    tokens, weights, is_padding = columns["tokens"], columns["weights"], columns["segment_ids"] == 0
    assert len(batches) == len(stream)
    assert sorted(tokens[~is_padding].tolist()) == sorted(token for document in documents for token in document)
    assert (tokens[is_padding] == -1).all() and not weights[is_padding].any()
    assert (weights == tokens / 2)[tokens >= ROW_STRIDE].all()
    fragments = list_fragments(columns)
    assert columns["positions"][~is_padding].tolist() == [index for each in fragments for index in range(len(each))]
    if strategy == "best_fit":
        expected = [each[start : start + length] for each in documents for start in range(0, len(each), length)]
        assert sorted(fragments) == sorted(expected)


@pytest.mark.parametrize(("length", "mean", "sigma"), [(512, 5, 0.5), (2048, 6, 1), (4096, 7, 1.2), (4096, 4, 0.8)])
@pytest.mark.parametrize("block_size", [64 << 10, 8 << 20])
def test_best_fit_fills_98_percent_on_lognormal_lengths(length, mean, sigma, block_size):
    lengths = draw_lognormal_lengths(6000, mean, sigma)
    write_constant_documents("text", lengths, block_size=block_size)
    batches = list(Stream("text", 64, True, pack=Pack("tokens", length, strategy="best_fit")))
    tokens = concatenate_batches(batches)["tokens"]
    assert tokens.sum() == lengths.sum() and tokens.mean() >= 0.98


@pytest.mark.parametrize("seed", range(50))
def test_bins_are_neither_empty_nor_overfull(seed):
    rng = np.random.default_rng(seed)
    capacity = int(rng.choice([1, 2, 7, 100, 5000]))
    sizes = rng.integers(1, rng.integers(1, capacity + 1) + 1, rng.integers(1, 500))
    totals = np.bincount(assign_bins(sizes, capacity), sizes)
    assert totals.min() > 0 and totals.max() <= capacity


def test_bin_assignment_matches_the_documented_example():
    assert assign_bins(np.array([3, 7, 2, 5, 4, 6, 1]), 10).tolist() == [0, 0, 2, 2, 1, 1, 2]


def test_copied_ranges_never_share_memory_with_their_source():
    source = np.arange(10, dtype=np.int32)
    for starts, counts, expected in ([2], [3], [2, 3, 4]), ([2, 3], [1, 1], [2, 3]), ([7, 0, 1], [2, 0, 1], [7, 8, 1]):
        copy = copy_ranges(get_address(source) + 4 * np.array(starts), np.array(counts), source.dtype)
        assert copy.tolist() == expected and copy.flags.writeable and not np.shares_memory(copy, source)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("is_mixture", [False, True])
def test_resume_on_other_world_size_gives_the_same_global_batches(strategy, is_mixture):
    write_random_documents("a", 900), write_random_documents("b", 100, first_row=900)
    ref = Mix({"a@1.0.0": 2, "b@1.0.0": 1}) if is_mixture else "a@1.0.0"
    pack = Pack(["tokens", "weights"], 16, eos=1, strategy=strategy, overlong="truncate")

    def make_ranks(count):
        return [Stream(ref, 12 // count, True, pack=pack, rank=rank, world_size=count) for rank in range(count)]

    expected, before, after = read_global_steps(make_ranks(1), "tokens"), make_ranks(2), make_ranks(3)
    first_steps = read_global_steps(before, "tokens", 20)
    state = before[0].state_dict()
    for stream in after:
        stream.load_state_dict(state)
    assert first_steps + read_global_steps(after, "tokens") == expected
    assert state["format"] == 2 and "packing" in state["features"]


@pytest.mark.parametrize("change", [{"strategy": "best_fit"}, {"overlong": "truncate"}])
def test_state_of_another_packing_order_is_rejected(change):
    write_random_documents()
    default, changed = (Stream("text", 2, pack=Pack("tokens", 16, **options)) for options in ({}, change))
    for saved, resumed in (default, changed), (changed, default):
        with pytest.raises(InvalidArgument, match="saved with"):
            resumed.load_state_dict(saved.state_dict())


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_overlong_raise_names_the_row_at_construction(strategy):
    write_token_documents("text", [3, 8, 2], first_row=50)
    assert len(Stream("text", 1, pack=Pack("tokens", 8, strategy=strategy, overlong="raise"))) == 2
    with pytest.raises(BadData, match=r"row 1 \(id=51\) has 9 tokens with eos.*length=8"):
        Stream("text", 1, pack=Pack("tokens", 8, eos=1, strategy=strategy, overlong="raise"))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_selection_without_tokens_is_rejected(strategy):
    write_token_documents("text", [0, 0, 4])
    with pytest.raises(mldpfs.InvalidArgument, match="no rows"):
        Stream("text", 1, where="id < 2", pack=Pack("tokens", 8, strategy=strategy))


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("shuffle", [None, ShuffleParameters(3, 2, 4)])
def test_fragments_are_traced_to_rows_and_back(strategy, shuffle):
    documents = write_random_documents()
    stream = Stream("text", 1, where="id % 5 != 0", pack=Pack("tokens", 16, eos=1, strategy=strategy))
    [source] = stream.engine.inputs.sources
    order, positions = source.make_order(shuffle, 1), np.arange(source.row_count)
    fragments = source.trace_fragments(order, positions)
    traced = [documents[row][start:stop] for _, row, start, stop in zip(*fragments)]
    assert sorted(token for each in traced for token in each) == [
        token for row, each in enumerate(documents) if row % 5 for token in each
    ]
    if shuffle is None:
        assert traced == [
            [token for token in each if token != 1] for each in list_fragments(concatenate_batches(stream))
        ]
    _, pieces, indices = order.locate(positions)
    for row in range(0, len(documents), 7):
        sequences = fragments.sequence[fragments.row_index == row]
        expected = zip(order.piece_blocks[pieces[sequences]], indices[sequences])
        assert sorted(zip(*source.find_row_sequences(order, row))) == sorted(expected)
