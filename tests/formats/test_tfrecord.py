"""TFRecord files, compared with TensorFlow's messages, reader and writer."""

import hashlib
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mldpfs.errors import BadData
from mldpfs.formats.tfrecord import framing
from mldpfs.formats.tfrecord.tfx_hash import compute_buckets
from mldpfs.formats.tfrecord.writer import serialize_examples
from tests.formats.helpers import read_table, save_file, write_table

tf = pytest.importorskip("tensorflow")


def make_feature(list_type, values):
    return tf.train.Feature() if values is None else tf.train.Feature(**{list_type: {"value": values}})


def serialize_example(**features):
    return tf.train.Example(features={"feature": features}).SerializeToString(deterministic=True)


def write_with_tensorflow(path, messages, compression=""):
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for message in messages:
            writer.write(message)
    return path


def make_numbered_examples(count):
    return [serialize_example(n=make_feature("int64_list", [n])) for n in range(count)]


VALUES = {
    "int64_list": st.integers(-(2**63), 2**63 - 1),
    "float_list": st.floats(width=32, allow_nan=False),
    "bytes_list": st.binary(max_size=200),
}


@st.composite
def generate_examples(draw):
    count, rows = draw(st.integers(1, 4)), [{} for _ in range(4)]
    for name in draw(st.lists(st.text("abé", max_size=3), min_size=1, max_size=4, unique=True)):
        list_type, omits_nulls = draw(st.sampled_from(list(VALUES))), draw(st.booleans())
        cells = st.none() | st.lists(VALUES[list_type], max_size=draw(st.sampled_from([1, 3])))
        for row in rows:
            if (values := draw(cells)) is not None or not omits_nulls:
                row[name] = make_feature(list_type, values)
    # A few messages take the sequential parser, and many the vectorized one.
    return [serialize_example(**row, id=make_feature("int64_list", [1])) for row in rows[:count]] * draw(
        st.sampled_from([1, 30])
    )


@settings(max_examples=120)
@given(generate_examples())
def test_round_trip_preserves_record_bytes(tmp_path_factory, messages):
    table = read_table(write_with_tensorflow(tmp_path_factory.mktemp("records") / "a.tfrecord", messages))
    assert serialize_examples(table).to_pylist() == messages


def test_feature_types_are_inferred(tmp_path):
    messages = [
        serialize_example(
            n=make_feature("int64_list", [-n]),
            gap=make_feature("float_list", [0.5] * n),
            word=make_feature("bytes_list", ["é".encode()]),
            raw=make_feature("bytes_list", [b"\xff" if n else b"a"]),
            pixels=make_feature("bytes_list", [b"\x00\x01"]),
            vector=make_feature("float_list", [1, n]),
            tokens=make_feature("int64_list", [300] * (n + 1)),
        )
        for n in range(2)
    ]
    path = write_with_tensorflow(tmp_path / "a.tfrecord", messages)
    table = read_table(path)
    assert table.to_pydict() == {
        "gap": [None, 0.5],
        "n": [0, -1],
        "pixels": [b"\0\1"] * 2,
        "raw": [b"a", b"\xff"],
        "tokens": [[300], [300, 300]],
        "vector": [[1, 0], [1, 1]],
        "word": ["é", "é"],
    }
    assert table["vector"].type == pa.list_(pa.float32(), 2)
    assert read_table(path, types={"n": "list<int8>", "word": "binary"}).select(["n", "word"]).to_pylist()[1] == {
        "n": [-1],
        "word": "é".encode(),
    }
    with pytest.raises(BadData, match="row 2: the column 'tokens'"):
        read_table(path, existing=pa.schema({"tokens": pa.int64()}))


@pytest.mark.parametrize("copy_count", [1, 40])
def test_unpacked_numbers_are_parsed(tmp_path, copy_count):
    message = b"\n\x1d\n\x0c\n\x01i\x12\x07\x1a\x05\x08\x01\x08\xac\x02\n\x0d\n\x01f\x12\x08\x12\x06\n\x04\x00\x00\x80?"
    message += b"\n\x0e\n\x0c\n\x01f\x12\x07\x12\x05\r\x00\x00\x00@"  # joined messages merge, and the last key wins
    parsed = tf.train.Example.FromString(message).features.feature
    expected = {"f": parsed["f"].float_list.value[0], "i": list(parsed["i"].int64_list.value)}
    assert (
        read_table(write_with_tensorflow(tmp_path / "a.tfrecord", [message] * copy_count)).to_pylist()
        == [expected] * copy_count
    )


def test_sequence_examples(tmp_path):
    def serialize_sequence(*steps):
        lists = {"x": {"feature": [make_feature("float_list", values) for values in steps]}}
        context = {"feature": {"x": make_feature("int64_list", [len(steps)])}}
        return tf.train.SequenceExample(context=context, feature_lists={"feature_list": lists}).SerializeToString()

    messages = [serialize_sequence([1, 2], None, []), serialize_sequence()]
    table = read_table(write_with_tensorflow(tmp_path / "a.tfrecord", messages))
    assert table.to_pydict() == {"x": [3, 0], "x_steps": [[[1, 2], None, []], []]}
    assert serialize_examples(table).to_pylist() == messages


@pytest.mark.parametrize(
    ("name", "compression"), [("a.gz", "GZIP"), ("a.tfrecord", "GZIP"), ("a.tfrecord", "ZLIB"), ("a", "")]
)
def test_compression_is_detected_from_content(tmp_path, monkeypatch, name, compression):
    monkeypatch.setattr(framing, "CHUNK_BYTES", 100)
    assert read_table(write_with_tensorflow(tmp_path / name, make_numbered_examples(50), compression))[
        "n"
    ].to_pylist() == list(range(50))


def test_every_truncation_and_bit_flip_is_detected(tmp_path):
    valid_content = write_with_tensorflow(tmp_path / "a.tfrecord", make_numbered_examples(2)).read_bytes()
    for offset in range(len(valid_content) // 2 + 1, len(valid_content)):
        for content in (
            valid_content[:offset],
            valid_content[:offset] + bytes([valid_content[offset] ^ 4]) + valid_content[offset + 1 :],
        ):
            with pytest.raises(BadData, match=f"b.tfrecord, record 2 at byte {len(valid_content) // 2}"):
                read_table(save_file(tmp_path, "b.tfrecord", content))


@pytest.mark.parametrize("copy_count", [1, 40])
def test_corrupt_messages_are_rejected_or_match_protobuf(tmp_path, copy_count):
    valid_message = serialize_example(
        a=make_feature("int64_list", [300, 1]),
        b=make_feature("float_list", [1]),
        c=make_feature("bytes_list", [b"x", b"y"]),
    )
    rng, rejected_count = np.random.default_rng(0), 0
    for _ in range(60):
        corrupt_message = bytearray(valid_message)
        corrupt_message[rng.integers(len(corrupt_message))] = rng.integers(256)
        try:
            table = read_table(write_with_tensorflow(tmp_path / "a.tfrecord", [bytes(corrupt_message)] * copy_count))
        except BadData:
            rejected_count += 1
        else:
            expected = tf.train.Example.FromString(bytes(corrupt_message))
            assert tf.train.Example.FromString(serialize_examples(table)[0].as_py()) == expected
    assert 20 < rejected_count < 60


def test_invalid_records_and_values_are_rejected(tmp_path):
    with pytest.raises(BadData, match="record 31: not an Example"):
        read_table(write_with_tensorflow(tmp_path / "a.tfrecord", [*make_numbered_examples(30), b"plain text"]))
    write_with_tensorflow(tmp_path / "a.tfrecord", make_numbered_examples(1))
    write_with_tensorflow(tmp_path / "b.tfrecord", [serialize_example(n=make_feature("float_list", [1]))])
    with pytest.raises(BadData, match="'n' has float values in .*b.tfrecord and int64 values in .*a.tfrecord"):
        read_table(tmp_path)
    for column, message in [([[1, None]], "holds a null"), (pa.array([2**63], pa.uint64()), r"beyond 2\^63")]:
        with pytest.raises(BadData, match=message):
            write_table(pa.table({"x": column}), "tfrecord", tmp_path / "out")


def test_float_rounding_warns_and_overflow_fails(tmp_path, caplog):
    write_table(pa.table({"x": [0.1, float("inf")]}), "tfrecord", tmp_path / "a.tfrecord")
    assert "'x' are rounded" in caplog.text
    with pytest.raises(BadData, match="beyond float32"):
        write_table(pa.table({"x": [1e300]}), "tfrecord", tmp_path / "b.tfrecord")


def test_tensorflow_reads_an_export(tmp_path):
    grid = pa.array([[[1, 2], [3, 4]]] * 3, pa.list_(pa.list_(pa.uint8(), 2), 2))
    table = pa.table({"x": [0.5, None, 2], "ok": [True, False, True], "s": ["a", "é", ""], "grid": grid})
    write_table(table, "tfrecord", tmp_path / "a.tfrecord.gz")
    feature_spec = {
        "x": tf.io.FixedLenFeature([], tf.float32, -1),
        "ok": tf.io.FixedLenFeature([], tf.int64),
        "s": tf.io.FixedLenFeature([], tf.string),
        "grid": tf.io.FixedLenFeature([2, 2], tf.int64),
    }
    (batch,) = tf.data.TFRecordDataset(str(tmp_path / "a.tfrecord.gz"), "GZIP").batch(9)
    assert {name: values.numpy().tolist() for name, values in tf.io.parse_example(batch, feature_spec).items()} == {
        "x": [0.5, -1, 2],
        "ok": [1, 0, 1],
        "s": [b"a", "é".encode(), b""],
        "grid": grid.to_pylist(),
    }


def test_buckets_follow_examplegen():
    table = pa.table({"age": range(50), "age-group": [None, "x"] * 25, "w": np.linspace(0, 1, 50)})

    def compute_expected_bucket(key):
        return int(hashlib.sha256(key).hexdigest(), 16) % 10

    rows = [
        {
            "age": make_feature("int64_list", [age]),
            "age-group": make_feature("bytes_list", group and [group.encode()]),
            "w": make_feature("float_list", [w]),
        }
        for age, group, w in zip(*table.to_pydict().values())
    ]
    assert compute_buckets(table, 10).tolist() == [compute_expected_bucket(serialize_example(**row)) for row in rows]
    assert compute_buckets(table, 10, "age").tolist() == [
        compute_expected_bucket(row["age"].SerializeToString()) for row in rows
    ]
    with pytest.raises(BadData, match="no value for 'age-group'"):
        compute_buckets(table, 10, "age-group")


def test_neither_tensorflow_nor_protobuf_is_needed(tmp_path):
    path = write_with_tensorflow(tmp_path / "a.tfrecord", make_numbered_examples(3))
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["tensorflow", "google.protobuf"]))
import mldpfs
mldpfs.export(mldpfs.import_data({str(path)!r}, "a"), {str(tmp_path / "b.tfrecord")!r})
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert (tmp_path / "b.tfrecord").read_bytes() == path.read_bytes()
