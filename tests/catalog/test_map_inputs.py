import pytest

import mldpfs


def compute_codes(batch):
    return {"code": [ord(text) for text in batch["text"]]}


def read_joined(column, *parts):
    return mldpfs.open(mldpfs.package("joined", "t", *parts)).to_arrow().sort_by("id")[column].to_pylist()


@pytest.fixture(autouse=True)
def mapped_dataset():
    mldpfs.write({"id": [1, 2, 3], "text": ["a", "b", "c"], "stars": [1, 2, 3]}, "t", key="id")
    mldpfs.open("t").map(compute_codes, "t:codes", columns=["text"])


def test_changed_input_is_null_until_it_is_mapped_again():
    mldpfs.upsert([{"id": 1, "text": "z"}], "t")
    mldpfs.compact("t", hash_order=True)
    assert read_joined("code", "t:codes") == [None, 98, 99]
    mldpfs.open("joined").map(compute_codes, "t:codes", columns=["text"], where="code IS NULL", upsert=True)
    assert read_joined("code", "t:codes") == [122, 98, 99]


def test_change_to_another_column_keeps_results():
    mldpfs.upsert([{"id": 2, "stars": 5}], "t")
    assert read_joined("code", "t:codes") == [97, 98, 99]


def test_upsert_to_the_annotation_clears_stale_results():
    mldpfs.upsert({"id": [1, 2], "text": ["y", "z"]}, "t")
    ref = mldpfs.upsert([{"id": 2, "code": 0}], "t:codes")
    assert mldpfs.open(ref).to_arrow()["code"].to_pylist() == read_joined("code", "t:codes") == [None, 0, 99]


def test_results_from_an_older_version_are_checked():
    old = mldpfs.open("t")
    mldpfs.upsert([{"id": 1, "text": "z"}], "t")
    mldpfs.open("t").map(compute_codes, "t:codes", columns=["text"])
    old.map(compute_codes, "t:codes", columns=["text"], where="id < 3", upsert=True)
    assert read_joined("code", "t:codes") == [None, 98, 99]


def test_result_of_a_stale_result_is_null():
    joined = mldpfs.open(mldpfs.package("joined", "t", "t:codes"))
    joined.map(lambda batch: {"twice": batch["code"] * 2}, "t:twice", columns=["code"])
    mldpfs.upsert([{"id": 1, "text": "z"}], "t")
    assert read_joined("twice", "t:twice", "t:codes") == [None, 196, 198]
    mldpfs.upsert([{"id": 3, "code": 0}], "t:codes")
    assert read_joined("twice", "t:twice", "t:codes") == [None, 196, None]


def test_erase_keeps_the_other_results():
    mldpfs.upsert([{"id": 1, "text": "z"}], "t")
    mldpfs.erase("t", [2], wait=0)
    assert read_joined("code", "t:codes") == [None, 99]


def test_labels_that_replace_results_have_no_inputs():
    mldpfs.annotate("t:codes", {"id": [1], "code": [7]})
    mldpfs.upsert([{"id": 1, "text": "z"}], "t")
    assert read_joined("code", "t:codes") == [7, None, None]


def count_input_hashes(ref):
    manifest = mldpfs.open(ref).view.table.manifest
    return sum(page.entry_count for pages in manifest.tables.values() for page in pages)


@pytest.mark.parametrize("hash_order", [False, True])
def test_unchanged_results_survive_purge_of_mapped_version(hash_order):
    mldpfs.upsert([{"id": 1, "text": "z"}, {"id": 4, "text": "d"}], "t")
    mldpfs.compact("t", hash_order=hash_order)
    mldpfs.add_column("t:codes", "negated", "-code")
    mldpfs.purge("t@1.0.0")
    mldpfs.gc(wait=0)
    assert read_joined("code", "t:codes") == [None, 98, 99, None]
    mldpfs.open("joined").map(compute_codes, "t:codes", columns=["text"], where="code IS NULL", upsert=True)
    assert read_joined("code", "t:codes") == [122, 98, 99, 100]


def test_input_hash_follows_the_latest_result():
    changed = mldpfs.upsert([{"id": 1, "text": "z"}], "t")
    mldpfs.open("t").map(compute_codes, "t:codes", columns=["text"], where="id = 1", upsert=True)
    mldpfs.upsert([{"id": 1, "text": "a"}], "t")
    mldpfs.purge(changed)
    assert read_joined("code", "t:codes") == [None, 98, 99]


def test_input_hashes_of_deleted_rows_are_dropped():
    mldpfs.delete("t", keys=[2])
    mldpfs.upsert([{"id": 1, "code": 0}], "t:codes")
    assert count_input_hashes("t:codes") == 2


def test_erase_removes_input_hashes():
    assert count_input_hashes("t:codes") == 3
    mldpfs.erase("t", [2], wait=0)
    assert count_input_hashes("t:codes") == 2
