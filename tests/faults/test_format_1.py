"""The directory `format-1` was written when format 1 was frozen. Every release must read it; never regenerate it."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import pytest

import mldpfs
from mldpfs.errors import NotPermitted
from tests.faults.sample_store import list_live_versions
from tests.support.trees import read_tree

FIXTURE = Path(__file__).with_name("format-1")
FILES = {
    "a/small.txt": b"hello\n",
    "a/empty": b"",
    "run.sh": b"#!/bin/sh\n",
    "large": hashlib.shake_128(b"large").digest(20_000),
    os.fsdecode(b"caf\xe9"): "café".encode(),
}
STREAMS = {
    "epoch": lambda: mldpfs.Stream("table@1", 8, True, seed=7),
    "rank": lambda: mldpfs.Stream("table@1.1.0", 4, True, seed=7, rank=1, world_size=2),
    "package": lambda: mldpfs.Stream("study", 8, True, split="eval", columns=["id"]),
    "mixture": lambda: mldpfs.Stream(mldpfs.Mix({"table@1.0.0": 0.7, "table@1.1.0": 0.3}), 8, True, columns=["id"]),
    "packing": lambda: mldpfs.Stream("table@1", 2, True, pack=mldpfs.Pack("tokens", 16, eos=0)),
}


def make_row(index):
    return {
        "id": index,
        "colour": ["red", "blue", "green"][index % (2 + index // 200)],
        "tokens": [index + 1] * (index % 4),
    }


def read_epoch_order(stream):
    """Return the ids of one epoch, or the first token of each packed sequence."""
    return [int(value) for batch in stream for value in (batch["id"] if "id" in batch else batch["tokens"][:, 0])]


@pytest.fixture(autouse=True)
def expected(isolation):
    shutil.copytree(FIXTURE / "store", isolation / "store")
    return json.loads((FIXTURE / "expected.json").read_text())


def test_every_version_verifies(expected):
    assert list(map(str, list_live_versions())) == expected["versions"]
    assert not any(mldpfs.verify(ref, progress=False)["problems"] for ref in expected["versions"])
    assert mldpfs.gc(dry_run=True).objects == 0


def test_files_export_unchanged(tmp_path):
    tree = read_tree(Path(mldpfs.export("files", tmp_path / "out")))
    assert tree == {"a": None, "hollow": None, **{path: (data, path == "run.sh") for path, data in FILES.items()}}


def test_table_index_and_classes_are_unchanged():
    assert mldpfs.open("table@1.0.0").to_arrow().to_pylist() == list(map(make_row, range(200)))
    table = mldpfs.open("table")
    assert table.to_arrow().to_pylist() == list(map(make_row, range(240)))
    assert table.get(217) == make_row(217)
    assert table.find("colour", "green").to_pylist() == [
        row for row in map(make_row, range(240)) if row["colour"] == "green"
    ]
    assert table.classes("colour") == ["blue", "red", "green"]


def test_annotation_split_and_package_are_unchanged(expected):
    study = mldpfs.open("study")
    assert study.to_arrow(["id", "score"]).to_pylist() == [{"id": key, "score": key / 2} for key in range(0, 240, 3)]
    assert study.to_arrow(["id"], split="eval")["id"].to_pylist() == expected["eval"]
    again = mldpfs.open(mldpfs.split("table:again", {"train": 3, "eval": 1})).to_arrow(["id"], split="eval")
    assert [key for key in again["id"].to_pylist() if key % 3 == 0] == expected["eval"]


def test_terms_and_erasure_are_still_enforced():
    with pytest.raises(NotPermitted, match="research"):
        mldpfs.open("people")
    with pytest.raises(NotPermitted, match="purged"):
        mldpfs.open("people@1.0.0", purpose="research")
    again = mldpfs.write({"name": ["b", "d"]}, "people", append=True)
    assert mldpfs.open(again, purpose="research").to_arrow()["name"].to_pylist() == ["a", "c", "d"]


@pytest.mark.parametrize("name", STREAMS)
def test_order_of_two_epochs_is_unchanged(name, expected):
    stream = STREAMS[name]()
    assert [read_epoch_order(stream), read_epoch_order(stream)] == expected["orders"][name]


def test_loader_state_resumes(expected):
    stream = STREAMS["epoch"]()
    stream.load_state_dict(json.loads((FIXTURE / "state.json").read_text()))
    assert read_epoch_order(stream) == expected["orders"]["epoch"][1][5 * 8 :]
