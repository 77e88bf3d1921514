"""Annotations are joined by key, have their own versions, and are realigned when the dataset changes."""

import json

import numpy as np
import pyarrow as pa
import pytest

import mldpfs
from mldpfs.errors import BadData, InvalidArgument
from mldpfs.table.inspect.reachability import iter_all_objects


def read_columns(ref, **options):
    return mldpfs.open(ref).to_arrow(**options).to_pydict()


def list_objects(ref):
    return {reference.object for reference in iter_all_objects(mldpfs.open(ref).pinned.table)}


@pytest.fixture
def pets():
    return mldpfs.write({"id": ["a", "b", "c", "d"], "age": [1, 2, 3, 4]}, "pets", key="id")


def test_labels_join_by_key_and_unlabelled_rows_are_null(pets):
    ref = mldpfs.annotate("pets:labels", {"id": ["d", "a"], "label": ["dog", "cat"]})
    assert str(ref).endswith("/pets:labels@1.0.0")
    assert read_columns(ref) == {"id": ["a", "b", "c", "d"], "label": ["cat", None, None, "dog"]}
    labels = mldpfs.open(ref)
    assert labels.get("d") == {"id": "d", "label": "dog"}
    assert (labels.pinned.record.role, labels.pinned.record.entry["pins"]) == ("annotation", ["pets@1.0.0"])
    assert mldpfs.annotate("pets:labels", {"id": ["a", "d"], "label": ["cat", "dog"]}) == ref
    assert mldpfs.open("pets").ref == pets


def test_upsert_keeps_other_labels_and_may_add_a_column(pets):
    first = mldpfs.annotate("pets:labels", {"id": ["a", "b"], "label": ["cat", "cat"]})
    second = mldpfs.annotate("pets:labels", {"id": ["c", "b"], "label": ["fox", "dog"]}, upsert=True)
    third = mldpfs.annotate("pets:labels", {"id": ["a"], "label": ["owl"], "by": ["model"]}, upsert=True)
    assert [ref.version for ref in (second, third)] == [(1, 1, 0), (2, 0, 0)]
    assert read_columns(first)["label"] == ["cat", "cat", None, None]
    assert read_columns(third, columns=["label", "by"]) == {
        "label": ["owl", "dog", "fox", None],
        "by": ["model", *[None] * 3],
    }
    assert read_columns(mldpfs.delete("pets:labels", "label = 'dog'"))["label"] == ["owl", None, "fox", None]
    assert read_columns(mldpfs.annotate("pets:labels", {"id": ["d"], "label": ["elk"]}))["label"] == [None] * 3 + [
        "elk"
    ]


def test_repeated_keys_become_lists_and_stay_lists(pets):
    boxes = {"id": ["c", "a", "c"], "box": [[0, 0, 1, 1], [2, 2, 3, 3], [4, 4, 5, 5]], "kind": ["x", "y", "z"]}
    assert read_columns(mldpfs.annotate("pets:boxes", boxes))["kind"] == [["y"], None, ["x", "z"], None]
    ref = mldpfs.annotate("pets:boxes", {"id": ["b"], "box": [[6, 6, 7, 7]], "kind": ["w"]}, upsert=True)
    assert ref.version == (1, 1, 0)
    assert read_columns(ref)["box"] == [[[2, 2, 3, 3]], [[6, 6, 7, 7]], [[0, 0, 1, 1], [4, 4, 5, 5]], None]


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        ({"id": ["a", "x", "y"], "n": [1, 2, 3]}, {}, "2 of 3 labels .* lacks: 'x', 'y'. Its keys look like 'a', 'b'"),
        ({"name": ["a"], "n": [1]}, {}, "need the dataset's key 'id'.*`on=COLUMN`"),
        ({"name": ["a"], "n": [1]}, {"on": "nome"}, "no column 'nome'"),
        ({"id": ["a", None], "n": [1, 2]}, {}, "null in row 1"),
        ({"id": [1], "n": [1]}, {}, "type string"),
        ({"id": ["a"]}, {}, "column other than the key"),
        ({"id": ["a", "a"], "label": ["x", "y"]}, {"upsert": True}, "these have several: 'a'"),
        ({"id": ["a"], "label": [1]}, {"upsert": True}, "type string"),
    ],
)
def test_invalid_labels_raise_and_publish_nothing(pets, labels, options, message):
    ref = mldpfs.annotate("pets:labels", {"id": ["a"], "label": ["cat"]})
    with pytest.raises((BadData, InvalidArgument), match=message):
        mldpfs.annotate("pets:labels", labels, **options)
    assert mldpfs.open("pets:labels").ref == ref


def test_annotation_requires_part_name_and_key(pets):
    with pytest.raises(InvalidArgument, match="DATASET:PART"):
        mldpfs.annotate("pets", {"id": ["a"], "n": [1]})
    with pytest.raises(InvalidArgument, match="annotate or split"):
        mldpfs.write({"id": ["a"]}, "pets:labels")
    mldpfs.write({"n": [1]}, "plain")
    with pytest.raises(InvalidArgument, match="with a key"):
        mldpfs.annotate("plain:labels", {"n": [1], "m": [2]})


def test_upsert_realigns_with_new_dataset_version(pets):
    mldpfs.annotate("pets:labels", {"id": ["a", "b", "d"], "label": ["cat", "dog", "elk"]})
    mldpfs.write({"id": ["e", "d", "a"], "age": [5, 4, 1]}, "pets", key="id")
    ref = mldpfs.annotate("pets:labels", {"id": ["e"], "label": ["fox"]}, upsert=True)
    assert read_columns(ref) == {"id": ["e", "d", "a"], "label": ["fox", "elk", "cat"]}
    assert mldpfs.open(ref).pinned.record.entry["pins"] == ["pets@1.1.0"]
    on_old = mldpfs.annotate("pets:old", {"id": ["b"], "label": ["dog"]}, dataset="pets@1.0.0")
    assert read_columns(on_old)["label"] == [None, "dog", None, None]


def test_csv_keys_take_the_key_column_type(tmp_path):
    mldpfs.write({"path": ["img/007", "img/8"]}, "pics", key="path")
    (tmp_path / "labels.csv").write_text("name,label\n007,spy\n")
    ref = mldpfs.annotate("pics:labels", tmp_path / "labels.csv", on="name", key_prefix="img/")
    assert read_columns(ref) == {"path": ["img/007", "img/8"], "label": ["spy", None]}
    assert mldpfs.open(ref).pinned.record.entry["sources"] == [str(tmp_path / "labels.csv")]


def test_coco_file_annotates_image_directory(shared_data, tmp_path):
    [source] = (shared_data / "coco").glob("instances*.json")
    coco = json.loads(source.read_text())
    (tmp_path / "train2017").mkdir()
    for image in coco["images"]:
        (tmp_path / "train2017" / image["file_name"]).write_bytes(b"jpeg")
    mldpfs.import_data(tmp_path, "coco")
    labels = mldpfs.open(mldpfs.annotate("coco:boxes", source, key_prefix="train2017/"))
    for image in coco["images"]:
        boxes = [annotation["bbox"] for annotation in coco["annotations"] if annotation["image_id"] == image["id"]]
        assert all(
            json.dumps([*map(float, box)]) in json.dumps(labels.get(f"train2017/{image['file_name']}")) for box in boxes
        )


def test_relabelling_writes_one_segment_and_reads_no_data(s3_store, proxy):
    rng, ids = np.random.default_rng(0), np.arange(3000)
    data = {"id": ids, "x": rng.random((3000, 64))}
    mldpfs.write(data, f"{s3_store}/big", key="id", block_size=8192 * 2)
    first = mldpfs.annotate(f"{s3_store}/big:labels", {"id": ids, "label": rng.random((3000, 4))})
    proxy.clear_requests()
    second = mldpfs.annotate(f"{s3_store}/big:labels", {"id": [5], "label": np.zeros((1, 4))}, upsert=True)
    assert proxy.count_downloaded_bytes() + proxy.count_uploaded_bytes() < data["x"].nbytes / 10
    assert len(list_objects(second) - list_objects(first)) == 1
    assert mldpfs.diff(first, second).changed.to_pylist() == [5]


def test_large_labels_are_packed_and_realigned_without_a_copy():
    masks = {key: bytes([key]) * 5000 for key in range(0, 20, 2)}
    mldpfs.write({"id": range(20)}, "scans", key="id")
    mldpfs.annotate("scans:masks", pa.table({"id": list(masks), "mask": list(masks.values())}))
    mldpfs.write({"id": range(25, 3, -1)}, "scans", key="id")
    ref = mldpfs.package("study", "scans", "scans:masks")
    assert read_columns(ref)["mask"] == [masks.get(key) for key in range(25, 3, -1)]
    assert {object_id for object_id in list_objects(ref) if object_id.size > 5000} <= list_objects("scans:masks")


def read_column(ref, column):
    return mldpfs.open(ref).to_arrow([column])[0].to_pylist()


def test_empty_list_or_null_replaces_list():
    mldpfs.write({"id": [0, 1, 2]}, "t", key="id")
    mldpfs.annotate("t:boxes", {"id": [0, 0, 1], "box": [[1, 2], [3, 4], [5, 6]]})
    assert read_column(mldpfs.annotate("t:boxes", {"id": [0], "box": [[]]}, upsert=True), "box") == [[], [[5, 6]], None]
    mldpfs.annotate("t:tags", {"id": [0, 1], "tags": [["a"], ["b"]]})
    assert read_column(mldpfs.annotate("t:tags", {"id": [0], "tags": [None]}, upsert=True), "tags") == [
        None,
        ["b"],
        None,
    ]


def test_python_values_take_existing_label_types():
    mldpfs.write({"id": [0, 1]}, "t", key="id")
    mldpfs.annotate("t:l", {"id": [0], "score": pa.array([0.5], pa.float32()), "note": [None]})
    mldpfs.annotate("t:l", [{"id": 0, "score": 0.1}], upsert=True)
    mldpfs.upsert([{"id": 1, "score": 0.3}], "t:l")
    assert read_column("t:l", "score") == pytest.approx([0.1, 0.3])
    assert read_column(mldpfs.annotate("t:l", [{"id": 1, "note": "the first"}], upsert=True), "note") == [
        None,
        "the first",
    ]
    with pytest.raises(InvalidArgument, match="same columns"):
        mldpfs.annotate("t:l", [{"id": 0, "score": 1.0}, {"id": 1, "note": "x"}], upsert=True)


def test_labels_realign_with_widened_key_type():
    mldpfs.write({"id": pa.array([0, 1, 2], pa.int32())}, "t", key="id")
    mldpfs.annotate("t:l", {"id": [0, 1, 2], "label": ["a", "b", "c"]})
    mldpfs.write({"id": [2, 2**40, 0]}, "t", key="id")
    assert read_column(mldpfs.package("p", "t", "t:l"), "label") == ["c", None, "a"]


def test_labels_can_be_deleted_and_erased_after_their_dataset_is_purged():
    mldpfs.write({"id": [0, 1, 2]}, "t", key="id")
    mldpfs.annotate("t:l", {"id": [0, 1, 2], "label": ["a", "b", "c"]})
    mldpfs.purge("t")
    assert read_column(mldpfs.delete("t:l", where="label = 'a'"), "label") == [None, "b", "c"]
    assert mldpfs.erase("t", [1, 7]).absent_keys == [7]
    assert read_column("t:l", "label") == [None, "c"]


def test_upsert_on_older_version_keeps_labels_of_newer_rows():
    old = mldpfs.write({"id": [0]}, "t", key="id")
    mldpfs.write({"id": [1]}, "t", append=True)
    mldpfs.annotate("t:l", {"id": [1], "label": ["new"]})
    ref = mldpfs.annotate("t:l", {"id": [0], "label": ["old"]}, upsert=True, dataset=old)
    assert read_column(ref, "label") == ["old", "new"]


def test_labels_with_nested_json_type_can_use_another_key_column(pets):
    items = pa.ExtensionArray.from_storage(pa.json_(), pa.array(['{"role": "user"}']))
    labels = pa.table({"name": ["b"], "turns": pa.ListArray.from_arrays([0, 1], items)})
    ref = mldpfs.annotate("pets:chat", labels, on="name")
    assert mldpfs.open(ref).to_arrow()["turns"].is_valid().to_pylist() == [False, True, False, False]
