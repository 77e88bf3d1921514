"""A dataset of files, with labels and an embedding for each."""

import tempfile
from pathlib import Path

import numpy as np

import mldpfs
from benchmarks.files import write_files
from benchmarks.suites.platform_ import packages, rows


def create_datasets(url, row_count):
    with tempfile.TemporaryDirectory() as directory:
        write_files(Path(directory), row_count, 110_000)
        paths = mldpfs.open(mldpfs.import_data(directory, f"{url}/keyed")).to_arrow(["path"])["path"]
    rng = np.random.default_rng(0)
    labels = {"label": rng.integers(0, rows.CLASSES, row_count), "vector": rng.random((row_count, 512), np.float32)}
    mldpfs.annotate(f"{url}/keyed:labels", {"path": paths, **labels})
    packages.create_packages(url, "path")
