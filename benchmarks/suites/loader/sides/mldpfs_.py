"""The dataset that the PyTorch and TensorFlow loaders of mldpfs both read."""

import mldpfs
from benchmarks.suites.loader import shapes
from mldpfs.api.maintenance import prefetch


def write_dataset(source, target):
    mldpfs.write(shapes.load_table(source), f"{target}/data")


def prepare_ref(job):
    """Return the dataset's ref. Prefetch it for a warm run, because compressed data is read from the cache."""
    ref = f"{job.location}/data"
    if not job.remote:
        prefetch(ref, progress=False)
    return ref
