"""Writes hold a bounded part of their input, and reads split large results into chunks."""

import weakref

import numpy as np
import pyarrow as pa
import pytest

import mldpfs
from mldpfs.table.storage import chunked_take


@pytest.mark.parametrize("key", [None, "id"])
def test_narrow_columns_do_not_keep_input_batches_alive(key):
    references, live_counts = [], []

    def generate_batches():
        for index in range(150):
            data = np.full(16 * 8192, index, np.uint8)
            references.append(weakref.ref(data))
            live_counts.append(sum(reference() is not None for reference in references))
            yield pa.record_batch(
                {
                    "id": np.arange(16) + 16 * index,
                    "label": pa.array(["cat", "dog"] * 8).dictionary_encode(),
                    "x": pa.FixedSizeListArray.from_arrays(pa.array(data), 8192),
                }
            )

    dataset = mldpfs.open(mldpfs.write(generate_batches(), "t", key=key, block_size=128 << 10))
    assert max(live_counts) < 50
    assert dataset.to_arrow(["id", "label"]).to_pydict() == {"id": list(range(2400)), "label": ["cat", "dog"] * 1200}


def test_take_splits_a_large_result_into_chunks(monkeypatch):
    monkeypatch.setattr(chunked_take, "MAX_CHUNK_BYTES", 2000)
    table = pa.table(
        {"text": [f"{index:50}" for index in range(200)], "words": [["a" * index] for index in range(200)]}
    )
    dataset = mldpfs.open(mldpfs.write(table, "t", block_size=3000))
    for indices in (np.random.default_rng(0).integers(0, 200, 500), [7] * 500):
        result = dataset.take(indices)
        assert result.equals(table.take(indices))
        assert max(batch.nbytes for batch in result.to_batches()) < 2500
