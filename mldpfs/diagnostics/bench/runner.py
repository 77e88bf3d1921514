"""Runs the stages of `mldpfs bench` and builds its report.

All reads use a scratch cache on the same disk as the user's cache, which is neither read nor changed. Each stage runs
in its own process, so that it starts with nothing in memory and can be killed, with its downloads, at the timeout.
"""

import multiprocessing
import os
import shutil
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from typing_extensions import Unpack

from mldpfs.api.mount import mount, mounts, unmount
from mldpfs.cache.disk import DiskCache
from mldpfs.diagnostics.bench.bottleneck import find_cold_bottleneck, find_warm_bottleneck
from mldpfs.diagnostics.bench.measurements import (
    BenchPlan,
    Measurement,
    NamedResults,
    time_mount,
    time_store,
    time_stream,
)
from mldpfs.errors import Conflict, InvalidArgument, MldpfsError, StoreUnavailable
from mldpfs.fuse.checks import check_fuse
from mldpfs.fuse.mount_control import resolve_mount_path
from mldpfs.fuse.mount_table import find_mount
from mldpfs.images.cores import count_usable_cores
from mldpfs.runtime.file_locks import open_lock_file, try_lock
from mldpfs.spec.byte_sizes import format_size
from mldpfs.spec.refs import RefLike
from mldpfs.versions.settings_keywords import SettingsKeywords

MAX_SECONDS = 600
GRACE_SECONDS = 30.0  # for process start-up, and for a read that is in progress when the time limit passes
_MAX_SCRATCH_BYTES = 16 << 30
_MAX_FETCH_RATIO = 3  # bytes fetched per byte delivered, above which a run was still prefetching


def run_benchmark(
    ref: RefLike,
    *,
    seconds: float = 3,
    batch_size: int = 64,
    images: str | None = None,
    columns: Sequence[str] | None = None,
    where: str | None = None,
    split: str | None = None,
    by_mount: bool = True,
    announce: Callable[[str], object] = lambda _: None,
    **settings: Unpack[SettingsKeywords],
) -> dict[str, Any]:
    """Measure a stream, a mount, the store and the cache's disk, and return the report that `--json` prints.

    `seconds` is the length of each measurement. `images` names a column to decode, crop and flip to 224 x 224.
    `announce` is called with the name of each stage as it starts.
    """
    if not 0 < seconds <= MAX_SECONDS:
        raise InvalidArgument(f"`seconds=` must be above 0 and at most {MAX_SECONDS}, not {seconds}")
    user_cache = DiskCache(settings.get("cache_dir"), settings.get("cache_size"))
    notes: list[str] = []
    with _reserve_scratch_cache(user_cache) as scratch_directory:
        scratch_bytes = min(user_cache.max_bytes, shutil.disk_usage(user_cache.root).free // 4, _MAX_SCRATCH_BYTES)
        selection = {"columns": columns, "where": where, "split": split}
        scratch_settings = {**settings, "cache_dir": str(scratch_directory), "cache_size": scratch_bytes}
        plan = BenchPlan(str(ref), seconds, batch_size, images, selection, scratch_settings, scratch_bytes // 2)

        announce("Streaming")
        results = _run_in_subprocess("stream", time_stream, plan, notes)
        if "dataset" not in results:
            raise StoreUnavailable(f"{ref} did not open in {_compute_timeout(plan):.0f} s: run `mldpfs doctor`")
        plan = replace(plan, ref=results["dataset"]["ref"])
        if by_mount:
            shutil.rmtree(scratch_directory, ignore_errors=True)
            announce("Reading through a mount")
            try:
                results |= _measure_mount(plan, _get_mount_point(user_cache), notes)
            except (MldpfsError, OSError) as error:
                notes.append(f"The mount was not measured: {error}")
        shutil.rmtree(scratch_directory, ignore_errors=True)
        announce("Timing the store and the disk alone")
        results |= _run_in_subprocess("store", time_store, plan, notes)
    return _build_report(results, plan, user_cache.max_bytes, notes)


def _build_report(results: dict[str, Any], plan: BenchPlan, cache_limit: int, notes: list[str]) -> dict[str, Any]:
    """Combine the results of the stages, and add the bottleneck of each measurement and notes on misleading ones."""
    core_count, store_rates, disk_rate = count_usable_cores(), results.get("store"), results.get("disk")
    in_place, runs = results["dataset"]["in_place"], []
    for name, measurement in results.items():
        if not isinstance(measurement, Measurement):
            continue
        reader_type, cache_state = name.split()
        decodes_images = reader_type == "stream" and bool(plan.images)
        run = {"by": reader_type, "state": cache_state, **measurement.to_dict()}
        if cache_state == "cold" and not in_place:
            limit, explanation = find_cold_bottleneck(measurement, store_rates, disk_rate, core_count, decodes_images)
            if measurement.fetched_bytes > _MAX_FETCH_RATIO * measurement.size_bytes:
                amounts = f"{format_size(measurement.fetched_bytes)} to deliver {format_size(measurement.size_bytes)}"
                notes.append(f"The cold {reader_type} fetched {amounts}: it was still prefetching, so raise --seconds.")
        else:
            if in_place:  # a local store's compressed objects count as fetched, although they are only decompressed
                measurement = measurement._replace(fetched_bytes=0)
            limit, explanation = find_warm_bottleneck(measurement, reader_type == "mount", decodes_images, core_count)
        runs.append(run | {"limit": limit, "why": explanation})
    if in_place:
        notes.append("The store is read in place, so even a cold run may find its files in the system's memory.")
    elif results["dataset"]["bytes"] > cache_limit:
        notes.append("The data is larger than the cache, so later epochs will run at about the cold rate too.")
    return {
        **results["dataset"],
        "cores": core_count,
        "runs": runs,
        "store": store_rates,
        "disk_bytes_per_second": disk_rate,
        "listed_files_per_second": results.get("listing"),
        "notes": notes,
    }


@contextmanager
def _reserve_scratch_cache(user_cache: DiskCache) -> Iterator[Path]:
    """Lock and yield an empty scratch directory on the disk of `user_cache`, and remove it on exit.

    Its name is fixed, so that each run cleans up after a previous one that was killed.
    """
    user_cache.prepare()
    scratch_directory, mount_point = user_cache.root / "bench", _get_mount_point(user_cache)

    def clear() -> None:
        if find_mount(resolve_mount_path(mount_point)):
            unmount(mount_point, lazy=True)
        shutil.rmtree(scratch_directory, ignore_errors=True)
        with suppress(FileNotFoundError):
            mount_point.rmdir()

    with open_lock_file(user_cache.root / "bench.lock") as lock:
        if not try_lock(lock):
            raise Conflict("another `mldpfs bench` is running, and each would slow the other: wait for it")
        clear()
        try:
            yield scratch_directory
        finally:
            clear()


def _get_mount_point(user_cache: DiskCache) -> Path:
    return user_cache.root / "bench-mount"


def _measure_mount(plan: BenchPlan, directory: Path, notes: list[str]) -> dict[str, Any]:
    """Mount the dataset at `directory`, and return the results of `time_mount`."""
    check_fuse()
    with mount(plan.ref, directory, where=plan.selection["where"], split=plan.selection["split"], **plan.settings):
        daemon_pid = mounts(directory)[0]["pid"]
        try:
            return _run_in_subprocess("mount", time_mount, plan, notes, directory, daemon_pid)
        finally:
            os.kill(daemon_pid, signal.SIGKILL)  # stops its downloads, which would disturb the next stage
            unmount(directory, lazy=True)


def _compute_timeout(plan: BenchPlan) -> float:
    """Return the time limit of one stage, in seconds."""
    return 4 * plan.seconds + GRACE_SECONDS


def _run_in_subprocess(
    label: str, stage: Callable[..., NamedResults], plan: BenchPlan, notes: list[str], *arguments: Any
) -> dict[str, Any]:
    """Run `stage(plan, *arguments)` in a new process, and return the results that it yields before the timeout.

    If it times out or dies, a note that names `label` is appended to `notes`.
    """
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_send_results, args=(sender, stage, plan, *arguments), daemon=True)
    results: dict[str, Any] = {}
    with receiver:
        with sender:
            process.start()
        deadline = time.monotonic() + _compute_timeout(plan)
        try:
            while receiver.poll(max(deadline - time.monotonic(), 0)):
                message = receiver.recv()
                if isinstance(message, Exception):
                    raise message
                if message is None:
                    return results
                results[message[0]] = message[1]
            reason = f"ran out of time after {_compute_timeout(plan):.0f} s: raise --seconds"
        except EOFError:
            reason = "was killed, perhaps for lack of memory"
        finally:
            process.kill()
            process.join(1)  # a process that is blocked on the mount exits only after the daemon does
    notes.append(f"Timing the {label} {reason}.")
    return results


def _send_results(pipe: Connection, stage: Callable[..., NamedResults], *arguments: Any) -> None:
    """Send each result of `stage` through `pipe`, followed by None or by the exception that ended it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    try:
        for result in stage(*arguments):
            pipe.send(result)
        pipe.send(None)
    except Exception as error:
        pipe.send(error)
