"""Two ranks of two workers and a mount share a cache that holds a third of the data. No resource may leak."""

import json
import multiprocessing
import os
import random
import statistics
import time
from collections import defaultdict
from contextlib import suppress
from itertools import count
from pathlib import Path

import psutil
import pytest

import mldpfs
from mldpfs.cache.disk import DiskCache
from mldpfs.loaders.torch import StreamingDataLoader, StreamingDataset
from tests.faults.forms import RUN_LONG_FORM
from tests.faults.readers import publish_files
from tests.support.rows import make_blob

FILE_BYTES = 16_000
# The pause follows each batch and each file, so that the long run takes little of the machine.
FILE_COUNT, PAUSE_SECONDS, MIN_SECONDS = (3000, 0.2, 1800) if RUN_LONG_FORM else (400, 0.05, 0)
MIN_EPOCHS = 8
CACHE_BYTES = FILE_COUNT * FILE_BYTES // 3
# How far the last quarter's median may lie above the second's. In the quick form, pools of threads are still filling.
ALLOWED_GROWTH = {"MiB": 16, "descriptors": 8, "threads": 8, "mappings": 64}
GROWTH_TOLERANCE_FACTOR = 1 if RUN_LONG_FORM else 3
fork = multiprocessing.get_context("fork")


def run_rank(ref, rank, directory, stop):
    dataset = StreamingDataset(ref, 25, shuffle=True, columns=["path", "data"], rank=rank, world_size=2)
    loader = StreamingDataLoader(dataset, num_workers=2, persistent_workers=rank == 0, multiprocessing_context="fork")
    for epoch in count():
        epoch_indices = []
        for batch in loader:
            batch_indices = list(map(int, batch["path"]))
            assert batch["data"] == [make_blob(index, FILE_BYTES) for index in batch_indices]
            epoch_indices += batch_indices
            if stop.wait(PAUSE_SECONDS):
                return
        (directory / f"epoch-{epoch}-{rank}").write_text(json.dumps(epoch_indices))


def list_epoch_files(directory, epoch):
    """Return each rank's record of `epoch`, or an empty list unless both ranks have finished it."""
    files = [directory / f"epoch-{epoch}-{rank}" for rank in (0, 1)]
    return files if all(file.exists() for file in files) else []


def read_uncached(path):
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return file.read()


def measure_resources(process):
    memory = process.memory_info()
    return {
        "MiB": (memory.rss - memory.shared) / 2**20,
        "descriptors": process.num_fds(),
        "threads": process.num_threads(),
        "mappings": Path(f"/proc/{process.pid}/maps").read_text().count("\n"),
    }


def sample_resources(series, parents):
    for name, parent in parents.items():
        for role, process in [(name, parent), *((f"{name} workers", child) for child in parent.children())]:
            with suppress(psutil.Error, OSError):  # a worker whose epoch has ended
                for quantity, value in measure_resources(process).items():
                    series[role, quantity].append(value)


def find_growing_series(series):
    """Print each series' median by quarter, and yield those that grew. The first quarter is warm-up."""
    for (role, quantity), values in sorted(series.items()):
        quarters = [
            statistics.median(values[len(values) * quarter // 4 : len(values) * (quarter + 1) // 4])
            for quarter in range(4)
        ]
        print(f"{role:16}{quantity:12}" + "".join(f"{value:9.1f}" for value in quarters))
        # Workers that start anew each epoch cannot grow, and in a short run their samples are mostly of starting.
        if quarters[3] - quarters[1] > GROWTH_TOLERANCE_FACTOR * ALLOWED_GROWTH[quantity] and (
            RUN_LONG_FORM or role != "rank 1 workers"
        ):
            yield role, quantity


@pytest.mark.fuse
def test_memory_descriptors_threads_and_cache_size_stay_bounded(s3_store, tmp_path, monkeypatch):
    monkeypatch.setenv("MLDPFS_CACHE_SIZE", str(CACHE_BYTES))
    ref = publish_files(tmp_path, f"{s3_store}/files", FILE_COUNT, FILE_BYTES, CACHE_BYTES // 32)
    stop, series, max_cache_bytes, rng = fork.Event(), defaultdict(list), 0, random.Random(0)
    ranks = [fork.Process(target=run_rank, args=(ref, rank, tmp_path, stop)) for rank in (0, 1)]
    with mldpfs.mount(ref, tmp_path / "mount") as mounted:
        for rank in ranks:
            rank.start()
        try:
            parents = {f"rank {index}": psutil.Process(rank.pid) for index, rank in enumerate(ranks)}
            parents["mount"] = psutil.Process(mldpfs.mounts(mounted)[0]["pid"])
            deadline = time.monotonic() + MIN_SECONDS
            while time.monotonic() < deadline or not list_epoch_files(tmp_path, MIN_EPOCHS - 1):
                for index in rng.sample(range(FILE_COUNT), 10 if RUN_LONG_FORM else 3):
                    assert read_uncached(mounted / str(index)) == make_blob(index, FILE_BYTES)
                    time.sleep(PAUSE_SECONDS)
                assert all(rank.is_alive() for rank in ranks)
                if list_epoch_files(tmp_path, 0):
                    sample_resources(series, parents)
                # A listing can see both an entry and the one that replaces it.
                max_cache_bytes = max(max_cache_bytes, min(DiskCache().measure_usage()[1] for _ in range(3)))
        finally:
            stop.set()
            for rank in ranks:
                rank.join()
    assert [rank.exitcode for rank in ranks] == [0, 0]
    epoch_count = next(epoch for epoch in count() if not list_epoch_files(tmp_path, epoch))
    for epoch in range(epoch_count):
        epoch_indices = [index for file in list_epoch_files(tmp_path, epoch) for index in json.loads(file.read_text())]
        assert sorted(epoch_indices) == list(range(FILE_COUNT))
    print(f"{epoch_count} epochs were correct, and the cache reached {max_cache_bytes / CACHE_BYTES:.1%} of its limit")
    assert list(find_growing_series(series)) == []
    assert 0.5 * CACHE_BYTES < max_cache_bytes < 1.1 * CACHE_BYTES
