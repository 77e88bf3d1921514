"""COCO masks, ragged arrays, bfloat16 and JSON in each framework, and unfinished epochs in tf.data."""

import json
from itertools import islice

import keras
import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
import torch

import mldpfs
from mldpfs.arrow.json_type import JSON
from mldpfs.loaders.tensorflow import make_dataset
from mldpfs.loaders.torch import MapDataset, StreamingDataset
from tests.support.rows import write_numbered_rows

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("transform", [None, dict])
def test_coco_masks_stream_in_tensorflow(tmp_path, transform):
    masks = [[[0, 0, 3, 0, 3, 3]], {"size": [3, 3], "counts": [4, 5]}, {"size": [3, 3], "counts": "45"}]
    annotations = [{"id": index, "image_id": 2, "segmentation": mask} for index, mask in enumerate(masks)]
    images = [{"id": index, "file_name": f"{index}.jpg"} for index in (1, 2)]
    (tmp_path / "coco.json").write_text(json.dumps({"images": images, "annotations": annotations, "categories": []}))
    ref = mldpfs.import_data(tmp_path / "coco.json", "coco")
    empty, full = (batch["annotations"]["segmentation"] for batch in make_dataset(ref, 1, transform=transform))
    assert empty["polygons"].to_list() == [[]]
    assert full["polygons"].to_list() == [[masks[0], [], []]]
    assert full["counts"].to_list() == [[[], [4, 5], []]]
    assert full["compressed_counts"].to_list() == [[b"", b"", b"45"]]


def test_empty_fill_reaches_nested_nulls_in_tensorflow():
    ref = mldpfs.write({"objects": [[{"tags": [1], "name": None}, {"tags": None, "name": "b"}], None]}, "objects")
    with pytest.raises(tf.errors.InvalidArgumentError, match="'objects' has a null"):
        list(make_dataset(ref, 1).take(1))
    [batch] = make_dataset(ref, 2, fill_null={"objects": []})
    assert batch["objects"]["tags"].to_list() == [[[1], []], []]
    assert batch["objects"]["name"].to_list() == [[b"", b"b"], []]


def to_lists(value):
    return [to_lists(item) for item in value] if isinstance(value, list) else value.tolist()


@pytest.mark.parametrize("shapes", [[(1, 4), (3, 4)], [(2, 1), (2, 3)], [(1, 2), (3, 4)]])
def test_ragged_arrays_and_bfloat16_stream(shapes):
    arrays = [torch.arange(np.prod(shape), dtype=torch.bfloat16).reshape(shape) for shape in shapes]
    ref, expected = mldpfs.write([{"x": array} for array in arrays], "arrays"), to_lists(arrays)
    for batch in next(iter(mldpfs.Stream(ref))), next(iter(StreamingDataset(ref))), MapDataset(ref)[:]:
        assert to_lists(batch["x"]) == expected
    assert next(iter(make_dataset(ref)))["x"].to_list() == expected


@pytest.mark.parametrize("transform", [None, dict])
def test_json_values_stream_unchanged(transform):
    calls = [{"city": "Zürich"}, {"count": 2, "tags": ["a"]}]
    texts = pa.array([json.dumps(call) for call in calls])
    values = pa.ExtensionArray.from_storage(JSON, texts)
    ref = mldpfs.write(pa.table({"call": values, "calls": pa.ListArray.from_arrays([0, 0, 2], values)}), "calls")
    for dataset in mldpfs.Stream(ref, transform=transform), StreamingDataset(ref, transform=transform):
        assert list(dataset) == [{"call": calls, "calls": [[], calls]}]
    [batch] = make_dataset(ref, transform=transform)
    assert list(map(json.loads, batch["call"].numpy())) == list(map(json.loads, batch["calls"].to_list()[1])) == calls


def test_keras_may_stop_an_epoch_early_but_a_loop_may_not():
    dataset = make_dataset(write_numbered_rows(2000), 5, label="id", rank=0, world_size=2)
    inputs = {"x": keras.Input((2,), name="x")}
    model = keras.Model(inputs, keras.layers.Dense(1)(inputs["x"]))
    model.compile(loss="mse")
    for _ in range(2):
        model.evaluate(dataset, steps=3, verbose=0)
    list(islice(dataset, 2))
    with pytest.raises(tf.errors.InvalidArgumentError, match="set_epoch"):
        list(dataset)
    dataset.stream.set_epoch(0)
    assert len(list(dataset)) == 200
