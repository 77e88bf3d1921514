from functools import partial

import boto3  # noqa: F401 (keeps LitData's two lazy imports out of the measurement)
import obstore  # noqa: F401
import torch
from litdata import StreamingDataLoader, StreamingDataset, TokensLoader
from litdata.streaming import Cache

from benchmarks.suites.loader import consumer, shapes
from benchmarks.suites.loader.sides.torch_batches import build_worker_options, collate_rows


def write_dataset(source, target, chunk_mb, compression=None):
    table = shapes.load_table(source)
    options = {"chunk_bytes": chunk_mb << 20, "compression": compression, "compression_level": compression and "chunk"}
    if "id" in table.column_names:
        cache, items = Cache(target, **options), shapes.iter_samples(table)
    else:
        # TokensLoader, its fastest path, splits flat arrays of any numeric type into rows.
        values = torch.from_numpy(shapes.to_matrix(table))
        cache = Cache(target, item_loader=TokensLoader(), **options)
        items = (chunk.flatten() for chunk in values.split((1 << 17) // values.shape[1]))
    for index, item in enumerate(items):
        cache[index] = item
    cache.done()
    cache.merge()


def open_loader(job, workers=0, backend="process", ahead=2, decoder=None, cache_size=None):
    dataset = StreamingDataset(
        job.location,
        cache_dir=job.scratch if job.remote else None,
        item_loader=TokensLoader(job.shape.width) if job.shape.dtype else None,
        shuffle=True,
        max_pre_download=ahead,
        max_cache_size=cache_size,
    )
    return StreamingDataLoader(
        dataset,
        batch_size=job.shape.batch_size,
        backend=backend,
        collate_fn=partial(collate_rows, job=job, decoder=decoder) if decoder else None,
        **build_worker_options(workers),
    )


measure_loader = partial(consumer.measure_loader, open_loader)
