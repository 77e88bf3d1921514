"""upsert, delete, columns, compact and diff."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest

import mldpfs
from mldpfs.arrow.arrays import combine_chunks
from mldpfs.errors import BadData, InvalidArgument, NotFound
from mldpfs.spec.packs import ExtentArrays
from mldpfs.table.inspect.reachability import iter_all_objects
from mldpfs.table.storage.row_sizes import measure_row_sizes


def read_rows(ref):
    return mldpfs.open(ref).to_arrow().to_pylist()


def list_objects(ref):
    return {reference.object for reference in iter_all_objects(mldpfs.open(ref).pinned.table)}


def diff_keys(old, new):
    difference = mldpfs.diff(old, new)
    return [sorted(keys.to_pylist()) for keys in (difference.added, difference.removed, difference.changed)]


@pytest.mark.parametrize("seed", range(3))
def test_changes_and_their_diffs_agree_with_a_model(seed):
    rng = random.Random(seed)

    def make_row(key):
        return {"id": key, "n": rng.randrange(9), "words": ["w"] * rng.randrange(1, 4), "blob": rng.randbytes(4200)}

    model = {key: make_row(key) for key in range(150)}
    history = [(mldpfs.write(list(model.values()), "t", key="id", block_size=30_000), model)]
    mldpfs.index("t", "n")
    for step in rng.sample(["upsert", "partial", "delete", "keys", "append", "compact", "sort"] * 2, 10):
        if step in ("upsert", "append"):
            new = [make_row(key) for key in rng.sample(range(400), 12) if step == "upsert" or key not in model]
            ref = mldpfs.upsert(new, "t") if step == "upsert" else mldpfs.write(new, "t", append=True)
            model = model | {row["id"]: row for row in new}
        elif step == "partial":
            keys = rng.sample(sorted(model), 5)
            ref = mldpfs.upsert({"id": keys, "n": [3] * 5}, "t")
            model = model | {key: model[key] | {"n": 3} for key in keys}
        elif step in ("delete", "keys"):
            n = rng.randrange(9)
            deleted_keys = [key for key, row in model.items() if row["n"] == n and key % 2]
            ref = (
                mldpfs.delete("t", f"n = {n} AND id % 2 = 1")
                if step == "delete"
                else mldpfs.delete("t", keys=deleted_keys)
            )
            model = {key: row for key, row in model.items() if key not in deleted_keys}
        else:
            ref = mldpfs.compact("t", sort_by="n" if step == "sort" else None)
            model = dict(sorted(model.items(), key=lambda item: item[1]["n"])) if step == "sort" else model
        dataset = mldpfs.open(ref)
        assert read_rows(ref) == list(model.values())
        assert dataset.find("n", 3).to_pylist() == [row for row in model.values() if row["n"] == 3]
        assert dataset.view.table.blocks["bytes"].to_pylist() == [
            measure_row_sizes(block, block.column_names).sum() for block in dataset.view.scan(stored=True)
        ]
        old_ref, old = rng.choice(history)
        changed = [key for key in sorted(old.keys() & model.keys()) if old[key] != model[key]]
        assert diff_keys(old_ref, ref) == [
            sorted(model.keys() - old.keys()),
            sorted(old.keys() - model.keys()),
            changed,
        ]
        history.append((ref, model))


def test_no_op_change_publishes_nothing():
    ref = mldpfs.write({"id": [1, 2], "x": [0.5, float("nan")]}, "t", key="id")
    assert mldpfs.upsert([{"id": 1, "x": 0.5}], "t") == mldpfs.delete("t", "id > 5") == mldpfs.compact("t") == ref
    assert not mldpfs.diff(ref, ref)


@pytest.mark.parametrize(("name", "text"), [("x.csv", "id,a\n2,007\n"), ("x.jsonl", '{"id": 2, "a": "007"}\n')])
def test_upsert_from_file_keeps_omitted_columns(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    data = {"id": [1, 2], "a": ["x", "y"], "b": [5, 6]}
    mldpfs.write(data, "t", key="id")
    mldpfs.annotate("t:labels", data)
    expected = [{"id": 1, "a": "x", "b": 5}, {"id": 2, "a": "007", "b": 6}]
    assert read_rows(mldpfs.annotate("t:labels", tmp_path / name, upsert=True)) == expected
    assert read_rows(mldpfs.upsert(tmp_path / name, "t")) == expected


def test_source_dataset_is_recorded_as_input():
    source = mldpfs.open(mldpfs.write({"id": [1], "x": [2]}, "source", key="id"))
    for ref in [
        mldpfs.write(source, "copy", key="id"),
        mldpfs.upsert(source, "merged", key="id"),
        mldpfs.annotate("copy:labels", source),
        mldpfs.query("FROM given", into="queried", tables={"given": source}),
    ]:
        assert mldpfs.open(ref).pinned.record.entry["inputs"] == ["source@1.0.0"]


def test_concurrent_upserts_are_all_committed(store):
    mldpfs.write({"id": range(4), "x": [0] * 4}, "t", key="id")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda index: mldpfs.upsert({"id": [index, 10 + index], "x": [1, 1]}, "t"), range(4)))
    assert sorted((row["id"], row["x"]) for row in read_rows("t")) == [
        (index, 1) for index in (0, 1, 2, 3, 10, 11, 12, 13)
    ]


def test_add_column_rewrites_nothing_and_drop_column_removes_its_bytes():
    ids = np.arange(3000)
    first = mldpfs.write({"id": ids, "secret": [f"secret {index}" for index in ids]}, "t", key="id", block_size=4096)
    mldpfs.add_column("t", "double", "id * 2")
    mldpfs.add_column("t", "vector", np.ones((3000, 8), np.float32))
    added = mldpfs.add_column("t", "later", pa.list_(pa.string()))
    assert added.version == (4, 0, 0) and list_objects(first) < list_objects(added)
    mldpfs.upsert([{"id": 7, "later": ["a"]}, {"id": -1, "later": []}], "t")
    dropped = mldpfs.open(mldpfs.drop_column("t", "secret", "vector"))
    assert dropped.get(7) == {"id": 7, "double": 14, "later": ["a"]}
    assert not any(
        b"secret" in dropped.pinned.table.objects.read(object_id).tobytes() for object_id in list_objects(dropped.ref)
    )
    assert read_rows(mldpfs.write([{"id": -2, "double": 1, "later": None}], "t", append=True))[-1]["id"] == -2
    difference = mldpfs.diff(first, dropped.ref)
    assert (list(difference.added_columns), list(difference.removed_columns)) == (["double", "later"], ["secret"])
    assert diff_keys(first, dropped.ref) == [[-1], [], []]


def test_compact_gives_each_block_one_pack(caplog):
    rng = random.Random(0)
    mldpfs.write({"id": range(60), "blob": [rng.randbytes(5000) for _ in range(60)]}, "t", key="id", block_size=100_000)
    for step in range(5):
        edited = mldpfs.upsert([{"id": key, "blob": rng.randbytes(5000)} for key in range(step, 60, 10)], "t")
    assert "mldpfs compact" in caplog.text
    compacted = mldpfs.compact("t")
    assert compacted.version == (1, 5, 1) and read_rows(compacted) == read_rows(edited)
    blocks = mldpfs.open(compacted).view.scan(stored=True)
    packs = [ExtentArrays(combine_chunks(block["blob"])).list_pack_ids() for block in blocks]
    assert {len(pack_ids) for pack_ids in packs} == {1} and sum(pack_ids[0].size for pack_ids in packs) == 60 * 5000
    assert mldpfs.compact("t") == compacted


def test_files_can_be_replaced_added_and_deleted(tmp_path):
    (tmp_path / "cats").mkdir()
    for name in ("cats/1", "cats/2"):
        (tmp_path / name).write_bytes(b"old")
    (tmp_path / "cats/2").chmod(0o755)
    mldpfs.import_data(tmp_path, "pets")
    mldpfs.upsert([{"path": "cats/1", "data": b"longer"}, {"path": "dogs/3", "data": b""}], "pets")
    mldpfs.export(mldpfs.delete("pets", keys=["cats/2"]), out := tmp_path / "out")
    assert {str(path.relative_to(out)): path.read_bytes() for path in out.glob("*/*")} == {
        "cats/1": b"longer",
        "dogs/3": b"",
    }
    assert mldpfs.open("pets").get("cats/1")["size"] == 6
    expected_errors = {"../x": "relative", "cats": "file and a directory", "cats/1/x": "file and a directory"}
    for path, message in expected_errors.items():
        with pytest.raises(BadData, match=message):
            mldpfs.upsert([{"path": path, "data": b"x"}], "pets")


def test_diff_without_key_counts_duplicate_rows():
    old = mldpfs.write({"x": [1, 1, 2, 3], "y": list("aabc")}, "t")
    assert diff_keys(old, mldpfs.write({"x": [3, 1, 4, 2, 2], "y": list("cadbb")}, "t")) == [[2, 4], [1], []]
    assert diff_keys(old, mldpfs.write({"z": [1]}, "t")) == [[0], [0, 1, 2, 3], []]


def test_diff_compares_keys_of_different_types_as_text():
    old = mldpfs.write({"id": [b"7", b"007", b"\xff"], "x": [1, 2, 3]}, "t", key="id")
    difference = mldpfs.diff(old, mldpfs.write({"id": [7, 8], "x": [0, 2]}, "t", key="id"))
    assert [keys.to_pylist() for keys in (difference.added, difference.removed, difference.changed)] == [
        [8],
        [b"007", b"\xff"],
        [7],
    ]


def test_diff_ignores_integer_width():
    old = mldpfs.write(pa.table({"id": pa.array([1, 2], pa.int32()), "x": pa.array([5, 6], pa.int8())}), "t", key="id")
    new = mldpfs.write({"id": [2, 1], "x": [7, 5]}, "t", key="id")
    assert diff_keys(old, new) == [[], [], [2]]
    assert mldpfs.diff(old, new).retyped_columns["x"] == (pa.int8(), pa.int64())


@pytest.mark.parametrize("key", ["id", None])
def test_diff_reads_only_what_differs(s3_store, proxy, tmp_path, key):
    rng = np.random.default_rng(0)
    data = pa.table({"id": rng.permutation(101_000), "x": rng.random(101_000), "y": rng.random(101_000)})
    old = mldpfs.write(data[:100_000], f"{s3_store}/t", key=key, block_size=1 << 17)
    new = mldpfs.write(data[100_000:], f"{s3_store}/t", append=True)
    proxy.clear_requests()
    assert len(mldpfs.diff(old, new, cache_dir=str(tmp_path)).added) == 1000
    assert proxy.count_downloaded_bytes() < 0.03 * data.nbytes


def test_invalid_changes_raise_and_publish_nothing():
    schema = pa.schema(
        [pa.field("id", pa.int64()), pa.field("x", pa.int8(), nullable=False), ("tags", pa.list_(pa.int8()))]
    )
    ref = mldpfs.write([{"id": 1, "x": 1}], "t", key="id", schema=schema)
    for message, call in {
        "occur twice: 1": lambda: mldpfs.upsert({"id": [1, 1], "x": [2, 3]}, "t"),
        "occur twice: 5": lambda: mldpfs.upsert({"id": [5, 5], "x": [2, 3]}, "t"),
        "no column 'y'": lambda: mldpfs.upsert({"id": [1], "y": [2]}, "t"),
        "need the key": lambda: mldpfs.upsert({"x": [2]}, "t"),
        "cannot hold": lambda: mldpfs.upsert({"id": [1], "x": [1000]}, "t"),
        "need the column 'x'": lambda: mldpfs.upsert({"id": [2]}, "t"),
        "same columns": lambda: mldpfs.upsert(iter([{"id": 1}, {"id": 2, "x": 1}]), "t"),
        "need `key=COLUMN`": lambda: mldpfs.upsert({"id": [2]}, "new"),
        "either `where=`": lambda: mldpfs.delete("t"),
        "no published version": lambda: mldpfs.compact("new"),
        "numbered when": lambda: mldpfs.delete(ref, "true"),
        "'x' already": lambda: mldpfs.add_column("t", "x", "1"),
        "has 2 values": lambda: mldpfs.add_column("t", "y", [1, 2]),
        "cannot be dropped": lambda: mldpfs.drop_column("t", "id"),
        "cannot index 'tags'": lambda: mldpfs.index("t", "tags"),
        "no index that": lambda: mldpfs.index("t", "id", drop=True),
        "choose one": lambda: mldpfs.compact("t", sort_by="x", hash_order=True),
    }.items():
        with pytest.raises((BadData, InvalidArgument, NotFound), match=message):
            call()
    assert mldpfs.open("t").ref == ref
