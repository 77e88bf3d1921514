"""The commands that publish, describe and maintain a store."""

import fcntl
import json
import os
import pty
import random
import struct
import subprocess
import sys
import termios
from pathlib import Path

import pyarrow as pa
import pytest

import mldpfs
from mldpfs.cli import main
from tests.support.trees import make_tree, read_file_contents, read_tree, run_cli

FILES = {
    f"{split}/{n}": random.Random(n).randbytes(5000) + split.encode() for split in ("train", "val") for n in range(20)
}


def run_json(*arguments, status=0):
    return json.loads(run_cli(*arguments, "--json", status=status).stdout)


def import_pets(tmp_path, *flags):
    source = make_tree(tmp_path / "source", FILES)
    return run_cli("import", source, "pets", "--pattern", "{split}/*", "--block-size", "20kB", *flags)


def test_import_prints_the_pinned_reference_and_nothing_else(tmp_path, store):
    result = import_pets(tmp_path)
    assert (result.stdout, result.stderr) == (f"{store}/pets@1.0.0\n", "")
    assert run_cli("resolve", "pets").stdout == result.stdout
    assert run_cli("export", "pets@1", tmp_path / "out").output == ""
    assert read_tree(tmp_path / "out") == read_tree(tmp_path / "source")


def test_import_without_ref_creates_no_store(tmp_path):
    make_tree(tmp_path, {"a.csv": b"n\n1\n", "b.csv": b"n\n2\n"})
    assert "is a file" in run_cli("import", tmp_path / "a.csv", tmp_path / "b.csv", status=2).stderr
    assert sorted(os.listdir(tmp_path)) == ["a.csv", "b.csv"]


def test_names_and_types_may_hold_equals_signs(tmp_path):
    make_tree(tmp_path, {"a.csv": b"a=b,at\n1,2025-01-01T00:00:00Z\n"})
    run_cli("import", tmp_path / "a.csv", "t", "--type", "a=b=int8", "--type", "at=timestamp[ms, tz=UTC]")
    assert run_json("show", "t")["columns"] == {"a=b": "int8", "at": "timestamp[ms, tz=UTC]"}


def test_ls_show_and_log(tmp_path):
    assert run_json("ls") == []
    import_pets(tmp_path, "-m", "first\x1b[2J")
    (tmp_path / "source/val/0").unlink()
    run_cli("import", tmp_path / "source", "pets", "--pattern", "{split}/*")
    mldpfs.write({"x": [1]}, "other")
    assert [(summary["name"], summary["version"], summary["rows"]) for summary in run_json("ls")] == [
        ("other", "1.0.0", 1),
        ("pets", "1.1.0", 39),
    ]
    assert run_cli("ls", os.environ["MLDPFS_STORE"]).stdout.splitlines()[2].split()[:4] == [
        "pets",
        "1.1.0",
        "files",
        "39",
    ]
    assert run_json("ls", tmp_path / "nothing") == []
    summary = run_json("show", "pets@1.0")
    assert (summary["rows"], summary["key"], summary["sources"]) == (40, "path", [str(tmp_path / "source")])
    assert list(summary["columns"]) == ["path", "size", "data", "split"]
    assert "large_binary" in run_cli("show", "pets").stdout
    assert [summary["version"] for summary in run_json("log", "pets")] == ["1.1.0", "1.0.0"]
    assert [summary["version"] for summary in run_json("log", "pets@1.0")] == ["1.0.0"]
    assert run_cli("log", "pets").stdout.endswith("first\\x1b[2J\n")
    mldpfs.archive("other@1.0.0")
    assert (len(run_json("ls")), run_json("ls", "--all")[0]["status"]) == (1, "archived")


def test_head(tmp_path):
    import_pets(tmp_path)
    rows = run_json("head", "pets", "-n", 3, "--split", "val", "--columns", "split,data")
    assert rows == [{"split": "val", "data": "<5.0 kB>"}] * 3
    assert run_cli("head", "pets", "--where", "size < 0").stdout.split() == ["path", "size", "data", "split"]
    when = pa.array([1, None], pa.timestamp("ns"))
    mldpfs.write(pa.table({"x": [float("nan"), None], "text": ["a\nb", "y" * 500], "when": when}), "table")
    assert [row["x"] for row in run_json("head", "table")] == ["nan", None]
    lines = run_cli("head", "table").stdout.splitlines()
    assert len(lines) == 3
    assert max(map(len, lines)) < 100
    mldpfs.write(pa.table({"never": pa.array([2**58], pa.timestamp("us"))}), "table")
    assert run_json("head", "table")[0]["never"].startswith("11103-")


@pytest.mark.parametrize("command", ["resolve", "show", "head", "log", "prefetch", "verify"])
def test_an_unknown_name_is_one_line_on_stderr(command):
    result = run_cli(command, "nothing", status=1)
    assert result.stdout == ""
    assert result.stderr.count("\n") == 1
    assert "mldpfs ls" in result.stderr


def test_a_prefetched_version_reads_while_the_store_is_down(tmp_path, s3_store, proxy, monkeypatch):
    monkeypatch.setenv("MLDPFS_STORE", s3_store)
    import_pets(tmp_path)
    split_bytes = run_json("prefetch", "pets", "--split", "val")["bytes"]
    ref = run_cli("prefetch", "pets").stdout.strip()
    second_report = run_json("prefetch", "pets")
    assert second_report["fetched_bytes"] == 0
    assert split_bytes < 0.7 * second_report["bytes"] < run_json("cache", "info")["bytes"]
    proxy.start_outage()
    assert read_file_contents(mldpfs.open(ref)) == FILES
    assert mldpfs.open(ref).get("val/1")["data"] == FILES["val/1"]
    proxy.stop_outage()
    run_cli("cache", "clear")
    assert run_json("cache", "info")["bytes"] < split_bytes
    assert "raise --cache-size" in run_cli("prefetch", "pets", "--cache-size", "100kB", status=1).stderr


def test_verify_detects_missing_truncated_and_modified_objects(tmp_path):
    import_pets(tmp_path)
    assert "is intact" in run_cli("verify", "pets").stdout
    objects = list(Path(os.environ["MLDPFS_STORE"]).glob("objects/*/*"))
    assert run_json("verify", "pets")["objects"] == len(objects)
    for path in objects:
        data = path.read_bytes()
        for corrupt_data in (None, data[:-1], data[:-1] + bytes([data[-1] ^ 1])):
            path.unlink(missing_ok=True)
            if corrupt_data is not None:
                path.write_bytes(corrupt_data)
            assert path.name in run_cli("verify", "pets", status=1).output
        path.write_bytes(data)
    for path in objects[:3]:
        path.write_bytes(b"")
    assert len(run_json("verify", "pets", status=1)["problems"]) == 3


def get_doctor_statuses(*arguments, status=0):
    return {
        finding["check"]: finding["status"]
        for finding in run_json("doctor", *arguments, status=status)
        if finding["check"] != "fuse"
    }


def test_doctor_passes_and_leaves_no_files(s3_store, minio):
    check_statuses = get_doctor_statuses(s3_store, "--cache-size", "1MB")
    assert check_statuses == {"cache": "warning", "credentials": "ok", "store": "ok", "publishing": "ok"}
    assert not minio.list_sizes(s3_store)
    assert os.environ["AWS_SECRET_ACCESS_KEY"] not in run_cli("doctor", s3_store).output
    assert get_doctor_statuses()["store"] == "ok"
    assert not os.path.exists(os.environ["MLDPFS_STORE"])


def test_doctor_names_each_fault_and_its_remedy(tmp_path, s3_store, proxy, monkeypatch):
    def run_failing_doctor(*arguments):
        return run_cli("doctor", *arguments, status=1).stdout

    (tmp_path / "file").touch()
    assert "MLDPFS_CACHE_DIR" in run_failing_doctor("--cache-dir", tmp_path / "file/cache")
    assert "MLDPFS_STORE" in run_failing_doctor(tmp_path / "file/store")
    assert "create it first" in run_failing_doctor("s3://no-such-bucket/store")
    proxy.inject_error(status=403, method="PUT")
    monkeypatch.setenv("MLDPFS_RETRY_SECONDS", "0.1")
    assert get_doctor_statuses(s3_store)["publishing"] == "warning"
    proxy.start_outage()
    assert "check the endpoint" in run_failing_doctor(s3_store)
    proxy.stop_outage()
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    assert "check your credentials" in run_failing_doctor(s3_store)
    monkeypatch.setenv("AWS_PROFILE", "missing")
    assert "AWS_ACCESS_KEY_ID" in run_failing_doctor(s3_store)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert run_json("doctor")[0]["status"] == "warning"


def test_progress_shows_at_a_terminal(tmp_path):
    terminal, device = pty.openpty()
    command = ["mldpfs", "import", make_tree(tmp_path / "source", FILES), "pets"]
    fcntl.ioctl(device, termios.TIOCSWINSZ, struct.pack("4H", 20, 80, 0, 0))  # rows and columns
    process = subprocess.run(command, stdout=subprocess.PIPE, stderr=device, check=True)
    os.close(device)
    assert b"Importing" in os.read(terminal, 4096)
    os.close(terminal)
    assert process.stdout.endswith(b"/pets@1.0.0\n")


def test_cli_import_loads_no_heavy_modules():
    script = "import sys, mldpfs.cli; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"numpy", "pyarrow", "fsspec", "duckdb", "torch"}.intersection(loaded)


def test_the_manual_lists_every_command(pytestconfig):
    manual = (pytestconfig.rootpath / "docs/cli.md").read_text()
    assert [name for name in main.commands if f"`{name}" not in manual] == []
