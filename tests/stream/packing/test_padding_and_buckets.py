"""The options `pad` and `bucket_by`."""

from itertools import islice

import numpy as np
import pyarrow as pa
import pytest

import mldpfs
from mldpfs import BadData, InvalidArgument, Mix, Pack, Stream
from mldpfs.stream.packing import buckets
from tests.support.documents import (
    draw_lognormal_lengths,
    read_global_steps,
    write_constant_documents,
    write_token_documents,
)
from tests.support.rows import flatten_lists


def test_each_column_is_padded_to_its_longest_row():
    frames = pa.array([[[1, 2]], [[3, 4], [5, 6]]], pa.list_(pa.list_(pa.float32(), 2)))
    mldpfs.write(pa.table({"labels": [[1], [2, 3]], "input_ids": [[4, 5, 6], []], "frames": frames}), "text")
    [batch] = Stream("text", 2, pad={"labels": -100, "input_ids": 9, "frames": 0.5})
    assert {name: values.tolist() for name, values in batch.items()} == {
        "labels": [[1, -100], [2, 3]],
        "input_ids": [[4, 5, 6], [9, 9, 9]],
        "frames": [[[1, 2], [0.5, 0.5]], [[3, 4], [5, 6]]],
        "attention_mask": [[1, 1, 1], [0, 0, 0]],
    }


def test_stored_attention_mask_is_padded_instead_of_replaced():
    mldpfs.write({"tokens": [[4, 5], [6]], "attention_mask": [[0, 1], [1]]}, "text")
    [batch] = Stream("text", 2, pad={"tokens": 0})
    assert batch["attention_mask"].tolist() == [[0, 1], [1, 0]]


def test_null_list_is_padded_only_with_fill_null():
    mldpfs.write({"tokens": [[4], None]}, "text")
    with pytest.raises(BadData, match="'tokens' has a null"):
        list(Stream("text", 2, pad={"tokens": 0}))
    [batch] = Stream("text", 2, pad={"tokens": 0}, fill_null={"tokens": []})
    assert batch["attention_mask"].tolist() == [[1], [0]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pad": {"missing": 0}}, "pad names 'missing'"),
        ({"pad": {"id": 0}}, "variable-length lists"),
        ({"pad": {"tokens": 1 << 40}}, "does not fit"),
        ({"pad": {"tokens": "x"}}, "must give a number"),
        ({"pad": {"tokens": 0}, "batch_size": None}, "pass a batch_size"),
        ({"bucket_by": "id"}, "variable-length lists"),
        ({"bucket_by": "tokens", "columns": ["id"]}, "bucket_by names 'tokens'"),
        ({"bucket_by": "tokens", "pack": Pack("tokens", 4)}, "omit pack"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    write_token_documents("text", [3])
    with pytest.raises(InvalidArgument, match=message):
        Stream("text", **{"batch_size": 2} | options)


@pytest.mark.parametrize(("batch_size", "world_size", "shuffle"), [(32, 1, True), (32, 8, True), (32, 1, False)])
def test_buckets_waste_under_5_percent_on_lognormal_lengths(batch_size, world_size, shuffle):
    lengths = draw_lognormal_lengths(60_000, mean=4.5)
    write_constant_documents("text", lengths)
    options = {"pad": {"tokens": 0}, "bucket_by": "tokens", "world_size": world_size}
    streams = [Stream("text@1.0.0", batch_size, shuffle, rank=rank, **options) for rank in range(world_size)]
    shapes = np.array([batch["tokens"].shape for stream in streams for batch in stream])
    assert shapes[:, 0].sum() == len(lengths)
    assert 0.95 < lengths.sum() / shapes.prod(axis=1).sum() <= 1
    assert (np.diff(shapes[:, 1]) > 0).any() == shuffle


@pytest.fixture
def small_pools(monkeypatch):
    monkeypatch.setattr(buckets, "_POOL_STEPS", 7)
    monkeypatch.setattr(buckets, "_MIN_LANE_POOL_ROWS", 1)


@pytest.mark.usefixtures("small_pools")
@pytest.mark.parametrize("seed", range(6))
def test_buckets_keep_exactly_once_and_global_batches_across_a_resume(seed):
    rng = np.random.default_rng(seed)
    row_count = int(rng.integers(100, 500))
    write_token_documents("a", rng.integers(0, 30, row_count), block_size=500)
    write_token_documents("b", rng.integers(20, 50, 40), first_row=1000)
    ref = [
        "a@1.0.0",
        Mix({"a@1.0.0": 3, "b@1.0.0": 1}),
        Mix({"a@1.0.0": 3, "b@1.0.0": 1}, schedule={5: {"a@1.0.0": 1, "b@1.0.0": 3}}),
    ][seed % 3]
    options = {"seed": seed, "where": "id % 9 != 0"} | ({"shuffle": True, "lanes": seed % 5 + 1} if seed % 4 else {})

    def make_ranks(count, **extra):
        return [Stream(ref, 12 // count, rank=rank, world_size=count, **options, **extra) for rank in range(count)]

    bucketed = {"bucket_by": "tokens", "pad": {"tokens": 0}}
    expected, unbucketed = read_global_steps(make_ranks(1, **bucketed), "id"), read_global_steps(make_ranks(1), "id")
    assert expected != unbucketed and sorted(flatten_lists(expected)) == sorted(flatten_lists(unbucketed))
    before, after = make_ranks(2, **bucketed), make_ranks(3, **bucketed)
    first_steps = read_global_steps(before, "id", int(rng.integers(1, 7)))
    for stream in after:
        stream.load_state_dict(before[0].state_dict())
    assert first_steps + read_global_steps(after, "id") == expected


@pytest.mark.usefixtures("small_pools")
def test_provenance_follows_the_buckets():
    write_token_documents("text", np.arange(300) % 23)
    stream = Stream("text", 8, True, bucket_by="tokens", lanes=2)
    for step, batch in enumerate(list(stream)):
        assert sorted(stream.get_step_rows(step)["key"].to_pylist()) == sorted(batch["id"].tolist())
        assert list(stream.find_row_steps(int(batch["id"][0]))) == [step]


def test_endless_mixture_is_bucketed_across_its_sources():
    write_token_documents("a", np.arange(3000) % 10), write_token_documents("b", np.arange(3000) % 20, first_row=3000)
    stream = Stream(Mix({"a": 1, "b": 1}, endless=True), 8, True, bucket_by="tokens", pad={"tokens": 0})
    masks = [batch["attention_mask"] for batch in islice(stream, 50)]
    assert sum(mask.sum() for mask in masks) > 0.95 * sum(mask.size for mask in masks)


def test_buckets_keep_the_passes_over_a_small_source_apart():
    write_token_documents("a", np.arange(96) + 1), write_token_documents("b", np.arange(900) % 96 + 1, first_row=96)
    stream = Stream(Mix({"a": 1, "b": 1}, endless=True), 8, True, bucket_by="tokens")
    ids = np.concatenate([batch["id"] for batch in islice(stream, 48)])  # two passes over "a"
    counts = np.bincount(ids[ids < 96], minlength=96)
    assert counts.min() >= 1
    assert counts.max() <= 3


@pytest.mark.parametrize("change", [{"batch_size": 8}, {"bucket_by": None}])
def test_state_with_other_buckets_is_rejected(change):
    write_token_documents("text", np.arange(100) % 7)
    options = {"batch_size": 4, "shuffle": True, "bucket_by": "tokens"}
    stream = Stream("text", **options)
    next(iter(stream))
    with pytest.raises(InvalidArgument, match="bucket_by"):
        Stream("text", **options | change).load_state_dict(stream.state_dict())
