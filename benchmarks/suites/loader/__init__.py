"""Shuffled batches through PyTorch and tf.data: warm from a local directory, and the first epoch from S3 over TLS."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.bench import Bench, read_into_page_cache, touch_memory
from benchmarks.cases import MLDPFS_SIDE, Case, Metric, Side
from benchmarks.memory_limit import create_memory_cgroup, evict_from_page_cache
from benchmarks.suites.loader import settings, shapes
from benchmarks.suites.loader.settings import LAYOUT_KEYS, Setting

MLDPFS_LAYOUT_VERSION = "1"  # increase it to rebuild the data when the writer lays rows out differently
WARM_SECONDS = 1.5
DECODE_SECONDS = 4.0
COLD_SECONDS = 10.0  # after the first batch; long enough to finish, because parallel downloads end in bursts
DISK_SECONDS = 3.0
COLD_MEMORY_BYTES = 2 << 30
CONSUMER_SIDE = "consumer alone"

# Each side's module under sides/, and its environment.
TORCH_PEERS = {
    "LitData": ("litdata_", "peers"),
    "Mosaic": ("mosaic", "mosaic"),
    "WebDataset": ("webdataset_", "peers"),
    "HF": ("hf_datasets", "peers"),
    "Lance": ("lance_", "peers"),
}
TENSORFLOW_PEERS = {"TFRecord": ("tfrecord", None)}
WRITERS = TORCH_PEERS | TENSORFLOW_PEERS | {MLDPFS_SIDE: ("mldpfs_", None)}


@dataclass(frozen=True)
class Workload:
    name: str
    shape: str
    metrics: list[Metric]
    decode: bool = False
    tensorflow: bool = False
    remote: bool = False
    delayed: bool = False
    cache_size: str | None = None
    memory_limit_bytes: int | None = None
    batch_size: int | None = None  # in place of the shape's
    step_seconds: float | None = None  # of a simulated accelerator

    @property
    def blobs(self) -> bool:
        return shapes.SHAPES[self.shape].dtype is None and not self.decode


def _get_row_count(bench: Bench, shape: str) -> int:
    rows = shapes.SHAPES[shape]
    return max(rows.row_count // 8, 2 * rows.batch_size) if bench.quick else rows.row_count


def _ensure_dataset(bench: Bench, side: str, shape: str, layout: Setting, remote: bool) -> str:
    """Return the path or URL of `shape` in the format of `side`, writing it on first use."""
    name = "loader/" + "-".join(map(str, [shape, side, *layout.values()]))
    version = MLDPFS_LAYOUT_VERSION if side == MLDPFS_SIDE else ""

    def write(target: Path | str, env: dict[str, str]) -> None:
        source = bench.ensure_data(
            f"loader/{shape}",
            lambda directory: shapes.generate_table(shape, _get_row_count(bench, shape), directory / "rows"),
        )
        module, environment = WRITERS[side]
        with bench.create_scratch_directory() as scratch:
            arguments = {"source": source / "rows", "target": target, **layout}
            bench.call(
                f"{__name__}.sides.{module}:write_dataset",
                environment=environment,
                env=env | _build_cache_environment(scratch),
                **arguments,
            )

    def publish(_: Path) -> None:
        s3.remove(name)
        if side == MLDPFS_SIDE:
            write(s3.get_url(name), s3.env)
        else:
            s3.upload(Path(_ensure_dataset(bench, side, shape, layout, remote=False)), name)

    if not remote:
        return str(bench.ensure_data(name, partial(write, env={}), version))
    s3 = bench.get_s3(tls=True)
    bench.ensure_data(f"{name}-on-s3", publish, version)
    read_into_page_cache(s3.get_directory(name))
    return s3.get_url(name)


def _build_cache_environment(scratch: Path) -> dict[str, str]:
    return {"MLDPFS_CACHE_DIR": str(scratch / "mldpfs"), "LITDATA_CACHE_DIR": str(scratch / "litdata")}


def _prepare_dataset(bench: Bench, workload: Workload, side: str, setting: Setting) -> str:
    """Return the location of the dataset that `setting` reads, writing it on first use."""
    layout = {key: value for key, value in setting.items() if key in LAYOUT_KEYS}
    return _ensure_dataset(
        bench, MLDPFS_SIDE if side == CONSUMER_SIDE else side, workload.shape, layout, workload.remote
    )


def _get_duration(bench: Bench, workload: Workload) -> float:
    """Return the duration of one measurement, in seconds."""
    if workload.remote:
        seconds = COLD_SECONDS
    elif workload.memory_limit_bytes:
        seconds = DISK_SECONDS
    elif workload.decode:
        seconds = DECODE_SECONDS
    else:
        seconds = WARM_SECONDS
    if bench.quick:
        return seconds / 5
    return seconds / 3 if bench.sweep else seconds


def _measure_side(bench: Bench, workload: Workload, side: str, setting: Setting) -> dict[str, float]:
    """Run one loader with one setting in a fresh process, and return its values by metric key."""
    location = _prepare_dataset(bench, workload, side, setting)
    if workload.remote:
        touch_memory(COLD_MEMORY_BYTES)
    elif workload.memory_limit_bytes:
        evict_from_page_cache(Path(location))
        touch_memory(COLD_MEMORY_BYTES)
    else:
        read_into_page_cache(Path(location))
    mldpfs_module = "mldpfs_tensorflow" if workload.tensorflow else "mldpfs_torch"
    module, environment = (WRITERS | {MLDPFS_SIDE: (mldpfs_module, None), CONSUMER_SIDE: ("consumer_alone", None)})[
        side
    ]
    memory_limit = create_memory_cgroup(workload.memory_limit_bytes) if workload.memory_limit_bytes else nullcontext()
    with bench.create_scratch_directory() as scratch, memory_limit as cgroup:
        measurements = bench.call(
            f"{__name__}.sides.{module}:measure_loader",
            environment=environment,
            env=(bench.get_s3(tls=True, delayed=workload.delayed).env if workload.remote else {})
            | _build_cache_environment(scratch),
            location=location,
            shape=workload.shape,
            row_count=_get_row_count(bench, workload.shape),
            decode=workload.decode,
            scratch=scratch,
            seconds=_get_duration(bench, workload),
            setting={key: value for key, value in setting.items() if key not in LAYOUT_KEYS},
            batch_size=workload.batch_size,
            step_seconds=workload.step_seconds,
            cgroup=cgroup,
        )
    keys = {metric.key for metric in workload.metrics} & _list_comparisons(side, setting)
    return measurements | dict.fromkeys(keys, measurements["rows"])


def _list_comparisons(side: str, setting: Setting) -> set[str]:
    """Return the keys of the metrics that compare only some settings, and in which `setting` takes part."""
    keys = set() if "buffer" in setting else {"unbuffered"}
    if side == MLDPFS_SIDE:
        return keys | ({"views"} if setting.get("views") else {"bytes", "bytes_against_views"})
    return keys | {"views", "bytes_against_views" if setting.get("views") else "bytes"}


def _build_sides(workload: Workload, bench: Bench) -> Iterator[Side]:
    settings_by_side = {MLDPFS_SIDE: [{}, {"views": True}] if workload.blobs else [{}]}
    for peer in TENSORFLOW_PEERS if workload.tensorflow else TORCH_PEERS:
        settings_by_side[peer] = (settings.list_sweep_settings if bench.sweep else settings.list_best_settings)(
            peer, workload.shape.removesuffix("-small"), workload.remote, workload.decode
        )
    if any(metric.against == CONSUMER_SIDE for metric in workload.metrics):
        settings_by_side[CONSUMER_SIDE] = [{"views": True}]
    if workload.cache_size:
        settings_by_side = {
            side: [setting | {"cache_size": workload.cache_size} for setting in settings_by_side[side]]
            for side in (MLDPFS_SIDE, "LitData")  # the others have no cache with a limit, or are far slower
        }
    for side, candidates in settings_by_side.items():
        for setting in candidates:
            label = " ".join(f"{key}={value}" for key, value in setting.items()) or "defaults"
            job = bench, workload, side, setting
            yield Side(
                side, label, partial(_measure_side, *job), side != CONSUMER_SIDE, partial(_prepare_dataset, *job)
            )


def _make_accelerator_metric(model: str) -> Metric:
    return Metric("accelerators", f"Simulated H100s kept 90% busy, MLPerf-style {model}", "accelerators", 2)


def _make_rate_metric(title: str, target: float, key: str = "rows") -> Metric:
    return Metric(key, title, "rows/s", target)


def _build_s3_workloads(name: str, shape: str) -> list[Workload]:
    """Return the two first-epoch workloads of `shape`: without and with added latency."""
    first = Metric("first", f"First batch from S3 with delay, {name}", "s", 1, lower_is_better=True)
    delayed = [_make_rate_metric(f"First epoch from S3 with delay, {name}", 2), first]
    return [
        Workload(f"{name}-s3", shape, [_make_rate_metric(f"First epoch from S3, {name}", 2)], remote=True),
        Workload(f"{name}-s3-delay", shape, delayed, remote=True, delayed=True),
    ]


WORKLOADS = [
    Workload(
        "table",
        "table",
        [
            _make_rate_metric("Table rows, warm", 2.5),
            _make_rate_metric("Table rows, warm, HF without its buffer", 10, "unbuffered"),
        ],
    ),
    Workload("tokens", "tokens", [_make_rate_metric("Token rows, warm", 3)]),
    Workload("tokens-tf", "tokens", [_make_rate_metric("Token rows through tf.data, warm", 2)], tensorflow=True),
    Workload(
        "blobs",
        "photos",
        [
            _make_rate_metric("Blobs as views, warm", 2, "views"),
            Metric("views", "Blobs as views, warm, beside no loader", "rows/s", 0.9, against=CONSUMER_SIDE),
            _make_rate_metric("Blobs as bytes, warm, beside peers' views", 1, "bytes_against_views"),
            _make_rate_metric("Blobs as bytes, warm, beside peers' bytes", 2, "bytes"),
        ],
    ),
    Workload("resnet", "photos", [_make_accelerator_metric("ResNet-50")], batch_size=400, step_seconds=0.224),
    Workload(
        "blobs-disk",
        "photos",
        [_make_rate_metric("Blobs, larger than the page cache", 2)],
        memory_limit_bytes=1536 << 20,
    ),
    Workload("unet", "volumes", [_make_accelerator_metric("3D U-Net")], step_seconds=0.323),
    *_build_s3_workloads("blobs", "photos-small"),
    *_build_s3_workloads("tokens", "tokens-small"),
    Workload(
        "blobs-small-cache",
        "photos-small",
        [_make_rate_metric("Blobs from S3, larger than the disk cache", 2)],
        remote=True,
        cache_size="200MB",
    ),
]
CASES = [Case(workload.name, workload.metrics, partial(_build_sides, workload)) for workload in WORKLOADS]
