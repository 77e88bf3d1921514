"""`make_dataset`: element specs, epochs, resuming and errors."""

import gc
import threading
from itertools import islice

import keras
import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf

import mldpfs
from mldpfs.errors import InvalidArgument
from mldpfs.loaders.tensorflow import make_dataset
from tests.support.rows import flatten_lists, write_blob_rows, write_numbered_rows


def read_tensor_ids(dataset, limit=None):
    return [batch["id"].numpy().tolist() for batch in islice(dataset, limit)]


def read_stream_epochs(ref, count, batch_size=10, **options):
    stream = mldpfs.Stream(ref, batch_size, True, **options)
    return [[batch["id"].tolist() for batch in stream] for _ in range(count)]


def test_element_spec_is_complete_and_values_are_exact():
    table = {
        "x": pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.float32(), 2)),
        "text": ["é", "", "c"],
        "raw": [b"a\0", b"\0", b""],
        "tokens": pa.array([[1], [], [2, 3]], pa.list_(pa.int32())),
        "boxes": [[{"w": 0.5, "tags": ["a", "b"]}], [], []],
        "day": np.array([5, 6, 7], "M8[D]"),
    }
    ref = mldpfs.write(table, "t")
    for options in {}, {"transform": lambda batch: batch}:
        dataset = make_dataset(ref, 3, **options)
        spec = dataset.element_spec
        assert (spec["x"], spec["text"]) == (tf.TensorSpec([None, 2], tf.float32), tf.TensorSpec([None], tf.string))
        assert spec["tokens"] == tf.RaggedTensorSpec([None, None], tf.int32)
        [batch] = dataset
        assert batch["text"].numpy().tolist() == ["é".encode(), b"", b"c"]
        assert (batch["raw"].numpy().tolist(), batch["day"].numpy().tolist()) == (table["raw"], [5, 6, 7])
        assert batch["tokens"].to_list() == [[1], [], [2, 3]]
        assert batch["boxes"]["tags"].to_list() == [[[b"a", b"b"]], [], []]
    rows = list(make_dataset(ref, None))
    assert (rows[2]["tokens"].numpy().tolist(), rows[0]["raw"].numpy(), rows[1]["x"].shape) == ([2, 3], b"a\0", [2])


def test_iterations_match_stream_epochs():
    ref = write_numbered_rows(97)
    dataset = make_dataset(ref, 10, True, input_context=tf.distribute.InputContext(2, 1, 2))
    expected = read_stream_epochs(ref, 3, rank=1, world_size=2)
    assert len(dataset) == len(expected[0])
    assert [read_tensor_ids(dataset, 1), read_tensor_ids(dataset), read_tensor_ids(dataset, 2)] == [
        expected[0][:1],
        expected[0],
        expected[1][:2],
    ]
    dataset.stream.set_epoch(2)  # several ranks need it after an unfinished epoch
    assert read_tensor_ids(dataset) == expected[2]


def test_resume_from_epoch_and_step():
    ref = write_numbered_rows(97)
    steps = flatten_lists(read_stream_epochs(ref, 5))
    dataset = make_dataset(ref, 10, True, epoch=1, step=3, epochs=2)
    assert len(dataset) == 17 and read_tensor_ids(dataset) == steps[13:30]
    assert len(dataset) == 20 and read_tensor_ids(dataset) == steps[30:]
    derived = make_dataset(ref, 10, True, step=3).map(lambda batch: batch)
    assert len(derived) == 7 and read_tensor_ids(derived) == steps[3:10]
    with pytest.raises(tf.errors.InvalidArgumentError, match="one iteration only"):
        read_tensor_ids(derived)
    endless = make_dataset(ref, 10, True, step=13, epochs=None)
    assert endless.cardinality() == tf.data.INFINITE_CARDINALITY and read_tensor_ids(endless, 37) == steps[13:]


def test_keras_gets_a_new_order_in_each_epoch():
    ref, recorded_ids = write_numbered_rows(60), []

    def record(features):
        recorded_ids.append(features[:, 0].astype(int).tolist())
        return features

    dataset = make_dataset(ref, 10, True, label="id").map(lambda features, label: (features["x"], label))
    spy = keras.layers.Lambda(lambda x: tf.reshape(tf.numpy_function(record, [x], tf.float32), [-1, 2]), (2,))
    model = keras.Sequential([keras.Input((2,)), spy, keras.layers.Dense(1)])
    model.compile("adam", "mse", jit_compile=False)
    model.fit(dataset, epochs=3, verbose=0)
    assert recorded_ids == flatten_lists(read_stream_epochs(ref, 3))
    with pytest.raises(InvalidArgument, match="label='nope'"):
        make_dataset(ref, label="nope")


def test_keras_resumes_in_mid_epoch_then_reads_whole_epochs():
    ref, recorded_ids = write_numbered_rows(60), []

    class Spy(keras.Model):
        def train_step(self, batch):
            recorded_ids.append(batch[1].numpy().tolist())
            return {"loss": tf.constant(0.0)}

        def call(self, features):
            return features["x"]

    model = Spy()
    model.compile("sgd", "mse", run_eagerly=True)
    model.fit(make_dataset(ref, 10, True, label="id", epoch=1, step=4), initial_epoch=1, epochs=4, verbose=0)
    assert recorded_ids == flatten_lists(read_stream_epochs(ref, 4))[10:]


def test_abandoned_iterator_stops_threads_and_empty_dataset_ends():
    ref, before = write_numbered_rows(2000), set(threading.enumerate())
    dataset = make_dataset(ref, 2, True)
    assert len(read_tensor_ids(dataset, 3)) == 3
    gc.collect()
    for thread in set(threading.enumerate()) - before:
        if thread.name.startswith("mldpfs-stream"):
            thread.join(20)
            assert not thread.is_alive()
    assert read_tensor_ids(make_dataset(ref, 5000, drop_last=True, epochs=None)) == []


def test_transform_with_varying_shape_raises_with_remedy():
    ref = write_numbered_rows(8)
    with pytest.raises(tf.errors.InvalidArgumentError, match="RaggedTensor"):
        list(make_dataset(ref, 4, transform=lambda batch: np.zeros((4, batch["id"].max()))))
    ragged = make_dataset(ref, 4, transform=lambda batch: [np.ones(n) for n in batch["id"]])
    assert [batch.to_tensor().shape for batch in ragged] == [(4, 3), (4, 7)]


def test_errors_propagate_instead_of_ending_iteration(isolation):
    def stop(batch):
        return batch if batch["id"][0] == 0 else next(iter(()))

    ref = write_blob_rows(60)
    with pytest.raises(tf.errors.UnknownError, match="StopIteration"):
        list(make_dataset(ref, 10, transform=stop))
    max((isolation / "store" / "objects").glob("*/*"), key=lambda path: path.stat().st_size).unlink()
    with pytest.raises(tf.errors.UnknownError, match="missing in the store"):
        list(make_dataset(ref, 10))
    with pytest.raises(tf.errors.InvalidArgumentError, match="'text'.*fill_null"):
        list(make_dataset(mldpfs.write({"text": ["a", None]}, "nulls"), 2))
    with pytest.raises(tf.errors.InvalidArgumentError, match="'tokens'.*fill_null"):
        list(make_dataset(mldpfs.write({"tokens": [[1], None]}, "lists"), None))


def test_class_numbers_are_stable_after_append_and_filter():
    def read_labels(**options):
        [batch] = make_dataset("pets", **options)
        return batch["label"].numpy().tolist()

    mldpfs.write({"label": ["dog", "cat"]}, "pets")
    mldpfs.write({"label": ["ant"]}, "pets", append=True)
    assert read_labels(encode="label") == [1, 0, 2]
    assert read_labels(encode="label", where="label != 'cat'") == [1, 2]
    assert read_labels(encode={"label": ["ant", "dog", "cat"]}) == [1, 2, 0]
