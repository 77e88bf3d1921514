"""Reads an epoch of numbered files through a stream or a mount, and verifies every byte."""

import random
from contextlib import contextmanager

import mldpfs
from tests.support.rows import make_blob
from tests.support.trees import make_tree


def publish_files(directory, ref, file_count, size_bytes, block_size):
    """Publish `file_count` numbered files, using a separate cache so that the readers' cache stays empty."""
    source = make_tree(directory / "source", {str(index): make_blob(index, size_bytes) for index in range(file_count)})
    return mldpfs.import_data(source, ref, block_size=block_size, progress=False, cache_dir=directory / "publisher")


@contextmanager
def read_by_stream(ref, _, **settings):
    """Yield an iterator of (name, data) over one shuffled epoch of a Stream."""
    batches = mldpfs.Stream(ref, 1, True, columns=["path", "data"], lanes=1, window=1, **settings)
    yield ((batch["path"][0], batch["data"][0]) for batch in batches)


@contextmanager
def read_by_mount(ref, directory, **settings):
    """Yield an iterator of (name, data) over the files of a mount, in random order."""
    with mldpfs.mount(ref, directory / "mount", **settings) as mounted:
        paths = sorted(mounted.iterdir())
        random.Random(0).shuffle(paths)
        yield ((path.name, path.read_bytes()) for path in paths)


def verify_epoch(epoch, size_bytes):
    """Assert that each file has its expected bytes, and yield its index."""
    for name, data in epoch:
        assert data == make_blob(int(name), size_bytes)
        yield int(name)
