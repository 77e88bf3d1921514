"""Packages and their dataset, streamed and mounted. Each function runs in a fresh process with an empty cache."""

import random
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import pyarrow as pa

import mldpfs
import mldpfs.stream.stream
from benchmarks.suites.platform_ import rows

_MIN_ROUNDS = 3


def create_packages(url, key):
    mldpfs.split(f"{url}/keyed:split", {"train": 9, "eval": 1})
    members = f"{url}/keyed", f"{url}/keyed:labels", f"{url}/keyed:split"
    for name, where in {"whole": None, "most": "label != 0", "few": f"hash({key}) % 20 = 0"}.items():
        mldpfs.package(name, *members, where=where)


def count_selected_bytes(url, row_count, name):
    return sum(batch.nbytes for batch in mldpfs.open(f"{url}/{name}").to_reader())


def measure_stream_rate(url, row_count, name, columns=None):
    """Return the rows per second of one shuffled epoch."""
    batch_size = 64 if _is_file_dataset(url) else 1024
    batches = mldpfs.Stream(f"{url}/{name}", batch_size=batch_size, shuffle=True, columns=columns)
    seconds, rows_read = rows.time_call(lambda: sum(len(next(iter(batch.values()))) for batch in batches))
    rows.check_equal(rows_read, len(mldpfs.open(batches.ref)))
    return rows_read / seconds


def measure_mount_rate(url, row_count, name):
    """Return the MB/s of reading a mount: files in random order, Arrow files in sorted order.

    The unit is bytes rather than rows because a package has more columns than its dataset.
    """
    with tempfile.TemporaryDirectory() as directory, mldpfs.mount(f"{url}/{name}", directory) as root:
        paths = sorted(path for path in Path(root).rglob("*") if path.is_file())
        if _is_file_dataset(url):
            random.Random(0).shuffle(paths)
        seconds, rows_read = rows.time_call(lambda: sum(map(_read_and_count_rows, paths)))
        size_bytes = sum(path.stat().st_size for path in paths)
    rows.check_equal(rows_read, len(mldpfs.open(f"{url}/{name}")))
    return size_bytes / seconds / 1e6


def measure_stream_medians(url, row_count, names, seconds):
    columns = ["data"] if _is_file_dataset(url) else ["id", "user", "label", "vector"]
    return _measure_interleaved(url, lambda name: measure_stream_rate(url, row_count, name, columns), names, seconds)


def measure_mount_medians(url, row_count, names, seconds):
    return _measure_interleaved(url, lambda name: measure_mount_rate(url, row_count, name), names, seconds)


def _measure_interleaved(url, measure_rate, names, seconds):
    """Prefetch `names`, measure them round-robin for at least `seconds`, and return the median rate of each."""
    rates = defaultdict(list)
    for name in names:
        mldpfs.prefetch(f"{url}/{name}")
    deadline = time.monotonic() + seconds
    while len(rates[names[0]]) < _MIN_ROUNDS or time.monotonic() < deadline:
        for name in names:
            rates[name].append(measure_rate(name))
    return {name: statistics.median(samples) for name, samples in rates.items()}


def _is_file_dataset(url):
    return mldpfs.open(f"{url}/keyed").key == "path"


def _read_and_count_rows(path):
    data = path.read_bytes()
    return len(pa.ipc.open_file(data).read_all()) if path.suffix == ".arrow" else 1
