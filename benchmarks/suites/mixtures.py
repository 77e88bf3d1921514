"""The time to a mixture's first batch: with many sources behind a delay, and after a resume late in a run."""

from __future__ import annotations

import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

import mldpfs
from benchmarks.bench import Bench
from benchmarks.cases import MLDPFS_SIDE, Case, Metric, Side

RESUME_STEP = 1_000_000
TOKEN_SOURCES = ("web", "code", "math")


def _write_small_sources(bench: Bench, source_count: int, directory: Path) -> None:
    rng = np.random.default_rng(0)
    for index in range(source_count):
        mldpfs.write({"x": rng.integers(0, 1 << 30, 4096)}, directory / f"source{index}")
    bench.get_s3().upload(directory, "mixtures")


def _write_token_sources(document_count: int, directory: Path) -> None:
    rng = np.random.default_rng(0)
    for name in TOKEN_SOURCES:
        offsets = np.append(0, rng.lognormal(6, 1, document_count).astype(np.int32).cumsum()).astype(np.int32)
        tokens = pa.ListArray.from_arrays(offsets, rng.integers(2, 50_000, offsets[-1], np.int32))
        mldpfs.write({"tokens": tokens}, directory / name)


def time_first_batch(store: str, source_count: int, cache_dir: str) -> float:
    """Return the seconds from opening a mixture of `source_count` sources to its first batch."""
    start_time = time.perf_counter()
    mix = mldpfs.Mix({f"source{index}@1": 1 for index in range(source_count)})
    next(iter(mldpfs.Stream(mix, 64, shuffle=True, store=store, cache_dir=cache_dir)))
    return time.perf_counter() - start_time


def _open_packed_mixture(store: str, cache_dir: str, world_size: int) -> mldpfs.Stream:
    schedule = {step: {"web": 1, "code": 1, "math": step / RESUME_STEP} for step in range(1, RESUME_STEP, 100_000)}
    mix = mldpfs.Mix({"web": 0.7, "code": 0.3}, schedule=schedule, endless=True)
    pack = mldpfs.Pack("tokens", 4096, eos=1)
    return mldpfs.Stream(
        mix, 256 // world_size, shuffle=True, pack=pack, rank=0, world_size=world_size, store=store, cache_dir=cache_dir
    )


def save_late_state(store: str, cache_dir: str) -> dict[str, object]:
    """Return the state of 8 ranks at `RESUME_STEP`."""
    stream = _open_packed_mixture(store, cache_dir, world_size=8)
    stream.skip_steps(RESUME_STEP)
    return stream.state_dict()


def time_resume(store: str, cache_dir: str, state: dict[str, object]) -> float:
    """Return the seconds from opening a stream on one of 16 ranks to its first batch after `state`."""
    start_time = time.perf_counter()
    stream = _open_packed_mixture(store, cache_dir, world_size=16)
    stream.load_state_dict(state)
    next(iter(stream))
    return time.perf_counter() - start_time


def _list_open_sides(bench: Bench) -> Iterator[Side]:
    source_count = 10 if bench.quick else 200
    prepare = partial(bench.ensure_data, "mixtures-small", partial(_write_small_sources, bench, source_count))

    def measure() -> dict[str, float]:
        prepare()
        s3 = bench.get_s3(delayed=True)
        with bench.create_scratch_directory() as cache:
            arguments = {"store": s3.get_url("mixtures"), "source_count": source_count, "cache_dir": str(cache)}
            return {"seconds": bench.call(f"{__name__}:time_first_batch", env=s3.env, **arguments)}

    yield Side(MLDPFS_SIDE, "", measure, prepare=prepare)


def _list_resume_sides(bench: Bench) -> Iterator[Side]:
    prepare = partial(
        bench.ensure_data, "mixtures-tokens", partial(_write_token_sources, 500 if bench.quick else 40_000)
    )

    def measure() -> dict[str, float]:
        store = str(prepare())
        with bench.create_scratch_directory() as cache:
            state = bench.call(f"{__name__}:save_late_state", env={}, store=store, cache_dir=str(cache / "saved"))
            arguments = {"store": store, "cache_dir": str(cache / "resumed"), "state": state}
            return {"seconds": bench.call(f"{__name__}:time_resume", env={}, **arguments)}

    yield Side(MLDPFS_SIDE, "", measure, prepare=prepare)


def _make_time_metric(title: str, max_seconds: float) -> list[Metric]:
    return [Metric("seconds", title, "s", max_seconds, lower_is_better=True, against=None)]


CASES = [
    Case("open", _make_time_metric("First batch of a mixture of 200 sources, S3 with delay", 3), _list_open_sides),
    Case("resume", _make_time_metric("First batch of a packed mixture at step 1,000,000", 1), _list_resume_sides),
]
