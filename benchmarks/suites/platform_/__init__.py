"""Lookups, scans and changes on 10 million rows in S3, against Lance; and packages against their dataset."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

from benchmarks.bench import Bench, read_into_page_cache, touch_memory
from benchmarks.cases import MLDPFS_SIDE, Case, Metric, Side
from benchmarks.shaper import DELAY_SECONDS
from benchmarks.suites.platform_ import rows
from tests.support.proxy import Proxy

Measurements = dict[str, float]
FILES = "files"
_MODULES = {MLDPFS_SIDE: ("mldpfs_", None), "Lance": ("lance_", "peers"), FILES: ("files", None)}
_READERS = {"stream": "rows/s", "mount": "MB/s"}
_SHAPES = {"table": "a table", "files": "110 kB files"}
_PACKAGE_FUNCTION_PREFIXES = (*(f"measure_{reader}" for reader in _READERS), "count_selected_bytes")
_COLUMNS = {"key": "id", "index": "user"}


class Contender:
    """One system's datasets in S3, and a way to call its benchmark functions in a fresh process."""

    def __init__(self, bench: Bench, name: str, delayed: bool = True) -> None:
        self.bench, self.name, self.delayed = bench, name, delayed
        self.row_count = (5_000 if name == FILES else 10_000_000) // (25 if bench.quick else 1)
        self.prefix = f"platform-{name.lower()}"

    def prepare(self) -> None:
        def make(_: object) -> None:
            self.bench.get_s3().remove(self.prefix)
            self.call("create_datasets", env=self.bench.get_s3().env)

        self.bench.ensure_data(self.prefix, make, f"{self.row_count} rows, with packages")

    def call(self, function: str, env: dict[str, str] | None = None, **arguments: Any) -> Any:
        module, environment = (
            ("packages", None) if function.startswith(_PACKAGE_FUNCTION_PREFIXES) else _MODULES[self.name]
        )
        s3 = self.bench.get_s3(delayed=self.delayed)
        with self.bench.create_scratch_directory() as scratch:
            directories = {
                "MLDPFS_CACHE_DIR": scratch / "cache",
                "XDG_STATE_HOME": scratch / "state",
                "TMPDIR": scratch,
            }
            env = s3.env | {name: str(directory) for name, directory in directories.items()} | (env or {})
            arguments = {"url": s3.get_url(self.prefix), "row_count": self.row_count, **arguments}
            return self.bench.call(f"{__name__}.{module}:{function}", environment=environment, env=env, **arguments)

    def measure_traffic(self, function: str, **arguments: Any) -> tuple[int, int]:
        """Return the count and bytes of the read requests of `function`. Audit writes are excluded."""
        with closing(Proxy(self.bench.get_s3().minio.port)) as proxy:
            self.call(function, {"AWS_ENDPOINT_URL": proxy.endpoint}, **arguments)
            return len(proxy.list_requests("GET") + proxy.list_requests("HEAD")), proxy.count_downloaded_bytes()

    @contextmanager
    def switch_to_copy(self) -> Iterator[None]:
        """Use a hard-linked copy of the datasets inside the context, so that writes do not persist."""
        s3, original = self.bench.get_s3(), self.prefix
        self.prefix = f"{original}-copy"
        s3.remove(self.prefix)
        shutil.copytree(s3.get_directory(original), s3.get_directory(self.prefix), copy_function=os.link)
        try:
            yield
        finally:
            s3.remove(self.prefix)
            self.prefix = original


def _measure_lookups(contender: Contender) -> Measurements:
    """Measure the request count and latency of lookups by key and by index."""
    measurements, open_requests = {}, contender.measure_traffic("open_dataset")[0]
    for name, column in _COLUMNS.items():
        measurements[f"{name} requests"] = (
            contender.measure_traffic("time_lookups", column=column, later_count=0)[0] - open_requests
        )
        measurements[name], measurements[f"{name} later"] = contender.call(
            "time_lookups", column=column, later_count=rows.LATER_LOOKUPS
        )
    return measurements


def _measure_scans(contender: Contender) -> Measurements:
    """Time a full scan with an empty cache, and a second scan."""
    read_into_page_cache(contender.bench.get_s3().get_directory(contender.prefix))
    touch_memory(2 << 30)
    return dict(zip(("scan", "again"), contender.call("time_scans")))


def _measure_append_and_diff(contender: Contender) -> Measurements:
    """Time an append of 1% with and without a key, and the diff that follows."""
    with contender.switch_to_copy():
        measurements = {name: contender.call("time_append", name=name) for name in ("plain", "keyed")}
        downloaded_bytes = contender.measure_traffic("time_diff")[1]
        dataset_bytes = contender.row_count * rows.generate_rows(0, 1000).nbytes / 1000
        percentage = 100 * downloaded_bytes / dataset_bytes
        return measurements | {"diff": contender.call("time_diff"), "diff share": percentage}


def _measure_relabel(contender: Contender) -> Measurements:
    """Time an update of 1% of the labels."""
    with contender.switch_to_copy():
        return dict.fromkeys(("relabel", "relabel limit"), contender.call("time_relabel"))


def _build_side(
    name: str, contender: Contender, measure: Callable[[Contender], Measurements], is_peer: bool = True
) -> Side:
    def prepare_and_measure() -> Measurements:
        contender.prepare()
        return measure(contender)

    return Side(
        name,
        f"{1000 * DELAY_SECONDS:.0f} ms away" if contender.delayed else "loopback",
        prepare_and_measure,
        is_peer,
        contender.prepare,
    )


def _compare_with_lance(measure: Callable[[Contender], Measurements]) -> Callable[[Bench], list[Side]]:
    """Return a side factory that runs `measure` on mldpfs and on Lance."""
    return lambda bench: [_build_side(name, Contender(bench, name), measure) for name in (MLDPFS_SIDE, "Lance")]


def _compare_with_dataset(use_files: bool, function: str) -> Callable[[Bench], list[Side]]:
    """Return a side factory for two packages and their dataset, interleaved so that load affects them equally."""

    def build_sides(bench: Bench) -> list[Side]:
        contender, speeds = Contender(bench, FILES if use_files else MLDPFS_SIDE, delayed=False), {}

        def measure_packages(_: Contender) -> Measurements:
            speeds.update(contender.call(function, names=["keyed", "whole", "most"], seconds=0 if bench.quick else 15))
            return {name: speeds[name] for name in ("whole", "most")}

        def get_dataset_rates(_: Contender) -> Measurements:
            return dict.fromkeys(("whole", "most"), speeds["keyed"]) if speeds else {}

        return [
            _build_side(MLDPFS_SIDE, contender, measure_packages),
            _build_side("dataset", contender, get_dataset_rates, is_peer=False),
        ]

    return build_sides


def _build_selective_sides(bench: Bench) -> list[Side]:
    """Return the side that measures bytes downloaded per byte selected by a 5% package."""
    contenders = {
        "table": Contender(bench, MLDPFS_SIDE, delayed=False),
        "files": Contender(bench, FILES, delayed=False),
    }

    def prepare() -> None:
        for contender in contenders.values():
            contender.prepare()

    def measure() -> Measurements:
        prepare()
        measurements = {}
        for shape, contender in contenders.items():
            selected_bytes = contender.call("count_selected_bytes", name="few")
            for reader in _READERS:
                measurements[f"{reader} {shape}"] = (
                    contender.measure_traffic(f"measure_{reader}_rate", name="few")[1] / selected_bytes
                )
        return measurements

    return [Side(MLDPFS_SIDE, "empty cache", measure, prepare=prepare)]


_make_time_metric = partial(Metric, target=2, lower_is_better=True)
_make_upper_bound = partial(Metric, lower_is_better=True, against=None)

CASES = [
    Case(
        "lookup",
        [
            metric
            for name in _COLUMNS
            for metric in (
                _make_upper_bound(f"{name} requests", f"First lookup by {name}", "requests", 5),
                _make_time_metric(name, f"First lookup by {name}", "ms"),
                _make_time_metric(f"{name} later", f"Each of the next {rows.LATER_LOOKUPS} lookups by {name}", "ms"),
            )
        ],
        _compare_with_lance(_measure_lookups),
    ),
    Case(
        "scan",
        [_make_time_metric("scan", "Scan every column, cold", "s"), _make_time_metric("again", "Scan again", "s")],
        _compare_with_lance(_measure_scans),
    ),
    Case(
        "append",
        [
            _make_time_metric("plain", "Append 1%", "s"),
            _make_time_metric("keyed", "Append 1%, with a unique key and two indexes", "s"),
            _make_time_metric("diff", "Diff after that", "s"),
            _make_upper_bound("diff share", "Diff after that", "% of the bytes", 3),
        ],
        _compare_with_lance(_measure_append_and_diff),
    ),
    Case(
        "relabel",
        [_make_upper_bound("relabel limit", "Relabel 1%", "s", 5), _make_time_metric("relabel", "Relabel 1%", "s")],
        _compare_with_lance(_measure_relabel),
    ),
    *(
        Case(
            f"{reader}-{shape}",
            [
                Metric("whole", f"{reader.title()} a package of {title}", _READERS[reader], 0.9, against="dataset"),
                Metric(
                    "most", f"{reader.title()} a package of 90% of {title}", _READERS[reader], 0.9, against="dataset"
                ),
            ],
            _compare_with_dataset(shape == "files", f"measure_{reader}_medians"),
        )
        for reader in _READERS
        for shape, title in _SHAPES.items()
    ),
    Case(
        "selective",
        [
            _make_upper_bound(
                f"{reader} {shape}", f"{reader.title()} a package of a scattered 5% of {title}", "bytes per byte", 1.25
            )
            for reader in _READERS
            for shape, title in _SHAPES.items()
        ],
        _build_selective_sides,
    ),
]
