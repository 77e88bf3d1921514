"""Images on a machine with a GPU: decoding alone, and ResNet training beside no loader and torchvision's DataLoader.

Everything runs in this process and environment, with no network. A side that needs CUDA or torchvision is omitted where
that is missing. Every loader reads one endless shuffled stream of the same JPEGs, cropped at random and flipped.
"""

from __future__ import annotations

import importlib.util
import itertools
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import mldpfs
from benchmarks.bench import Bench
from benchmarks.cases import MLDPFS_SIDE, Case, Metric, Side
from benchmarks.suites.loader.shapes import generate_photos
from mldpfs.images.cores import count_usable_cores
from mldpfs.loaders.torch import StreamingDataLoader, StreamingDataset

PHOTO_COUNT = 4096
BATCH_SIZE = 256
IMAGE_SIDE = 224
CLASS_COUNT = 1000
WARM_UP_SECONDS = 1.0
MEASURED_SECONDS = 3.0
THREAD_COUNTS = (1, 2, 4, 8, 16)
ONE_THREAD, NO_LOADER, TORCHVISION = "1 thread", "no loader", "torchvision DataLoader"

Batch = dict[str, torch.Tensor]  # `data` is N x 3 x H x W uint8, in any memory layout
OpenLoader = Callable[[], Iterator[Batch]]


def _ensure_photos(bench: Bench) -> Path:
    """Return a directory with the JPEGs as `files/`, and as the dataset `store/photos`."""

    def build(directory: Path) -> None:
        photos = list(generate_photos(PHOTO_COUNT // (8 if bench.quick else 1), np.random.default_rng(0)))
        (directory / "files").mkdir()
        for index, photo in enumerate(photos):
            (directory / "files" / f"{index}.jpg").write_bytes(photo)
        mldpfs.write({"data": photos, "label": np.arange(len(photos)) % CLASS_COUNT}, f"{directory}/store/photos")

    return bench.ensure_data("gpu", build)


def _open_mldpfs(bench: Bench, target_device: str | None, **image_options: Any) -> Iterator[Batch]:
    with bench.create_scratch_directory() as cache_directory:
        dataset = StreamingDataset(
            mldpfs.Mix({f"{_ensure_photos(bench)}/store/photos": 1}, endless=True),
            BATCH_SIZE,
            shuffle=True,
            transform=mldpfs.Images(size=IMAGE_SIDE, crop="random", flip=True, **image_options),
            cache_dir=cache_directory,
        )
        batches = iter(StreamingDataLoader(dataset, device=target_device))
        if image_options.get("cache_decoded"):
            for _ in range(2 * PHOTO_COUNT // BATCH_SIZE):  # fills the cache
                next(batches)
        for batch in batches:
            yield batch | {"data": batch["data"].permute(0, 3, 1, 2)}


class PhotoFiles(torch.utils.data.Dataset):
    """The photos, decoded and augmented with torchvision's tensor functions."""

    def __init__(self, directory: Path) -> None:
        from torchvision.transforms import v2

        self.paths = sorted(map(str, directory.iterdir()))
        self.augment = v2.Compose([v2.RandomResizedCrop(IMAGE_SIDE), v2.RandomHorizontalFlip()])

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> dict[str, Any]:
        from torchvision.io import decode_jpeg, read_file

        return {"data": self.augment(decode_jpeg(read_file(self.paths[index]))), "label": index % CLASS_COUNT}


def _open_torchvision(bench: Bench) -> Iterator[Batch]:
    photos, worker_count = PhotoFiles(_ensure_photos(bench) / "files"), count_usable_cores()
    sampler = torch.utils.data.RandomSampler(photos, num_samples=1 << 40)
    loader = torch.utils.data.DataLoader(photos, BATCH_SIZE, sampler=sampler, num_workers=worker_count, pin_memory=True)
    batches = iter(loader)
    for _ in range(loader.prefetch_factor * worker_count):  # the workers' first batches arrive together
        next(batches)
    for batch in batches:
        yield {name: tensor.to("cuda", non_blocking=True) for name, tensor in batch.items()}


def _repeat_one_batch() -> Iterator[Batch]:
    pixels = torch.randint(256, (BATCH_SIZE, IMAGE_SIDE, IMAGE_SIDE, 3), dtype=torch.uint8, device="cuda")
    labels = torch.arange(BATCH_SIZE, device="cuda")
    yield from itertools.repeat({"data": pixels.permute(0, 3, 1, 2), "label": labels})


@cache
def _make_training_step(model_name: str) -> Callable[[Batch], None]:
    """Return a warmed-up training step of a torchvision model: bfloat16, channels last, fused SGD."""
    import torchvision

    torch.backends.cudnn.benchmark = True
    model = torchvision.models.get_model(model_name).to("cuda", memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, fused=True)

    def train_step(batch: Batch) -> None:
        inputs = batch["data"].to(torch.bfloat16, memory_format=torch.channels_last) / 255
        with torch.autocast("cuda", torch.bfloat16):
            loss = torch.nn.functional.cross_entropy(model(inputs), batch["label"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    for batch in itertools.islice(_repeat_one_batch(), 10):
        train_step(batch)
    return train_step


@contextmanager
def _limit_cores(core_count: int | None) -> Iterator[None]:
    """Restrict every thread of this process, and the processes that it starts, to `core_count` cores."""

    def set_affinity(cores: list[int]) -> None:
        for thread_id in os.listdir("/proc/self/task"):
            try:
                os.sched_setaffinity(int(thread_id), cores)
            except ProcessLookupError:  # the thread has ended
                continue

    usable_cores = sorted(os.sched_getaffinity(0))
    set_affinity(usable_cores[:core_count])
    try:
        yield
    finally:
        set_affinity(usable_cores)


def _measure_rate(
    bench: Bench, open_loader: OpenLoader, model_name: str | None = None, core_count: int | None = None
) -> dict[str, float]:
    """Return the images a second that the loader delivers, to the training step of `model_name` if there is one."""
    train_step = _make_training_step(model_name) if model_name else lambda batch: None

    def consume_batches(seconds: float) -> float:
        image_count, start = 0, time.perf_counter()
        while time.perf_counter() - start < seconds / (5 if bench.quick else 1):
            batch = next(batches)
            train_step(batch)
            image_count += len(batch["data"])
        if batch["data"].is_cuda:
            torch.cuda.synchronize()
        return image_count / (time.perf_counter() - start)

    with _limit_cores(core_count):
        batches = open_loader()
        train_step(next(batches))
        consume_batches(WARM_UP_SECONDS)
        rate = consume_batches(MEASURED_SECONDS)
        batches.close()
    return {"images": rate}


def _build_thread_sides(bench: Bench) -> Iterator[Side]:
    thread_counts = [count for count in THREAD_COUNTS if count <= count_usable_cores()]
    for thread_count in thread_counts:
        measure = partial(_measure_rate, bench, partial(_open_mldpfs, bench, None, threads=thread_count))
        name = {THREAD_COUNTS[-1]: MLDPFS_SIDE, 1: ONE_THREAD}.get(thread_count, f"{thread_count} threads")
        yield Side(name, f"threads={thread_count}", measure, is_peer=False, prepare=partial(_ensure_photos, bench))


def _build_gpu_sides(model_name: str | None, core_count: int | None, bench: Bench) -> Iterator[Side]:
    if not (torch.cuda.is_available() and importlib.util.find_spec("torchvision")):
        print("  omitted: this case needs a CUDA device and torchvision", file=sys.stderr)
        return
    open_mldpfs = partial(_open_mldpfs, bench, "cuda")
    loaders = [
        (MLDPFS_SIDE, "device=cuda", partial(open_mldpfs, device="cuda")),
        ("mldpfs, decoding on the CPU", "defaults", open_mldpfs),
        ("mldpfs, from cached pixels", "cache_decoded=True", partial(open_mldpfs, cache_decoded=True)),
        (TORCHVISION, "one worker per core", partial(_open_torchvision, bench)),
    ]
    if model_name:
        loaders.append((NO_LOADER, "one batch on the GPU", _repeat_one_batch))
    for name, setting, open_loader in loaders:
        measure = partial(_measure_rate, bench, open_loader, model_name, core_count)
        yield Side(name, setting, measure, is_peer=name == TORCHVISION, prepare=partial(_ensure_photos, bench))


def _make_training_case(depth: int, core_count: int | None) -> Case:
    name, title = f"resnet{depth}", f"ResNet-{depth} training"
    if core_count:
        name, title = f"{name}-{core_count}-cores", f"{title} on {core_count} cores"
    metric = Metric("images", title, "images/s", 0.97, against=NO_LOADER)
    return Case(name, [metric], partial(_build_gpu_sides, f"resnet{depth}", core_count))


CASES = [
    Case("threads", [Metric("images", "JPEG on 16 threads", "images/s", 12, against=ONE_THREAD)], _build_thread_sides),
    Case("decode", [Metric("images", "JPEG on the GPU", "images/s", 2)], partial(_build_gpu_sides, None, None)),
    *(_make_training_case(depth, core_count) for depth in (50, 18) for core_count in (None, 4)),
]
