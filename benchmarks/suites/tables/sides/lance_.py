import time
from itertools import chain

import lance
import pandas  # noqa: F401
import pyarrow as pa

from benchmarks.suites.tables.sources import read_batches


def measure_import(paths, target):
    start = time.perf_counter()
    remaining_batches = chain.from_iterable(map(read_batches, paths))
    first_batch = next(remaining_batches)
    dataset = lance.write_dataset(
        pa.RecordBatchReader.from_batches(first_batch.schema, chain([first_batch], remaining_batches)), target
    )
    return {"seconds": time.perf_counter() - start, "rows": dataset.count_rows()}
