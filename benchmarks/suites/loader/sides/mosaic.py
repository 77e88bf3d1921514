from functools import partial

import boto3  # noqa: F401 (keeps Mosaic's lazy import out of the measurement)
from streaming import MDSWriter, StreamingDataset
from streaming.base.util import clean_stale_shared_memory
from torch.utils.data import DataLoader

from benchmarks.suites.loader import consumer, shapes
from benchmarks.suites.loader.sides.torch_batches import build_worker_options, collate_rows


def write_dataset(source, target, chunk_mb):
    table = shapes.load_table(source)
    columns = {"data": "bytes", "id": "int"} if "id" in table.column_names else {"data": "bytes"}
    with MDSWriter(out=target, columns=columns, size_limit=chunk_mb << 20) as writer:
        for sample in shapes.iter_samples(table):
            writer.write(sample | {"data": bytes(sample["data"])})


def open_loader(job, workers=0, ahead=8, buffer=None, decoder=None):
    batch_size = job.shape.batch_size
    location_options = {"remote": job.location, "local": job.scratch} if job.remote else {"local": job.location}
    # By default it shuffles over more rows than there are here, and so needs every shard for its first batch.
    shuffle_block_size = buffer and buffer * batch_size
    dataset = StreamingDataset(
        **location_options,
        shuffle=True,
        batch_size=batch_size,
        predownload=ahead * batch_size,
        shuffle_block_size=shuffle_block_size,
    )
    return DataLoader(
        dataset, batch_size, collate_fn=partial(collate_rows, job=job, decoder=decoder), **build_worker_options(workers)
    )


def measure_loader(**arguments):
    clean_stale_shared_memory()  # of the previous run, which was killed
    return consumer.measure_loader(open_loader, **arguments)
