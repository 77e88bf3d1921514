import tempfile
from functools import partial

import datasets
import s3fs  # noqa: F401 (keeps a lazy import out of the measurement)
from torch.utils.data import DataLoader, IterableDataset

from benchmarks.suites.loader import consumer, shapes
from benchmarks.suites.loader.sides.torch_batches import ShuffledIndices, build_worker_options, collate_table

datasets.disable_progress_bars()


def write_dataset(source, target, chunk_mb):
    datasets.Dataset(shapes.load_table(source), fingerprint="benchmark").save_to_disk(
        target, max_shard_size=chunk_mb << 20
    )


class ShuffledStream(IterableDataset):
    """Shuffled shards and a shuffle buffer, in Arrow batches throughout."""

    def __init__(self, dataset, job, buffer):
        self.dataset = dataset.with_format("arrow").shuffle(seed=0, buffer_size=buffer * job.shape.batch_size)
        self.batch_size = job.shape.batch_size

    def __iter__(self):
        self.dataset.set_epoch(self.dataset.epoch + 1)
        return self.dataset.iter(self.batch_size)


def open_loader(job, workers=0, buffer=0, decoder=None, views=False):
    """Stream with a shuffle buffer of `buffer` batches or, if it is 0, download all data and read rows by index."""
    tempfile.tempdir = job.scratch
    options = {"batch_size": None, "collate_fn": partial(collate_table, job=job, decoder=decoder, views=views)}
    options |= build_worker_options(workers)
    if not buffer:
        dataset = datasets.load_from_disk(job.location).with_format("arrow")
        return DataLoader(dataset, sampler=ShuffledIndices(job), **options)
    if job.remote:
        files = f"{job.location}/*.arrow"
        stream = datasets.load_dataset("arrow", data_files=files, split="train", streaming=True, cache_dir=job.scratch)
    else:
        stream = datasets.load_from_disk(job.location).to_iterable_dataset(64)
    return DataLoader(ShuffledStream(stream, job, buffer), **options)


measure_loader = partial(consumer.measure_loader, open_loader)
