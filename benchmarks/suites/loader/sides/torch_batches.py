"""Helpers for the PyTorch peers: image decoding, collation, and shuffled reads by row index."""

from __future__ import annotations

import io
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from PIL import Image
from torchvision.io import ImageReadMode, decode_jpeg
from torchvision.transforms import v2

from benchmarks.suites.loader.consumer import IMAGE_SIDE, Job
from benchmarks.suites.loader.shapes import to_matrix

warnings.filterwarnings("ignore", message=".*not writable.*")  # copying to avoid it would slow the peers
torch.set_num_threads(1)  # as in a DataLoader's workers; the parallelism is across batches

_augment = v2.Compose([v2.RandomResizedCrop(IMAGE_SIDE), v2.RandomHorizontalFlip()])
DECODERS = {
    "torchvision": lambda jpeg: _augment(decode_jpeg(torch.frombuffer(jpeg, dtype=torch.uint8), ImageReadMode.RGB)),
    "pillow": lambda jpeg: torch.from_numpy(np.asarray(_augment(Image.open(io.BytesIO(jpeg))))),
}


def _build_photo_batch(cells: list[bytes], ids: list[int], decoder: str | None) -> dict[str, Any]:
    data = torch.stack([DECODERS[decoder](cell) for cell in cells]) if decoder else cells
    return {"data": data, "id": torch.tensor(ids)}


def collate_rows(rows: list[dict[str, Any]], job: Job, decoder: str | None) -> dict[str, Any]:
    cells = [row["data"] for row in rows]
    if job.shape.dtype is None:
        return _build_photo_batch(cells, [row["id"] for row in rows], decoder)
    return {"data": torch.from_numpy(np.frombuffer(b"".join(cells), job.shape.dtype).reshape(len(rows), -1))}


def collate_table(table: pa.Table, job: Job, decoder: str | None, views: bool = False) -> dict[str, Any]:
    if job.shape.dtype is None:
        cells = [cell.as_buffer() for cell in table["data"]] if views else table["data"].to_pylist()
        return _build_photo_batch(cells, table["id"].to_pylist(), decoder)
    return {"data": torch.from_numpy(to_matrix(table))}


def build_worker_options(workers: int) -> dict[str, Any]:
    return {"num_workers": workers, "persistent_workers": workers > 0}


def skip_collation(batch: Any) -> Any:
    """Return `batch`, which is already collated."""
    return batch


class ShuffledIndices:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.rng = np.random.default_rng(0)

    def __iter__(self) -> Iterator[list[int]]:
        order, batch_size = self.rng.permutation(self.job.row_count), self.job.shape.batch_size
        # Sorting within a batch changes nothing for training, and helps readers that merge neighbouring rows.
        return (np.sort(order[start : start + batch_size]).tolist() for start in range(0, len(order), batch_size))


class ThreadedLoader:
    def __init__(self, take: Callable[[list[int]], Any], job: Job, threads: int) -> None:
        self.take, self.indices, self.threads = take, ShuffledIndices(job), threads
        self.pool = ThreadPoolExecutor(threads)

    def __iter__(self) -> Iterator[Any]:
        pending = deque()
        for indices in self.indices:
            pending.append(self.pool.submit(self.take, indices))
            if len(pending) > self.threads:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
