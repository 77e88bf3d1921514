"""Ranks stay in one epoch and on one version, or raise."""

import faulthandler
import multiprocessing
import os
import warnings
from functools import partial
from itertools import islice

import pytest
import torch.distributed as dist
from torch.utils.data import DataLoader

import mldpfs
from mldpfs.loaders.torch import MapDataset, StreamingDataLoader, StreamingDataset
from mldpfs.stream import agreement
from tests.support.rows import flatten_lists, list_batch_ids, write_numbered_rows

pytestmark = pytest.mark.filterwarnings("ignore")

JOB_TIMEOUT_SECONDS = 90
LOADERS = {
    "dataset": lambda dataset: dataset,
    "streaming": lambda dataset: StreamingDataLoader(dataset, num_workers=1),
    "plain": lambda dataset: DataLoader(dataset, None, num_workers=2),
    "persistent": lambda dataset: DataLoader(dataset, None, num_workers=1, persistent_workers=True),
}


@pytest.mark.parametrize("loader_name", LOADERS)
def test_unfinished_epoch_needs_set_epoch(loader_name):
    options = {"ref": write_numbered_rows(100), "batch_size": 10, "shuffle": True, "rank": 0, "world_size": 2}
    reference = mldpfs.Stream(**options)
    expected = [list_batch_ids(reference) for _ in range(3)]
    dataset = StreamingDataset(**options)
    loader = LOADERS[loader_name](dataset)
    assert list_batch_ids(islice(loader, 1)) == expected[0][:1]
    assert list_batch_ids(loader) == expected[0]
    assert list_batch_ids(islice(loader, 5)) == expected[1]  # every batch, but no StopIteration
    assert list_batch_ids(islice(loader, 4)) == expected[2][:4]
    with pytest.raises(mldpfs.InvalidArgument, match=r"stopped epoch 2 after 4 batches.*set_epoch"):
        list(loader)
    dataset.set_epoch(1)
    assert list_batch_ids(LOADERS[loader_name](dataset)) == expected[1]


def test_loader_that_batches_rows_finishes_its_epoch():
    loader = DataLoader(StreamingDataset(write_numbered_rows(40), None, rank=0, world_size=2), 8, num_workers=1)
    assert [len(flatten_lists(list_batch_ids(loader))) for _ in range(2)] == [20, 20]


def test_endless_mixture_and_peek_at_only_batch_are_exempt():
    ref = write_numbered_rows(20)
    endless = mldpfs.Stream(mldpfs.Mix({ref: 1}, endless=True), 5, True, rank=0, world_size=2)
    assert list_batch_ids(islice(endless, 3)) != list_batch_ids(islice(endless, 3))
    ranks = [mldpfs.Stream(ref, 10, True, rank=rank, world_size=2) for rank in range(2)]
    next(iter(ranks[0]))
    for epoch in range(2):
        assert sorted(flatten_lists(list_batch_ids(ranks[0]) + list_batch_ids(ranks[1]))) == list(range(20))
        assert [stream.state_dict()["epoch"] for stream in ranks] == [epoch, epoch]


def run_rank(function, rank, directory, timeout_seconds, environment, results):
    os.environ.clear()
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
    multiprocessing.set_start_method("fork", force=True)  # for DataLoader workers
    faulthandler.dump_traceback_later(JOB_TIMEOUT_SECONDS - 5)  # shows where a rank hangs
    agreement.TIMEOUT_SECONDS = timeout_seconds
    dist.init_process_group("gloo", init_method=f"file://{directory}/rendezvous", rank=rank, world_size=2)
    try:
        results.put((rank, function(rank)))
    except Exception as error:
        results.put((rank, str(error)))
    dist.barrier()


def run_two_ranks(function, directory, timeout_seconds):
    """Return what `function(rank)` returns, or the message that it raises, in each process of a Gloo job."""
    # A fork of the test process would inherit the locks that the threads of earlier tests hold.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch.distributed", "mldpfs.loaders.torch"])
    results = context.Queue()
    arguments = directory, timeout_seconds, dict(os.environ), results
    processes = [context.Process(target=run_rank, args=(function, rank, *arguments)) for rank in (0, 1)]
    for process in processes:
        process.start()
    try:
        return [result for _, result in sorted(results.get(timeout=JOB_TIMEOUT_SECONDS) for _ in processes)]
    finally:
        for process in processes:
            process.kill()
            process.join()


def stop_together(ref, loader_name, rank):
    loader = LOADERS[loader_name](StreamingDataset(ref, 10, True))
    return [flatten_lists(list_batch_ids(islice(loader, 3))) for _ in range(3)]


@pytest.mark.parametrize("loader_name", ["dataset", "streaming", "plain"])
def test_ranks_that_stop_together_continue(tmp_path, loader_name):
    ref = write_numbered_rows(100)
    first, second = run_two_ranks(partial(stop_together, ref, loader_name), tmp_path, 20)
    reference = mldpfs.Stream(ref, 20, True)
    expected = [sorted(flatten_lists(list_batch_ids(reference)[:3])) for _ in range(3)]
    assert [sorted(left + right) for left, right in zip(first, second)] == expected


def stop_alone(ref, rank):
    stream = mldpfs.Stream(ref, 10, True)
    if rank == 0:
        list(islice(stream, 2))
    return len(list(islice(stream, 3)))


def test_rank_that_stops_alone_raises(tmp_path):
    ref = write_numbered_rows(100)
    message, batch_count = run_two_ranks(partial(stop_alone, ref), tmp_path, 1)
    assert "set_epoch" in message and batch_count == 3


def open_datasets(dataset_class, rank):
    def open_after_publish(opens_first):
        datasets = [dataset_class("rows")] if opens_first else []
        if rank == 0:
            write_numbered_rows(10, start=100, append=True)
        dist.barrier()
        return datasets or [dataset_class("rows")]

    [staggered] = open_after_publish(opens_first=rank == 0)
    dist.barrier()
    [together] = open_after_publish(opens_first=False)
    dist.barrier()
    if rank == 0:
        dataset_class("rows")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        [after_extra_open] = open_after_publish(opens_first=False)
    versions = [dataset.ref.version[1] for dataset in (staggered, together, after_extra_open)]
    return versions, any("pass it pinned" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("dataset_class", [MapDataset, StreamingDataset])
def test_versions_change_only_on_all_ranks_together(tmp_path, dataset_class):
    write_numbered_rows(10)
    assert run_two_ranks(partial(open_datasets, dataset_class), tmp_path, 3) == [([0, 2, 2], True)] * 2


@pytest.mark.parametrize(
    "names",
    [
        ("PMI_RANK", "PMI_SIZE"),
        ("PALS_RANKID", "PMI_SIZE"),
        ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
        ("HOROVOD_RANK", "HOROVOD_SIZE"),
        ("JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE"),
        ("FLUX_TASK_RANK", "FLUX_JOB_SIZE"),
    ],
)
def test_launcher_variables_precede_slurm(monkeypatch, names):
    for name, value in {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1", names[0]: "1", names[1]: "2"}.items():
        monkeypatch.setenv(name, value)
    assert list_batch_ids(mldpfs.Stream(write_numbered_rows(4), 2)) == [[2, 3]]


def test_rank_without_world_size_is_rejected(monkeypatch):
    monkeypatch.setenv("PMIX_RANK", "1")
    with pytest.raises(mldpfs.InvalidArgument, match=r"PMIX_RANK=1.*world_size"):
        list(mldpfs.Stream(write_numbered_rows(4), 2))


@pytest.mark.parametrize("loader_name", ["dataset", "streaming", "plain"])
@pytest.mark.parametrize("class_name", ["DataLoaderDispatcher", "IterableDatasetShard"])
def test_missing_accelerate_class_raises(monkeypatch, loader_name, class_name):
    monkeypatch.delattr(f"accelerate.data_loader.{class_name}")
    loader = LOADERS[loader_name](StreamingDataset(write_numbered_rows(4), 2, rank=0, world_size=2))
    with pytest.raises(mldpfs.InvalidArgument, match=f"accelerate .* has no class data_loader.{class_name}"):
        list(loader)
