"""The values of each Arrow type in a batch."""

import datetime
import decimal

import numpy as np
import pyarrow as pa
import pytest

import mldpfs
from mldpfs import Stream
from mldpfs.errors import BadData
from tests.support.rows import make_blob, write_blob_rows

ROWS = 300


def to_python(value):
    if isinstance(value, dict):
        return {name: to_python(item) for name, item in value.items()}
    return list(map(to_python, value)) if isinstance(value, list) else getattr(value, "tolist", lambda: value)()


COLUMNS = {
    "flag": (pa.bool_(), lambda n: n % 3 == 0),
    "small": (pa.uint8(), lambda n: n % 256),
    "half": (pa.float16(), lambda n: np.float16(n)),
    "text": (pa.string(), lambda n: None if n % 7 == 0 else "é" * (n % 5)),
    "long": (pa.string(), lambda n: None if n % 13 == 0 else f"é{n}" * (n > 150) * 300),
    "long_bytes": (pa.large_binary(), lambda n: bytes([n % 256]) * 700),
    "pair": (pa.list_(pa.string(), 2), lambda n: None if n % 5 == 0 else ["a", str(n)]),
    "map": (pa.map_(pa.string(), pa.int8()), lambda n: [("k", n % 9)]),
    "bytes": (pa.binary(), lambda n: b"\0" * (n % 4)),
    "kind": (pa.dictionary(pa.int8(), pa.string()), lambda n: f"k{n % 9}"),
    "day": (pa.date32(), lambda n: datetime.date(2020, 1, 1) + datetime.timedelta(n)),
    "when": (pa.timestamp("us"), lambda n: datetime.datetime(2020, 1, 1, 0, 0, 0, n)),
    "price": (pa.decimal128(9, 2), lambda n: decimal.Decimal(n) / 4),
    "grid": (pa.list_(pa.list_(pa.int16(), 3), 2), lambda n: [[n, 1, 2], [3, 4, -n]]),
    "wide": (pa.list_(pa.int64(), 2500), lambda n: list(range(n, n + 2500))),
    "tokens": (pa.list_(pa.int32()), lambda n: None if n % 11 == 0 else list(range(n % 6))),
    "words": (pa.list_(pa.list_(pa.string())), lambda n: [["a"] * k for k in range(n % 4)]),
    "point": (pa.struct({"x": pa.float64(), "tag": pa.string()}), lambda n: {"x": n / 2, "tag": str(n)}),
}


@pytest.mark.parametrize("where", [None, "id % 3 != 1 OR id < 100", "id % 7 = 1 OR id < 100"])
def test_every_type_keeps_its_values(where):
    columns = {name: pa.array(map(make, range(ROWS)), data_type) for name, (data_type, make) in COLUMNS.items()}
    ref = mldpfs.write({"id": np.arange(ROWS), **columns}, "all", block_size=400_000)
    yielded_ids = []
    for batch, rows in Stream(ref, 17, True, where=where, transform=lambda batch, rows: (batch, rows)):
        row_ids = batch.pop("id").tolist()
        assert rows.tolist() == row_ids
        points = to_python(batch.pop("point"))
        assert points == {"x": [n / 2 for n in row_ids], "tag": list(map(str, row_ids))}
        assert to_python(batch) == {name: list(map(COLUMNS[name][1], row_ids)) for name in batch}
        assert (batch["grid"].shape[1:], batch["grid"].dtype, batch["half"].dtype) == ((2, 3), np.int16, np.float16)
        yielded_ids += row_ids
    assert sorted(yielded_ids) == mldpfs.open(ref).to_arrow(["id"], where)["id"].to_pylist()


def test_tensors_and_lists_of_structs():
    images = np.arange(5 * 2 * 3 * 4, dtype=np.uint8).reshape(5, 2, 3, 4)
    transposed = images.transpose(0, 3, 2, 1)
    tensors = {"plain": images, "turned": transposed}
    columns = {name: pa.FixedShapeTensorArray.from_numpy_ndarray(tensor) for name, tensor in tensors.items()}
    ref = mldpfs.write({**columns, "boxes": [[{"w": 1.0, "n": k} for k in range(n)] for n in range(5)]}, "t")
    [batch] = Stream(ref, 5)
    assert (batch["plain"] == images).all() and (batch["turned"] == transposed).all()
    assert to_python(batch["boxes"][2]) == {"w": [1.0, 1.0], "n": [0, 1]}


@pytest.mark.parametrize(
    ("values", "data_type", "fill", "filled"),
    [
        ([1, None], pa.int8(), -1, [1, -1]),
        ([True, None], pa.bool_(), False, [True, False]),
        ([[1, 2], None], pa.list_(pa.int8(), 2), 9, [[1, 2], [9, 9]]),
        ([[1, 2], None], pa.list_(pa.int8(), 2), [7, 8], [[1, 2], [7, 8]]),
        ([[1], [None]], pa.list_(pa.float32()), 0.5, [[1], [0.5]]),
        ([{"a": 1}, None], pa.struct({"a": pa.int8()}), {"a": 4}, {"a": [1, 4]}),
    ],
)
def test_null_raises_unless_filled(values, data_type, fill, filled):
    ref = mldpfs.write({"id": [0, 1], "v": pa.array(values, data_type)}, "nulls")
    with pytest.raises(BadData, match="'v'.*fill_null"):
        list(Stream(ref, 2))
    assert to_python(next(iter(Stream(ref, 2, fill_null={"v": fill})))["v"]) == filled
    assert len(list(Stream(ref, 2, where="id = 0"))) == 1


def test_nested_arrays_stay_aligned_around_nulls():
    data_type, make = COLUMNS["grid"]
    grids = pa.array([make(n) if n % 10 else None for n in range(ROWS)], data_type)
    columns = {"id": np.arange(ROWS), "grid": grids, "wide": ["x" * 200] * ROWS}
    for batch in Stream(mldpfs.write(columns, "t", block_size=8000), 17, True, where="grid IS NOT NULL"):
        assert batch["grid"].tolist() == list(map(make, batch["id"]))


def test_null_struct_masks_its_child_lists():
    fields = [pa.array([[1, 2], [0, 0]], pa.list_(pa.int8(), 2)), pa.array([[1], [5]])]
    ref = mldpfs.write({"v": pa.StructArray.from_arrays(fields, ["a", "b"], mask=pa.array([False, True]))}, "t")
    [batch] = Stream(ref, 2, fill_null={"v": {"a": [7, 8], "b": [9]}})
    assert to_python(batch["v"]) == {"a": [[1, 2], [7, 8]], "b": [[1], [9]]}


def test_dictionaries_that_together_outgrow_their_index_type():
    small = pa.dictionary(pa.int8(), pa.string())
    words = [f"w{n}" for n in range(300)]
    for start in 0, 100, 200:
        kinds = pa.array(words[start : start + 100], small)
        tags = pa.ListArray.from_arrays(np.arange(101), kinds)
        mldpfs.write({"kind": kinds, "tags": tags}, "coded", append=bool(start))
    [batch] = Stream("coded", 300)
    assert batch == {"kind": words, "tags": [[word] for word in words]}
    mldpfs.write({"kind": words}, "plain")
    [batch] = Stream(mldpfs.Mix({"coded": 1, "plain": 1}), 600)
    assert sorted(batch["kind"]) == sorted(2 * words)


def test_classes_are_numbered_alike_in_every_split_and_after_appends():
    mldpfs.write({"label": ["dog", "cat", "dog"], "split": ["train", "train", "test"]}, "pets")
    mldpfs.write({"label": ["ant", None], "split": ["test", "test"]}, "pets", append=True)
    [batch] = Stream("pets", 9, split="test", encode=["label"], fill_null={"label": -1})
    assert batch["label"].tolist() == [1, 2, -1] and batch["label"].dtype == np.int64


@pytest.mark.parametrize(("views", "cell_type"), [(False, bytes), (True, memoryview)])
@pytest.mark.parametrize("size", [5000, 450_000])
def test_large_cells_are_copies_or_views(views, cell_type, size):
    ref, yielded_ids = write_blob_rows(24, size=size), []
    for batch in Stream(ref, 5, True, views=views, where="id != 3"):
        assert {type(cell) for cell in batch["data"]} == {cell_type}
        assert list(map(bytes, batch["data"])) == [make_blob(row, size) for row in batch["id"]]
        yielded_ids += batch["id"].tolist()
    assert len(set(yielded_ids)) == 23
    [batch] = Stream(write_blob_rows(24, size=size, block_size="8MB"), 5, views=views, where="id % 10 = 3")
    assert list(map(bytes, batch["data"])) == [make_blob(row, size) for row in (3, 13, 23)]
