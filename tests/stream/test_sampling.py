"""`balance_by` and `weight_by`."""

import pickle
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest

import mldpfs
from mldpfs.errors import BadData, InvalidArgument

ROW_COUNT = 2400
IDS = np.arange(ROW_COUNT)
LABELS = np.array(["common", "middle", "rare"])[np.searchsorted([2160, 2376], IDS, "right")]
WEIGHTS = np.where(IDS < 1200, 0, IDS % 4)


@pytest.fixture
def ref():
    return mldpfs.write({"id": IDS, "label": LABELS, "weight": WEIGHTS}, "t", key="id", block_size=1000)


def read_batches(ref, batch_size=48, epoch=0, **options):
    stream = mldpfs.Stream(ref, batch_size, True, columns=["id"], **options)
    stream.set_epoch(epoch)
    return [batch["id"] for batch in stream]


def test_classes_have_equal_fractions_throughout_the_epoch(ref):
    ids = np.concatenate(read_batches(ref, balance_by="label"))
    assert np.abs(np.unique(LABELS[ids], return_counts=True)[1] - 800).max() < 40
    for quarter in np.split(ids, 4):
        assert np.abs(np.unique(LABELS[quarter], return_counts=True)[1] - 200).max() < 50


def test_classes_are_counted_among_the_selected_rows(ref):
    ids = np.concatenate(read_batches(ref, balance_by="label", where="id % 2 = 0 AND label != 'rare'"))
    assert len(ids) == 1188
    assert not (ids % 2).any()
    assert abs((LABELS[ids] == "middle").mean() - 0.5) < 0.02


def test_rows_are_drawn_in_proportion_to_their_weights(ref):
    counts = np.array(
        [
            np.bincount(np.concatenate(read_batches(ref, 600, epoch, weight_by="weight")), None, ROW_COUNT)
            for epoch in range(20)
        ]
    )
    expected = WEIGHTS / WEIGHTS.mean()
    assert not counts[:, WEIGHTS == 0].any()
    assert np.abs(counts - expected).max() < 3
    assert np.abs(counts.mean(0) - expected).max() < 0.8
    assert (counts[0] != counts[1]).any()


def test_equal_weights_give_each_row_once():
    ref = mldpfs.write({"id": IDS, "weight": np.ones(ROW_COUNT, bool)}, "t", block_size=1000)
    assert sorted(np.concatenate(read_batches(ref, weight_by="weight"))) == list(IDS)


@pytest.mark.parametrize("options", [{"balance_by": "label"}, {"weight_by": "weight", "lanes": 4, "window": 3}])
@pytest.mark.parametrize("is_mixture", [False, True])
def test_global_batches_and_resume_do_not_depend_on_ranks(ref, options, is_mixture):
    if is_mixture:
        ref = mldpfs.Mix({mldpfs.Source(ref, where="id % 3 = 0", name="third"): 1, ref: 2}, rows=2400)
    expected = [sorted(batch) for batch in read_batches(ref, **options)]
    by_rank = [read_batches(ref, 16, rank=rank, world_size=3, **options) for rank in range(3)]
    assert [sorted(np.concatenate(batches)) for batches in zip(*by_rank)] == expected

    stream = mldpfs.Stream(ref, 24, True, rank=1, world_size=2, **options)
    list(islice(stream, 7))
    assert "sampling" in stream.state_dict()["features"]
    resumed = mldpfs.Stream(ref, 48, True, **options)
    resumed.load_state_dict(stream.state_dict())
    assert [sorted(batch["id"]) for batch in pickle.loads(pickle.dumps(resumed))] == expected[7:]
    with pytest.raises(InvalidArgument, match="_by="):
        mldpfs.Stream(ref, 48, True).load_state_dict(stream.state_dict())


def test_blocks_without_weight_are_not_fetched(s3_store):
    data = [np.random.default_rng(index).bytes(5000) for index in range(400)]
    ref = mldpfs.write({"weight": np.arange(400) < 80, "data": data}, f"{s3_store}/t", block_size=50_000)
    stream = mldpfs.Stream(ref, 40, True, weight_by="weight")
    assert {cell for batch in stream for cell in batch["data"]} <= set(data[:80])
    assert 80 * 5000 * 0.9 < stream.stats()["bytes"]["store"] < 110 * 5000


@pytest.mark.parametrize(
    ("values", "option", "error", "message"),
    [
        ([1.0, None], "weight_by", BadData, "row 1 has the value null"),
        (["a", None], "balance_by", BadData, "row 1 has the value null"),
        ([1, -2], "weight_by", BadData, "row 1 has the value -2"),
        ([np.nan, 1], "weight_by", BadData, "row 0 has the value nan"),
        ([np.inf, 1], "weight_by", BadData, "row 0 has the value inf"),
        ([0, 0], "weight_by", BadData, "sum to 0"),
        ([1e308, 1e308], "weight_by", BadData, "sum to inf"),
        (["a", "b"], "weight_by", InvalidArgument, "column of numbers"),
        ([[1], [2]], "balance_by", InvalidArgument, "column of classes"),
    ],
)
def test_invalid_weights_are_rejected_at_construction(values, option, error, message):
    ref = mldpfs.write({"w": pa.array(values)}, "t")
    with pytest.raises(error, match=message):
        mldpfs.Stream(ref, 1, True, **{option: "w"})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight_by": "w", "shuffle": False}, "shuffle=True"),
        ({"weight_by": "w", "balance_by": "w"}, "not both"),
        ({"weight_by": "w", "pack": mldpfs.Pack("tokens", 4)}, "pack="),
        ({"weight_by": "missing"}, "no column 'missing'"),
    ],
)
def test_conflicting_options_are_rejected(options, message):
    ref = mldpfs.write({"w": [1, 2], "tokens": [[1], [2]]}, "t")
    with pytest.raises(InvalidArgument, match=message):
        mldpfs.Stream(ref, **{"shuffle": True} | options)
