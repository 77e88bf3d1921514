"""Class numbers in mixtures, in explicit lists and in states."""

import json

import pytest

import mldpfs
from mldpfs import Mix, Stream
from mldpfs.errors import BadData, InvalidArgument


def write_labels(name, labels):
    return mldpfs.write({"id": list(range(len(labels))), "label": labels, "name": labels}, name, key="id")


def get_numbers(stream):
    return {name: number for batch in stream for name, number in zip(batch["name"], batch["label"].tolist())}


def make_mixture(*refs, encode=("label",)):
    return Stream(Mix(dict.fromkeys(refs, 1), rows=40), 8, encode=encode)


def test_mixture_of_one_dataset_has_its_numbers():
    write_labels("pets", ["dog", "fox"])
    mldpfs.upsert([{"id": 2, "label": "ant", "name": "ant"}], "pets")
    packages = [mldpfs.package(name, "pets", where=f"label = '{name}'") for name in ("ant", "fox")]
    assert get_numbers(make_mixture(*packages)) == get_numbers(make_mixture(*packages[::-1])) == {"fox": 1, "ant": 2}


def test_mixture_of_datasets_has_the_sorted_union():
    refs = write_labels("a", ["dog", "fox"]), write_labels("b", ["ant", "fox"])
    expected = {"ant": 0, "dog": 1, "fox": 2}
    assert get_numbers(make_mixture(*refs)) == get_numbers(make_mixture(*refs[::-1])) == expected


def test_listed_classes_fix_the_numbers():
    write_labels("pets", ["cat", "dog", "fox"])
    encode = {"label": ["dog", "emu", "cat"]}
    assert get_numbers(Stream("pets", where="id < 2", encode=encode)) == {"dog": 0, "cat": 2}
    with pytest.raises(BadData, match="fox"):
        Stream("pets", encode=encode)
    for listed in ("cat", {"cat", "dog", "fox"}, [1, 2], ["cat", "dog", "fox", "cat"]):
        with pytest.raises(InvalidArgument, match=r"encode\['label'\]"):
            Stream("pets", encode={"label": listed})


def test_state_keeps_a_mixtures_numbers_after_erase():
    write_labels("a", ["dog", "fox"]), write_labels("b", ["ant", "emu", "fox"])
    state = json.loads(json.dumps(make_mixture("a", "b").state_dict()))
    assert state["format"] == 2 and "fox" not in json.dumps(state)
    mldpfs.erase("b", [0], wait=0)
    resumed = make_mixture("a", "b")
    resumed.load_state_dict(state, successor=True)
    assert resumed.state_dict()["classes"] == {"label": [[[0, 1, 1], [1, 3, 1]], [[1, 2, 2]]]}
    assert get_numbers(resumed) == {"dog": 1, "emu": 2, "fox": 3}


def test_format_1_state_numbers_a_mixture_source_by_source():
    write_labels("a", ["dog", "fox"]), write_labels("b", ["ant", "fox"])
    state = make_mixture("a", "b", encode=None).state_dict()
    assert state["format"] == 1
    resumed = make_mixture("a", "b")
    resumed.load_state_dict(state)
    assert resumed.state_dict() == state
    assert get_numbers(resumed) == {"dog": 0, "fox": 1, "ant": 2}


def test_state_keeps_listed_numbers_and_rejects_others():
    write_labels("pets", ["cat", "dog"])
    assert Stream("pets", encode=["label"]).state_dict()["format"] == 1
    state = Stream("pets", encode={"label": ["dog", "cat"]}).state_dict()
    resumed = Stream("pets", encode=["label"])
    resumed.load_state_dict(state)
    assert get_numbers(resumed) == {"dog": 0, "cat": 1}
    with pytest.raises(InvalidArgument, match="other class numbers"):
        Stream("pets", encode={"label": ["cat", "dog"]}).load_state_dict(state)
    with pytest.raises(InvalidArgument, match="malformed"):
        resumed.load_state_dict(state | {"classes": {"label": [[[0, -1, 2]]]}})


def test_mixture_of_conflicting_numberings_of_one_dataset_has_the_sorted_union():
    first = write_labels("pets", ["dog", "fox"])
    second = mldpfs.write({"id": [0, 1], "label": ["ant", "dog"], "name": ["ant", "dog"], "age": [1, 2]}, "pets")
    assert get_numbers(make_mixture(first))["dog"] != get_numbers(make_mixture(second))["dog"]
    expected = {"ant": 0, "dog": 1, "fox": 2}
    assert get_numbers(make_mixture(first, second)) == get_numbers(make_mixture(second, first)) == expected
