"""DataFrames and Hugging Face datasets through `mldpfs.write`."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from PIL import Image

import mldpfs

datasets = pytest.importorskip("datasets")


def write_and_read(data, **options):
    return mldpfs.open(mldpfs.write(data, "t", **options)).to_arrow()


def test_pandas_keeps_an_index_that_holds_data():
    frame = pd.DataFrame({"x": pd.array([1, None], "Int64"), "c": pd.Categorical(["a", "b"])})
    assert write_and_read(frame[::-1]).to_pydict() == {"x": [None, 1], "c": ["b", "a"]}
    assert write_and_read(frame.set_axis(["p", "q"]))["index"].to_pylist() == ["p", "q"]
    assert write_and_read(frame.rename_axis("id"), key="id")["id"].to_pylist() == [0, 1]


def test_polars_frame_is_written():
    frame = pl.DataFrame({"s": ["a", None], "l": [[1], []], "c": pl.Series(["x", "y"], dtype=pl.Categorical)})
    assert write_and_read(frame).to_pylist() == frame.to_dicts()


def test_shuffled_filtered_dataset_keeps_its_row_order():
    data = datasets.Dataset.from_dict({"n": range(50), "label": ["b", "a"] * 25}).class_encode_column("label")
    data = data.shuffle(seed=0).filter(lambda row: row["n"] % 3)
    table = write_and_read(data.with_format("numpy"))
    assert table.to_pydict() == data.to_dict()
    assert datasets.Features.from_arrow_schema(table.schema)["label"].names == ["a", "b"]


def test_iterable_datasets_and_splits():
    data = datasets.Dataset.from_dict({"n": [1, 2]})
    assert write_and_read(data.to_iterable_dataset()).to_pydict() == {"n": [1, 2]}
    assert write_and_read(data.to_iterable_dataset().map(lambda row: {"m": -row["n"]}))["m"].to_pylist() == [-1, -2]
    write_and_read(datasets.DatasetDict(train=data, test=data.select([1])))
    assert mldpfs.open("t").to_arrow(split="test").to_pydict() == {"n": [2], "split": ["test"]}


def test_image_files_are_embedded_and_arrays_keep_their_shape(tmp_path):
    Image.new("RGB", (2, 2)).save(path := tmp_path / "a.png")
    features = datasets.Features({"image": datasets.Image(), "grid": datasets.Array2D((2, 3), "float32")})
    data = datasets.Dataset.from_dict({"image": [str(path), None], "grid": np.ones((2, 2, 3))}, features)
    table = write_and_read(data)
    assert table.select(["image", "image_path"]).to_pydict() == {
        "image": [path.read_bytes(), None],
        "image_path": ["a.png", None],
    }
    assert table["grid"].type == pa.list_(pa.list_(pa.float32(), 3), 2)


def test_saved_dataset_survives_import_and_export(tmp_path):
    data = datasets.Dataset.from_dict({"n": [1, 2, 3], "text": ["a", "b,", "c"]})
    data.save_to_disk(tmp_path / "saved", num_shards=2)
    mldpfs.import_data(tmp_path / "saved", "t", format="arrow")
    readers = {"parquet": "from_parquet", "jsonl": "from_json", "csv": "from_csv"}
    for format, reader in readers.items():
        path = mldpfs.export("t", tmp_path / f"out.{format}")
        assert getattr(datasets.Dataset, reader)(path, cache_dir=tmp_path / "cache").to_dict() == data.to_dict()
