"""The rows that every side uses: about 70 bytes each, with unordered keys that resemble hashes or UUIDs."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

CLASSES = 10
LATER_LOOKUPS = 20
_BATCH_ROWS = 250_000


def compute_ids(row_indices: np.ndarray) -> np.ndarray:
    """Return a unique, scattered id for each index. Multiplication by an odd number modulo 2^40 is a bijection."""
    return row_indices * 0x9E3779B97F % 2**40


def compute_user_ids(row_indices: np.ndarray) -> np.ndarray:
    return row_indices * 0x7F4A7C15 % 2**36


def generate_rows(start: int, stop: int) -> pa.Table:
    row_indices, rng = np.arange(start, stop), np.random.default_rng(start)
    vectors = pa.FixedSizeListArray.from_arrays(rng.random(8 * len(row_indices), np.float32), 8)
    return pa.table(
        {
            "id": compute_ids(row_indices),
            "user": compute_user_ids(row_indices),
            "label": rng.integers(0, CLASSES, len(row_indices), np.int32),
            "vector": vectors,
            "source": pa.array(rng.integers(10**11, 10**12, len(row_indices))).cast(pa.string()),
        }
    )


def create_reader(row_count: int) -> pa.RecordBatchReader:
    def generate_batches() -> Iterator[pa.RecordBatch]:
        for start in range(0, row_count, _BATCH_ROWS):
            yield from generate_rows(start, min(start + _BATCH_ROWS, row_count)).to_batches()

    return pa.RecordBatchReader.from_batches(generate_rows(0, 1).schema, generate_batches())


def generate_appended_rows(row_count: int) -> pa.Table:
    """Return the 1% of new rows to append to a table of `row_count` rows."""
    return generate_rows(row_count, row_count + row_count // 100)


def generate_new_labels(row_count: int) -> pa.Table:
    """Return a new label for a random 1% of the rows."""
    row_indices = np.random.default_rng(1).choice(row_count, row_count // 100, replace=False)
    return pa.table({"id": compute_ids(row_indices), "label": np.full(len(row_indices), CLASSES, np.int32)})


def time_call(function: Callable[[], Any]) -> tuple[float, Any]:
    """Call `function`, and return its duration in seconds and its result."""
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def check_equal(actual: object, expected: object) -> None:
    if actual != expected:
        raise RuntimeError(f"expected {expected}, got {actual}")


def time_scans(row_count: int, open_batches: Callable[[], Iterable[pa.RecordBatch]]) -> list[float]:
    """Return the durations of two consecutive scans, in seconds."""
    scans = [time_call(lambda: sum(map(len, open_batches()))) for _ in range(2)]
    check_equal([rows_read for _, rows_read in scans], [row_count, row_count])
    return [seconds for seconds, _ in scans]


def time_lookups(row_count: int, column: str, find: Callable[[int], list[int]], later_count: int) -> list[float]:
    """Return the milliseconds of the first lookup and the mean of the later ones. `find` returns the matching ids."""
    row_indices = np.random.default_rng(2).integers(0, row_count, 1 + later_count)
    durations_ms = []
    for value, key in zip(
        (compute_ids if column == "id" else compute_user_ids)(row_indices).tolist(), compute_ids(row_indices).tolist()
    ):
        seconds, actual = time_call(lambda value=value: find(value))
        check_equal(actual, [key])
        durations_ms.append(1000 * seconds)
    return [durations_ms[0], sum(durations_ms[1:]) / max(later_count, 1)]
