"""The guarantees of a stream, for each allowed combination of the options that affect its order."""

import json
from collections import Counter
from itertools import islice, product

import numpy as np
import pyarrow as pa
import pytest

import mldpfs
from mldpfs import InvalidArgument, Mix, Pack, Source, Stream

pytestmark = pytest.mark.filterwarnings("ignore:the ranks cannot agree")

ROW_COUNT, GLOBAL_BATCH_SIZE, STEP_COUNT = 80, 12, 12

SOURCES = {
    "single": "a",
    "mixture": Mix({"a": 2, Source("b", where="id % 5 != 0"): 1}),
    "schedule": Mix({"a": 1}, schedule={2: {"a": 1, "b": 3}, 9: {"b": 1}}, rows=89),
    "endless": Mix({"a": 1, "b": 1}, schedule={5: {"a": 0, "b": 1}}, endless=True),
}
LAYOUTS = {
    "rows": {},
    "concatenate": {"pack": Pack("tokens", 7, eos=1)},
    "best_fit": {"pack": Pack("tokens", 9, strategy="best_fit")},
    "buckets": {"bucket_by": "tokens", "pad": {"tokens": 0}},
    "balance": {"balance_by": "label"},
    "weights": {"weight_by": "weight"},
    "balanced_buckets": {"balance_by": "label", "bucket_by": "tokens"},
}


def write_documents(name, start, row_count=ROW_COUNT, **options):
    """Write documents in which no token occurs twice, and return their tokens. All are above 1."""
    ids = np.arange(start, start + row_count)
    lengths = np.random.default_rng(start).integers(1, 14, row_count)
    lists = [list(range(100 * row + 2, 100 * row + 2 + length)) for row, length in zip(ids, lengths)]
    columns = {"id": ids, "label": ids % 7 // 5, "weight": ids % 3 + 1.0, "tokens": pa.array(lists)}
    mldpfs.write(columns, name, key="id", block_size=1000, **options)
    return [token for tokens in lists for token in tokens]


def open_ranks(ref, world_size, accumulation, options, state=None, allow_changes=False):
    batch_size = GLOBAL_BATCH_SIZE // world_size // accumulation
    streams = [
        Stream(ref, batch_size, global_batch_size=GLOBAL_BATCH_SIZE, rank=rank, world_size=world_size, **options)
        for rank in range(world_size)
    ]
    for stream in streams if state else ():
        stream.load_state_dict(json.loads(json.dumps(state)), allow_changes=allow_changes)
    return streams


def read_steps(streams, accumulation, step_count):
    """Return the sorted rows of up to `step_count` steps of one iteration, each row as a tuple of its tokens."""
    by_rank = [list(islice(stream, step_count * accumulation)) for stream in streams]
    assert len(set(map(len, by_rank))) == 1, "the ranks must take equally many steps"
    assert len({json.dumps(stream.state_dict()) for stream in streams}) == 1
    return [
        sorted(
            tuple(row[row > 1].tolist())
            for batches in by_rank
            for batch in batches[start : start + accumulation]
            for row in batch["tokens"]
        )
        for start in range(0, len(by_rank[0]), accumulation)
    ]


def list_tokens(steps):
    return [token for step in steps for row in step for token in row]


def choose_options(layout, rng):
    is_sampled = bool({"balance_by", "weight_by"} & LAYOUTS[layout].keys())
    shuffles = [{"shuffle": True}, {"shuffle": True, "lanes": 3, "window": 2}] + ([] if is_sampled else [{}])
    options = LAYOUTS[layout] | shuffles[rng.integers(len(shuffles))] | {"seed": int(rng.integers(100))}
    return options | {"on_error": str(rng.choice(["raise", "skip"])), "source_column": "source"}, is_sampled


@pytest.mark.parametrize(("seed", "names"), list(enumerate(product(SOURCES, LAYOUTS))), ids=str)
def test_steps_are_the_same_on_any_ranks_and_after_a_resume(seed, names):
    rng, ref = np.random.default_rng(seed), SOURCES[names[0]]
    tokens = write_documents("a", 0)
    write_documents("b", 1000, 3 * ROW_COUNT)
    options, is_sampled = choose_options(names[1], rng)
    expected = read_steps(open_ranks(ref, 1, 1, options), 1, STEP_COUNT)
    stop = int(rng.integers(2, 5))
    before = read_steps(first := open_ranks(ref, 3, 2, options), 2, stop)
    after = read_steps(open_ranks(ref, 2, 1, options, first[0].state_dict()), 1, STEP_COUNT - stop)
    assert before + after == expected
    if is_sampled or names == ("endless", "buckets"):  # there, a pool of buckets covers several passes over "b"
        return
    counts = Counter(list_tokens(expected))
    if ref == "a":
        assert sorted(counts.elements()) == tokens
    assert all(count == 1 for token, count in counts.items() if token >= 100_000), "b is not exhausted"


@pytest.mark.parametrize(("seed", "layout"), list(enumerate(["rows", "concatenate", "best_fit"])))
def test_changed_stream_is_the_same_on_any_ranks_and_repeats_nothing(seed, layout):
    write_documents("a", 0), write_documents("b", 1000), write_documents("c", 2000)
    options, _ = choose_options(layout, np.random.default_rng(seed))
    before = read_steps(first := open_ranks(Mix({"a": 1, "b": 1}, endless=True), 2, 1, options), 1, 3)
    write_documents("a", ROW_COUNT, append=True)
    mix = Mix({"c": 1, "a": 3}, schedule={9: {"a": 1, "b": 1}}, endless=True)
    if "pack" in options:
        options["pack"] = Pack("tokens", 5, options["pack"].eos, strategy=options["pack"].strategy)
    expected = read_steps(open_ranks(mix, 1, 1, options, first[0].state_dict(), allow_changes=True), 1, 10)
    middle = read_steps(second := open_ranks(mix, 3, 1, options, first[0].state_dict(), allow_changes=True), 1, 4)
    assert middle + read_steps(open_ranks(mix, 2, 2, options, second[0].state_dict()), 2, 6) == expected
    assert max(Counter(list_tokens(before + expected)).values()) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pack": Pack("tokens", 8), "bucket_by": "tokens"}, "bucket_by"),
        ({"pack": Pack("tokens", 8), "pad": {"tokens": 0}}, "pad"),
        ({"pack": Pack("tokens", 8), "balance_by": "label"}, "balance_by"),
        ({"pack": Pack("tokens", 8), "weight_by": "weight"}, "weight_by"),
        ({"pack": Pack("tokens", 8), "as_python": ["tokens"]}, "as_python"),
        ({"pack": Pack("tokens", 8), "encode": ["label"]}, "encode"),
        ({"pack": Pack("tokens", 8, layout="transformers"), "batch_size": None}, "batch_size"),
        ({"balance_by": "label", "weight_by": "weight"}, "not both"),
        ({"balance_by": "label", "shuffle": False}, "shuffle=True"),
        ({"weight_by": "weight", "shuffle": False}, "shuffle=True"),
        ({"bucket_by": "tokens", "batch_size": None}, "batch_size"),
        ({"pad": {"tokens": 0}, "batch_size": None}, "batch_size"),
        ({"source_column": "label"}, "source_column"),
    ],
)
def test_disallowed_combination_is_rejected_at_construction(options, message):
    write_documents("a", 0, 10)
    for ref in "a", Mix({"a": 1}):
        with pytest.raises(InvalidArgument, match=message):
            Stream(ref, **{"shuffle": True} | options)


@pytest.mark.parametrize("layout", ["buckets", "balance", "weights"])
def test_appended_rows_are_rejected_where_they_would_change_the_order(layout):
    write_documents("a", 0)
    stream = Stream("a", 4, True, **LAYOUTS[layout])
    next(iter(stream))
    Stream("a", 4, True, **LAYOUTS[layout]).load_state_dict(stream.state_dict(), allow_changes=True)
    write_documents("a", ROW_COUNT, 10, append=True)
    with pytest.raises(InvalidArgument, match="mid-epoch"):
        Stream("a", 4, True, **LAYOUTS[layout]).load_state_dict(stream.state_dict(), allow_changes=True)
