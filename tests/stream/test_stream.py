"""Guarantees, epochs, resuming and validation of `Stream`."""

import gc
import json
import multiprocessing
import pickle
import subprocess
import sys
import threading
import time
from functools import partial
from itertools import islice

import numpy as np
import psutil
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import mldpfs
from mldpfs import Stream
from mldpfs.errors import InvalidArgument
from tests.support.rows import flatten_lists, list_batch_ids, write_numbered_rows

SIZES = [1, 2, 7, 97, 211, 2003]


@pytest.fixture(scope="module")
def refs(tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    return {rows: write_numbered_rows(rows, f"{store}/rows{rows}") for rows in SIZES}


def make_rank_streams(ref, world_size, **options):
    return [Stream(ref, rank=rank, world_size=world_size, **options) for rank in range(world_size)]


def read_global_batches(streams, limit=None):
    return [
        sorted(flatten_lists(step))
        for step in zip(*(list_batch_ids(islice(stream, limit)) for stream in streams), strict=True)
    ]


@settings(max_examples=40)
@given(st.sampled_from(SIZES), st.sampled_from([2, 3, 13, 64]), st.integers(1, 5), st.booleans())
def test_each_row_is_yielded_once_in_equal_steps(refs, rows, batch_size, world_size, shuffle):
    if rows < world_size:
        with pytest.raises(InvalidArgument, match="drop_last"):
            make_rank_streams(refs[rows], world_size, batch_size=batch_size, shuffle=shuffle)
        return
    streams = make_rank_streams(refs[rows], world_size, batch_size=batch_size, shuffle=shuffle)
    steps = read_global_batches(streams)
    assert sorted(flatten_lists(steps)) == list(range(rows))
    assert {len(stream) for stream in streams} == {len(steps)}
    assert steps == read_global_batches([Stream(refs[rows], batch_size * world_size, shuffle)])


@settings(max_examples=30)
@given(st.lists(st.tuples(st.integers(2, 40), st.integers(1, 4), st.integers(0, 9)), min_size=2, max_size=4))
def test_resume_with_other_world_sizes_yields_remaining_rows(refs, phases):
    yielded_ids, state = [], None
    for number, (batch_size, world_size, steps) in enumerate(phases, 1):
        streams = make_rank_streams(refs[2003], world_size, batch_size=batch_size, shuffle=True)
        assume(len(yielded_ids) < 1990)
        for stream in streams if state else ():
            stream.load_state_dict(state)
        yielded_ids += flatten_lists(read_global_batches(streams, None if number == len(phases) else steps))
        [text] = {json.dumps(stream.state_dict()) for stream in streams}
        state = json.loads(text)
        assert len(text) < 500
    assert sorted(yielded_ids) == list(range(2003))


@pytest.mark.parametrize("accumulation", [1, 3])
def test_state_from_any_step_resumes_exactly(refs, accumulation):
    def make_stream():
        return Stream(refs[97], 4, True, rank=1, world_size=2, global_batch_size=8 * accumulation)

    stream, batches, states = make_stream(), [], []
    for _ in range(2):
        for batch in stream:
            batches.append(batch["id"].tolist())
            states.append(stream.state_dict())
    for step, state in enumerate(states[: len(stream)], 1):
        resumed = make_stream()
        resumed.load_state_dict(state)
        assert resumed.state_dict() == state
        assert (list_batch_ids(resumed) + list_batch_ids(resumed))[: len(batches) - step] == batches[step:]


def test_iteration_advances_epoch_but_peek_does_not(refs):
    def read_epoch(number):
        stream = Stream(refs[211], 10, True)
        stream.set_epoch(number)
        return list_batch_ids(stream)

    stream = Stream(refs[211], 10, True)
    assert list_batch_ids(islice(stream, 1)) == read_epoch(0)[:1]
    assert list_batch_ids(islice(stream, 2)) == read_epoch(0)[:2]
    assert list_batch_ids(islice(stream, len(stream))) == read_epoch(1) != read_epoch(0)
    state = stream.state_dict()
    assert list_batch_ids(stream) == read_epoch(2)
    stream.load_state_dict(state)
    stream.set_epoch(1)
    assert [list_batch_ids(stream), list_batch_ids(stream)] == [[], read_epoch(2)]


def test_single_batch_iteration_advances_epoch(refs):
    stream = Stream(refs[97], 100, True)
    assert list_batch_ids(islice(stream, 1)) != list_batch_ids(islice(stream, 1))


def test_state_pins_its_version():
    write_numbered_rows(50)
    stream = Stream("rows", 10, True)
    first, state = list_batch_ids(islice(stream, 2)), stream.state_dict()
    write_numbered_rows(50, start=50, append=True)
    resumed = Stream("rows@latest", 10, True)
    resumed.load_state_dict(state)
    assert sorted(flatten_lists(first + list_batch_ids(resumed))) == list(range(50))
    assert str(resumed.ref).endswith("rows@1.0.0")


@pytest.mark.parametrize(
    ("ref", "options", "message"),
    [
        ("rows", {"seed": 1}, "seed=0, not 1"),
        ("rows", {"shuffle": False}, "shuffle=True, not False"),
        ("rows", {"where": "id > 3"}, "where=None"),
        ("rows", {"window": 5}, "window=32, not 5"),
        ("other", {}, "saved on 'rows@1.0.0'"),
        ("rows@1.1", {}, "saved on rows@1.0.0"),
        ("elsewhere/rows", {}, "other data"),
    ],
)
def test_state_of_other_data_or_options_is_rejected(ref, options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    state = Stream(write_numbered_rows(50), 10, True).state_dict()
    write_numbered_rows(40, ref.partition("@")[0])
    with pytest.raises(InvalidArgument, match=message):
        Stream(ref, 10, **{"shuffle": True, **options}).load_state_dict(state)


@pytest.mark.parametrize("state", [None, {}, {"format": 1, "epoch": 3}, "text"])
def test_malformed_state_is_rejected(refs, state):
    with pytest.raises(InvalidArgument, match="state_dict"):
        Stream(refs[7], 2).load_state_dict(state)


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 0},
        {"batch_size": 2.5},
        {"rank": 2, "world_size": 2},
        {"rank": 0},
        {"batch_size": 4, "global_batch_size": 10, "rank": 0, "world_size": 1},
        {"batch_size": 1, "rank": 0, "world_size": 2},
        {"columns": ["nope"]},
        {"encode": ["nope"]},
        {"fill_null": {"id": 0.5}},
        {"where": "id < 0"},
        {"transform": "text"},
        {"lanes": 4},
    ],
)
def test_invalid_options_raise_in_constructor(refs, options):
    with pytest.raises(InvalidArgument):
        Stream(refs[7], **options)


def test_rank_is_detected_when_iteration_starts(refs, monkeypatch):
    stream = Stream(refs[97], 10)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert (len(stream), list_batch_ids(stream)[0]) == (5, list(range(10, 20)))
    with pytest.warns(UserWarning, match="mldpfs resolve"):
        iter(Stream(refs[97].partition("@")[0], 10))


def test_single_rows_and_seeded_transforms(refs):
    rows = list(Stream(refs[7], None, transform=lambda row, rng: (row["id"], row["x"].tolist(), rng.random())))
    assert [row[:2] for row in rows] == [(n, [n, -n]) for n in range(7)]
    stream = Stream(refs[97], 10, True, transform=[lambda batch, rng: rng.random(), lambda number: -number])
    first, state = list(islice(stream, 3)), stream.state_dict()
    stream.set_epoch(0)
    whole, second_epoch = list(stream), list(stream)
    stream.load_state_dict(state)
    assert first + list(stream) == whole and len({*whole, *second_epoch}) == 20


def test_transform_keeps_bound_arguments(refs):
    assert list(Stream(refs[7], 7, transform=partial(lambda batch, rows: rows, rows="mine"))) == ["mine"]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_fork_during_iteration_does_not_hang():
    ref = mldpfs.write({"id": np.arange(60_000), "text": ["a", "b"] * 30_000}, "t", block_size=100_000)
    stream = Stream(ref, 500, True)

    def run_child():
        assert len(list(islice(stream, 3))) == 3
        with pytest.raises(InvalidArgument, match="cross a fork"):
            list(batches)

    for _ in range(6):
        next(batches := iter(stream))
        process = multiprocessing.get_context("fork").Process(target=run_child, daemon=True)
        process.start()
        process.join(60)
        assert process.exitcode == 0


def test_mutating_batch_does_not_affect_later_epochs(refs):
    stream = pickle.loads(pickle.dumps(Stream(refs[211], 8)))
    for _ in range(2):
        for batch in stream:
            assert (batch["x"] == np.stack([batch["id"], -batch["id"]], 1)).all() and batch["id"].min() >= 0
            batch["id"][:] = -1


def test_abandoned_iterators_release_threads_and_mappings(refs):
    def count_mapped_objects():
        return sum("/objects/" in mapping.path for mapping in psutil.Process().memory_maps())

    def count_stream_threads():
        return sum(thread.name.startswith("mldpfs-stream") for thread in threading.enumerate())

    stream, before = Stream(refs[2003], 8, True, cache_size="100kB"), count_mapped_objects()
    for _ in range(20):
        list(islice(stream, 3))
    deadline = time.monotonic() + 20
    while (count_stream_threads() or count_mapped_objects() > before + 10) and time.monotonic() < deadline:
        time.sleep(0.05)
        gc.collect()
    assert not count_stream_threads() and count_mapped_objects() <= before + 10


def test_stream_imports_no_framework(refs):
    code = "import sys, mldpfs; list(mldpfs.Stream(sys.argv[1], 4)); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code, refs[7]], text=True).split()
    assert "numpy" in loaded and not {"torch", "tensorflow", "pandas", "duckdb"} & set(loaded)


def test_purge_stops_running_stream():
    ref = write_numbered_rows(500)
    stream = Stream(ref, 2)
    batches = iter(stream)
    next(batches)
    mldpfs.purge(ref, reason="a test")
    stream.engine.inputs.versions[0].refresh_access()
    time.sleep(0.15)
    with pytest.raises(PermissionError, match="purged"):
        list(batches)
