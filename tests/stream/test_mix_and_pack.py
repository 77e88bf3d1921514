"""Mixtures and sequence packing."""

from collections import Counter
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest

import mldpfs
from mldpfs import Mix, Pack, Stream
from mldpfs.errors import InvalidArgument
from tests.support.rows import flatten_lists, list_batch_ids, write_numbered_rows


def write_documents(name, count, first=0, max_length=40):
    """Write and return token lists. Document n holds consecutive tokens from 1000 * (n + 1)."""
    lengths = np.random.default_rng(count).integers(0, max_length, count)
    lists = [list(range(1000 * (n + 1), 1000 * (n + 1) + length)) for n, length in enumerate(lengths, first)]
    mldpfs.write({"id": np.arange(count), "tokens": pa.array(lists, pa.list_(pa.int32()))}, name, block_size=300)
    return lists


def test_mixture_follows_weights_and_repeats_short_source():
    mix = Mix({write_numbered_rows(2000, "large"): 0.7, write_numbered_rows(50, "small", start=10_000): 0.3})
    stream = Stream(mix, 32, True)
    first, second = list_batch_ids(stream), list_batch_ids(stream)
    assert len(first) == len(stream) and len(flatten_lists(first)) == 2050
    assert all(7 <= sum(row >= 10_000 for row in batch) <= 12 for batch in first[:-2])
    counts = Counter(flatten_lists(first + second))
    small = [counts[row] for row in range(10_000, 10_050)]
    assert max(small) - min(small) <= 1 and abs(sum(small) - 0.3 * 4100) < 4
    assert {counts[row] for row in range(2000)} == {1, 2}


@pytest.mark.parametrize("pack", [None, Pack("tokens", 16, eos=1)])
def test_endless_mixture_resumes_on_other_world_size(pack):
    write_documents("a", 300), write_documents("b", 20, first=300)
    mix = Mix({"a@1.0.0": 2, "b@1.0.0": 1}, endless=True)

    def read_steps(streams, count):
        batches = zip(*(islice(stream, count) for stream in streams))
        return [sorted(row.tolist() for batch in step for row in batch["tokens"]) for step in batches]

    whole = Stream(mix, 12, True, pack=pack)
    expected = read_steps([whole], 90)
    pair = [Stream(mix, 6, True, pack=pack, rank=rank, world_size=2) for rank in range(2)]
    trio = [Stream(mix, 4, True, pack=pack, rank=rank, world_size=3) for rank in range(3)]
    before = read_steps(pair, 40)
    for stream in trio:
        stream.load_state_dict(pair[0].state_dict())
    assert before + read_steps(trio, 50) == expected
    with pytest.raises(TypeError, match="endless"):
        len(whole)


def test_endless_mixture_continues_and_accepts_any_world_size():
    mix = Mix({write_numbered_rows(300, "a"): 1, write_numbered_rows(300, "b", start=300): 1}, endless=True)
    stream = Stream(mix, 20, True)
    epochs = [flatten_lists(list_batch_ids(islice(stream, 30))) for _ in range(4)]
    assert len(set(map(tuple, epochs))) == 4 and all(sorted(rows) == list(range(600)) for rows in epochs)
    stream.set_epoch(2)
    epochs.append(flatten_lists(list_batch_ids(islice(stream, 30))))
    assert flatten_lists(epochs) == flatten_lists(list_batch_ids(islice(Stream(mix, 20, True), 150)))
    assert len(list_batch_ids(islice(Stream(mix, 1, True, rank=2, world_size=3), 5))) == 5


def test_sources_must_agree_on_types():
    mldpfs.write({"v": [1]}, "a"), mldpfs.write({"v": [1.5]}, "b")
    with pytest.raises(InvalidArgument, match="'v' is int64 in one source and double"):
        Stream(Mix({"a": 1, "b": 1}), 2)


@pytest.mark.parametrize("length", [1, 7, 500])
@pytest.mark.parametrize(("eos", "where"), [(None, None), (1, None), (1, "id % 4 != 0")])
@pytest.mark.parametrize("shuffle", [False, True])
def test_packing_keeps_every_token_and_marks_the_documents(length, eos, where, shuffle):
    lists = [tokens for n, tokens in enumerate(write_documents("text", 150)) if not where or n % 4]
    expected = flatten_lists([*tokens, eos] if eos else tokens for tokens in lists)
    stream = Stream("text", 5, shuffle, where=where, pack=Pack("tokens", length, eos, pad=-1))
    batches = list(stream)
    tokens, segments, positions = (np.concatenate([batch[name] for batch in batches]) for name in batches[0])
    assert len(batches) == len(stream) and tokens.shape == (-(-len(expected) // length), length)
    assert ((tokens == -1) == (segments == 0)).all()
    real = tokens[segments > 0].tolist()
    assert sorted(real) == sorted(expected) and (real != expected) == shuffle
    left, right = tokens[:, :-1], tokens[:, 1:]
    continues = (left != 1) & ((right == left + 1) | (right == 1))
    assert (np.diff(segments) == ~continues)[right != -1].all()
    assert (positions[:, 1:] == (positions[:, :-1] + 1) * continues)[right != -1].all()
    assert (segments[:, 0] == 1).all() and (positions[:, 0] == 0).all()


def test_transform_gets_sequence_indices():
    write_documents("text", 40)
    stream = Stream("text", 3, True, pack=Pack("tokens", 8), transform=lambda batch, rows: rows.tolist())
    numbers = flatten_lists(stream)
    assert sorted(numbers) == list(range(len(numbers))) != numbers


def test_drop_last_leaves_no_padding():
    total = len(flatten_lists(write_documents("text", 40)))
    batches = list(Stream("text", 1, drop_last=True, pack=Pack("tokens", 64)))
    assert len(batches) == total // 64 and all(batch["segment_ids"].all() for batch in batches)


@pytest.mark.parametrize("pack", [Pack("id", 8), Pack("tokens", 8, eos=2**40), Pack("nope", 8)])
def test_invalid_pack_is_rejected(pack):
    write_documents("text", 5)
    with pytest.raises(InvalidArgument):
        Stream("text", 1, pack=pack)
