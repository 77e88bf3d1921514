"""Schedules of weights, and resuming with other weights, sources, versions or another pack length."""

import json
from collections import Counter
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest

import mldpfs
from mldpfs import InvalidArgument, Mix, Pack, Source, Stream


def write_rows(name, start, count, **options):
    """Write rows whose ids count from `start`, in blocks of about 8 rows."""
    ids = np.arange(start, start + count)
    return str(mldpfs.write({"id": ids, "label": ids % 3}, name, block_size=128, **options))


def write_documents(name, start, count, **options):
    """Write documents in which no token occurs twice, and return all their tokens."""
    lengths = np.random.default_rng(start).integers(0, 30, count)
    lists = [list(range(100 * row + 2, 100 * row + 2 + length)) for row, length in enumerate(lengths, start)]
    mldpfs.write({"tokens": pa.array(lists, pa.list_(pa.int32()))}, name, block_size=1000, **options)
    return [token for tokens in lists for token in tokens]


def read_ids(stream, batch_count=None):
    return [row for batch in islice(stream, batch_count) for row in batch["id"].tolist()]


def read_tokens(stream, batch_count=None):
    return [token for batch in islice(stream, batch_count) for token in batch["tokens"][batch["tokens"] > 1].tolist()]


def resume(stream, ref, batch_size=10, **options):
    """Return a stream of `ref` that continues `stream` with changes, and that went through a plain resume too."""
    changed, restarted = (Stream(ref, batch_size, True, **options) for _ in range(2))
    changed.load_state_dict(json.loads(json.dumps(stream.state_dict())), allow_changes=True)
    restarted.load_state_dict(json.loads(json.dumps(changed.state_dict())))
    return restarted


def count_by_source(ids):
    return Counter(row // 1000 for row in ids)


@pytest.fixture
def sources():
    return [write_rows(name, 1000 * index, 300) for index, name in enumerate("abc")]


@pytest.mark.parametrize("length", [{"endless": True}, {"rows": 95}])
def test_schedule_changes_weights_at_its_step(sources, length):
    mix = Mix({"a": 1, "b": 1}, schedule={13: {"c": 1}, 19: {"b": 1}}, **length)
    stream = Stream(mix, 5, True, global_batch_size=10, source_column="source")
    batches = [batch for _ in range(3) for batch in islice(stream, 60)][:50]
    names = [set(batch["source"]) for batch in batches]
    assert names == [{"a", "b"}] * 26 + [{"c"}] * 12 + [{"b"}] * 12
    ids = [row for batch in batches for row in batch["id"]]
    assert len(set(ids)) == len(ids)


def test_schedule_counts_steps_across_another_global_batch_size(sources):
    mix = Mix({"a": 1}, schedule={10: {"b": 1}}, endless=True)
    stream = Stream(mix, 10, True)
    read_ids(stream, 4)
    for batch_size, batch_count in (20, 3), (6, 3):
        state, stream = stream.state_dict(), Stream(mix, batch_size, True)
        stream.load_state_dict(state)
        assert count_by_source(read_ids(stream, batch_count)).keys() == {0}
    assert count_by_source(read_ids(stream, 2)).keys() == {1}


def test_state_matches_sources_by_name_and_weights_by_ratio(sources):
    stream = Stream(Mix({"a": 0.7, "b": 0.3}, endless=True), 10, True)
    read_ids(stream, 5)
    resumed = Stream(Mix({"b": 3, "a": 7}, endless=True), 10, True)
    resumed.load_state_dict(stream.state_dict())
    assert resumed.state_dict() == stream.state_dict() and stream.state_dict()["format"] == 1
    assert read_ids(resumed, 70) == read_ids(stream, 70)


@pytest.mark.parametrize(
    "mix",
    [
        Mix({"a": 1, "b": 2}),
        Mix({"a": 1}),
        Mix({"a": 1, "b": 1, "c": 1}),
        Mix({"a": 1, "b": 1}, schedule={3: {"a": 1}}),
    ],
)
def test_change_needs_allow_changes(sources, mix):
    with pytest.raises(InvalidArgument, match="allow_changes=True"):
        Stream(mix).load_state_dict(Stream(Mix({"a": 1, "b": 1})).state_dict())


@pytest.mark.parametrize("endless", [True, False])
@pytest.mark.parametrize("lanes", [1, 5])
def test_changed_sources_repeat_no_row(sources, endless, lanes):
    stream = Stream(Mix({"a": 1, "b": 1}, endless=endless), 10, True, lanes=lanes)
    ids = read_ids(stream, 10)
    for weights in {"c": 3, "a": 1}, {"a": 0, "b": 1, "c": 1}, {"b": 4, "a": 1}:
        stream = resume(stream, Mix(weights, endless=endless))
        ids += (new_ids := read_ids(stream, 10))
        expected = [100 * weights.get(name, 0) / sum(weights.values()) for name in "abc"]
        assert np.allclose([count_by_source(new_ids)[index] for index in range(3)], expected, atol=lanes)
    assert len(set(ids)) == len(ids) == 400
    stream = resume(stream, Mix({"a": 1}, endless=endless, rows=None if endless else 1000))
    rows_of_a = [row for row in ids + read_ids(stream, 25) if row < 1000]
    assert set(rows_of_a) == set(range(300)) and len(set(rows_of_a[: 301 - 3 * (lanes - 1) - 1])) == 300 - 3 * (
        lanes - 1
    )


def test_source_has_its_own_filter_and_name():
    ids = np.arange(60)
    mldpfs.write({"id": ids, "split": np.where(ids % 2, "test", "train")}, "rows")
    mix = Mix({Source("rows", split="train"): 1, Source("rows", where="id < 10", name="low"): 3}, rows=40)
    stream = Stream(mix, 8, split="test", where="id != 1", source_column="origin")
    rows = [pair for batch in stream for pair in zip(batch["origin"], batch["id"].tolist())]
    assert [row for name, row in rows if name == "rows"] == list(range(0, 20, 2))
    assert {row for name, row in rows if name == "low"} == {3, 5, 7, 9}
    assert stream.stats()["sources"] == {"rows": {"rows": 10, "tokens": None}, "low": {"rows": 30, "tokens": None}}
    other = Stream(Mix({Source("rows", where="id < 20", name="low"): 1}, rows=40), 8, split="test", where="id != 1")
    with pytest.raises(InvalidArgument, match="another name"):
        other.load_state_dict(stream.state_dict(), allow_changes=True)


def test_stats_count_tokens_by_source_without_padding():
    expected = {name: len(write_documents(name, start, 20)) for name, start in (("a", 0), ("b", 100))}
    lengths = {name: -(-count // 64) for name, count in expected.items()}
    stream = Stream(Mix(lengths), 2, pack=Pack("tokens", 64))
    list(stream)
    assert stream.stats()["sources"] == {name: {"rows": lengths[name], "tokens": expected[name]} for name in "ab"}


@pytest.mark.parametrize("where", [None, "id % 4 != 0"])
def test_appended_rows_join_the_current_epoch(where):
    write_rows("rows", 0, 200)
    stream = Stream("rows", 10, True, where=where, lanes=2, window=3)
    ids = read_ids(stream, 7)
    for start, count in (200, 55), (255, 33):
        write_rows("rows", start, count, append=True)
        stream = resume(stream, "rows", where=where)
        ids += read_ids(stream, 5 if start == 200 else None)
    expected = [row for row in range(288) if not where or row % 4]
    assert sorted(ids) == expected == sorted(read_ids(stream))


def test_source_of_a_mixture_grows(sources):
    stream = Stream(Mix({"a": 1, "b": 1}, endless=True), 10, True, lanes=1)
    ids = read_ids(stream, 80)
    write_rows("a", 300, 100, append=True)
    ids += read_ids(resume(stream, Mix({"a": 1, "b": 1}, endless=True)), 150)
    rows_of_a = [row for row in ids if row < 1000]
    assert sorted(rows_of_a[300:700]) == sorted(rows_of_a[700:1100]) == list(range(400))


def test_new_labels_are_read_in_mid_epoch():
    write_rows("rows", 0, 120, key="id")
    mldpfs.annotate("rows:tags", pa.table({"id": np.arange(0, 120, 2), "tag": ["old"] * 60}))
    options = {"where": "tag is not null", "encode": ["tag"]}
    mldpfs.package("tagged", "rows", "rows:tags")
    stream = Stream("tagged", 10, True, **options)
    ids = read_ids(stream, 3)
    mldpfs.annotate("rows:tags", pa.table({"id": np.arange(120), "tag": ["new"] * 120}))
    mldpfs.package("tagged", "rows", "rows:tags")
    batches = list(resume(stream, "tagged", **options))
    assert sorted(ids + read_ids(batches)) == list(range(120))
    assert {tag for batch in batches for tag in batch["tag"].tolist()} == {1}


@pytest.mark.parametrize("key", [None, "id"])
@pytest.mark.parametrize("ids", [range(1, 130), range(50), [1, 0, *range(2, 100)]])
def test_moved_rows_are_rejected(key, ids):
    write_rows("rows", 0, 100, key=key)
    stream = Stream("rows", 10, True)
    read_ids(stream, 2)
    mldpfs.write({"id": np.array(ids), "label": np.array(ids) % 3}, "rows", key=key)
    with pytest.raises(InvalidArgument, match="every earlier row at its row index"):
        resume(stream, "rows")


def test_classes_keep_their_numbers_when_sources_change():
    for name, labels in {"a": ["cat", "dog"], "b": ["bee", "dog"], "c": ["ant", "cat"]}.items():
        mldpfs.write({"label": labels * 5, "text": labels * 5}, name)
    stream = Stream(Mix({"a": 1, "b": 1}, endless=True), 10, True, encode=["label"])
    read_batch = next(iter(resume(stream, Mix({"c": 1, "a": 1}, endless=True), 20, encode=["label"])))
    assert dict(zip(read_batch["text"], read_batch["label"].tolist())) == {"cat": 1, "dog": 2, "ant": 3}


@pytest.mark.parametrize("strategy", ["concatenate", "best_fit"])
@pytest.mark.parametrize("shuffle_options", [{}, {"lanes": 3, "window": 2}])
def test_other_pack_length_yields_each_token_once(strategy, shuffle_options):
    expected = write_documents("text", 0, 250)
    stream = Stream("text", 4, True, pack=Pack("tokens", 8, 1, strategy=strategy), **shuffle_options)
    tokens = read_tokens(stream, 31)
    stream = resume(stream, "text", 3, pack=Pack("tokens", 40, 1, strategy=strategy))
    tokens += read_tokens(stream, 7)
    expected += write_documents("text", 250, 30, append=True)
    stream = resume(stream, "text", 5, pack=Pack("tokens", 13, 1, strategy=strategy))
    assert sorted(tokens + read_tokens(stream)) == expected == sorted(read_tokens(stream))


def test_mixture_changes_its_pack_length():
    expected = write_documents("a", 0, 150)
    write_documents("b", 1000, 400)
    mix = Mix({"a": 2, "b": 1}, endless=True)
    stream = Stream(mix, 4, True, pack=Pack("tokens", 8), lanes=4, window=2)
    tokens = read_tokens(stream, 33)
    stream = resume(stream, mix, 4, pack=Pack("tokens", 20))
    while not set(tokens).issuperset(expected):
        tokens += read_tokens(stream, 2)
    assert len(tokens) - len(set(tokens)) <= 8 * 20  # the last batches reach into the next epoch of "a"


def test_steps_are_traced_after_a_change():
    write_documents("text", 0, 60)
    stream = Stream("text", 4, True, pack=Pack("tokens", 8))
    read_tokens(stream, 5)
    write_documents("text", 60, 10, append=True)
    stream = resume(stream, "text", 4, pack=Pack("tokens", 20))
    traced = [stream.get_step_rows(step).to_pylist() for step in range(5, 9)]
    for rows, batch in zip(traced, islice(stream, 4), strict=True):
        expected = [
            100 * row["row_index"] + 2 + i for row in rows for i in range(row["token_start"], row["token_stop"])
        ]
        assert expected == read_tokens([batch])


def test_large_mixture_divides_its_windows_and_format_1_does_not():
    refs = [mldpfs.write({"id": np.random.default_rng(0).permutation(800)}, "rows", block_size=64)]
    refs += [mldpfs.describe("rows", f"copy {index}") for index in range(5)]
    mix = Mix(dict(zip(refs, [15, 1, 1, 1, 1, 1])), endless=True)
    state = Stream(mix, 16, True).state_dict()
    windows = [source["window"] for source in state["plan"]["sources"]]
    assert state["window"] == 4 and windows == [3, 1, 1, 1, 1, 1]
    undivided = Stream(mix, 16, True, lanes=state["lanes"], window=state["window"])
    resumed = Stream(mix, 16, True)
    resumed.load_state_dict(undivided.state_dict())
    assert resumed.state_dict()["format"] == 1 and read_ids(resumed, 9) == read_ids(undivided, 9)


@pytest.mark.parametrize(
    ("make_mix", "message"),
    [
        (lambda: Mix({"a": 0}), "every weight"),
        (lambda: Mix({"a": -1, "b": 1}), "at least 0"),
        (lambda: Mix({"a": 1}, schedule={0: {"a": 1}}), "step of schedule"),
        (lambda: Mix({"a": 1}, schedule={5: {}}), r"schedule\[5\]"),
        (lambda: Mix({Source("a", split="x"): 1, Source("a", split="y"): 1}), "name="),
        (lambda: Source("a", where=1), "where"),
    ],
)
def test_invalid_mix_is_rejected(make_mix, message):
    with pytest.raises(InvalidArgument, match=message):
        make_mix()
