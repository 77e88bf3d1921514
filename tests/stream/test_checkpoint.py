"""The stored keys of a state, and its validation."""

import json

import numpy as np
import pytest

import mldpfs
from mldpfs import InvalidArgument, Mix, Pack, Stream


def test_state_has_pinned_keys():
    mldpfs.write({"tokens": [[1, 2, 3]] * 20, "split": ["train"] * 20}, "text")
    mix, pack = Mix({"text": 2}, rows=12), Pack("tokens", 4, eos=0)
    stream = Stream(mix, 2, True, 7, where="split != ''", split="train", pack=pack, lanes=2, window=3)
    stream.set_epoch(5)
    next(iter(stream))
    state = stream.state_dict()
    assert [len(digest) for digest in state.pop("digests")] == [32]
    assert json.dumps(state) == (
        '{"format": 1, "versions": ["text@1.0.0"], "options": {"shuffle": true, "seed": 7, "where": "split != \'\'", '
        '"split": "train", "weights": [2.0], "mix_rows": 12, "pack": ["tokens", 4, 0, false]}, '
        '"lanes": 2, "window": 3, "global_batch_size": 2, "epoch": 5, "position": 2, "origin": 0}'
    )


def test_state_with_class_numbers_declares_its_feature():
    state = Stream(mldpfs.write({"label": ["a", "b"]}, "pets"), encode={"label": ["b", "a"]}).state_dict()
    assert (state["format"], state["features"]) == (2, ["classes"])
    assert state["classes"] == {"label": [[[0, 1, 1], [1, 0, 1]]]}


def test_numpy_values_are_accepted_in_options_and_states():
    ref = mldpfs.write({"id": np.arange(10), "split": ["train"] * 10}, "rows")
    stream = Stream(ref, np.int64(4), True, np.int64(1), split=np.str_("train"))
    stream.set_epoch(np.int64(1))
    state = json.loads(json.dumps(stream.state_dict()))
    stream.load_state_dict(state | {"position": np.int64(4), "versions": tuple(state["versions"])})
    assert stream.state_dict() == state | {"position": 4}


@pytest.mark.parametrize(
    "change",
    [{"epoch": -1}, {"position": 1.5}, {"lanes": 0}, {"origin": 3}, {"versions": [1]}, {"digests": []}, {"classes": 1}],
)
def test_malformed_field_is_named(change):
    stream = Stream(mldpfs.write({"id": [1, 2, 3]}, "rows"))
    with pytest.raises(InvalidArgument, match=rf"malformed \([^)]*{next(iter(change))}"):
        stream.load_state_dict(stream.state_dict() | change)


def test_state_of_newer_format_is_rejected_before_validation():
    with pytest.raises(mldpfs.UnsupportedFormat, match="upgrade"):
        Stream(mldpfs.write({"id": [1]}, "rows")).load_state_dict({"format": 3})
