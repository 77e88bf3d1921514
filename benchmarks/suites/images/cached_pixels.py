"""mldpfs with `cache_decoded=True`, after an epoch that fills and verifies the cache."""

import os
from functools import partial

import mldpfs
from benchmarks.suites.loader import consumer
from mldpfs.loaders.torch import StreamingDataLoader, StreamingDataset


def open_loader(job, **options):
    images = mldpfs.Images("data", size=consumer.IMAGE_SIDE, crop="random", flip=True, cache_decoded=True)
    dataset = StreamingDataset(
        f"{job.location}/data",
        batch_size=job.shape.batch_size,
        shuffle=True,
        where=f"id < {job.row_count}",
        transform=images,
        **options,
    )
    loader = StreamingDataLoader(dataset)
    for _ in loader:
        pass
    os.sync()  # prevents writeback from competing with the measurement
    return loader


measure_loader = partial(consumer.measure_loader, open_loader)
