"""Packed tokens a second from a warm local disk, against Zephon and Grain; and the padding that each method leaves."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.bench import Bench, read_into_page_cache
from benchmarks.cases import MLDPFS_SIDE, Case, Metric, Side
from benchmarks.suites.packing import documents

TOKEN_COUNT = 100_000_000
MODULES = {MLDPFS_SIDE: "mldpfs_", "Zephon": "zephon_", "Grain": "grain_"}
# The first setting of each peer is its fastest. `--sweep` runs the others too. A peer's best fit has the
# fewest open bins that were seen to fill 98%, because more are slower.
SETTINGS = {
    MLDPFS_SIDE: [{}],
    "Zephon": [
        {"source": "memory", "runner": "inline"},
        {"source": "memory", "runner": "threads"},
        {"source": "memory", "runner": "inline", "fetch_batch": 1024},
        {"source": "parquet", "runner": "inline"},
        {"source": "parquet", "runner": "threads"},
        {"source": "parquet", "runner": "process"},
        {"source": "parquet", "runner": "inline", "mtp_mode": True},
    ],
    "Grain": [
        {"threads": 0, "workers": 2},
        {"threads": 0, "workers": 0},
        {"threads": 16, "workers": 0},
    ],
}


def _ensure_documents(bench: Bench) -> Path:
    token_count = TOKEN_COUNT // (50 if bench.quick else 1)
    return bench.ensure_data("packing", partial(documents.write_documents, token_count), f"{token_count} tokens")


def _measure(bench: Bench, name: str, function: str, **arguments: object) -> dict[str, float]:
    directory = _ensure_documents(bench)
    read_into_page_cache(directory)
    return bench.call(
        f"{__name__}.sides.{MODULES[name]}:{function}",
        environment=None if name == MLDPFS_SIDE else "packing",
        env={"MLDPFS_CACHE_DIR": str(directory / "cache"), "ENABLE_PYGRAIN_PROMETHEUS_TELEMETRY": "false"},
        directory=directory,
        **arguments,
    )


def _build_sides(strategy: str, bench: Bench) -> Iterator[Side]:
    seconds = 0.2 if bench.quick else 2
    for name, settings in SETTINGS.items():
        for setting in settings if bench.sweep else settings[:1]:
            measure = partial(_measure, bench, name, "measure_packing", strategy=strategy, seconds=seconds, **setting)
            title = ", ".join(f"{key}={value}" for key, value in setting.items()) or "defaults"
            yield Side(name, title, measure, prepare=partial(_ensure_documents, bench))


def _build_bucket_sides(bench: Bench) -> Iterator[Side]:
    yield Side(MLDPFS_SIDE, "defaults", partial(_measure, bench, MLDPFS_SIDE, "measure_buckets"))


def _build_speed_metrics(title: str) -> list[Metric]:
    return [
        Metric("tokens", title, "tokens/s", 10),
        Metric("tokens", f"{title}, absolute", "tokens/s", 50e6, against=None),
    ]


CASES = [
    Case("concatenate", _build_speed_metrics("Concatenated packing"), partial(_build_sides, "concatenate")),
    Case(
        "best-fit",
        [*_build_speed_metrics("Best-fit packing"), Metric("fill", "Best-fit packing: fill", "%", 98, against=None)],
        partial(_build_sides, "best_fit"),
    ),
    Case(
        "buckets",
        [Metric("padding", "Length buckets: padding", "%", 5, lower_is_better=True, against=None)],
        _build_bucket_sides,
    ),
]
