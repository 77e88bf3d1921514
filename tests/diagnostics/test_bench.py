"""`mldpfs bench` measures what it reports, terminates and cleans up. These tests assert no speed."""

import io
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

import mldpfs
from mldpfs.api.mount import mounts
from mldpfs.cache.disk import DiskCache
from mldpfs.diagnostics.bench import runner
from mldpfs.diagnostics.bench.bottleneck import find_cold_bottleneck, find_warm_bottleneck
from mldpfs.diagnostics.bench.measurements import BenchPlan, Measurement
from tests.support.trees import make_tree, run_cli
from tests.support.waiting import wait_until

SHORT_RUN_FLAGS = ("--seconds", "0.2")


def get_file_times(directory):
    return {path: (path.stat().st_atime_ns, path.stat().st_mtime_ns) for path in directory.iterdir()}


def list_mounts_under(directory):
    return [mount for mount in mounts() if mount["directory"].startswith(str(directory))]


def test_only_cold_runs_download_and_the_user_cache_is_untouched(tmp_path, s3_store, fuse):
    rng = np.random.default_rng(0)
    source = make_tree(
        tmp_path / "source", {f"{index % 3}/{index}": rng.bytes(20_000) for index in range(30)} | {"empty": b""}
    )
    ref = run_cli("import", source, f"{s3_store}/files").stdout.strip()
    run_cli("prefetch", ref)
    root = DiskCache().root
    before, names = get_file_times(root / "entries"), set(os.listdir(root))

    report = json.loads(run_cli("bench", f"{s3_store}/files", "--json", "--seconds", "0.5", "--batch-size", 4).stdout)

    runs = {(entry["by"], entry["state"]): entry for entry in report["runs"]}
    assert (report["ref"], report["rows"], report["in_place"]) == (ref, 31, False)
    for reader_type in ("stream", "mount"):
        cold, warm = runs[reader_type, "cold"], runs[reader_type, "warm"]
        assert 0 < cold["items"] <= 31
        assert cold["bytes"] / cold["items"] == pytest.approx(20_000, rel=0.3)
        assert cold["fetched_bytes"] >= 0.9 * cold["bytes"]
        assert (warm["fetched_bytes"], warm["items"] > 0) == (0, True)
    assert min(*report["store"].values(), report["disk_bytes_per_second"], report["listed_files_per_second"]) > 0
    assert get_file_times(root / "entries") == before != {}
    assert set(os.listdir(root)) == names | {"bench.lock"}
    assert not list_mounts_under(root)


def test_text_report_covers_a_table_with_nulls_and_images():
    picture = io.BytesIO()
    Image.new("RGB", (40, 30)).save(picture, "JPEG")
    nulls = {"n": [1, None], "day": pa.array([None, 3], pa.date32()), "pairs": [[{"a": None}, {"a": 1.5}], None]}
    mldpfs.write(pa.table({"jpg": [picture.getvalue()] * 2, "text": ["a", None], **nulls}), "table")
    text = run_cli("bench", "table", "--images", "jpg", "--no-mount", *SHORT_RUN_FLAGS).stdout
    for expected in ("table@1.0.0: 2 rows", "stream, cold", "stream, warm", "rows/s", "read in place"):
        assert expected in text
    assert "mount" not in text


def test_invalid_arguments_and_concurrent_runs_are_rejected():
    mldpfs.write({"n": [1, 2]}, "table")
    assert "no row" in run_cli("bench", "table", "--where", "n > 5", status=1).stderr
    assert "--seconds must be" in run_cli("bench", "table", "--seconds", "nan", status=1).stderr
    with runner._reserve_scratch_cache(DiskCache()):
        assert "another `mldpfs bench`" in run_cli("bench", "table", status=1).stderr


def test_stalled_store_causes_a_timeout(s3_store, proxy, monkeypatch):
    mldpfs.write({"n": [1, 2]}, f"{s3_store}/table")
    proxy.inject_delay(60)
    monkeypatch.setattr(runner, "GRACE_SECONDS", 1)
    assert "did not open in 2 s" in run_cli("bench", f"{s3_store}/table", *SHORT_RUN_FLAGS, status=1).stderr


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL], ids=["term", "kill"])
def test_interrupted_run_is_cleaned_up_by_itself_or_by_the_next(signal_number, fuse):
    mldpfs.write({"text": ["a" * 100] * 1000}, "table")
    root = DiskCache().root
    command = [Path(sys.executable).with_name("mldpfs"), "bench", "table", "--seconds", "0.5"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        wait_until(lambda: any(mount.get("pid") for mount in list_mounts_under(root)))
        process.send_signal(signal_number)
    if signal_number == signal.SIGKILL:
        assert list_mounts_under(root)
        with runner._reserve_scratch_cache(DiskCache()):
            pass
    assert not list_mounts_under(root)
    assert not {"bench", "bench-mount"} & set(os.listdir(root))


STORE_RATES = {"latency_seconds": 0.03, "one_connection": 90e6, "many_connections": 1000e6}


@pytest.mark.parametrize(
    ("fetched", "cpu", "first", "disk", "limit"),
    [
        (900e6, 1, 0.1, 3000e6, "store"),
        (400e6, 1, 0.1, 450e6, "disk"),
        (600e6, 3.8, 0.1, 3000e6, "cpu"),
        (50e6, 0.2, 0.1, 3000e6, "latency"),
        (50e6, 0.2, 0.9, 3000e6, "start-up"),
    ],
)
def test_cold_bottleneck_has_the_highest_utilization(fetched, cpu, first, disk, limit):
    assert (
        find_cold_bottleneck(
            Measurement(1, 100, fetched, first, cpu, fetched), STORE_RATES, disk, core_count=4, decodes_images=False
        )[0]
        == limit
    )


@pytest.mark.parametrize(
    ("fetched", "cpu", "decoding", "limit"),
    [(0, 1, False, "cpu"), (0, 4, True, "decoding"), (0, 0.1, True, "waiting"), (5e8, 1, False, "store")],
)
def test_warm_bottleneck_has_the_highest_utilization(fetched, cpu, decoding, limit):
    assert find_warm_bottleneck(Measurement(1, 100, 1e9, 0, cpu, fetched), False, decoding, core_count=4)[0] == limit


def test_report_has_notes_for_misleading_results():
    results = {"dataset": {"bytes": 10**12, "in_place": False}, "stream cold": Measurement(1, 100, 1e7, 0.1, 1, 4e8)}
    plan = BenchPlan("table", 1, 64, None, {}, {}, 10**9)
    prefetch_note, cache_size_note = runner._build_report(results, plan, 10**11, [])["notes"]
    assert "fetched 400.0 MB to deliver 10.0 MB" in prefetch_note
    assert "larger than the cache" in cache_size_note
