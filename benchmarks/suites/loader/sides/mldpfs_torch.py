from functools import partial

import cv2  # noqa: F401 (mldpfs imports these lazily, and no side's imports are timed)
import pyarrow.fs  # noqa: F401
import s3fs  # noqa: F401
import simplejpeg  # noqa: F401

import mldpfs
from benchmarks.suites.loader import consumer
from benchmarks.suites.loader.sides.mldpfs_ import prepare_ref
from mldpfs.loaders.torch import StreamingDataLoader, StreamingDataset


def open_loader(job, workers=0, **options):
    images = mldpfs.Images("data", size=consumer.IMAGE_SIDE, crop="random", flip=True) if job.decode else None
    dataset = StreamingDataset(
        prepare_ref(job), batch_size=job.shape.batch_size, shuffle=True, transform=images, **options
    )
    return StreamingDataLoader(dataset, num_workers=workers, persistent_workers=workers > 0)


measure_loader = partial(consumer.measure_loader, open_loader)
