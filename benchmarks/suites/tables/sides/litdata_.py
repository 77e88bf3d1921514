import os
import time

import pandas  # noqa: F401
from litdata import StreamingDataset
from litdata.streaming import Cache

from benchmarks.suites.tables.sides import write_in_processes
from benchmarks.suites.tables.sources import read_rows

CHUNK_BYTES = 64 << 20


def _write_shard(rank, paths, target, process_count):
    """Write the rows of `paths` as a worker of `optimize` does, without its process start-up."""
    os.environ.update(DATA_OPTIMIZER_GLOBAL_RANK=str(rank), DATA_OPTIMIZER_NUM_WORKERS=str(process_count))
    cache = Cache(target, chunk_bytes=CHUNK_BYTES)
    for index, row in enumerate(row for path in paths for row in read_rows(path)):
        cache[index] = row
    cache.done()


def measure_import(paths, target):
    os.makedirs(target)
    start = time.perf_counter()
    process_count = write_in_processes(_write_shard, paths, target)
    Cache(target, chunk_bytes=CHUNK_BYTES).merge(process_count)
    return {"seconds": time.perf_counter() - start, "rows": len(StreamingDataset(target))}
