"""Edits by row index and by key agree with a dictionary of rows."""

import random

import numpy as np
import pyarrow as pa
import pytest

import mldpfs
from mldpfs.arrow.arrays import combine_chunks
from mldpfs.store.uploader import Uploader
from mldpfs.table.erase.scrub import erase_rows
from mldpfs.table.index.key_lookup import lookup_row_indices
from mldpfs.table.inspect.reachability import iter_all_objects
from mldpfs.table.query.view import View
from mldpfs.table.storage.table import Table
from mldpfs.table.update.upsert import apply_changes, find_existing_rows, store_changes

WORD_TYPE = pa.dictionary(pa.int32(), pa.string())
SCHEMA = pa.schema(
    {"id": pa.string(), "n": pa.int64(), "tags": pa.list_(WORD_TYPE), "word": WORD_TYPE, "blob": pa.binary()},
)


def upsert_rows(uploader, table, tables, delete=None):
    deleted = find_existing_rows(table, pa.nulls(0) if delete is None else delete)
    return apply_changes(uploader, table, store_changes(uploader, table, tables), deleted)


def make_row(rng, key):
    return {
        "id": f"key-{key:05}",
        "n": rng.choice([None, rng.randrange(50)]),
        "tags": rng.choice([None, [f"tag-{key:05}"] * rng.randrange(3)]),
        "word": f"word-{key:05}",
        "blob": f"blob-{key:05}".encode() + rng.randbytes(rng.randrange(4500, 6000)),
    }


def write_table(rows):
    mldpfs.write(pa.Table.from_pylist(rows, SCHEMA), "t", key="id", block_size=40_000)
    table = mldpfs.open("t").pinned.table
    return Uploader(table.objects.store), table


def assert_matches_model(table, model):
    view = View.from_table(table)
    blocks = list(view.scan())
    assert [row for block in blocks for row in block.to_pylist()] == list(model.values())
    assert lookup_row_indices(table, pa.array([*model, "absent"])).tolist() == [*range(len(model)), -1]
    for row_index, key in list(enumerate(model))[::17]:
        assert lookup_row_indices(table, pa.array([key, "zz"])).tolist() == [row_index, -1]
    if blocks:
        items = [len(combine_chunks(block["tags"]).flatten()) for block in blocks]
        assert combine_chunks(table.blocks["items"]).field("tags").to_pylist() == items


@pytest.mark.parametrize("seed", range(3))
def test_upserts_and_deletions_agree_with_a_model(seed):
    rng = random.Random(seed)
    model = {row["id"]: row for row in (make_row(rng, key) for key in range(120))}
    uploader, table = write_table(list(model.values()))
    for _ in range(6):
        columns = ["id", *rng.sample(SCHEMA.names[1:], rng.randrange(5))]
        rows = [make_row(rng, key) for key in rng.sample(range(160), rng.choice([0, 1, 30]))]
        deleted_keys = sorted({f"key-{key:05}" for key in rng.sample(range(160), rng.choice([0, 2, 50]))})
        deleted_keys = [key for key in deleted_keys if key not in {row["id"] for row in rows}]
        changes = pa.Table.from_pylist(rows, SCHEMA).select(columns)
        table = Table(table.objects, upsert_rows(uploader, table, [changes], pa.array(deleted_keys, pa.string())))
        for row in changes.to_pylist():
            model[row["id"]] = model.get(row["id"], dict.fromkeys(SCHEMA.names)) | row
        model = {key: row for key, row in model.items() if key not in deleted_keys}
        assert_matches_model(table, model)
    assert_matches_model(Table(table.objects, upsert_rows(uploader, table, [], pa.array(list(model)))), {})


def test_update_rewrites_only_the_changed_segment():
    ids = np.arange(20_000)
    mldpfs.write({"id": ids, "x": ids * 2}, "t", key="id", block_size=8192)
    old = mldpfs.open("t").pinned.table
    new = Table(old.objects, upsert_rows(Uploader(old.objects.store), old, [pa.table({"id": [7000], "x": [-1]})]))
    before, after = ({reference.object for reference in iter_all_objects(table)} for table in (old, new))
    assert len(before) > 30
    assert len(after - before) == len(before - after) == 1


def test_update_splits_oversized_blocks():
    mldpfs.write({"id": range(500), "text": [""] * 500}, "t", key="id", block_size=8192)
    old = mldpfs.open("t").pinned.table
    texts = [f"{index:1000}" for index in range(500)]
    new = Table(
        old.objects, upsert_rows(Uploader(old.objects.store), old, [pa.table({"id": range(500), "text": texts})])
    )
    assert max(new.blocks["bytes"].to_pylist()) < 2 * 8192
    assert pa.concat_tables(View.from_table(new).scan())["text"].to_pylist() == texts


def test_erase_removes_every_stored_byte_of_the_rows():
    rng = random.Random(0)
    model = {
        item["id"]: item | {"tags": [f"tag-{item['id'][4:]}"]} for item in (make_row(rng, key) for key in range(60))
    }
    uploader, table = write_table(list(model.values()))

    def find_stored_prefixes(table, key):
        stored = b"".join(table.objects.read(item.object).tobytes() for item in iter_all_objects(table))
        return {prefix for prefix in ("key", "tag", "word", "blob") if f"{prefix}-{key:05}".encode() in stored}

    table = Table(table.objects, upsert_rows(uploader, table, [], pa.array(["key-00030"])))
    assert find_stored_prefixes(table, 30) == {"blob"}
    table = Table(
        table.objects, erase_rows(uploader, table, lookup_row_indices(table, pa.array(["key-00000", "key-00059"])))
    )
    for key in (0, 30, 59):
        assert find_stored_prefixes(table, key) == set()
        del model[f"key-{key:05}"]
    assert_matches_model(table, model)
    assert erase_rows(uploader, table) == table.manifest
