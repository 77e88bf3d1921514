"""Mounting, unmounting and their errors."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from click.testing import CliRunner

import mldpfs
from mldpfs.api.mount import mounts
from mldpfs.cli import main
from mldpfs.errors import InvalidArgument, MissingDependency, NotFound
from mldpfs.fuse import checks, libfuse
from mldpfs.fuse.mount_table import MountError, find_mount, list_mounts
from tests.support.waiting import wait_until
from tests.vfs.model import write_files

FILE = "class0/000000.bin"


@pytest.fixture
def ref(tmp_path, publish):
    write_files(tmp_path / "source", 3, 1000)
    return publish(tmp_path / "source")


def run_cli(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


def open_after_first_close(path):
    path.read_bytes()  # the kernel asks about the first `close`, which a dead daemon would fail
    return path.open()


def has_exited(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_cli_mounts_reports_status_and_unmounts(tmp_path, ref):
    target = tmp_path / "made/by/mount"
    assert run_cli("mount", "data", target).stdout == f"{ref}\n"
    assert len((target / FILE).read_bytes()) == 1000
    (status,) = json.loads(run_cli("status", target, "--json").stdout)
    expected = {"ref": str(ref), "state": "ready", "reads": 1, "bytes_read": 1000, "errors": 0}
    assert {name: status[name] for name in expected} == expected
    assert str(target) in run_cli("status").stdout
    assert "1.0 kB" in run_cli("status", target).stdout
    assert run_cli("unmount", target).exit_code == 0
    assert os.listdir(target) == []
    wait_until(lambda: has_exited(status["pid"]))
    assert "unmounted" in Path(status["log"]).read_text()
    assert "is not a mount of mldpfs" in run_cli("unmount", target).stderr


def test_every_rank_mounts_at_once(tmp_path, ref):
    script = f"mldpfs mount data {tmp_path}/mount && wc -c < {tmp_path}/mount/{FILE}"
    ranks = [subprocess.Popen(script, shell=True, stdout=subprocess.PIPE, text=True) for _ in range(6)]
    assert [rank.communicate()[0].split() for rank in ranks] == [[str(ref), "1000"]] * 6
    assert [entry.directory for entry in list_mounts()].count(f"{tmp_path}/mount") == 1


def test_last_with_block_unmounts(tmp_path, ref):
    target = tmp_path / "mount"
    first, second = mldpfs.mount(ref, target), mldpfs.mount("data", target)
    with second:
        with first as path:
            assert (path, first.ref) == (target, ref)
        still_open = (target / FILE).open("rb")
    with still_open:
        assert not find_mount(str(target))
        assert len(still_open.read()) == 1000


def test_with_block_keeps_a_mount_made_outside_any_block(tmp_path, ref, mount):
    with mldpfs.mount(ref, mount(ref, "before")):
        pass
    with mldpfs.mount(ref, tmp_path / "meanwhile") as path:
        run_cli("mount", ref, path)
    assert (tmp_path / "before" / FILE).exists()
    assert (tmp_path / "meanwhile" / FILE).exists()


def test_dead_mount_is_recovered(ref, mount):
    mount_point = mount(ref)
    for recover in (lambda: mount(ref), lambda: mldpfs.unmount(mount_point)):
        with open_after_first_close(mount_point / FILE):  # an open file must not prevent recovery
            os.kill(mounts(mount_point)[0]["pid"], signal.SIGKILL)
            wait_until(lambda: mounts(mount_point)[0]["state"] == "dead")
            recover()
    assert os.listdir(mount_point) == []


@pytest.mark.parametrize("foreground", [False, True])
def test_sigterm_unmounts_though_busy(tmp_path, ref, mount, foreground):
    target = tmp_path / "mount"
    if foreground:
        process = subprocess.Popen(["mldpfs", "mount", "data", target, "--foreground"], stdout=subprocess.PIPE)
        assert process.stdout.readline() == f"{ref}\n".encode()
    else:
        mount(ref)
    pid = mounts(target)[0]["pid"]
    with open_after_first_close(target / FILE):
        os.kill(pid, signal.SIGTERM)
        wait_until(lambda: has_exited(pid))
    assert os.listdir(target) == []
    if foreground:
        process.communicate()
        assert (process.pid, process.returncode) == (pid, 0)


def test_busy_mount_needs_lazy_unmount_before_remount(tmp_path, ref, publish, mount):
    mount_point = mount(ref)
    (tmp_path / "source/new").touch()
    publish(tmp_path / "source")
    for other, options in [("data", {}), (ref, {"where": "size > 0"})]:
        with pytest.raises(MountError, match=f"already holds {ref}: run `mldpfs unmount"):
            mount(other, **options)
    with (mount_point / FILE).open("rb") as file:
        result = run_cli("unmount", mount_point)
        assert (result.exit_code, "is busy" in result.stderr) == (1, True)
        old = mounts(mount_point)[0]["pid"]
        assert run_cli("unmount", mount_point, "--lazy").exit_code == 0
        mount("data")
        assert len(file.read()) == 1000
        os.kill(old, signal.SIGTERM)
        wait_until(lambda: has_exited(old))
    assert (mount_point / "new").exists(), "the old daemon must leave the new mount alone"


def test_invalid_mount_requests_are_rejected(tmp_path, ref, mount):
    for name, text in [("source", "is not empty"), (f"source/{FILE}", "is not a directory")]:
        with pytest.raises(MountError, match=text):
            mount(ref, name)
    with pytest.raises(NotFound, match="there is no other"):
        mount("other")
    with pytest.raises(InvalidArgument, match="needs a column named 'split'"):
        mount(ref, split="train")
    assert not (tmp_path / "mount").exists()


def test_missing_fuse_error_names_the_package(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(MissingDependency, match="fusermount3: install the package fuse3"):
        checks.check_fuse()
    monkeypatch.setattr(libfuse, "LIBRARY_NAMES", ["libfuse-absent.so"])
    with pytest.raises(MissingDependency, match="libfuse 3: install the package fuse3"):
        libfuse.load_library.__wrapped__()


@pytest.mark.parametrize("reason", ["purged", "upgrade mldpfs"])
def test_purge_or_a_log_entry_that_is_too_new_reaches_a_live_mount(tmp_path, isolation, ref, reason):
    code = (
        "from mldpfs.versions.access import resolved_version; resolved_version.RECHECK_SECONDS = 0.1; "
        "from mldpfs.cli import main; main()"
    )
    target = tmp_path / "mount"
    arguments = [sys.executable, "-c", code, "mount", "data", target, "--foreground"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE) as daemon, pytest.MonkeyPatch.context() as patch:
        try:
            daemon.stdout.readline()
            patch.chdir(target / "class0")
            with (target / FILE).open("rb", buffering=0) as file:
                attempts = [lambda: os.pread(file.fileno(), 1, 0), (target / FILE).stat, os.listdir]
                attempts += [Path("000001.bin").read_bytes, lambda: os.listdir(target)]
                assert all(attempt() for attempt in attempts)
                if reason == "purged":
                    mldpfs.purge(ref)
                else:
                    (isolation / "entry").write_text(json.dumps({"format": 99}))
                    (isolation / "entry").rename(isolation / "store/logs/data/0000000002")
                for attempt in attempts:
                    wait_until(lambda attempt=attempt: is_access_denied(attempt))
            (status,) = mounts(target)
            assert (status["state"], reason in status["last_error"]) == ("refused", True)
        finally:
            daemon.terminate()


def is_access_denied(attempt):
    try:
        attempt()
    except PermissionError:
        return True
    return False
