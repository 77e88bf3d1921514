"""Appends can give a dictionary column more distinct values than its index type can number."""

import numpy as np
import pyarrow as pa
import pytest

import mldpfs
from mldpfs.table.storage import chunked_take


@pytest.mark.parametrize("max_chunk_bytes", [chunked_take.MAX_CHUNK_BYTES, 5000])
@pytest.mark.parametrize("is_nested", [False, True])
def test_shuffled_take_across_appends(monkeypatch, is_nested, max_chunk_bytes):
    monkeypatch.setattr(chunked_take, "MAX_CHUNK_BYTES", max_chunk_bytes)
    expected = []
    for start in range(0, 400, 100):
        ids = range(start, start + 100)
        labels = pa.DictionaryArray.from_arrays(pa.array(range(100), pa.int8()), [f"label {index}" for index in ids])
        rows = pa.table({"id": ids, "label": pa.ListArray.from_arrays(range(101), labels) if is_nested else labels})
        dataset = mldpfs.open(mldpfs.write(rows, "labels", append=start > 0))
        expected += rows.to_pylist()

    indices = np.random.default_rng(0).integers(0, 400, 600).tolist()
    result = dataset.take(indices)
    result.validate(full=True)
    assert result.schema == dataset.schema
    assert result.to_pylist() == [expected[index] for index in indices]
