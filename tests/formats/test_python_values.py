"""`write` takes the arrays and tensors of NumPy, pandas and PyTorch without changing a value."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import mldpfs
from mldpfs.errors import BadData


@pytest.fixture
def write_column(tmp_path):
    def write(data, **options):
        return mldpfs.open(mldpfs.write(data, f"{tmp_path}/store/values", **options)).to_arrow()["x"]

    return write


@pytest.mark.parametrize(
    "array",
    [
        np.array([b"a\0b", b"\0c"]),
        np.array(["a\0b", "\0é"]),
        np.array([[b"a\0b", b"c"], [b"\0d", b""]]),
        np.array([b"a\0", b"\0\0"], "V2"),
        np.array([[1, 2], [3, 4]], ">i4"),
        np.zeros((2, 0, 3)),
        np.ma.array([[1, 2], [3, 4]], mask=[[0, 1], [0, 0]]),
    ],
    ids=str,
)
def test_numpy_values_equal_tolist(write_column, array):
    assert write_column({"x": array}).to_pylist() == array.tolist()
    assert write_column([{"x": array}] * 2).to_pylist() == [array.tolist()] * 2
    assert write_column([{"x": {"y": [array]}}]).to_pylist() == [{"y": [array.tolist()]}]


@pytest.mark.parametrize("repeat_count", [1, 16])
def test_ragged_arrays_keep_their_fixed_axes(write_column, repeat_count):
    boxes = [np.full((size, 4), size, "float32") for size in (1, 3, 0) for _ in range(repeat_count)] + [None]
    expected = [None if value is None else value.tolist() for value in boxes]
    for data in ([{"x": value} for value in boxes], {"x": boxes}, pd.DataFrame({"x": pd.Series(boxes, dtype=object)})):
        column = write_column(data)
        assert (column.type, column.to_pylist()) == (pa.list_(pa.list_(pa.float32(), 4)), expected)
    spectrograms = [np.ones((2, size), "float32") for size in (1, 3) for _ in range(repeat_count)]
    column = write_column({"x": value} for value in spectrograms)
    assert column.type == pa.list_(pa.list_(pa.float32()), 2)
    assert column.to_pylist() == [value.tolist() for value in spectrograms]


def test_torch_tensors(write_column):
    torch = pytest.importorskip("torch")
    for tensor in (
        torch.tensor([[1.5, 2], [3, 4]], requires_grad=True),
        torch.tensor([[1.5, 2**100], [3, 4]], dtype=torch.bfloat16),
        torch.tensor([1, 2**60]),
        torch.tensor([True, False]),
    ):
        assert write_column({"x": tensor}).to_pylist() == tensor.tolist()
        assert write_column([{"x": row} for row in tensor]).to_pylist() == tensor.tolist()
        assert write_column([{"x": {"y": [tensor]}}]).to_pylist() == [{"y": [tensor.tolist()]}]


def test_bfloat16_becomes_float32(write_column):
    ml_dtypes = pytest.importorskip("ml_dtypes")
    array = np.array([1.5, 2.0**100], ml_dtypes.bfloat16)
    for data in ({"x": array}, [{"x": value} for value in array]):
        assert write_column(data).equals(pa.chunked_array([[1.5, 2.0**100]], pa.float32()))


@pytest.mark.parametrize(
    "wrap", [lambda value: value, lambda value: [value], lambda value: np.array([value]), lambda value: {"y": value}]
)
def test_float32_rounds_but_does_not_overflow(write_column, wrap):
    schema = pa.schema({"x": pa.array([wrap(np.float32(1))]).type})
    expected = pa.array([wrap(np.float32(0.1))]).to_pylist()
    assert write_column([{"x": wrap(0.1)}], schema=schema).to_pylist() == expected
    with pytest.raises(BadData, match="out of the range of float"):
        write_column([{"x": wrap(1e300)}], schema=schema)


@pytest.mark.parametrize("values", [[1.5, True], [{1: "a"}, {2: "b"}], [1, "a"]])
def test_values_that_would_change_are_rejected(write_column, values):
    with pytest.raises(BadData, match="'x'"):
        write_column({"x": values})
