"""The PyTorch datasets under each kind of DataLoader."""

import json
import pickle
import time
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import mldpfs
from mldpfs.errors import InvalidArgument
from mldpfs.loaders.torch import MapDataset, StreamingDataLoader, StreamingDataset
from tests.support.rows import flatten_lists, list_batch_ids, make_blob, write_blob_rows, write_numbered_rows

pytestmark = pytest.mark.filterwarnings(
    "ignore:This DataLoader will create", "ignore:.*pin_memory", "ignore:.*set_vital"
)

WORKER_OPTIONS = {
    "none": {},
    "forked": {"num_workers": 3},
    "persistent": {"num_workers": 2, "persistent_workers": True, "pin_memory": True},
}


@pytest.fixture(scope="module")
def ref(tmp_path_factory):
    return write_numbered_rows(211, f"{tmp_path_factory.mktemp('store')}/rows")


def read_stream_epoch(ref, number, batch_size=10, **options):
    stream = mldpfs.Stream(ref, batch_size, True, **options)
    stream.set_epoch(number)
    return list_batch_ids(stream)


@pytest.mark.parametrize("setup", WORKER_OPTIONS)
@pytest.mark.parametrize("loader_class", [DataLoader, StreamingDataLoader])
def test_any_loader_yields_stream_epochs(ref, loader_class, setup):
    rank_options = {"rank": 1, "world_size": 2}
    dataset = StreamingDataset(ref, 10, True, **rank_options)
    loader = loader_class(dataset, batch_size=None, **WORKER_OPTIONS[setup])
    expected = [read_stream_epoch(ref, number, **rank_options) for number in range(8)]
    [batch] = islice(loader, 1)
    assert type(batch) is dict and (batch["x"].dtype, batch["x"].shape) == (torch.float32, (10, 2))
    assert list_batch_ids(loader) == expected[0] and len(loader) == len(expected[0])
    assert list_batch_ids(islice(loader, 2)) == expected[1][:2]
    dataset.set_epoch(2)  # several ranks need it after an unfinished epoch
    assert list_batch_ids(islice(loader, len(loader))) == expected[2]
    dataset.set_epoch(6)
    assert [list_batch_ids(loader), list_batch_ids(loader)] == expected[6:]


@pytest.mark.parametrize("loader_class", [DataLoader, StreamingDataLoader])
def test_worker_that_starts_after_peek_stays_in_epoch(ref, loader_class):
    dataset = StreamingDataset(ref, 10, True)
    loader = loader_class(
        dataset, None, worker_init_fn=time.sleep, **WORKER_OPTIONS["persistent"]
    )  # worker 1, for a second
    next(iter(loader))
    assert list_batch_ids(loader) == read_stream_epoch(ref, 0)


@pytest.mark.parametrize("loader_class", [DataLoader, StreamingDataLoader])
def test_spawned_workers(loader_class, s3_store):
    ref = write_numbered_rows(60, f"{s3_store}/rows")
    dataset = StreamingDataset(ref, 10, True)
    loader = loader_class(dataset, None, num_workers=1, persistent_workers=True, multiprocessing_context="spawn")
    assert [list_batch_ids(loader), list_batch_ids(loader)] == [read_stream_epoch(ref, 0), read_stream_epoch(ref, 1)]


@pytest.mark.parametrize("setup", WORKER_OPTIONS)
def test_state_counts_yielded_batches_and_resumes_twice(ref, setup):
    yielded_ids, state = [], None
    for batch_size, steps in [(10, 3), (7, 4), (16, None)]:
        loader = StreamingDataLoader(StreamingDataset(ref, batch_size, True), **WORKER_OPTIONS[setup])
        if state:
            loader.load_state_dict(state)
        yielded_ids += flatten_lists(list_batch_ids(islice(loader, steps)))
        state = json.loads(json.dumps(loader.state_dict()))
        assert state["position"] == len(yielded_ids)
    assert sorted(yielded_ids) == list(range(211))
    assert list_batch_ids(loader) == read_stream_epoch(ref, 1, 16)  # the offset is not applied again
    loader.load_state_dict(state)
    assert list_batch_ids(loader) == read_stream_epoch(
        ref, 1, 16
    )  # nor does a checkpoint at the last step lose an epoch


def test_persistent_workers_adopt_version_of_loaded_state():
    write_numbered_rows(40)
    state = StreamingDataset("rows", 10, True).state_dict()
    write_numbered_rows(40, start=40, append=True)
    loader = StreamingDataLoader(StreamingDataset("rows", 10, True), **WORKER_OPTIONS["persistent"])
    assert len(flatten_lists(list_batch_ids(loader))) == 80
    loader.load_state_dict(state)
    assert list_batch_ids(loader) == read_stream_epoch("rows@1.0", 0)


def test_plain_loader_with_workers_resumes_but_cannot_save_state(ref):
    dataset = StreamingDataset(ref, 10, True)
    list(islice(dataset, 4))
    state = dataset.state_dict()
    dataset.load_state_dict(state)
    assert list_batch_ids(DataLoader(dataset, None, num_workers=2)) == read_stream_epoch(ref, 0)[4:]
    with pytest.raises(InvalidArgument, match="StreamingDataLoader"):
        dataset.state_dict()
    assert list_batch_ids(pickle.loads(pickle.dumps(dataset))) == read_stream_epoch(ref, 1)


@pytest.mark.parametrize("setup", WORKER_OPTIONS)
@pytest.mark.parametrize("steps", [5, None])
def test_torchdata_resumes(ref, setup, steps):
    def make_loader():
        return StatefulDataLoader(StreamingDataset(ref, 10, True), batch_size=None, **WORKER_OPTIONS[setup])

    loader, resumed = make_loader(), make_loader()
    list(loader)
    list(islice(loader, steps))
    resumed.load_state_dict(loader.state_dict())
    assert list_batch_ids(resumed) == (read_stream_epoch(ref, 1)[steps:] if steps else read_stream_epoch(ref, 2))
    assert list_batch_ids(resumed) == read_stream_epoch(ref, 2 if steps else 3)


class RepeatTwice(IterableDataset):
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        yield from self.inner
        yield from self.inner


def test_wrapped_dataset_advances_epochs_while_another_loader_runs(ref):
    train = DataLoader(RepeatTwice(StreamingDataset(ref, 53, True)), None, num_workers=2)
    evaluation = DataLoader(StreamingDataset(ref, 53, True, seed=1), None, **WORKER_OPTIONS["persistent"])
    for round_ in range(2):
        assert list_batch_ids(train) == read_stream_epoch(ref, 2 * round_, 53) + read_stream_epoch(
            ref, 2 * round_ + 1, 53
        )
        assert list_batch_ids(evaluation) == read_stream_epoch(ref, round_, 53, seed=1)


def test_one_block_feeds_every_worker():
    def get_worker_id(batch):
        return torch.utils.data.get_worker_info().id

    dataset = StreamingDataset(write_numbered_rows(20, block_size="1MB"), 4, transform=get_worker_id)
    assert list(StreamingDataLoader(dataset, num_workers=3)) == [0, 1, 2, 0, 1]


def test_workers_fetch_each_object_once_after_the_parent_used_s3(s3_store, proxy, tmp_path):
    dataset = StreamingDataset(write_blob_rows(200, f"{s3_store}/blobs"), 8, True, views=True, cache_dir=tmp_path)
    loader = StreamingDataLoader(dataset, num_workers=3)
    proxy.clear_requests()
    rows = [(int(row), cell) for batch in loader for row, cell in zip(batch["id"], batch["data"])]
    assert sorted(rows) == [(row, make_blob(row)) for row in range(200)]
    fetched = [request.path for request in proxy.list_requests("GET", "objects/")]
    assert len(fetched) == len(set(fetched)) > 10
    assert loader.stats()["fetched_over_share"] == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("workers", [0, 1])
def test_transforms_take_tensors_and_other_columns_survive(workers):
    columns = {"n": [1, 2], "text": ["a", "b"], "tokens": [[1], [2, 3]], "day": np.array([5, 6], "M8[D]")}
    dataset = StreamingDataset(
        mldpfs.write(columns, "t"), 2, transform=lambda batch: {**batch, "n": batch["n"].bfloat16()}
    )
    [batch] = StreamingDataLoader(dataset, num_workers=workers)
    assert (batch["n"].dtype, batch["text"], batch["day"].tolist()) == (torch.bfloat16, ["a", "b"], [5, 6])
    assert [tokens.tolist() for tokens in batch["tokens"]] == [[1], [2, 3]]


def test_small_tensors_in_tuples_and_lists_take_no_shared_memory(ref):
    dataset = StreamingDataset(ref, 211, transform=lambda batch: (list(batch["x"].clone()), {"id": batch["id"]}))
    [(rows, labels)] = StreamingDataLoader(dataset, num_workers=1)
    assert (type(rows), type(labels), rows[5].tolist()) == (list, dict, [5, -5])
    assert not any(row.is_shared() for row in rows)


def test_plain_loader_gets_bytes_instead_of_views():
    dataset = StreamingDataset(write_blob_rows(4), 4, views=True)
    [viewed], [copied] = StreamingDataLoader(dataset), DataLoader(dataset, None)
    assert type(viewed["data"][0]) is memoryview and copied["data"] == list(map(make_blob, range(4)))


def test_torchdata_rejects_other_batch_size(ref):
    saved = StatefulDataLoader(StreamingDataset(ref, 10, True), batch_size=None, num_workers=1)
    resumed = StatefulDataLoader(StreamingDataset(ref, 5, True), batch_size=None, num_workers=1)
    list(islice(saved, 3))
    resumed.load_state_dict(saved.state_dict())
    with pytest.raises(InvalidArgument, match="StreamingDataLoader resumes with any"):
        list(resumed)


def test_single_rows_can_be_collated_by_torch(ref):
    loader = DataLoader(StreamingDataset(ref, None, True), batch_size=16, num_workers=2)
    assert sorted(flatten_lists(list_batch_ids(loader))) == list(range(211))


def test_loader_batch_size_is_rejected(ref):
    with pytest.raises(InvalidArgument, match="batch_size"):
        StreamingDataLoader(StreamingDataset(ref, 4), batch_size=4)


@pytest.mark.parametrize("cache_size", ["1GB", "100kB"])
def test_map_dataset_works_with_samplers(s3_store, cache_size):
    dataset = MapDataset(write_blob_rows(60, f"{s3_store}/blobs"), where="id % 3 != 0", cache_size=cache_size)
    assert (len(dataset), dataset[-1]["data"], dataset[1:3]["id"].tolist()) == (40, make_blob(59), [2, 4])
    by_rows = DataLoader(dataset, 8, shuffle=True, num_workers=1)
    by_batches = DataLoader(dataset, None, sampler=BatchSampler(RandomSampler(dataset), 8, False))
    for loader in by_rows, by_batches:
        rows = [(int(row), cell) for batch in loader for row, cell in zip(batch["id"], batch["data"])]
        assert sorted(rows) == [(row, make_blob(row)) for row in range(60) if row % 3]
    with pytest.raises(IndexError):
        dataset[40]
