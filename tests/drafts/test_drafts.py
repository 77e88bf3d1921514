"""Drafts in SQLite and PostgreSQL."""

import datetime
import decimal
import multiprocessing
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pyarrow as pa
import pytest

import mldpfs
from mldpfs.drafts import draft as draft_module
from mldpfs.errors import BadData, InvalidArgument, NotFound, StoreUnavailable
from mldpfs.table.inspect.reachability import iter_all_objects
from mldpfs.versions.access import resolved_version as resolve
from tests.governance.traces import find_files_containing

WRITER_SCRIPT = """
import itertools, mldpfs
draft = mldpfs.draft("t")
for key in itertools.count(100):
    draft.put({"id": key, "n": key})
    print(key, flush=True)
"""


def write_base(count=5, **options):
    return mldpfs.write({"id": range(count), "n": [0] * count}, "t", key="id", **options)


def read_rows(ref):
    return mldpfs.open(ref).to_arrow().to_pylist()


def test_draft_reads_and_publishes_changes_over_base(drafts, store):
    first = write_base(4)
    with mldpfs.draft("t") as draft:
        draft.put({"id": 10, "n": 1})
        draft.put([{"id": 1, "n": 1}, {"id": 9, "n": 1}, {"id": 1, "n": 2}])
        draft.put(pd.DataFrame({"id": [3], "n": [3]}))
        draft.delete([2, 77])
        assert (draft.get(0), draft.get(1), draft.pending) == ({"id": 0, "n": 0}, {"id": 1, "n": 2}, 6)
        for absent in (2, 5):
            with pytest.raises(KeyError):
                draft.get(absent)
        draft_columns = draft.to_arrow().to_pydict()
        assert draft_columns == {"id": [0, 1, 3, 9, 10], "n": [0, 2, 3, 1, 1]}
        assert draft.to_arrow(["n"]).column_names == ["n"]
        assert mldpfs.open("t").ref == first
        second = mldpfs.publish("t", "edits")
        assert mldpfs.open(second).to_arrow().to_pydict() == draft_columns
        assert (draft.pending, draft.get(1)["n"], mldpfs.publish("t")) == (0, 2, second)
        draft.put({"id": 0, "n": 5})
        draft.discard()
        assert draft.get(0)["n"] == 0


def test_a_new_dataset_takes_its_types_from_all_its_rows(drafts):
    with pytest.raises(InvalidArgument, match="key="):
        mldpfs.draft("new")
    draft = mldpfs.draft("new", key="id")
    with pytest.raises(NotFound, match="no rows"):
        draft.publish()
    with pytest.raises(KeyError):
        draft.get("a")
    draft.put({"id": "a", "score": 1, "note": None})
    mldpfs.draft("new").put({"id": "b", "score": 1.5, "note": "text", "more": [1]})
    with pytest.raises(BadData, match="do not fit"):
        draft.put({"id": "c", "score": "high"})
    expected = [
        {"id": "a", "score": 1.0, "note": None, "more": None},
        {"id": "b", "score": 1.5, "note": "text", "more": [1]},
    ]
    assert [draft.get("a"), draft.get("b")] == expected == read_rows(mldpfs.publish("new"))


def test_all_types_round_trip(drafts):
    word = pa.dictionary(pa.int8(), pa.string())
    columns = {
        "day": pa.array([datetime.date(2020, 1, 1), datetime.date(2020, 1, 2)]),
        "at": pa.array([1, None], pa.timestamp("ns", "UTC")),
        "price": pa.array([decimal.Decimal("1.10"), None]),
        "word": pa.array(["a", "b"], word),
        "words": pa.array([["a"], []], pa.list_(word)),
        "vector": pa.array([[0.1, 0.2], [0.3, 0.4]], pa.list_(pa.float32(), 2)),
        "box": pa.array([{"x": 1, "tags": ["\0'"]}, None]),
        "blob": pa.array([bytes(9000), b""]),
    }
    table = pa.table(columns)
    mldpfs.write(table.slice(0, 0), "old", key="day")
    for draft in (mldpfs.draft("old"), mldpfs.draft("new", "day", schema=table.schema)):
        draft.put(table.slice(0, 1))
        draft.put(table.to_pylist()[1])
        assert draft.get(datetime.date(2020, 1, 1)) == table.to_pylist()[0]
        published = mldpfs.open(draft.publish()).to_arrow()
        assert (published.schema, published.to_pylist()) == (table.schema, table.to_pylist())


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"id": 1}, "lacks 'n'"),
        ({"id": None, "n": 1}, "needs a value in the key"),
        ({"id": 1, "n": 1.5}, "cannot hold"),
        ({"id": "1", "n": 1}, "do not fit one Arrow type"),
        ({"id": 1, "n": 1, "other": 1}, "extra: 'other'"),
        ({"id": 1, "n": 2**70}, "do not fit one Arrow type"),
        (5, "must be a dict"),
    ],
)
def test_invalid_row_rejects_whole_batch(row, message):
    write_base()
    draft = mldpfs.draft("t")
    with pytest.raises(BadData, match=message):
        draft.put([{"id": 0, "n": 9}, row])
    assert draft.pending == 0


def test_invalid_arguments_name_their_cause():
    ref = write_base()
    mldpfs.write({"a": [1]}, "keyless")
    mldpfs.package("pack", ref)
    mldpfs.split("t:sides", {"a": 1, "b": 1})
    calls = {
        "newest version": lambda: mldpfs.draft(ref),
        "with a key": lambda: mldpfs.draft("keyless"),
        "is a package": lambda: mldpfs.draft("pack"),
        "split by rule": lambda: mldpfs.draft("t:sides"),
        "cannot change it": lambda: mldpfs.draft("t", key="n"),
        "unlike 'x'": lambda: mldpfs.draft("t").get("x"),
        "postgresql:// URL": lambda: mldpfs.draft("t", drafts="mysql://127.0.0.1/x"),
    }
    for message, call in calls.items():
        with pytest.raises(InvalidArgument, match=message):
            call()


def test_a_password_is_never_shown(tmp_path):
    write_base()
    for url in (f"postgresql://me:hunter2@/x?host={tmp_path}", "postgresql://me:hunter2%zz@/x"):
        with pytest.raises(StoreUnavailable, match="MLDPFS_DRAFTS") as error:
            mldpfs.draft("t", drafts=url)
        assert "hunter2" not in str(error.value)


def test_labels(drafts, cli):
    write_base(3)
    with mldpfs.draft("t:labels") as draft:
        draft.put([{"id": 0, "label": "cat"}, {"id": 2, "label": "dog"}])
        with pytest.raises(BadData, match="no row with the key 7"):
            draft.put({"id": 7, "label": "cat"})
        assert cli("publish", "t:labels", "-m", "first").stdout.endswith("t:labels@1.0.0\n")
        mldpfs.write({"id": [7], "n": [0]}, "t", append=True)
        draft.put({"id": 7, "label": "cat"})
        draft.delete(0)
        assert draft.to_arrow().to_pydict() == {"id": [2, 7], "label": ["dog", "cat"]}
        assert [row["label"] for row in read_rows(draft.publish())] == [None, None, "dog", "cat"]
        with pytest.raises(KeyError):
            draft.get(0)


def test_an_open_draft_follows_its_dataset(monkeypatch):
    mldpfs.write({"id": ["a"], "n": [0]}, "t", key="id")
    draft = mldpfs.draft("t")
    assert draft.get("a")["n"] == 0
    mldpfs.add_column("t", "more", "n + 1")
    draft.put({"id": "b", "n": 1, "more": 2})
    mldpfs.upsert({"id": ["a"], "n": [5]}, "t")
    monkeypatch.setattr(resolve, "RECHECK_SECONDS", 0)
    assert pickle.loads(pickle.dumps(draft)).get("a") == {"id": "a", "n": 5, "more": 1}


def test_files(tmp_path):
    (tmp_path / "a").write_text("old")
    mldpfs.import_data(tmp_path, "files")
    draft = mldpfs.draft("files")
    draft.put([{"path": "a", "data": b"newer"}, {"path": "b/c", "data": b""}])
    for path in ("../x", "a/b"):
        with pytest.raises(BadData):
            draft.put({"path": path, "data": b""})
    assert draft.get("a")["size"] == 5
    assert [(row["path"], row["size"]) for row in read_rows(draft.publish())] == [("a", 5), ("b/c", 0)]


def test_only_changed_blocks_are_written_again():
    first = write_base(5000, block_size=4096)
    mldpfs.draft("t").put({"id": 2500, "n": 1})
    old, new = (
        {reference.object for reference in iter_all_objects(mldpfs.open(ref).pinned.table)}
        for ref in (first, mldpfs.publish("t"))
    )
    assert len(old) > 20
    assert len(new - old) == 1


def test_writes_during_a_publish_stay_for_the_next(drafts, monkeypatch):
    write_base()
    writer = mldpfs.draft("t")
    writer.put([{"id": 0, "n": 1}, {"id": 1, "n": 1}])
    commit = draft_module.commit_upsert

    def commit_after_concurrent_put(*arguments, **options):
        writer.put({"id": 0, "n": 2})
        return commit(*arguments, **options)

    monkeypatch.setattr(draft_module, "commit_upsert", commit_after_concurrent_put)
    assert [row["n"] for row in read_rows(mldpfs.publish("t"))[:2]] == [1, 1]
    assert (writer.pending, writer.get(0)["n"], writer.get(1)["n"]) == (1, 2, 1)


def test_publish_interrupted_after_commit_loses_nothing(drafts, monkeypatch):
    write_base()
    mldpfs.draft("t").put({"id": 9, "n": 1})
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(draft_module.ChangeTable, "delete_published", lambda *_: 1 / 0)
        mldpfs.publish("t")
    assert mldpfs.publish("t").version == (1, 1, 0)
    assert (len(read_rows("t")), mldpfs.draft("t").pending) == (6, 0)


def test_an_acknowledged_write_survives_a_kill(drafts):
    write_base()
    with subprocess.Popen([sys.executable, "-c", WRITER_SCRIPT], stdout=subprocess.PIPE, text=True) as writer:
        acknowledged = [int(writer.stdout.readline()) for _ in range(50)]
        writer.kill()
        acknowledged += map(int, writer.stdout)
    assert {row["id"] for row in read_rows(mldpfs.publish("t"))} >= set(acknowledged)


def write_increasing_values(draft, writer_id):
    for iteration in range(1, 61):
        draft.put(
            [{"id": key, "n": iteration} for key in (writer_id, 1000 * writer_id + iteration + 100)]
            + [{"id": 99, "n": writer_id}]
        )
        assert draft.get(writer_id)["n"] == iteration


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_four_forked_writers_and_two_publishers_lose_nothing(drafts):
    write_base()
    draft = pickle.loads(pickle.dumps(mldpfs.draft("t")))
    assert draft.pending == 0  # so that its connection is open at the fork
    writers = [
        multiprocessing.get_context("fork").Process(target=write_increasing_values, args=(draft, writer_id))
        for writer_id in range(4)
    ]
    for writer in writers:
        writer.start()

    def publish_until_writers_exit():
        while any(writer.exitcode is None for writer in writers):
            mldpfs.publish("t")

    with ThreadPoolExecutor() as pool:
        for future in [pool.submit(publish_until_writers_exit) for _ in range(2)]:
            future.result()
    assert [writer.exitcode for writer in writers] == [0] * 4
    values_by_id = {row["id"]: row["n"] for row in read_rows(draft.publish())}
    assert ([values_by_id[writer_id] for writer_id in range(4)], len(values_by_id)) == ([60] * 4, 5 + 1 + 4 * 60)


def test_erased_rows_leave_postgres_table_files(postgres, monkeypatch):
    monkeypatch.setenv("MLDPFS_DRAFTS", postgres.url)
    mldpfs.write({"id": ["a"], "text": ["x"]}, "t", key="id")
    with mldpfs.draft("t") as draft:
        draft.put([{"id": "b", "text": "private words"}, {"id": "c", "text": "public words"}])
        assert mldpfs.erase("t", "b").draft_rows == 1
        draft._table.database.execute("CHECKPOINT")
    assert find_files_containing(b"public words", postgres.data_directory / "base")
    assert not find_files_containing(b"private words", postgres.data_directory / "base")


def test_orphan_label_stays_in_draft_without_blocking_publish(caplog):
    mldpfs.write({"id": [1, 2]}, "t", key="id")
    with mldpfs.draft("t:labels") as draft:
        draft.put([{"id": 1, "label": "a"}, {"id": 2, "label": "b"}])
        mldpfs.delete("t", keys=[1])
        assert mldpfs.open(draft.publish()).to_arrow().to_pylist() == [{"id": 2, "label": "b"}]
        assert draft.pending == 1 and "wait in the draft" in caplog.text
        mldpfs.write({"id": [1]}, "t", append=True)
        assert mldpfs.open(draft.publish()).get(1)["label"] == "a" and not draft.pending


def test_values_of_a_column_that_was_dropped_are_not_lost():
    mldpfs.write({"id": [1], "x": [1]}, "t", key="id")
    with mldpfs.draft("t") as draft:
        draft.put({"id": 2, "x": 5})
        mldpfs.drop_column("t", "x")
        with pytest.raises(BadData, match="add that column again"):
            draft.publish()
        mldpfs.add_column("t", "x", pa.int64())
        assert mldpfs.open(draft.publish()).get(2) == {"id": 2, "x": 5}


@pytest.mark.parametrize("values", [[{"a": 1}, {"b": 1.5}], [{"a": 1}, {"a": 1.5}], [[{"a": 1}], [{}], [{"b": None}]]])
def test_nested_objects_keep_their_keys_and_number_types_without_a_base(values):
    expected = [{"id": index, "meta": value} for index, value in enumerate(values)]
    with mldpfs.draft("new", key="id") as draft:
        for row in expected:
            draft.put(row)
        assert repr([draft.get(row["id"]) for row in expected]) == repr(expected)
        assert repr(read_rows(draft.publish())) == repr(expected)
