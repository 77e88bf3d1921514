import os
from functools import partial

import lance

from benchmarks.suites.loader import consumer, shapes
from benchmarks.suites.loader.sides.torch_batches import ThreadedLoader, collate_table


def write_dataset(source, target):
    lance.write_dataset(shapes.load_table(source), target)


def open_loader(job, threads, decoder=None, views=False):
    options = {"endpoint": os.environ["AWS_ENDPOINT_URL"], "region": os.environ["AWS_REGION"]} if job.remote else None
    dataset = lance.dataset(job.location, storage_options=options)
    # Its own PyTorch sampler shuffles whole batches but never their rows, so rows are taken by index.
    return ThreadedLoader(lambda indices: collate_table(dataset.take(indices), job, decoder, views), job, threads)


measure_loader = partial(consumer.measure_loader, open_loader)
