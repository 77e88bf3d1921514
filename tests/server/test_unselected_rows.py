"""No byte of a filtered or deleted row leaves a view, by any path."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import mldpfs
from mldpfs.arrow.detach import detach_rows
from tests.support.random_arrays import PUBLIC, SECRET, build_marked_array
from tests.vfs.model import open_tree, read_tree_file, walk_tree

ROW_COUNT = 120


def serialize_table(table):
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


def dump_buffers(table):
    """Return the IPC stream and every referenced buffer, which is what `pickle` and Ray's object store see."""
    return serialize_table(table) + pickle.dumps(table)


def build_table(seed):
    rng = np.random.default_rng(seed)
    # Long ranges select whole blocks, which are slices of a segment; short ones select within a block.
    is_secret = np.arange(ROW_COUNT) // rng.choice([1, 7, 40]) % 2 == 1
    columns = {f"c{depth}": build_marked_array(rng, is_secret, depth) for depth in range(4)}
    padding = [(SECRET if secret else PUBLIC).decode() * 100 for secret in is_secret]
    return pa.table({"id": np.arange(ROW_COUNT), "secret": is_secret, "wide": padding, **columns}), is_secret


@pytest.mark.parametrize("seed", range(60))
def test_detached_slice_is_equal_and_holds_no_other_bytes(seed):
    rng = np.random.default_rng(seed)
    start, stop = sorted(rng.integers(0, 30, 2))
    is_secret = (np.arange(30) < start) | (np.arange(30) >= stop)
    rows = pa.table({"x": build_marked_array(rng, is_secret, seed % 4)})[start:stop]
    detached = detach_rows(rows)
    detached.validate(full=True)
    assert (detached.schema, detached.to_pylist()) == (rows.schema, rows.to_pylist())
    assert SECRET not in dump_buffers(detached)


@pytest.mark.parametrize("seed", range(5))
def test_no_output_holds_a_byte_of_an_unselected_row(seed, tmp_path, serve):
    table, is_secret = build_table(seed)
    expected = [row for row in table.to_pylist() if not row["secret"]]
    original = mldpfs.write(table, "t", key="id", block_size=8000)
    package = mldpfs.package("public", "t", where="NOT secret")
    deleted = mldpfs.delete("t", keys=np.flatnonzero(is_secret))
    server = serve()
    for index, (ref, where) in enumerate([(original, "NOT secret"), (package, None), (deleted, None)]):
        dataset = mldpfs.open(ref)
        parts = [
            bytes(read_tree_file(tree, path)) for tree in [open_tree(ref, where)] for path, _, _ in walk_tree(tree)
        ]
        filters = {"where": where} if where else {}
        response = server.get(f"/v1/datasets/{replace(ref, store=None)}/rows", format="arrow", limit=200, **filters)
        assert response.status == 200, response.data
        assert SECRET not in b"".join([*parts, response.data])

        mldpfs.export(ref, tmp_path / f"{index}.arrow", where=where, progress=False)
        assert SECRET not in (tmp_path / f"{index}.arrow").read_bytes()
        results = [
            dataset.to_arrow(where=where),
            dataset.to_reader(where=where).read_all(),
            pa.concat_tables(pa.ipc.open_file(part).read_all() for part in parts),
            pa.ipc.open_stream(response.data).read_all(),
        ]
        if where is None:
            results += [dataset.take(range(len(dataset))), dataset.find("secret", False)]
        for result in results:
            assert result.to_pylist() == expected
            assert SECRET not in dump_buffers(result)
        assert SECRET not in dump_buffers(mldpfs.query(f"SELECT * FROM '{ref}' WHERE NOT secret"))


@pytest.mark.parametrize("suffix", ["parquet", "arrow", "csv", "jsonl"])
def test_export_holds_only_selected_categories(suffix, tmp_path):
    emails = pd.Categorical([f"user{index}@x" if index % 3 else f"secret{index}@x" for index in range(300)])
    ref = mldpfs.write(pd.DataFrame({"id": range(300), "email": emails}), "t", block_size=500)
    path = tmp_path / f"out.{suffix}"
    mldpfs.export(ref, path, where="id % 3 > 0", progress=False)
    data = serialize_table(pq.read_table(path)) if suffix == "parquet" else path.read_bytes()
    assert b"user1@x" in data and b"user299@x" in data and b"secret" not in data


def test_ordered_categories_keep_their_order_across_blocks(tmp_path):
    levels = ["low", "secret", "medium", "high"]
    values = pd.Categorical(np.repeat(["high", "secret", "low", "medium"], 200), levels, ordered=True)
    dataset = mldpfs.open(mldpfs.write(pd.DataFrame({"level": values}), "t", block_size=400))
    where = "level != 'secret'"
    mldpfs.export(dataset.ref, tmp_path / "out.parquet", where=where, progress=False)
    exported = pq.read_table(tmp_path / "out.parquet")
    for result in (dataset.to_arrow(where=where), dataset.to_reader(where=where).read_all(), exported):
        assert list(result.to_pandas()["level"].cat.categories) == ["low", "medium", "high"]


def test_map_inputs_and_stream_batches_hold_only_selected_categories():
    emails = pa.array(["ann@x", "secret@x", "bo@x"]).dictionary_encode()
    mldpfs.write(
        {"id": [1, 2, 3], "email": emails, "nested": pa.ListArray.from_arrays(range(4), emails)}, "t", key="id"
    )
    dataset = mldpfs.open(mldpfs.delete("t", keys=[2]))
    inputs = []

    def record_input(rows):
        inputs.append(dump_buffers(rows))
        return {"one": [1] * len(rows)}

    dataset.map(record_input, "t:ones", arrow=True)
    for data in (b"".join(inputs), pickle.dumps(list(mldpfs.Stream(dataset.ref, 2)))):
        assert b"bo@x" in data and b"secret@x" not in data


@pytest.mark.parametrize(
    "array",
    [
        pa.RunEndEncodedArray.from_arrays([1], ["a"]),
        pa.UnionArray.from_sparse(pa.array([0], pa.int8()), [pa.array(["a"]), pa.array([1])]),
        pa.array([["a"]], pa.list_view(pa.string())),
    ],
    ids=["run_end_encoded", "union", "list_view"],
)
def test_types_that_cannot_be_detached_are_not_stored_at_any_nesting(array):
    for column in (
        array,
        pa.MapArray.from_arrays([0, 1], ["k"], array),
        pa.DictionaryArray.from_arrays([0], array),
        pa.ExtensionArray.from_storage(pa.opaque(array.type, "type", "vendor"), array),
    ):
        with pytest.raises(mldpfs.BadData, match="cannot be stored"):
            mldpfs.write(pa.table({"x": column}), "t")
