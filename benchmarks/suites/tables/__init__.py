"""Speed of importing tables to a local disk, against the peers' writers, and peak memory of the import."""

from __future__ import annotations

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.bench import Bench, read_into_page_cache
from benchmarks.cases import MLDPFS_SIDE, Case, Metric, Side
from benchmarks.suites.tables import sources

WRITERS = {"LitData": ("litdata_", "peers"), "Mosaic": ("mosaic", "mosaic"), "Lance": ("lance_", "peers")}
COPY_BYTES = 60 << 20


def _ensure_source(bench: Bench, name: str) -> tuple[Path, int]:
    """Generate the files of the format `name` on first use, and return their directory and row count."""
    row_count = sources.ROW_COUNTS[name] // (20 if bench.quick else 1)
    return bench.ensure_data(
        f"tables/{name}", partial(sources.generate_files, name, row_count), f"{row_count} rows"
    ), row_count


def _measure_import(bench: Bench, name: str, module: str, environment: str | None) -> dict[str, float]:
    directory, row_count = _ensure_source(bench, name)
    read_into_page_cache(directory)
    with bench.create_scratch_directory() as scratch:
        result = bench.call(
            f"{__name__}.sides.{module}:measure_import",
            environment=environment,
            env={"MLDPFS_CACHE_DIR": str(scratch / "cache")},
            paths=sorted(directory.glob(f"*.{name}")),
            target=scratch / "out",
        )
    if result["rows"] != row_count:
        raise RuntimeError(f"{result['rows']} rows of {row_count} were written")
    return {"rows": row_count / result["seconds"]}


def _build_sides(name: str, bench: Bench) -> Iterator[Side]:
    yield Side(
        MLDPFS_SIDE,
        "defaults",
        partial(_measure_import, bench, name, "mldpfs_", None),
        prepare=lambda: _ensure_source(bench, name),
    )
    for peer, (module, environment) in WRITERS.items():
        setting = "defaults" if peer == "Lance" else f"{os.cpu_count()} processes"
        yield Side(peer, setting, partial(_measure_import, bench, name, module, environment), is_peer=peer != "Lance")


def _measure_memory(bench: Bench, name: str) -> dict[str, float]:
    """Measure peak memory for 3 and 30 hard-linked copies. A column that differs per copy prevents deduplication."""
    directory, _ = _ensure_source(bench, name)
    paths = sorted(directory.glob(f"*.{name}"))
    paths, peaks = paths[: max(COPY_BYTES // paths[0].stat().st_size, 1)], []
    for copies in (3, 30):  # with fewer, the queues between the threads never fill
        with bench.create_scratch_directory() as scratch:
            for copy in range(copies):
                (scratch / f"in/{copy}").mkdir(parents=True)
                for path in paths:
                    os.link(path, scratch / f"in/{copy}" / path.name)
            env = {"MLDPFS_CACHE_DIR": str(scratch / "cache")}
            arguments = {"paths": [scratch / "in"], "format": name.replace("tar", "webdataset")}
            function = f"{__name__}.sides.mldpfs_:measure_import"
            peaks.append(bench.call(function, env=env, target=scratch / "out", pattern="{copy}/*", **arguments)["peak"])
    return {"peak": peaks[1] / 1e6, "growth": peaks[1] / peaks[0]}


def _build_speed_case(name: str) -> Case:
    return Case(name, [Metric("rows", f"Import {sources.TITLES[name]}", "rows/s", 2)], partial(_build_sides, name))


def _build_memory_case(name: str) -> Case:
    title = f"Import {sources.TITLES[name]}: memory"
    metrics = [
        Metric("growth", f"{title} at ten times the size", "x", 1.5, lower_is_better=True, against=None),
        Metric("peak", title, "MB", 1000, lower_is_better=True, against=None),
    ]
    return Case(
        f"memory-{name}", metrics, lambda bench: [Side(MLDPFS_SIDE, "defaults", partial(_measure_memory, bench, name))]
    )


CASES = [*map(_build_speed_case, sources.ROW_COUNTS), *map(_build_memory_case, sources.ROW_COUNTS)]
