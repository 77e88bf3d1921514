"""The upper bound for any loader: batches of views that were all mapped before the measurement."""

from functools import partial

import mldpfs
from benchmarks.suites.loader import consumer
from benchmarks.suites.loader.sides.mldpfs_ import prepare_ref


def open_loader(job, views):
    return list(mldpfs.Stream(prepare_ref(job), job.shape.batch_size, shuffle=True, views=views))


measure_loader = partial(consumer.measure_loader, open_loader)
