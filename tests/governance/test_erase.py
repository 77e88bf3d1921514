"""Erasure removes every byte of a row, and keeps its key out of later versions."""

import json
import random

import pyarrow as pa
import pytest

import mldpfs
from mldpfs.errors import Conflict, InvalidArgument, NotPermitted
from mldpfs.governance import erase
from mldpfs.store.factory import open_store
from mldpfs.versions.access.resolved_version import ResolvedVersion
from mldpfs.versions.commit.claims import acquire_claim
from mldpfs.versions.settings import Settings
from tests.governance.traces import find_files_containing, iter_stored_files

WORD = pa.dictionary(pa.int32(), pa.string())
SCHEMA = pa.schema({"id": pa.string(), "n": pa.int64(), "town": WORD, "photo": pa.binary()})


def make_person(index):
    key = f"who{index:03}"
    photo = f"photo-{key}".encode() + random.Random(index).randbytes(5000)
    return {"id": key, "n": index, "town": f"town-{key}", "photo": photo}


def write_people(indices, name="people", **options):
    table = pa.Table.from_pylist(list(map(make_person, indices)), SCHEMA)
    return mldpfs.write(table, name, key="id", block_size=32768, **options)


def read_rows(ref):
    return mldpfs.open(ref).to_arrow().to_pylist()


def test_erase_leaves_no_bytes_and_publishes_successors(store, isolation):
    untouched = write_people(range(10, 20))
    versions = [
        write_people(range(10), append=True),
        mldpfs.index("people", "town"),
        mldpfs.annotate(
            "people:labels", [{"id": f"who{index:03}", "label": f"label-who{index:03}"} for index in range(20)]
        ),
        mldpfs.split("people:sides", {"train": 2, "eval": 1}),
        mldpfs.package("whole", "people", "people:labels", "people:sides"),
        mldpfs.package("odd", "people", "people:labels", where="n % 2 = 1"),
        mldpfs.package("even", "people", where="n % 2 = 0"),
        mldpfs.delete("people", keys=["who000"]),  # its pack still contains the row
    ]
    mldpfs.archive(versions[0])
    before = {str(ref): read_rows(ref) for ref in versions}
    with mldpfs.draft("people:labels") as draft:
        draft.put([{"id": f"who00{index}", "label": f"new-who00{index}"} for index in (3, 4)])
        files = dict(iter_stored_files(directory="logs"))
        plan = mldpfs.erase("people", ["who000", "who003"], dry_run=True)
        assert dict(iter_stored_files(directory="logs")) == files
        assert find_files_containing(b"who000") and find_files_containing(b"new-who003", isolation / "data")

        erasure = mldpfs.erase("people", ["who000", "who003"], "asked for it")
        assert (set(erasure.purged), erasure.draft_rows, erasure.absent_keys) == (set(before), 1, [])
        assert plan.purged == erasure.purged
        assert find_files_containing(b"who000", isolation) == find_files_containing(b"who003", isolation) == []
        assert draft.get("who004")["label"] == "new-who004"
        with pytest.raises(KeyError):
            draft.get("who003")
    for old, old_rows in before.items():
        with pytest.raises(NotPermitted, match="erased: asked for it; its successor is"):
            mldpfs.open(old)
        assert str(ResolvedVersion.open_successor(old, Settings()).ref) == erasure.successors[old]
        assert read_rows(erasure.successors[old]) == [row for row in old_rows if row["id"] not in ("who000", "who003")]
    assert len(read_rows(untouched)) == 10
    assert str(mldpfs.open("people").ref) == erasure.successors[str(versions[-1])]
    assert mldpfs.open(erasure.successors[str(versions[0])]).pinned.record.status == "archived"
    assert read_rows(mldpfs.package("odd", refresh=True)) == read_rows(erasure.successors[str(versions[5])])
    assert mldpfs.erase("people", "who003").purged == {}


def test_successor_keeps_history_position_and_schema_number():
    mldpfs.write({"id": [1, 2]}, "t", key="id")
    clean = mldpfs.write({"id": [2, 3]}, "t", key="id")
    mldpfs.erase("t", 1)
    assert mldpfs.open("t").ref == clean
    assert read_rows("t@1.2.0") == [{"id": 2}]
    mldpfs.write({"id": [2, 4], "more": [0, 0]}, "t", key="id")
    mldpfs.erase("t", "2")
    assert (read_rows("t@1"), read_rows("t")) == ([{"id": 3}], [{"id": 4, "more": 0}])
    assert (
        len(ResolvedVersion.open_successor("t@1.0.0", Settings()).table.block_starts) == 1
    )  # two erasures on, and empty


def test_erase_removes_bytes_listed_only_by_purged_version(isolation):
    first = write_people(range(10))
    mldpfs.delete("people", keys=["who004"])
    mldpfs.purge(first)
    mldpfs.gc()
    assert find_files_containing(b"photo-who004") and not find_files_containing(b"town-who004")
    assert mldpfs.erase("people", "who004").absent_keys == ["who004"]
    assert not find_files_containing(b"who004", isolation)
    assert read_rows("people") == [make_person(index) for index in range(10) if index != 4]


def test_a_column_that_a_package_leaves_out_is_scrubbed_too():
    write_people(range(10))
    mldpfs.delete("people", keys=["who004"])
    mldpfs.package("pack", "people", mldpfs.annotate("people:towns", {"id": ["who001"], "town": ["elsewhere"]}))
    mldpfs.erase("people", "who004")
    assert not find_files_containing(b"who004")


def test_versions_that_never_held_the_key_stay():
    write_people(range(10))
    mldpfs.delete("people", keys=["who004"])
    assert mldpfs.erase("people", "who999").purged == {}


@pytest.mark.parametrize("method", ["write", "write without a key", "append", "upsert", "draft", "query", "annotate"])
def test_erased_key_is_skipped_by_later_writes(method, caplog):
    write_people(range(3))
    write_people(range(1, 4), "incoming")
    mldpfs.erase("people", "who003")
    if method == "write":
        write_people(range(4))
    elif method == "write without a key":
        mldpfs.write(mldpfs.open("incoming").to_arrow(), "people")
    elif method == "append":
        write_people([3], append=True)
    elif method == "upsert":
        mldpfs.upsert(mldpfs.open("incoming").to_arrow(), "people")
    elif method == "draft":
        mldpfs.draft("people").put(make_person(3))
        mldpfs.publish("people")
    elif method == "query":
        mldpfs.query("SELECT * FROM 'incoming'", into="people", key="id")
    else:
        mldpfs.annotate("people:labels", {"id": ["who002", "who003"], "label": [1, 2]})
    assert [row["id"] for row in read_rows("people")][-1] == "who002"
    assert "skipped 1 erased key(s): 'who003'" in caplog.text
    mldpfs.purge("incoming")
    mldpfs.gc()
    assert not find_files_containing(b"photo-who003")


def test_commit_skips_key_erased_during_write(caplog):
    write_people(range(3))

    def iter_rows_then_erase():
        yield from map(make_person, range(3, 6))
        with pytest.raises(Conflict, match="their bytes stay"):
            mldpfs.erase("people", "who004", wait=0)

    mldpfs.write(iter_rows_then_erase(), "people", append=True)
    assert read_rows("people") == list(map(make_person, [0, 1, 2, 3, 5]))
    assert "skipped 1 erased key(s): 'who004'" in caplog.text
    mldpfs.erase("people", "who004")
    assert not find_files_containing(b"who004")


def test_later_file_import_skips_and_reports_erased_keys(tmp_path, isolation, cli):
    for name in ("a.txt", "private-b.txt", "twin.txt"):
        (tmp_path / name).write_text("content of a" if name == "a.txt" else "shared content")
    (tmp_path / "private-c.sh").write_text("private-words")
    (tmp_path / "private-c.sh").chmod(0o755)
    cli("import", tmp_path, "files")
    plan = cli("erase", "files", "--key", "private-b.txt", "private-c.sh", status=1)
    assert "would purge" in plan.stdout and "add --yes" in plan.stderr
    assert "the same content under other keys: 'twin.txt'" in plan.stdout
    erasure = json.loads(
        cli("erase", "files", "--key", "private-b.txt", "--key", "private-c.sh", "--yes", "--json").stdout
    )
    assert not find_files_containing(b"private-", isolation)
    again = cli("import", tmp_path, "files")
    assert "skipped 2 erased key" in again.stderr
    assert [again.stdout.strip()] == list(erasure["successors"].values())
    assert not find_files_containing(b"private-")
    assert mldpfs.open("files").get("twin.txt")["data"] == b"shared content"


def test_linked_files_are_named_and_never_deleted(tmp_path, cli, monkeypatch):
    for name in "ab":
        (tmp_path / name).write_text(name)
    cli("import", tmp_path, "files", "--link")
    assert any("linked files" in line and "/a'" in line for line in mldpfs.erase("files", "a").out_of_reach)
    assert (tmp_path / "a").read_text() == "a"
    assert mldpfs.open("files").to_arrow(["path"])["path"].to_pylist() == ["b"]


def test_unreachable_copies_are_reported():
    ref = write_people(range(4))
    write_people(range(4), "copy")
    mldpfs.query("SELECT n FROM 'people'", into="derived")
    mldpfs.record_run("classifier", ref)
    text = "\n".join(mldpfs.erase("people", "who001").out_of_reach)
    for expected in (
        "own: 'derived@1.0.0'",
        "other names: 'copy'",
        "rows: 'classifier'",
        "exports",
        "caches",
        "bucket",
    ):
        assert expected in text
    assert read_rows("copy")[1] == make_person(1)


def test_erase_covers_versions_without_key():
    mldpfs.write({"id": ["who1", "who2"]}, "t")
    sides = mldpfs.split("t:sides", {"train": 1, "eval": 1})
    mldpfs.write({"name": ["who1"]}, "t", key="name")
    mldpfs.write({"id": ["who1", "who2"]}, "t", key="id")
    erasure = mldpfs.erase("t", "who1")
    assert any("(see `on=`): 't@2.0.0'" in line for line in erasure.out_of_reach)
    assert len(read_rows(erasure.successors[str(sides)])) == 1
    mldpfs.erase("t", "who1", on="name")
    assert not find_files_containing(b"who1")


def test_rerun_completes_interrupted_erasure(monkeypatch, isolation):
    write_people(range(10))
    mldpfs.package("pack", mldpfs.delete("people", keys=["who004"]))
    replace_in = erase.Eraser._replace_versions_of_name

    def raise_for_package(self, name, *arguments):
        if name == "pack":
            raise KeyboardInterrupt
        replace_in(self, name, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(erase.Eraser, "_replace_versions_of_name", raise_for_package)
        mldpfs.erase("people", "who004")
    with pytest.raises(NotPermitted):
        mldpfs.open("pack")
    mldpfs.erase("people", "who004")
    assert not find_files_containing(b"who004", isolation)
    assert len(read_rows("pack")) == 9


def test_a_version_published_during_the_erasure_is_caught(monkeypatch):
    write_people(range(20))
    replace = erase.Eraser._replace_versions

    def publish_then_replace(self, plan):
        monkeypatch.setattr(erase.Eraser, "_replace_versions", replace)
        write_people([77], append=True)
        replace(self, plan)

    monkeypatch.setattr(erase.Eraser, "_replace_versions", publish_then_replace)
    assert len(mldpfs.erase("people", "who002").purged) == 2
    assert read_rows("people") == list(map(make_person, [0, 1, *range(3, 20), 77]))
    assert not find_files_containing(b"who002")


def test_erase_fails_while_gc_is_blocked():
    write_people(range(5))
    with acquire_claim(open_store(), "slow", False), pytest.raises(Conflict, match="their bytes stay"):
        mldpfs.erase("people", "who002", wait=0)
    assert find_files_containing(b"who002")
    mldpfs.erase("people", "who002")
    assert not find_files_containing(b"who002")


def test_a_training_run_can_resume_on_the_successor():
    mldpfs.write({"id": range(40)}, "t", key="id")
    stream = mldpfs.Stream("t", batch_size=4)
    next(iter(stream))
    state = stream.state_dict()
    mldpfs.erase("t", 30)
    with pytest.raises(NotPermitted):
        mldpfs.Stream("t", batch_size=4).load_state_dict(state)
    resumed = mldpfs.Stream("t", batch_size=4)
    resumed.load_state_dict(state, successor=True)
    assert [key for batch in resumed for key in batch["id"]] == [key for key in range(4, 40) if key != 30]


@pytest.mark.parametrize(
    ("ref", "keys", "message"),
    [
        ("t@1.0.0", [1], "give just t"),
        ("t:labels", [1], "give just t"),
        ("pack", [1], "is a package"),
        ("keyless", [1], "has no key"),
        ("t", [], "1 to 100,000 keys"),
        ("t", [1, "one"], "unlike 'one'"),
        ("t", [1.5], "unlike 1.5"),
    ],
)
def test_invalid_erasure_is_rejected(ref, keys, message):
    mldpfs.package("pack", mldpfs.write({"id": [1, 2]}, "t", key="id"))
    mldpfs.write({"id": [1]}, "keyless")
    with pytest.raises(InvalidArgument, match=message):
        mldpfs.erase(ref, keys)
    assert len(read_rows("t")) == 2


def test_an_erased_value_does_not_come_back_in_a_dictionary():
    rows = pa.table({"id": [1, 2, 3], "mail": pa.array(["ann@x", "secret@x", "bo@x"]).dictionary_encode()})
    mldpfs.write(rows, "people", key="id")
    mldpfs.erase("people", [2])
    ref = mldpfs.write(pa.Table.from_batches(rows.to_batches(1)), "people", key="id")
    assert mldpfs.open(ref).to_arrow()["mail"].to_pylist() == ["ann@x", "bo@x"]
    assert not find_files_containing(b"secret@x")
