"""The shared cache: a cold client of a warm server, the server against nginx, and a server failure mid-epoch."""

from __future__ import annotations

import http.client
import os
import random
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path

import mldpfs
import mldpfs.cache.shared_client
import mldpfs.store.s3
import mldpfs.stream.stream
from benchmarks.bench import Bench, touch_memory
from benchmarks.cases import MLDPFS_SIDE, Case, Metric, Side
from benchmarks.processes import build_clean_environment
from benchmarks.server import run_shaper
from mldpfs.table.inspect.reachability import iter_all_objects
from tests.server.nginx import run_nginx

BLOB_BYTES = 110_000
UPLINK_BYTES_PER_SECOND = 125e6
LOOKUP_COUNT = 40
CONNECTION_COUNT = 8
PREFIX = "serve"
NAME = "blobs"
STORE, RATE_LIMITED_STORE = "store", "store behind 1 Gbit/s"


def _get_row_count(bench: Bench) -> int:
    return 600 if bench.quick else 5000


def _ensure_store(bench: Bench) -> str:
    """Publish the dataset on first use, and return the URL of its store."""
    s3 = bench.get_s3()

    def build(directory: Path) -> None:
        s3.remove(PREFIX)
        _call_with_empty_cache(
            bench, "publish_dataset", s3.env, store=s3.get_url(PREFIX), row_count=_get_row_count(bench)
        )

    bench.ensure_data(PREFIX, build, str(_get_row_count(bench)))
    return s3.get_url(PREFIX)


def _call_with_empty_cache(bench: Bench, function: str, env: dict[str, str], **arguments: object) -> dict[str, float]:
    """Run `function` of this module in a fresh process with an empty cache."""
    touch_memory(2 * _get_row_count(bench) * BLOB_BYTES)
    with bench.create_scratch_directory() as cache:
        return bench.call(f"{__name__}:{function}", env=env | {"MLDPFS_CACHE_DIR": str(cache)}, **arguments)


@contextmanager
def _run_warm_server(bench: Bench) -> Iterator[tuple[str, int]]:
    """Start a cache server, fill its cache, and yield its URL and process id."""
    store, env = _ensure_store(bench), bench.get_s3(delayed=True).env
    with bench.create_scratch_directory() as cache:
        command = [sys.executable, "-m", "mldpfs", "serve", store, "--port", "0", "--cache-dir", cache]
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(command, env=build_clean_environment() | env, text=True, **streams) as process:
            try:
                if not (url := process.stdout.readline().strip()):
                    raise RuntimeError(process.stderr.read()[-2000:])
                _call_with_empty_cache(bench, "measure_downloads", env, url=url, seconds=0)
                yield url, process.pid
            finally:
                process.kill()


def publish_dataset(store: str, row_count: int) -> None:
    rng = random.Random(0)
    mldpfs.write(
        ({"id": row, "data": rng.randbytes(BLOB_BYTES)} for row in range(row_count)), f"{store}/{NAME}", key="id"
    )


def measure_epoch(store: str, row_count: int, server_pid: int = 0, signal_number: int = 0) -> dict[str, float]:
    """Measure one epoch, including opening. If `server_pid` is set, send it `signal_number` after the first batch.

    That epoch is not shuffled, because the shuffle window would prefetch most of this small dataset before the signal.
    """
    times, received_bytes = [time.perf_counter()], 0
    for batch in mldpfs.Stream(f"{store}/{NAME}", batch_size=128, shuffle=not server_pid):
        received_bytes += sum(map(len, batch["data"]))
        times.append(time.perf_counter())
        if server_pid and len(times) == 2:
            os.kill(server_pid, signal_number)
    if received_bytes != row_count * BLOB_BYTES:
        raise RuntimeError(f"expected {row_count * BLOB_BYTES} bytes in the epoch, got {received_bytes}")
    max_stall = max(after - before for before, after in pairwise(times[1:]))
    return {
        "epoch": received_bytes / 1e6 / (times[-1] - times[0]),
        "stall": max_stall,
        "lost": len(mldpfs.cache.shared_client._unhealthy_servers.get()),
    }


def measure_lookups(store: str, row_count: int) -> dict[str, float]:
    """Measure lookups by key per second, after one warm-up lookup."""
    dataset = mldpfs.open(f"{store}/{NAME}")
    first, *keys = random.Random(0).sample(range(row_count), LOOKUP_COUNT + 1)
    dataset.get(first)
    start = time.perf_counter()
    if sum(len(dataset.get(key)["data"]) for key in keys) != LOOKUP_COUNT * BLOB_BYTES:
        raise RuntimeError("a row is incomplete")
    return {"lookups": LOOKUP_COUNT / (time.perf_counter() - start)}


def measure_downloads(url: str, seconds: float) -> dict[str, float]:
    """Download every object once as a warm-up, then measure the MB/s of repeated downloads for `seconds`."""
    table = mldpfs.open(f"{url}/{NAME}").pinned.table
    objects = [needed.object for needed in iter_all_objects(table)]

    def fetch(deadline: float, connection_index: int) -> int:
        connection, received_bytes = http.client.HTTPConnection(url.removeprefix("http://")), 0
        buffer = bytearray(max(stored_object.size for stored_object in objects))
        while not received_bytes or time.perf_counter() < deadline:
            for stored_object in objects[connection_index::CONNECTION_COUNT]:
                connection.request("GET", f"/v1/store/{stored_object.path}", headers={"Mldpfs-Ref": f"{NAME}@1.0.0"})
                if connection.getresponse().readinto(buffer) != stored_object.size:
                    raise RuntimeError(
                        f"the response for {stored_object.path} does not have {stored_object.size} bytes"
                    )
                received_bytes += stored_object.size
        return received_bytes

    with ThreadPoolExecutor(CONNECTION_COUNT) as pool:
        list(pool.map(partial(fetch, 0), range(CONNECTION_COUNT)))
        start = time.perf_counter()
        received_bytes = sum(pool.map(partial(fetch, start + seconds), range(CONNECTION_COUNT)))
    return {"served": received_bytes / 1e6 / (time.perf_counter() - start)}


def _build_cold_sides(bench: Bench) -> Iterator[Side]:
    def measure(side: str) -> dict[str, float]:
        store, env = _ensure_store(bench), bench.get_s3(delayed=True).env
        with ExitStack() as stack:
            if side == MLDPFS_SIDE:
                env |= {"MLDPFS_CACHE_SERVERS": stack.enter_context(_run_warm_server(bench))[0]}
            elif side == RATE_LIMITED_STORE:
                env = stack.enter_context(run_shaper(bench.get_s3(), UPLINK_BYTES_PER_SECOND)).env
            run = partial(_call_with_empty_cache, bench, env=env, store=store, row_count=_get_row_count(bench))
            return run("measure_epoch") | run("measure_lookups")

    yield Side(MLDPFS_SIDE, "one warm server", partial(measure, MLDPFS_SIDE))
    yield Side(STORE, "30 ms, 90 MB/s a connection", partial(measure, STORE), is_peer=False)
    yield Side(RATE_LIMITED_STORE, "the same, and 125 MB/s in all", partial(measure, RATE_LIMITED_STORE), is_peer=False)


def _build_serving_sides(bench: Bench) -> Iterator[Side]:
    def measure(use_nginx: bool) -> dict[str, float]:
        with _run_warm_server(bench) as (url, _), bench.create_scratch_directory() as directory, ExitStack() as stack:
            if use_nginx:
                url = stack.enter_context(run_nginx(directory, int(url.rpartition(":")[2])))
            return _call_with_empty_cache(bench, "measure_downloads", {}, url=url, seconds=0.3 if bench.quick else 2)

    yield Side(MLDPFS_SIDE, "one process", partial(measure, False))
    yield Side("nginx", "docs/nginx.conf, 2 workers", partial(measure, True), is_peer=False)


def _measure_server_failure(bench: Bench) -> dict[str, float]:
    """Return the maximum wait for a batch when the server is killed, and when it is stopped.

    The client's cache holds a third of the data.
    """
    stalls = {}
    for key, signal_number in {"killed": signal.SIGKILL, "frozen": signal.SIGSTOP}.items():
        with _run_warm_server(bench) as (url, pid):
            env = bench.get_s3(delayed=True).env | {"MLDPFS_CACHE_SERVERS": url}
            env["MLDPFS_CACHE_SIZE"] = str(_get_row_count(bench) * BLOB_BYTES // 3)
            arguments = {
                "store": _ensure_store(bench),
                "row_count": _get_row_count(bench),
                "server_pid": pid,
                "signal_number": int(signal_number),
            }
            result = _call_with_empty_cache(bench, "measure_epoch", env, **arguments)
        if not (result["lost"] or bench.quick):
            raise RuntimeError("everything was fetched before the server was lost")
        stalls[key] = result["stall"]
    return stalls


CASES = [
    Case(
        "cold",
        [
            Metric("epoch", "Cold epoch from a warm server, thin uplink", "MB/s", 2, against=RATE_LIMITED_STORE),
            Metric("epoch", "Cold epoch from a warm server", "MB/s", 2, against=STORE),
            Metric("lookups", "Cold rows by key from a warm server", "rows/s", 2, against=STORE),
        ],
        _build_cold_sides,
    ),
    Case("nginx", [Metric("served", "Serve warm objects", "MB/s", 0.5, against="nginx")], _build_serving_sides),
    Case(
        "lost",
        [
            Metric(key, f"Longest wait for a batch, server {key}", "s", target, lower_is_better=True, against=None)
            for key, target in {"killed": 1, "frozen": 2}.items()
        ],
        lambda bench: [Side(MLDPFS_SIDE, "one warm server", partial(_measure_server_failure, bench))],
    ),
]
