"""JPEGs to augmented 224 x 224 batches, with and without cached pixels, beside the fastest peers and SPDL.

The data, the consumer and the other peers are those of the loader suite. The side with cached pixels reads the first
8,000 photos, whose 4.5 GB of pixels it keeps in a scratch cache: all 40,960 would need 23 GB. SPDL's
`decoder=ffmpeg` needs FFmpeg's shared libraries.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

from benchmarks.bench import Bench, read_into_page_cache
from benchmarks.cases import MLDPFS_SIDE, Case, Metric, Side
from benchmarks.suites import loader
from benchmarks.suites.loader import settings
from benchmarks.suites.loader.settings import Setting, expand_grid

CACHED_ROW_COUNT = 8000
CACHE_SIZE = "12GB"  # of which the stream reserves 4.5 GB for the encoded files
METRICS = [
    Metric("uncached", "JPEG to augmented 224 x 224, warm", "rows/s", 2),
    Metric("cached", "JPEG to augmented 224 x 224, later epochs with cache_decoded", "rows/s", 6),
]
WORKLOAD = loader.Workload("jpeg", "photos", METRICS, decode=True)


def _measure_own_side(
    bench: Bench, module: str, environment: str | None, location: str, row_count: int, setting: Setting
) -> float:
    """Return the rows a second of the side in this package's `module`."""
    with bench.create_scratch_directory() as scratch:
        measurements = bench.call(
            f"{__name__}.{module}:measure_loader",
            environment=environment,
            env={},
            location=location,
            shape=WORKLOAD.shape,
            row_count=row_count,
            decode=True,
            scratch=scratch,
            seconds=loader._get_duration(bench, WORKLOAD),
            setting=setting,
        )
    return measurements["rows"]


@cache
def _get_pixel_cache(bench: Bench) -> Path:
    """Return a cache directory that lasts for all rounds of a run, so that only the first fills it."""
    return bench.enter_context(bench.create_scratch_directory())


def _measure_cached(bench: Bench) -> dict[str, float]:
    location = loader._prepare_dataset(bench, WORKLOAD, MLDPFS_SIDE, {})
    setting = {"cache_dir": str(_get_pixel_cache(bench)), "cache_size": CACHE_SIZE}
    row_count = CACHED_ROW_COUNT // (8 if bench.quick else 1)
    return {"cached": _measure_own_side(bench, "cached_pixels", None, location, row_count, setting)}


def _measure_spdl(bench: Bench, setting: Setting) -> dict[str, float]:
    location = loader._prepare_dataset(bench, WORKLOAD, "HF", {"chunk_mb": 64})  # plain Arrow files
    read_into_page_cache(Path(location))
    rate = _measure_own_side(bench, "spdl_", "spdl", location, loader._get_row_count(bench, WORKLOAD.shape), setting)
    return {"uncached": rate, "cached": rate}


def _measure_loader_side(bench: Bench, side: str, setting: Setting) -> dict[str, float]:
    rate = loader._measure_side(bench, WORKLOAD, side, setting)["rows"]
    return {"uncached": rate} if side == MLDPFS_SIDE else {"uncached": rate, "cached": rate}


def _format_setting(setting: dict[str, Any]) -> str:
    return " ".join(f"{key}={value}" for key, value in setting.items()) or "defaults"


def _build_sides(bench: Bench) -> Iterator[Side]:
    if bench.sweep:
        peers = [
            (peer, setting)
            for peer in loader.TORCH_PEERS
            for setting in settings.list_sweep_settings(peer, WORKLOAD.shape, remote=False, decode=True)
        ]
        spdl_settings = expand_grid(threads=[2, 3], decoder=["ffmpeg", "torchvision"])
    else:
        peers = [("LitData", {"chunk_mb": 64, "workers": 2, "backend": "process", "decoder": "torchvision"})]
        spdl_settings = expand_grid(threads=2, decoder=["ffmpeg", "torchvision"])
    for side, setting in [(MLDPFS_SIDE, {}), *peers]:
        prepare = partial(loader._prepare_dataset, bench, WORKLOAD, side, setting)
        yield Side(side, _format_setting(setting), partial(_measure_loader_side, bench, side, setting), prepare=prepare)
    yield Side(MLDPFS_SIDE, "cache_decoded=True", partial(_measure_cached, bench))
    for setting in spdl_settings:
        yield Side("SPDL", _format_setting(setting), partial(_measure_spdl, bench, setting))


CASES = [Case("jpeg", METRICS, _build_sides)]
