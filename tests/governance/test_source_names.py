import pytest

import mldpfs
from tests.support.trees import make_tree

KEY = "ann@example.com"


def get_logged_sources(ref):
    return mldpfs.open(ref).pinned.record.entry["sources"]


def get_imported_urls(ref):
    return str(mldpfs.open(ref).pinned.table.read_side_table("imported")["url"].to_pylist())


def test_log_names_the_directory_of_a_file(tmp_path):
    source = make_tree(tmp_path / "source", {KEY: b"1", "other": b"2"})
    assert get_logged_sources(mldpfs.import_data(list(source.iterdir()), "tree")) == [str(source)]


@pytest.mark.parametrize(
    ("path", "keys", "expected"),
    [
        (f"export_{KEY}.csv", [KEY], "export_*.csv"),
        (f"{KEY}/rows.csv", [KEY, "other"], "*/rows.csv"),
        ("ann%40example.com.csv", [KEY], "*.csv"),
        ("user81234.csv", [81234], "user*.csv"),
        ("trips-2024.csv", [2023, 2024], "trips-2024.csv"),
    ],
)
def test_log_masks_the_keys_of_a_table(tmp_path, path, keys, expected):
    source = make_tree(tmp_path / "source", {path: ("id,n\n" + "".join(f"{key},1\n" for key in keys)).encode()})
    assert get_logged_sources(mldpfs.import_data(source / path, "t", key="id")) == [f"{source}/{expected}"]
    assert get_logged_sources(mldpfs.annotate("t:labels", source / path)) == [f"{source}/{expected}"]
    source.joinpath(path).write_text(source.joinpath(path).read_text().replace(",1", ",2"))
    assert get_logged_sources(mldpfs.upsert(source / path, "t")) == [f"{source}/{expected}"]


@pytest.mark.parametrize("is_deleted_first", [False, True])
def test_erase_removes_the_key_from_imported_for_good(tmp_path, is_deleted_first):
    source = make_tree(tmp_path / "source", {f"{KEY}.csv": b"n\n1\n", "other.csv": b"n\n2\n"})
    options = {"format": "csv", "pattern": "{id}.csv", "key": "id"}
    assert KEY in get_imported_urls(mldpfs.import_data(source, "t", **options))
    if is_deleted_first:
        mldpfs.delete("t", keys=[KEY])
    mldpfs.erase("t", [KEY])
    assert KEY not in get_imported_urls("t")
    for append in (True, False):
        make_tree(source, {f"new{append}.csv": b"n\n3\n"})
        assert KEY not in get_imported_urls(mldpfs.import_data(source, "t", append=append, **options))
    assert len(mldpfs.open("t")) == 3


def test_erase_reports_log_entries_that_name_the_key(tmp_path):
    source = make_tree(tmp_path / "source", {f"{KEY}.csv": f"id,n\n{KEY},1\nother,2\n".encode()})
    mldpfs.import_data(source / f"{KEY}.csv", "t")  # without a key, so the name is logged whole
    mldpfs.import_data(source, "t", format="csv", key="id")
    erasure = mldpfs.erase("t", [KEY])
    assert [line for line in erasure.out_of_reach if "`sources`" in line and "t@1.0.0" in line]
    assert not any(KEY in str(get_logged_sources(ref)) for ref in erasure.successors.values())
