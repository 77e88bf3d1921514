from functools import partial

from benchmarks.suites.loader import consumer
from benchmarks.suites.loader.sides.mldpfs_ import prepare_ref
from mldpfs.loaders.tensorflow import make_dataset


def open_loader(job, **options):
    return make_dataset(prepare_ref(job), batch_size=job.shape.batch_size, shuffle=True, **options)


measure_loader = partial(consumer.measure_loader, open_loader)
