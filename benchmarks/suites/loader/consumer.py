"""A substitute for the training loop, shared by all sides: it hashes every byte and verifies the row ids."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from benchmarks.suites.loader.shapes import SHAPES, Shape

IMAGE_SIDE = 224
MIN_UTILIZATION = 0.9
_MIN_SIMULATED_STEPS = 4
_WARM_UP_FACTOR = 2.5  # the warm-up is one epoch, or this multiple of the measurement's duration if that is shorter


@dataclass(frozen=True)
class Job:
    location: str  # a directory or an s3:// URL
    shape: Shape
    row_count: int
    decode: bool  # deliver augmented images, not JPEG bytes
    scratch: str

    @property
    def remote(self) -> bool:
        return self.location.startswith("s3://")


class Consumer:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.epochs: list[list[np.ndarray]] = []

    def iter_batch_sizes(self, loader: Iterable[Any]) -> Iterator[int]:
        """Consume `loader` for unlimited epochs, and yield the row count of each batch."""
        while True:
            self.epochs.append([])
            for batch in loader:
                self.epochs[-1].append(self._hash_batch(batch))
                yield len(self.epochs[-1][-1])
            if not self.epochs[-1]:
                raise RuntimeError("an epoch was empty")

    def _hash_batch(self, batch: Any) -> np.ndarray:
        """Hash every byte of `batch`, and return its row ids."""
        data = batch["data"] if isinstance(batch, Mapping) else batch
        if self.job.shape.dtype is None and not self.job.decode:
            for cell in data:
                xxh3_64_intdigest(cell)
            return np.array(batch["id"].tolist())
        array = np.ascontiguousarray(data.numpy())
        xxh3_64_intdigest(array)
        row_bytes = 3 * IMAGE_SIDE**2 if self.job.decode else 4 * self.job.shape.width
        if array.nbytes != len(array) * row_bytes:
            raise RuntimeError(f"expected {row_bytes} bytes per row, got {array.dtype} {array.shape}")
        return batch["id"].numpy().copy() if self.job.decode else array.view(np.int32)[:, 0].copy()

    def verify_epochs(self) -> None:
        """Raise if an epoch repeats a row, a finished epoch omits a row, or the order is not shuffled."""
        for epoch_number, batches in enumerate(self.epochs, 1):
            ids = np.concatenate(batches).astype(np.int64)
            counts = np.bincount(ids, minlength=self.job.row_count)
            if (
                len(counts) > self.job.row_count
                or counts.max() > 1
                or (epoch_number < len(self.epochs) and counts.min() == 0)
            ):
                raise RuntimeError(
                    f"epoch {epoch_number}: {np.sum(counts == 0)} rows missing, {np.sum(counts > 1)} repeated"
                )
            if np.mean(np.diff(ids) == 1) > 0.5:
                raise RuntimeError("the rows were not shuffled")


def _consume_batches(batches: Iterator[int], seconds: float, max_rows: float = np.inf) -> tuple[int, float]:
    """Consume batches until `seconds` or `max_rows` is reached, and return the row count and elapsed seconds."""
    row_count, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds and row_count < max_rows:
        row_count += next(batches)
    return row_count, elapsed


def count_busy_accelerators(batch_seconds: np.ndarray, step_seconds: float) -> int:
    """Return how many simulated accelerators stay `MIN_UTILIZATION` busy on batches that took `batch_seconds` each.

    In a step, each accelerator computes on one batch for `step_seconds` while the next step's batches load.
    """
    for count in range(len(batch_seconds) // _MIN_SIMULATED_STEPS, 0, -1):
        load_seconds = batch_seconds[: len(batch_seconds) // count * count].reshape(-1, count).sum(axis=1)
        if step_seconds / np.maximum(load_seconds, step_seconds).mean() >= MIN_UTILIZATION:
            return count
    return 0


def _time_batches(batches: Iterator[int], seconds: float) -> np.ndarray:
    """Consume batches for `seconds`, and return the duration of each."""
    times = [time.perf_counter()]
    while times[-1] - times[0] < seconds:
        next(batches)
        times.append(time.perf_counter())
    return np.diff(times)


def measure_loader(
    open_loader: Callable[..., Iterable[Any]],
    *,
    shape: str,
    seconds: float,
    setting: dict[str, Any],
    batch_size: int | None = None,
    step_seconds: float | None = None,
    cgroup: str | None = None,
    **job_fields: Any,
) -> dict[str, float]:
    """Measure the first epoch from S3 or in a `cgroup`, including opening, or else `seconds` of warm epochs.

    With `step_seconds`, count the accelerators that the loader keeps busy. `batch_size` overrides the shape's.
    """
    if cgroup:
        Path(cgroup, "cgroup.procs").write_text(str(os.getpid()))
    job = Job(shape=replace(SHAPES[shape], batch_size=batch_size or SHAPES[shape].batch_size), **job_fields)
    consumer = Consumer(job)
    start = time.perf_counter()
    batches = consumer.iter_batch_sizes(open_loader(job, **setting))
    remaining_rows = job.row_count - next(batches)
    first_batch_seconds = time.perf_counter() - start
    if job.remote or cgroup:
        # If the epoch does not finish within `seconds`, extrapolate from the measured rate.
        row_count, elapsed = _consume_batches(batches, seconds, remaining_rows)
        measurements = {
            "rows": job.row_count / (first_batch_seconds + elapsed * remaining_rows / row_count),
            "first": first_batch_seconds,
        }
    else:
        _consume_batches(batches, _WARM_UP_FACTOR * seconds, remaining_rows)
        if step_seconds:
            durations = _time_batches(batches, max(seconds, 2 * _MIN_SIMULATED_STEPS * step_seconds))
            measurements = {"accelerators": count_busy_accelerators(durations, step_seconds)}
        else:
            row_count, elapsed = _consume_batches(batches, seconds)
            measurements = {"rows": row_count / elapsed}
    consumer.verify_epochs()
    _open_iterators.append(batches)
    return measurements


# References that prevent finalization, which takes seconds in some loaders. The process is killed afterwards.
_open_iterators: list[object] = []
