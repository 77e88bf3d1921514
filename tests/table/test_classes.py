"""Class numbers stay stable across versions, packages and erasures."""

import json
import logging
import random

import numpy as np
import pyarrow as pa
import pytest

import mldpfs
from mldpfs.errors import UnsupportedFormat
from mldpfs.spec.manifest import Manifest
from mldpfs.table.classes.lookup import read_class_hashes

ROWS = {"id": list(range(100)), "label": ["ant"] + ["cat", "dog", "fox"] * 33}


def get_classes(ref, column="label"):
    return mldpfs.open(ref).classes(column)


def get_document(ref):
    return json.loads(mldpfs.open(ref).pinned.table.manifest.to_bytes())


def check_numbers(ref, numbers):
    """Check `ref` against the numbers seen so far, and add its new classes to them."""
    labels, classes = mldpfs.open(ref).to_arrow()["label"].to_pylist(), get_classes(ref)
    assert set(classes) - {None} == set(labels) - {None}
    for number, label in enumerate(classes):
        if label is not None and label not in numbers:
            assert number == len(numbers)
            numbers[label] = number
    assert all(numbers[label] == number for number, label in enumerate(classes) if label is not None)
    assert len(classes) == len(numbers)
    batches = mldpfs.Stream(ref, 1000, columns=["label"], encode=["label"], fill_null={"label": -1})
    assert [item for batch in batches for item in batch["label"].tolist()] == [numbers.get(item, -1) for item in labels]


@pytest.mark.parametrize("seed", range(8))
def test_numbers_survive_random_histories(seed):
    rng, numbers, next_id = random.Random(seed), {}, 0
    pool = [None, *"mnop"]
    label_type = pa.dictionary(pa.int32(), pa.string()) if seed % 2 else pa.string()

    def make_rows(ids):
        labels = pa.array([rng.choice(pool) for _ in ids], pa.string()).cast(label_type)
        return pa.table({"id": pa.array(ids, pa.int64()), "label": labels})

    def make_new_rows(row_count):
        nonlocal next_id
        next_id += row_count
        return make_rows(range(next_id - row_count, next_id))

    versions = [mldpfs.write(make_new_rows(30), "t", key="id", block_size=128)]
    for _ in range(16):
        check_numbers("t", numbers)
        pool.append(rng.choice("abcdefxyz"))
        rows = mldpfs.open("t").to_arrow()
        ids = rows["id"].to_pylist()
        action = rng.choice(["append", "upsert", "delete", "replace", "compact", "package", "purge", "erase"])
        if action == "append" or len(ids) < 8:
            versions.append(mldpfs.write(make_new_rows(8), "t", append=True))
        elif action == "upsert":
            versions.append(mldpfs.upsert(pa.concat_tables([make_rows(rng.sample(ids, 3)), make_new_rows(1)]), "t"))
        elif action == "delete":
            versions.append(mldpfs.delete("t", where=f"label = '{rng.choice(pool[1:])}' AND id != {ids[0]}"))
        elif action == "replace":
            versions.append(mldpfs.write(make_rows(rng.sample(ids, 8)), "t", key="id", block_size=128))
        elif action == "compact":
            versions.append(mldpfs.compact("t", hash_order=True))
        elif action == "package":
            check_numbers(mldpfs.package("p", "t", where=f"id = {ids[0]} OR id % {rng.choice([1, 2, 7])} = 0"), numbers)
            mldpfs.purge("p", reason="test")
        elif action == "purge":
            for ref in set(versions) - {mldpfs.open("t").ref}:
                mldpfs.purge(ref, reason="test")
            mldpfs.gc(wait=0)
            versions = [mldpfs.open("t").ref]
        else:
            unique_label = f"erased-{next_id}"
            check_numbers(mldpfs.upsert([{"id": next_id, "label": unique_label}], "t"), numbers)
            mldpfs.erase("t", [next_id], wait=0)
            versions.append(mldpfs.open("t").ref)
            next_id += 1
    check_numbers("t", numbers)


def test_version_is_format_1_until_a_class_would_move():
    assert get_document(mldpfs.write(ROWS, "t", key="id"))["format"] == 1
    assert get_document(mldpfs.write({"id": [100], "label": ["bee"]}, "t", append=True))["format"] == 1
    assert get_document(mldpfs.upsert([{"id": 1, "label": "dog"}], "t"))["format"] == 1
    assert get_document(mldpfs.package("p", "t", where="id != 5"))["format"] == 1
    document = get_document(mldpfs.delete("t", keys=[0]))
    assert (document["format"], document["features"], list(document["classes"])) == (2, ["classes"], ["label"])
    with pytest.raises(UnsupportedFormat, match="teleport"):
        Manifest.from_bytes(json.dumps(document | {"features": ["classes", "teleport"]}).encode())


def test_erased_class_leaves_no_hash_and_no_free_number():
    mldpfs.write(ROWS, "t", key="id")
    mldpfs.package("p", "t", where="id < 3")
    mldpfs.erase("t", [0, 1], wait=0)
    assert get_classes("p") == [None, None, "dog", None]
    assert (read_class_hashes(mldpfs.open("t").pinned.table, "label") == 0).tolist() == [True, False, False, False]
    assert get_classes(mldpfs.upsert([{"id": 2, "label": "bee"}], "t")) == [None, "cat", "dog", "fox", "bee"]


def test_annotation_keeps_numbers_in_drafts_and_packages():
    mldpfs.write({"id": [1, 2, 3]}, "t", key="id")
    mldpfs.annotate("t:labels", {"id": [1, 2, 3], "label": ["dog", "cat", "dog"]})
    with mldpfs.draft("t:labels") as draft:
        draft.put([{"id": 1, "label": "ant"}])
        draft.publish()
    mldpfs.write({"id": [0, 1, 3]}, "t", key="id")
    assert get_classes("t:labels") == ["cat", "dog", "ant"]
    assert get_classes(mldpfs.package("p", "t", "t:labels")) == [None, "dog", "ant"]


def test_archived_version_keeps_its_numbers_reserved():
    mldpfs.write(ROWS, "t", key="id")
    mldpfs.archive(mldpfs.write({"id": [100], "label": ["bee"]}, "t", append=True))
    assert get_classes(mldpfs.write({"id": [100], "label": ["emu"]}, "t", append=True))[4:] == [None, "emu"]


def test_new_schema_restarts_only_columns_that_lose_classes():
    mldpfs.write(ROWS, "t", key="id")
    mldpfs.delete("t", keys=[0])
    assert get_classes(mldpfs.add_column("t", "twice", "id * 2")) == [None, "cat", "dog", "fox"]
    assert get_classes(mldpfs.write({"label": ["yak", "cat"]}, "t")) == ["cat", "yak"]


@pytest.mark.parametrize("data_type", [pa.int8(), pa.bool_(), pa.date32(), pa.timestamp("ns"), pa.large_binary()])
def test_other_types_keep_numbers(data_type):
    values = pa.array([b"\xfe", b"\xff"] if data_type == pa.large_binary() else [0, 1])
    values = (values.cast(pa.int32()) if data_type == pa.date32() else values).cast(data_type)
    mldpfs.write(pa.table({"id": [0, 1], "label": values}), "t", key="id")
    assert get_classes(mldpfs.delete("t", keys=[0])) == [None, values[1].as_py()]


def test_many_classes_survive_gc():
    mldpfs.write({"id": np.arange(40_000), "label": np.arange(40_000) // 2}, "t", key="id")
    mldpfs.delete("t", keys=[0, 1])
    mldpfs.purge("t@1.0.0", reason="test")
    mldpfs.gc(wait=0)
    assert not mldpfs.verify("t")["problems"]
    assert get_classes("t") == [None, *range(1, 20_000)]


def test_identifiers_store_no_numbering(caplog):
    mldpfs.write({"id": np.arange(20_000), "path": [f"{index}.jpg" for index in range(20_000)]}, "t", key="id")
    assert get_document(mldpfs.delete("t", keys=[0]))["format"] == 1
    assert get_document(mldpfs.package("p", "t", where="id < 9"))["format"] == 1
    with caplog.at_level(logging.WARNING, "mldpfs"):
        mldpfs.Stream("t", encode=["path"])
    assert "can differ between versions" in caplog.text
