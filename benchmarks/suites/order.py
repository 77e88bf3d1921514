"""Shuffle quality and cost: classes per batch, model accuracy, bytes fetched per machine, and start-up time."""

from __future__ import annotations

import resource
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

import mldpfs
from benchmarks.bench import Bench
from benchmarks.cases import MLDPFS_SIDE, Case, Metric, Side
from mldpfs.spec.manifest import Group
from mldpfs.stream.order.schedule import Schedule
from mldpfs.stream.order.shuffle import (
    EpochOrder,
    ShuffleParameters,
    choose_lane_count,
    choose_window_size,
    permute_blocks,
)
from mldpfs.table.storage.pages import SEGMENTS_PER_PAGE, read_pages, write_pages
from mldpfs.versions.commit.publisher import open_publisher
from mldpfs.versions.settings import Settings

BATCH_SIZE, CLASS_COUNT, RANKS_PER_MACHINE = 64, 1000, 8
CLASS_RANKS, FETCH_RANKS = (1, 8, 64), (1, 8, 64, 256, 1024)
PERMUTATION = "full permutation"
COMPACT_TABLES = {  # title, bytes in a row, key
    "numbers": ("rows of 14 numbers, with a key", 64, "id"),
    "tokens": ("token rows, without a key", 4096, None),
    "inline": ("1 kB cells, without a key", 1000, None),
    "cells": ("110 kB cells, with a key", 110_000, "id"),
}


def _import_classes(files_per_class: int, directory: Path) -> None:
    """Import files of 32 floats near their class's centre, about 75 per block, as with photographs."""
    rng = np.random.default_rng(0)
    for label, centre in enumerate(_generate_centres()):
        (directory / "files" / f"{label:04}").mkdir(parents=True)
        for index, point in enumerate(rng.normal(centre, 1, (files_per_class, 32)).astype(np.float32)):
            (directory / "files" / f"{label:04}" / str(index)).write_bytes(point.tobytes())
    mldpfs.import_data(directory / "files", directory / "store/classes", pattern="{label}/*", block_size=75 * 128)


def _write_sorted_classes(rows_per_class: int, directory: Path) -> None:
    """Write a table of such points in class order, with about one class in a block."""
    labels = np.arange(CLASS_COUNT * rows_per_class) // rows_per_class
    points = np.random.default_rng(0).normal(_generate_centres()[labels]).astype(np.float32)
    data = pa.array(map(np.ndarray.tobytes, points), pa.binary())
    mldpfs.write({"label": labels, "data": data}, directory / "store/classes", block_size=rows_per_class * 128)


def _generate_centres() -> np.ndarray:
    return np.random.default_rng(1).normal(0, 0.8, (CLASS_COUNT, 32))


def _measure_accuracy(batches: Iterator[tuple[np.ndarray, np.ndarray]]) -> float:
    """Train softmax regression by SGD on `batches`, and return its accuracy on new points, in percent."""
    weights = np.zeros((32, CLASS_COUNT), np.float32)
    for points, labels in batches:
        probabilities = np.exp((scores := points @ weights) - scores.max(1, keepdims=True))
        probabilities /= probabilities.sum(1, keepdims=True)
        probabilities[np.arange(len(labels)), labels] -= 1
        weights -= 0.02 * points.T @ probabilities
    labels = np.arange(20 * CLASS_COUNT) % CLASS_COUNT
    return 100 * float(
        np.mean((np.random.default_rng(2).normal(_generate_centres()[labels]) @ weights).argmax(1) == labels)
    )


def _build_quality_sides(name: str, publish: Callable[[int, Path], None], bench: Bench) -> Iterator[Side]:
    def prepare() -> Path:
        return bench.ensure_data(f"order/{name}", partial(publish, 10 if bench.quick else 50)) / "store/classes"

    def measure(use_mldpfs: bool) -> dict[str, float]:
        with bench.create_scratch_directory() as scratch:

            def iter_stream_batches(batch_size: int, **options: object) -> Iterator[tuple[np.ndarray, np.ndarray]]:
                for batch in mldpfs.Stream(prepare(), batch_size, encode="label", cache_dir=scratch, **options):
                    yield np.frombuffer(b"".join(batch["data"]), np.float32).reshape(-1, 32), batch["label"]

            def iter_permuted_batches(**_: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
                order = np.random.default_rng(0).permutation(len(labels))
                return (
                    (points[indices], labels[indices])
                    for indices in np.split(order, range(BATCH_SIZE, len(order), BATCH_SIZE))
                )

            [(points, labels)] = iter_stream_batches(1 << 20)
            epoch = partial(iter_stream_batches, BATCH_SIZE, shuffle=True) if use_mldpfs else iter_permuted_batches
            measurements = {"accuracy": _measure_accuracy(epoch())}
            for ranks in CLASS_RANKS:
                full_batches = (
                    batch_labels
                    for _, batch_labels in epoch(rank=ranks - 1, world_size=ranks)
                    if len(batch_labels) == BATCH_SIZE
                )
                measurements[f"classes-{ranks}"] = float(
                    np.mean([len(set(batch_labels.tolist())) for batch_labels in islice(full_batches, 200)])
                )
            return measurements

    yield Side(MLDPFS_SIDE, "defaults", partial(measure, True), prepare=prepare)
    yield Side(PERMUTATION, "in memory", partial(measure, False), is_peer=False)


def _simulate_fetch_ratios() -> dict[str, float]:
    """Return the maximum ratio of rows fetched to rows consumed by a machine, for each world size.

    The simulation uses the shape of ImageNet: 17,000 blocks of about 75 rows.
    """
    counts = np.random.default_rng(0).integers(38, 113, 17_000)
    measurements = {}
    for ranks in FETCH_RANKS:
        lanes = choose_lane_count(len(counts), BATCH_SIZE * ranks)
        shuffle = ShuffleParameters(0, lanes, choose_window_size(len(counts), lanes))
        blocks = permute_blocks(counts, shuffle, 0)
        order = EpochOrder(blocks, counts[blocks], shuffle, 0)
        schedule = Schedule(int(counts.sum()), BATCH_SIZE, ranks, BATCH_SIZE * ranks, drop_last=False)
        ratios = []
        for first_rank in range(0, ranks, RANKS_PER_MACHINE):
            machine_ranks = range(first_rank, min(first_rank + RANKS_PER_MACHINE, ranks))
            positions = np.concatenate(
                [
                    schedule.get_rank_positions(np.arange(schedule.micro_batch_count), rank, lanes)[0]
                    for rank in machine_ranks
                ]
            )
            ratios.append(counts[np.unique(order.piece_blocks[order.locate(positions)[1]])].sum() / len(positions))
        measurements[f"share-{ranks}"] = float(max(ratios))
    return measurements


def _publish_billion(directory: Path) -> None:
    """Publish a million blocks of 1,000 rows that all reference one object."""
    ref = directory / "billion"
    mldpfs.write(
        {"x": pa.FixedSizeListArray.from_arrays(np.zeros(1000 * 2048, np.int32), 2048)}, ref, cache_dir=directory
    )
    with open_publisher(ref, Settings(cache_dir=str(directory))) as publisher:
        base_manifest, copies = publisher.base.manifest, np.zeros(1_000_000, np.int64)

        def repeat_pages(pages: tuple, *per_page: int) -> tuple:
            return write_pages(publisher.uploader, read_pages(publisher.objects, pages).take(copies), *per_page)

        groups = (Group(("x",), repeat_pages(base_manifest.groups[0].pages, SEGMENTS_PER_PAGE)),)
        sizes = {"row_count": base_manifest.row_count * len(copies), "size": base_manifest.size * len(copies)}
        publisher.commit(
            lambda _: replace(base_manifest, blocks=repeat_pages(base_manifest.blocks), groups=groups, **sizes)
        )


def measure_startup(ref: str) -> dict[str, float]:
    """Measure the time and memory to the first batch, and the time to resume at 90% of the epoch."""
    stream_class, initial_rss, start = mldpfs.Stream, psutil.Process().memory_info().rss, time.perf_counter()
    stream = stream_class(ref, BATCH_SIZE, True, rank=5, world_size=64)
    next(iter(stream))
    measurements = {"first": time.perf_counter() - start}
    measurements["memory"] = (1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - initial_rss) / 1e6
    start = time.perf_counter()
    resumed = stream_class(ref, BATCH_SIZE, True, rank=3, world_size=48)
    resumed.load_state_dict({**stream.state_dict(), "position": 900_000_000})
    next(iter(resumed))
    return measurements | {"resume": time.perf_counter() - start}


def measure_provenance(ref: str) -> dict[str, float]:
    """Measure the time to list the rows of a late step, and to find the step of one of them."""
    stream = mldpfs.Stream(ref, BATCH_SIZE, True, rank=5, world_size=64)
    step, start = len(stream) * 9 // 10, time.perf_counter()
    row_index = stream.get_step_rows(step)["row_index"][0].as_py()
    measurements, start = {"rows": time.perf_counter() - start}, time.perf_counter()
    if (steps := stream.find_row_steps(row_index)) != [step]:
        raise RuntimeError(f"row {row_index} of step {step} was found in the steps {steps}")
    measurements["steps"], start = time.perf_counter() - start, time.perf_counter()
    mldpfs.trace(stream.state_dict(), step=step, store=str(Path(ref).parent))
    return measurements | {"trace": time.perf_counter() - start}


def _build_billion_sides(function_name: str, bench: Bench) -> Iterator[Side]:
    prepare = partial(bench.ensure_data, "order/billion", _publish_billion)

    def measure() -> dict[str, float]:
        with bench.create_scratch_directory() as scratch:
            return bench.call(
                f"{__name__}:{function_name}", env={"MLDPFS_CACHE_DIR": str(scratch)}, ref=prepare() / "billion"
            )

    yield Side(MLDPFS_SIDE, "defaults", measure, prepare=prepare)


def _write_compact_sources(size_bytes: int, directory: Path) -> None:
    """Write a Parquet file of about `size_bytes` for each of `COMPACT_TABLES`, sorted by its label."""
    rng = np.random.default_rng(0)
    for name, (_, row_bytes, _) in COMPACT_TABLES.items():
        ids = np.arange(size_bytes // row_bytes)
        offsets = np.arange(len(ids) + 1, dtype=np.int32) * row_bytes
        columns = {"id": ids, "label": ids * CLASS_COUNT // len(ids)}
        if name == "numbers":
            columns |= {f"feature_{index}": rng.random(len(ids), np.float32) for index in range(row_bytes // 4 - 4)}
        elif name == "tokens":
            columns["tokens"] = pa.ListArray.from_arrays(
                offsets // 4, rng.integers(0, 50_000, offsets[-1] // 4, np.int32)
            )
        else:
            buffers = [None, pa.py_buffer(offsets), pa.py_buffer(rng.bytes(offsets[-1]))]
            columns["data"] = pa.Array.from_buffers(pa.binary(), len(ids), buffers)
        pq.write_table(pa.table(columns), directory / f"{name}.parquet", row_group_size=len(ids) // 16)


def measure_compaction(source: str, ref: str, key: str | None) -> float:
    """Return the time to compact a table into hash order, divided by the time to import it."""
    warm_up_source = Path(ref).parent.with_name("warm-up.parquet")  # so that loading modules is not timed
    pq.write_table(pa.Table.from_batches([next(pq.ParquetFile(source).iter_batches(100))]), warm_up_source)
    mldpfs.import_data(warm_up_source, f"{ref}-warm-up", key=key)
    mldpfs.compact(f"{ref}-warm-up", hash_order=True)
    start = time.perf_counter()
    mldpfs.import_data(source, ref, key=key)
    import_seconds, start = time.perf_counter() - start, time.perf_counter()
    mldpfs.compact(ref, hash_order=True)
    return (time.perf_counter() - start) / import_seconds


def _build_compact_sides(bench: Bench) -> Iterator[Side]:
    prepare = partial(
        bench.ensure_data, "order/compact", partial(_write_compact_sources, (8 if bench.quick else 300) << 20)
    )

    def measure_table(name: str, key: str | None) -> float:
        with bench.create_scratch_directory() as scratch:
            return bench.call(
                f"{__name__}:measure_compaction",
                env={"MLDPFS_CACHE_DIR": str(scratch / "cache")},
                source=prepare() / f"{name}.parquet",
                ref=scratch / "store/table",
                key=key,
            )

    def measure() -> dict[str, float]:
        return {name: measure_table(name, key) for name, (_, _, key) in COMPACT_TABLES.items()}

    yield Side(MLDPFS_SIDE, "defaults", measure, prepare=prepare)


def _make_upper_bound(key: str, title: str, unit: str, limit: float) -> Metric:
    return Metric(key, title, unit, limit, lower_is_better=True, against=None)


def _make_single_side_factory(measure: Callable[[], dict[str, float]]) -> Callable[[Bench], list[Side]]:
    return lambda _: [Side(MLDPFS_SIDE, "defaults", measure)]


CASES = [
    Case(
        "quality",
        [
            *(
                Metric(
                    f"classes-{world_size}",
                    f"Classes in a rank's batch of 64, world size {world_size}",
                    "classes",
                    0.8,
                    False,
                    PERMUTATION,
                )
                for world_size in CLASS_RANKS
            ),
            Metric("accuracy", "Accuracy of a linear model on 1,000 classes", "%", 0.98, False, PERMUTATION),
        ],
        partial(_build_quality_sides, "classes", _import_classes),
    ),
    Case(
        "sorted",
        [
            Metric(
                f"classes-{size}",
                f"Classes in a batch of a sorted table, world size {size}",
                "classes",
                0.8,
                False,
                PERMUTATION,
            )
            for size in CLASS_RANKS
        ],
        partial(_build_quality_sides, "sorted", _write_sorted_classes),
    ),
    Case(
        "shares",
        [
            _make_upper_bound(
                f"share-{world_size}", f"Fetched by a machine, world size {world_size:,} (simulated)", "shares", 1.25
            )
            for world_size in FETCH_RANKS
        ],
        _make_single_side_factory(_simulate_fetch_ratios),
    ),
    Case(
        "billion",
        [
            _make_upper_bound("first", "First batch of a billion rows in a million blocks", "s", 1),
            _make_upper_bound("memory", "Memory for it", "MB", 200),
            _make_upper_bound("resume", "First batch after a resume there, on other ranks", "s", 1),
        ],
        partial(_build_billion_sides, "measure_startup"),
    ),
    Case(
        "provenance",
        [
            _make_upper_bound("rows", "Rows of a step of 4,096 among a billion rows", "s", 1),
            _make_upper_bound("steps", "Step of a row there", "s", 1),
            _make_upper_bound("trace", "Rows of that step from a saved state", "s", 1),
        ],
        partial(_build_billion_sides, "measure_provenance"),
    ),
    Case(
        "compact",
        [
            _make_upper_bound(name, f"`compact --hash-order` of {title}", "imports", 2)
            for name, (title, _, _) in COMPACT_TABLES.items()
        ],
        _build_compact_sides,
    ),
]
