"""The default shuffle of tables that are sorted by class or time, and of those that are not."""

from itertools import islice

import numpy as np
import pyarrow as pa
import pytest

import mldpfs
from mldpfs.api.describe import show
from mldpfs.stream.order.schedule import Schedule
from mldpfs.stream.order.shuffle import EpochOrder, choose_clustered_shuffle, permute_blocks

ROW_COUNT = 2400
INDICES = np.arange(ROW_COUNT)
RANDOM = np.random.default_rng(0)
LABELS = INDICES * 100 // ROW_COUNT


def publish(columns, is_wide=True, **options):
    """Publish about 60 blocks. Beside a wide column, the others take one or two segments."""
    if not is_wide:
        return mldpfs.write(columns, "t", block_size=pa.table(columns).nbytes // 60, **options)
    padding = pa.FixedSizeListArray.from_arrays(RANDOM.random(ROW_COUNT * 64), 64)
    return mldpfs.write({**columns, "x": padding}, "t", block_size=40 * 512, **options)


@pytest.mark.parametrize("is_wide", [False, True])
@pytest.mark.parametrize(
    ("name", "values", "is_clustered"),
    [
        ("label", LABELS, True),
        ("label", LABELS[::-1] * 1000, True),
        ("label", INDICES >= ROW_COUNT * 0.8, True),
        ("label", pa.array([f"class {label:02}" for label in LABELS]).dictionary_encode(), True),
        ("when", pa.array(INDICES * 10**9 + 1, pa.timestamp("ns")), True),
        ("created_at", INDICES * 60, True),
        ("price", np.sort(RANDOM.random(ROW_COUNT)), True),
        ("id", INDICES, False),
        ("id", INDICES * 7, False),
        ("name", [f"{index:05}.jpg" for index in INDICES], False),
        ("label", RANDOM.permutation(LABELS), False),
        ("flag", RANDOM.random(ROW_COUNT) < 0.01, False),
        ("constant", INDICES * 0, False),
    ],
)
def test_clustering_is_detected(name, values, is_clustered, is_wide):
    ref = publish({name: values, "noise": RANDOM.random(ROW_COUNT)}, is_wide)
    assert show(ref)["blocks"] > 32
    assert (repr(name) in (show(ref)["advice"] or "")) == is_clustered


def read_ids(ref, **options):
    return np.concatenate([batch["id"] for batch in mldpfs.Stream(ref, 64, True, columns=["id"], **options)])


def test_sorted_table_mixes_and_hash_order_removes_advice():
    ref = publish({"id": INDICES, "label": LABELS}, key="id")
    ids = read_ids(ref)
    assert sorted(ids) == list(INDICES)
    assert len(set(LABELS[ids[:64]])) >= 38
    assert len(set(LABELS[read_ids(ref, lanes=1, window=32)[:64]])) < 15
    assert "compact --hash-order" in mldpfs.Stream(ref, shuffle=True).stats()["advice"]

    compacted = mldpfs.compact("t", hash_order=True)
    assert mldpfs.Stream(compacted, shuffle=True).stats()["advice"] is None
    assert np.array_equal(read_ids(compacted), read_ids(compacted, lanes=1, window=32))


@pytest.mark.parametrize("options", [{}, {"lanes": 1, "window": 32}])
def test_state_resumes_its_own_order(options):
    ref = publish({"id": INDICES, "label": LABELS})
    stream = mldpfs.Stream(ref, 64, True, **options)
    list(islice(stream, 3))
    assert stream.state_dict()["format"] == (1 if options else 2)
    resumed = mldpfs.Stream(ref, 64, True)
    resumed.load_state_dict(stream.state_dict())
    assert np.array_equal(np.concatenate([batch["id"] for batch in resumed]), read_ids(ref, **options)[192:])


def test_split_of_table_stored_by_split_is_not_clustered():
    ref = publish({"id": INDICES, "split": np.where(INDICES < 0.8 * ROW_COUNT, "train", "test")})
    assert mldpfs.Stream(ref, shuffle=True).stats()["advice"]
    assert mldpfs.Stream(ref, shuffle=True, split="train").stats()["advice"] is None


@pytest.mark.parametrize("world_size", [1, 8, 64])
@pytest.mark.parametrize("block_count", [400, 1100, 17_000])
def test_batch_has_many_blocks_when_each_block_is_one_class(block_count, world_size):
    row_counts = RANDOM.integers(38, 113, block_count)
    shuffle = choose_clustered_shuffle(0, block_count, 64 * world_size)
    blocks = permute_blocks(row_counts, shuffle, 0)
    order = EpochOrder(blocks, row_counts[blocks], shuffle, 0)
    schedule = Schedule(int(row_counts.sum()), 64, world_size, 64 * world_size, drop_last=True)
    positions, _ = schedule.get_rank_positions(np.arange(schedule.micro_batch_count), world_size - 1, shuffle.lanes)
    batches = order.piece_blocks[order.locate(positions)[1]].reshape(-1, 64)
    permuted = RANDOM.permutation(np.repeat(np.arange(block_count), row_counts))[: 64 * 300].reshape(-1, 64)
    assert np.mean([len(set(batch)) for batch in batches]) >= 0.8 * np.mean([len(set(batch)) for batch in permuted])
