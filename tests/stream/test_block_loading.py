"""Loading blocks again from their layouts, large cells, and the prefetch budget."""

import tracemalloc

import numpy as np
import pyarrow as pa
import pytest

import mldpfs
from mldpfs.stream.loading import block_layouts
from mldpfs.stream.loading.prefetcher import PrefetchBudget, Prefetcher
from mldpfs.stream.order.shuffle import EpochOrder, ShuffleParameters

ROW_COUNT = 600


def make_rows():
    rng = np.random.default_rng(0)
    sizes = [None if index % 50 == 7 else 0 if index % 50 == 8 else 70_000 + index for index in range(ROW_COUNT)]
    return pa.table(
        {
            "id": np.arange(ROW_COUNT),
            "vector": pa.FixedSizeListArray.from_arrays(rng.random(ROW_COUNT * 256), 256),
            "text": [f"row {index}" for index in range(ROW_COUNT)],
            "cell": [None if size is None else rng.bytes(size) for size in sizes],
        }
    )


@pytest.mark.parametrize("where", [None, "id % 3 > 0", "id % 10 = 0"])
def test_later_epochs_give_the_published_values(store, where, monkeypatch):
    rows = make_rows()
    ref = mldpfs.write(rows, "data", block_size=512 << 10)
    stream = mldpfs.Stream(ref, 16, shuffle=True, window=2, where=where)
    expected, parsed_blocks, load_block = rows.to_pylist(), [], block_layouts.load_block
    monkeypatch.setattr(block_layouts, "load_block", lambda *call: parsed_blocks.append(call) or load_block(*call))
    for _ in range(2):
        parsed_blocks.clear()
        ids = []
        for batch in stream:
            ids += batch["id"].tolist()
            for index, vector, text, cell in zip(batch["id"], batch["vector"], batch["text"], batch["cell"]):
                assert {"id": index, "vector": vector.tolist(), "text": text, "cell": cell} == expected[index]
        assert len(ids) == len(set(ids)) == {None: 600, "id % 3 > 0": 400, "id % 10 = 0": 60}[where]
    if where != "id % 10 = 0":  # the rows of a sparse selection are copied, and have no layout
        assert not parsed_blocks


def test_reloaded_block_is_gathered_with_one_that_has_nulls():
    values = pa.array([None if index == 5 else index for index in range(40_000)])
    ref = mldpfs.write({"id": np.arange(40_000), "value": values}, "data", block_size=16 << 10)
    stream = mldpfs.Stream(ref, 500, shuffle=True, window=4, where="id != 5")
    for _ in range(3):
        assert all(np.array_equal(batch["id"], batch["value"]) for batch in stream)


@pytest.mark.parametrize("block_size", [1 << 20, (1 << 20) + 1], ids=["whole pages", "partial pages"])
@pytest.mark.parametrize("views", [False, True])
def test_cell_of_several_extents_is_copied_at_most_once(block_size, views):
    cell = np.random.default_rng(0).bytes((16 << 20) + 123)
    stream = mldpfs.Stream(mldpfs.write({"cell": [cell]}, "data", block_size=block_size), 1, views=views)
    tracemalloc.start()
    try:
        [batch] = stream
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert type(batch["cell"][0]) is (memoryview if views else bytes)
    assert bytes(batch["cell"][0]) == cell
    assert peak_bytes // len(cell) == (0 if views and block_size == 1 << 20 else 1)


@pytest.mark.parametrize(
    ("budget", "max_block_count"),
    [(PrefetchBudget(), 8 + 32), (PrefetchBudget(size_bytes=300), 8 + 3), (PrefetchBudget(block_count=5), 5)],
)
def test_prefetcher_holds_its_window_and_no_more_than_its_budget(budget, max_block_count):
    order = EpochOrder(np.arange(96), np.full(96, 10), ShuffleParameters(0, 1, 8), epoch=1)
    prefetcher = Prefetcher(lambda block: -block, np.full(96, 100), budget, [])
    held_counts = []
    for position in range(960):
        windows, pieces, _ = order.locate(np.array([position]))
        blocks = order.piece_blocks[pieces].tolist()
        assert prefetcher.get_blocks(blocks, order, windows) == [-blocks[0]]
        held_counts.append(len(prefetcher._futures))
    assert max(held_counts) == max_block_count
