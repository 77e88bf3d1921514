"""Packages pin their members, and read like datasets."""

import numpy as np
import pyarrow as pa
import pytest

import mldpfs
from mldpfs.errors import InvalidArgument
from mldpfs.table.inspect.reachability import iter_all_objects
from mldpfs.table.storage.row_sizes import measure_row_sizes
from tests.governance.traces import find_files_containing


def list_objects(ref):
    return {reference.object for reference in iter_all_objects(mldpfs.open(ref).pinned.table)}


@pytest.fixture
def members():
    ids = np.arange(2000)
    mldpfs.write({"id": ids, "x": ids * 0.5, "name": [f"n{index}" for index in ids]}, "t", key="id", block_size=4096)
    mldpfs.annotate("t:labels", {"id": ids[::-1], "label": ids[::-1] % 7})
    mldpfs.split("t:split", {"train": 3, "eval": 1})
    return "t", "t:labels", "t:split"


def test_package_shares_segments_and_stays_pinned(members):
    ref = mldpfs.package("p", *members)
    assert list_objects(ref) <= set().union(*map(list_objects, members))
    first = mldpfs.open(ref).to_arrow()
    assert first.column_names == ["id", "x", "name", "label", "split"]
    assert first["label"].to_pylist() == [index % 7 for index in range(2000)]
    assert mldpfs.open(ref).pinned.record.entry["pins"] == ["t@1.0.0", "t:labels@1.0.0", "t:split@1.0.0"]
    assert mldpfs.package("p", refresh=True) == ref
    mldpfs.annotate("t:labels", {"id": [3], "label": [99]}, upsert=True)
    mldpfs.write({"id": [-1], "x": [0.0], "name": ["new"]}, "t", append=True)
    assert mldpfs.open("p").to_arrow() == first
    newer = mldpfs.open(mldpfs.package("p", refresh=True))
    assert (newer.ref.version, newer.get(3)["label"], newer.get(-1)["label"]) == ((1, 1, 0), 99, None)
    actual = mldpfs.diff(ref, newer.ref)
    assert (actual.added.to_pylist(), actual.removed.to_pylist(), actual.changed.to_pylist()) == ([-1], [], [3])


@pytest.mark.parametrize("appended_count", [10, 1000], ids=["new index run", "merged index"])
def test_refresh_after_append_writes_only_new_rows(members, appended_count):
    mldpfs.index("t:labels", "label")
    old = mldpfs.package("p", *members)
    mldpfs.write(
        {"id": range(2000, 2000 + appended_count), "x": [0.0] * appended_count, "name": [""] * appended_count},
        "t",
        append=True,
    )
    new = mldpfs.open(mldpfs.package("p", refresh=True))
    assert list_objects(old) - list_objects("t@1.0.0") <= list_objects(new.ref)
    assert new.to_arrow()["label"].to_pylist() == [index % 7 for index in range(2000)] + [None] * appended_count
    assert new.find("label", 6)["id"].to_pylist() == list(range(6, 2000, 7))
    assert (
        new.to_arrow()["split"]
        == mldpfs.open(mldpfs.split("t:recomputed", {"train": 3, "eval": 1})).to_arrow()["split"]
    )


@pytest.mark.parametrize("where", ["label != 0", "label = 0", "id BETWEEN 500 AND 1500", "id < 0"])
def test_filtered_package_contains_selected_rows(members, where):
    whole = mldpfs.open(mldpfs.package("whole", *members))
    filtered = mldpfs.open(mldpfs.package("some", *members, where=where))
    expected = whole.to_arrow(where=where)
    assert filtered.to_arrow() == expected and len(filtered) == len(expected)
    difference = mldpfs.diff(whole.ref, filtered.ref)
    assert set(difference.removed.to_pylist()) == set(range(2000)) - set(expected["id"].to_pylist())
    assert not len(difference.added) and not len(difference.changed)
    with pytest.raises(KeyError):
        filtered.get(difference.removed[0].as_py())
    if len(expected):
        assert filtered.take([-1]) == expected[-1:] == filtered.find("id", [expected["id"][-1].as_py(), 5000])
        streamed = mldpfs.Stream(filtered.ref, batch_size=50, shuffle=True, split="eval", columns=["id"])
        assert sorted(np.concatenate([batch["id"] for batch in streamed])) == sorted(
            whole.to_arrow(where=f"({where}) AND split = 'eval'")["id"].to_pylist()
        )


@pytest.mark.parametrize("layout", ["packed", "wide", "packed and wide"])
def test_selective_package_downloads_little_more_than_selection(s3_store, proxy, tmp_path, layout):
    values = np.random.default_rng(0).integers(0, 256, (400, 20_000), np.uint8)
    data = values if layout == "wide" else [row.tobytes() for row in values]
    vectors = {"vector": values[:, :1000]} if layout == "packed and wide" else {}
    mldpfs.write({"id": range(400), "data": data, **vectors}, f"{s3_store}/t", key="id", block_size=1 << 20)
    ref = mldpfs.package("p", f"{s3_store}/t", where="id % 20 = 0")
    proxy.clear_requests()
    batches = list(mldpfs.Stream(ref, batch_size=5, shuffle=True, cache_dir=str(tmp_path)))
    assert sorted(np.concatenate([batch["id"] for batch in batches])) == list(range(0, 400, 20))
    assert proxy.count_downloaded_bytes() < 1.35 * 20 * 20_000


def test_block_sizes_account_for_large_annotation():
    ids = np.arange(1000)
    mldpfs.write({"id": ids, "tags": [["t"] * (index % 3) for index in ids]}, "t", key="id", block_size=16384)
    mldpfs.annotate("t:vectors", {"id": ids, "vector": np.ones((1000, 100), np.float32)})
    mldpfs.annotate("t:notes", {"id": ids[:10], "words": [["long" * 50] * 3] * 10})
    view = mldpfs.open(mldpfs.package("p", "t", "t:vectors", "t:notes")).view
    assert len(view.list_blocks()) > 15
    for rows, block_entry in zip(view.scan(), view.table.blocks.to_pylist(), strict=True):
        assert 1 <= block_entry["bytes"] / measure_row_sizes(rows, rows.column_names).sum() < 1.05
        assert block_entry["items"] == {name: len(rows[name].combine_chunks().flatten()) for name in ("tags", "words")}


def test_part_column_replaces_dataset_column(caplog):
    mldpfs.write({"id": [1, 2], "label": ["old", "old"], "x": [5, 6]}, "t", key="id")
    mldpfs.annotate("t:labels", {"id": [2], "label": [7]})
    package = mldpfs.open(mldpfs.package("p", "t", "t:labels"))
    assert package.to_arrow(where="label = 7") == pa.table({"id": [2], "x": [6], "label": [7]})
    assert "'label' comes from a part" in caplog.text


def test_files_package_mounts_selected_files(fuse, tmp_path):
    source = tmp_path / "source"
    for name in ("cats/1.txt", "cats/2.txt", "dogs/3.txt"):
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_text(name)
        (source / name).chmod(0o755)
    (source / "empty").mkdir()
    mldpfs.import_data(source, "pets")
    mldpfs.annotate("pets:checks", {"path": ["cats/2.txt", "dogs/3.txt"], "good": [True, False]})
    with mldpfs.mount(mldpfs.package("good", "pets", "pets:checks", where="good"), tmp_path / "mnt"):
        actual = {str(path.relative_to(tmp_path / "mnt")): path for path in (tmp_path / "mnt").rglob("*")}
        assert sorted(actual) == ["cats", "cats/2.txt"]
        assert actual["cats/2.txt"].read_text() == "cats/2.txt" and actual["cats/2.txt"].stat().st_mode & 0o100
    mldpfs.erase("pets", ["dogs/3.txt"])
    assert not find_files_containing(b"dogs/3.txt")


def test_invalid_package_arguments_raise(members, tmp_path):
    mldpfs.write({"id": [1]}, "other", key="id")
    mldpfs.annotate("t:again", {"id": [1], "label": [1]})
    mldpfs.package("p", "t")
    for message, call in {
        "name of its own": lambda: mldpfs.package("t", "t"),
        "is a dataset": lambda: mldpfs.package("other", "t"),
        "not an annotation or a split of other": lambda: mldpfs.package("q", "other", "t:labels"),
        "more than one part has the column 'label'": lambda: mldpfs.package("q", "t", "t:labels", "t:again"),
        "store of its members": lambda: mldpfs.package(tmp_path / "q", mldpfs.open("t").ref),
        "no package .* to refresh": lambda: mldpfs.package("t", refresh=True),
        "or `refresh=True` alone": lambda: mldpfs.package("p"),
        "is a package: change": lambda: mldpfs.delete("p", "id = 1"),
        "is a package: change its": lambda: mldpfs.write({"id": [1]}, "p"),
        "is a package: annotate": lambda: mldpfs.split("p:split", {"all": 1}),
    }.items():
        with pytest.raises(InvalidArgument, match=message):
            call()
