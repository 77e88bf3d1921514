"""Mount commands for each side, with caching enabled and tuned."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.cases import MLDPFS_SIDE
from benchmarks.processes import build_clean_environment
from benchmarks.server import S3

MLDPFS = Path(sys.executable).with_name("mldpfs")
STORE_PREFIX, OBJECTS_PREFIX = "mount/store", "mount/loose"  # the same files as datasets, and as one object each

RCLONE_FLAGS = (
    "--read-only --vfs-cache-mode full --vfs-cache-max-age 1000h --dir-cache-time 1000h --attr-timeout 1000h "
    "--poll-interval 0 --use-server-modtime --vfs-fast-fingerprint --no-checksum --s3-no-check-bucket"
)
RCLONE_LARGE_FILE_FLAGS = "--vfs-read-chunk-streams 16 --vfs-read-chunk-size 8M --vfs-read-ahead 256M"
S3FS_OPTIONS = (
    "ro,kernel_cache,entry_timeout=86400,attr_timeout=86400,max_stat_cache_size=1000000,stat_cache_expire=86400,"
    "enable_noobj_cache,multireq_max=64,parallel_count=16,multipart_size=16,max_background=256,nomixupload"
)


def run_command(command: list[str | Path], env: dict[str, str]) -> str:
    process = subprocess.run(command, env=build_clean_environment() | env, capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(process.stderr[-2000:])
    return process.stdout


def build_mldpfs_environment(s3: S3, scratch: Path) -> dict[str, str]:
    return s3.env | {"MLDPFS_CACHE_DIR": str(scratch / "cache"), "XDG_STATE_HOME": str(scratch / "state")}


def get_mount_status(s3: S3, scratch: Path) -> dict:
    """Return the output of `mldpfs status --json` for the mount in `scratch`."""
    return json.loads(
        run_command([MLDPFS, "status", scratch / "mount", "--json"], build_mldpfs_environment(s3, scratch))
    )[0]


@contextmanager
def _mount_mldpfs(s3: S3, name: str, scratch: Path, *options: str) -> Iterator[Path]:
    run_command(
        [MLDPFS, "mount", f"{s3.get_url(STORE_PREFIX)}/{name}", scratch / "mount", *options],
        build_mldpfs_environment(s3, scratch),
    )
    try:
        yield scratch / "mount"
    finally:
        run_command([MLDPFS, "unmount", "--lazy", scratch / "mount"], build_mldpfs_environment(s3, scratch))


@contextmanager
def _run_peer_daemon(command: list[str | Path], env: dict[str, str], directory: Path) -> Iterator[Path]:
    """Start `command`, yield `directory` once it is mounted, and unmount it on exit."""
    directory.mkdir(exist_ok=True)
    with (directory.parent / "log").open("w") as log:
        daemon = subprocess.Popen(command, env=build_clean_environment() | env, stdout=log, stderr=log)
    try:
        while not os.path.ismount(directory):
            if daemon.poll() is not None:
                raise RuntimeError((directory.parent / "log").read_text()[-2000:])
            time.sleep(0.002)
        yield directory
    finally:
        subprocess.run(["fusermount3", "-uzq", directory])
        try:
            daemon.wait(5)
        except subprocess.TimeoutExpired:
            daemon.kill()
            daemon.wait()


def _mount_rclone(s3: S3, name: str, scratch: Path) -> Iterator[Path]:
    source = s3.get_url(f"{OBJECTS_PREFIX}/{name}").replace("s3://", "s3:")
    flags = f"{RCLONE_FLAGS} {RCLONE_LARGE_FILE_FLAGS}" if name.startswith("files-1x") else RCLONE_FLAGS
    command = ["rclone", "mount", source, scratch / "mount", "--cache-dir", scratch / "cache", *flags.split()]
    return _run_peer_daemon(command, s3.env, scratch / "mount")


def _mount_s3fs(s3: S3, name: str, scratch: Path) -> Iterator[Path]:
    (scratch / "cache").mkdir(exist_ok=True)
    connection_options = (
        f"url={s3.minio.endpoint},endpoint={s3.env['AWS_REGION']},use_path_request_style,use_cache={scratch}/cache"
    )
    credentials = {"AWSACCESSKEYID": s3.env["AWS_ACCESS_KEY_ID"], "AWSSECRETACCESSKEY": s3.env["AWS_SECRET_ACCESS_KEY"]}
    command = [
        "s3fs",
        f"{s3.minio.bucket}:/{OBJECTS_PREFIX}/{name}",
        scratch / "mount",
        "-f",
        "-o",
        f"{connection_options},{S3FS_OPTIONS}",
    ]
    return _run_peer_daemon([*command, "-o", "dbglevel=crit"], s3.env | credentials, scratch / "mount")


@dataclass(frozen=True)
class Mounter:
    name: str
    setting: str
    mounted: Callable  # (s3, dataset name, scratch directory) -> a context manager that yields the mount point


MLDPFS_MOUNTER = Mounter(MLDPFS_SIDE, "defaults", _mount_mldpfs)
MOUNTERS = [
    MLDPFS_MOUNTER,
    Mounter("rclone", "full cache, tuned", _mount_rclone),
    Mounter("s3fs", "cache, tuned", _mount_s3fs),
]
