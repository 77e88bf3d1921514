import json
import time
from itertools import chain
from pathlib import Path

import pandas  # noqa: F401
from streaming import MDSWriter
from streaming.base.util import merge_index

from benchmarks.suites.tables.sides import write_in_processes
from benchmarks.suites.tables.sources import read_rows

ENCODINGS = {int: "int", float: "float64", str: "str", bytes: "bytes"}


def _write_shard(rank, paths, target, process_count):
    remaining_rows = chain.from_iterable(map(read_rows, paths))
    first_row = next(remaining_rows)
    columns = {name: ENCODINGS[type(value)] for name, value in first_row.items()}
    with MDSWriter(out=f"{target}/{rank}", columns=columns) as writer:
        for row in chain([first_row], remaining_rows):
            writer.write(row)


def measure_import(paths, target):
    start = time.perf_counter()
    write_in_processes(_write_shard, paths, target)
    merge_index(target, keep_local=True)
    seconds = time.perf_counter() - start
    shards = json.loads(Path(target, "index.json").read_text())["shards"]
    return {"seconds": seconds, "rows": sum(shard["samples"] for shard in shards)}
