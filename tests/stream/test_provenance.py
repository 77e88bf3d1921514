"""`get_step_rows`, `find_row_steps` and `trace`, compared with what a stream yields."""

import json
from itertools import islice

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

import mldpfs
from mldpfs.cli import main
from mldpfs.errors import InvalidArgument, NotFound
from mldpfs.stream.order.shuffle import EpochOrder, ShuffleParameters, permute_blocks

TOKENS_PER_ID = 100  # token i of a document is id * TOKENS_PER_ID + i


def publish(name, first_id, row_count=330, **options):
    ids = np.arange(first_id, first_id + row_count)
    tokens = [key * TOKENS_PER_ID + np.arange(1 + key * 7 % 23) for key in ids]
    columns = {"id": ids, "weight": ids % 3 + 40 * (ids % 100 == 7), "tokens": tokens}
    return mldpfs.write(columns, name, key="id", block_size=700, **options)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 90), min_size=1, max_size=60), st.integers(0, 9), st.integers(1, 9), st.integers(0, 1))
def test_find_positions_inverts_locate(row_counts, lanes, window, epoch):
    row_counts = np.array([*row_counts, 1])
    shuffle = ShuffleParameters(3, lanes, window) if lanes else None
    blocks = permute_blocks(row_counts, shuffle, epoch)
    order = EpochOrder(blocks, row_counts[blocks], shuffle, epoch)
    positions = np.arange(0, row_counts.sum(), 3)
    _, pieces, indices = order.locate(positions)
    assert np.array_equal(order.find_positions(order.piece_blocks[pieces], indices), positions)


CASES = {
    "stored order": {"shuffle": False},
    "filter": {"where": "id % 5 != 0", "lanes": 2, "window": 3},
    "drop last": {"drop_last": True},
    "sampling": {"weight_by": "weight", "lanes": 4, "window": 2},
    "buckets": {"bucket_by": "tokens"},
    "concatenate": {"pack": mldpfs.Pack("tokens", 16, eos=0)},
    "best fit": {"pack": mldpfs.Pack("tokens", 16, strategy="best_fit"), "where": "id % 5 != 0"},
}


@pytest.mark.parametrize("is_mixture", [False, True])
@pytest.mark.parametrize("options", CASES.values(), ids=CASES)
def test_provenance_matches_the_batches(options, is_mixture):
    ref, keys = publish("a", 1), [1, 5, 7, 150, 207, 330]
    if is_mixture:
        small = publish("b", 1001, 40)
        ref, keys = mldpfs.Mix({ref: 3, small: 1}, schedule={20: {ref: 1, small: 2}}), [*keys, 1007, 1040]
    stream = mldpfs.Stream(ref, 24, seed=5, **{"shuffle": True} | options)
    for epoch in range(2):
        step_ids = []
        for step, batch in enumerate(stream):
            rows = stream.get_step_rows(step, epoch).to_pylist()
            if "pack" in options:
                actual = batch["tokens"][batch["tokens"] > 0].tolist()
                traced = [
                    row["key"] * TOKENS_PER_ID + i for row in rows for i in range(row["token_start"], row["token_stop"])
                ]
            else:
                actual, traced = batch["id"].tolist(), [row["key"] for row in rows]
            assert traced == actual, step
            assert all(row["row_index"] == row["key"] % 1000 - 1 for row in rows)
            assert all(("b@" in row["ref"]) == (row["key"] > 1000) for row in rows)
            step_ids.append({row["key"] for row in rows})
        for key in keys:
            assert stream.find_row_steps(key, epoch) == [step for step, ids in enumerate(step_ids) if key in ids]
        with pytest.raises(InvalidArgument, match="step"):
            stream.get_step_rows(len(step_ids), epoch)
    state, drop_last = json.loads(json.dumps(stream.state_dict())), stream.engine.options.drop_last
    assert mldpfs.trace(state, step=3, drop_last=drop_last).equals(stream.get_step_rows(3, 1))
    assert mldpfs.trace(state, key=7, epoch=0, drop_last=drop_last) == stream.find_row_steps(7)


def test_step_covers_all_ranks_and_micro_batches():
    ref = publish("a", 1)
    streams = [mldpfs.Stream(ref, 4, True, global_batch_size=24, rank=rank, world_size=2) for rank in range(2)]
    ids = np.concatenate([batch["id"] for stream in streams for batch in islice(stream, 6, 9)])
    assert sorted(streams[1].get_step_rows(2)["key"].to_pylist()) == sorted(ids)


def test_endless_mixture_gives_the_past_steps_and_the_next():
    stream = mldpfs.Stream(mldpfs.Mix({publish("a", 1, 30): 1, publish("b", 1001): 3}, endless=True), 8, True)
    expected = [step for step in range(70) if 7 in stream.get_step_rows(step)["key"].to_pylist()]
    assert stream.find_row_steps(7) == expected[:1]
    list(islice(stream, expected[2] + 1))
    assert stream.find_row_steps(7) == expected[:4]


def test_rows_appended_in_mid_epoch_are_traced():
    stream = mldpfs.Stream(publish("a", 1), 30, True)
    batches = list(islice(stream, 4))
    resumed = mldpfs.Stream(publish("a", 331, 90, append=True), 30, True)
    resumed.load_state_dict(stream.state_dict(), allow_changes=True)
    for step, batch in enumerate([*batches, *resumed]):
        assert resumed.get_step_rows(step)["key"].to_pylist() == batch["id"].tolist()
        assert resumed.find_row_steps(batch["id"][0]) == [step]


def test_dataset_without_key_is_traced_by_row_index():
    stream = mldpfs.Stream(mldpfs.write({"x": range(50)}, "t"), 10)
    assert stream.get_step_rows(2).to_pylist()[0] == {"ref": str(stream.ref), "row_index": 20, "key": None}
    assert stream.find_row_steps(37) == [3]
    with pytest.raises(NotFound, match="row index"):
        stream.find_row_steps(50)


def test_trace_command(tmp_path):
    stream = mldpfs.Stream(publish("a", 1), 8, True, seed=3)
    ids = [batch["id"].tolist() for batch in islice(stream, 5)]
    (state_path := tmp_path / "state.json").write_text(json.dumps(stream.state_dict()))

    def run_trace(*arguments):
        return CliRunner().invoke(main, ["trace", str(state_path), *map(str, arguments)])

    assert [row["key"] for row in json.loads(run_trace("--step", 4, "--json").stdout)] == ids[4]
    assert run_trace("--step", 4).stdout.split()[:3] == ["REF", "ROW_INDEX", "KEY"]
    assert run_trace("--key", ids[2][0]).stdout == "2\n"
    assert "--step" in run_trace().stderr
    assert "9999" in run_trace("--key", 9999).stderr
    state_path.write_text("{")
    assert "is not JSON" in run_trace("--step", 0).stderr


def test_erase_names_the_runs_that_read_the_row():
    ref = publish("a", 1)
    [step] = mldpfs.Stream(ref, 8, True).find_row_steps(100)
    for model, batch_count in (("before", step), ("after", step + 1)):
        stream = mldpfs.Stream(ref, 8, True)
        list(islice(stream, batch_count))
        mldpfs.record_run(model, stream)
    filtered = mldpfs.Stream(ref, 8, True, where="id > 200")
    list(filtered)
    mldpfs.record_run("filtered", filtered)
    mldpfs.record_run("stateless", [filtered, ref])
    read, pending = (line for line in mldpfs.erase("a", [100]).out_of_reach if line.startswith("models"))
    assert read == "models trained on these rows: 'after', 'stateless'"
    assert pending.endswith("may have since: 'before'")


def test_erase_names_a_run_that_removed_the_source():
    first, second = publish("a", 1), publish("b", 1001)
    stream = mldpfs.Stream(mldpfs.Mix({first: 1, second: 1}), 8)
    next(iter(stream))
    resumed = mldpfs.Stream(mldpfs.Mix({second: 1}), 8)
    resumed.load_state_dict(stream.state_dict(), allow_changes=True)
    mldpfs.record_run("model", resumed)
    assert "models trained on these rows: 'model'" in mldpfs.erase("a", [1], dry_run=True).out_of_reach


def resume_stream(stream, ref, batch_size=8, **options):
    resumed = mldpfs.Stream(ref, batch_size, True, **options)
    resumed.load_state_dict(stream.state_dict(), allow_changes=True)
    return resumed


def check_run_is_reported(stream, ref, key):
    mldpfs.record_run("model", stream)
    assert "models trained on these rows: 'model'" in mldpfs.erase(ref, [key], dry_run=True).out_of_reach


@pytest.mark.parametrize("strategy", ["concatenate", "best_fit"])
@pytest.mark.parametrize("ref", ["a", mldpfs.Mix({"a": 1, "b": 1})], ids=["single", "mixture"])
def test_steps_before_another_pack_length_are_traced(ref, strategy):
    publish("a", 1, 60), publish("b", 1001, 60)
    stream = mldpfs.Stream(ref, 8, True, pack=mldpfs.Pack("tokens", 9, strategy=strategy))
    batches = list(islice(stream, 3))
    stream = resume_stream(stream, ref, pack=mldpfs.Pack("tokens", 16, strategy=strategy))
    batches += list(stream)
    keys_by_step = [set((batch["tokens"] // TOKENS_PER_ID).ravel().tolist()) - {0} for batch in batches]
    assert [set(stream.get_step_rows(step)["key"].to_pylist()) for step in range(len(batches))] == keys_by_step
    for key in sorted(keys_by_step[2])[:4]:
        assert stream.find_row_steps(key) == [step for step, keys in enumerate(keys_by_step) if key in keys]
    check_run_is_reported(stream, "a", min(keys_by_step[0]))


def test_steps_before_another_global_batch_size_are_not_traced():
    stream = mldpfs.Stream(publish("a", 1, 80), 8, True)
    list(stream), next(iter(stream))
    stream = resume_stream(stream, "a", 16)
    list(stream)
    ids = next(iter(stream))["id"].tolist()
    assert mldpfs.trace(stream.state_dict(), step=0)["key"].to_pylist() == ids
    for epoch in 0, 1:
        with pytest.raises(InvalidArgument, match="another global batch size"):
            mldpfs.trace(stream.state_dict(), step=0, epoch=epoch)


def test_version_that_was_replaced_between_epochs_is_recorded_and_not_traced():
    stream = mldpfs.Stream(publish("a", 1, 40), 8, True)
    list(stream)
    stream.set_epoch(1)
    stream = resume_stream(stream, publish("a", 101, 40))
    with pytest.raises(InvalidArgument, match="cannot trace epoch=0"):
        stream.get_step_rows(0)
    check_run_is_reported(stream, "a", 1)


def test_erase_names_a_run_that_resumed_on_a_successor():
    stream = mldpfs.Stream(publish("a", 1), 8, True)
    ids = [key for batch in islice(stream, 3) for key in batch["id"].tolist()]
    state = stream.state_dict()
    mldpfs.erase("a", ids[:12])
    resumed = mldpfs.Stream("a", 8, True)
    resumed.load_state_dict(state, successor=True)
    with pytest.raises(InvalidArgument, match="cannot trace epoch=0"):
        resumed.get_step_rows(0)
    check_run_is_reported(resumed, "a", ids[-1])


def test_erase_names_a_run_that_kept_another_source_of_the_version():
    publish("a", 1)
    low, high = mldpfs.Source("a", where="id < 5", name="low"), mldpfs.Source("a", where="id >= 5", name="high")
    stream = mldpfs.Stream(mldpfs.Mix({low: 1, high: 1}), 8, True)
    list(islice(stream, 4))
    check_run_is_reported(resume_stream(stream, mldpfs.Mix({high: 1})), "a", 1)
