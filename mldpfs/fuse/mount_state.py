"""The files that one user's processes on one machine share for a mount point: locks, status and log."""

import fcntl
import hashlib
import json
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from mldpfs.fuse.mount_table import MountEntry, MountError
from mldpfs.runtime.file_locks import lock_file

_LOCK_REMEDY = "set XDG_STATE_HOME to a directory on a local disk"


def _ensure_state_directory() -> Path:
    """Create and return the directory for the state files of this user's mounts."""
    # Not XDG_RUNTIME_DIR: ssh, Slurm and systemd set it differently, and it is removed at logout.
    home = os.environ.get("XDG_STATE_HOME")
    directory = Path(home, "mldpfs-mounts") if home else Path(f"/var/tmp/mldpfs-{os.getuid()}-mounts")
    try:
        directory.mkdir(0o700, parents=True, exist_ok=True)
        if directory.lstat().st_uid != os.geteuid():
            raise PermissionError("it belongs to another user")
    except OSError as error:
        raise MountError(f"{directory} cannot hold the state of mounts ({error}): set XDG_STATE_HOME") from error
    return directory.absolute()


class MountState:
    """The state files of one mount point."""

    def __init__(self, directory: str) -> None:
        self._base_path = (
            _ensure_state_directory()
            / hashlib.sha256(os.fsencode(f"{os.uname().nodename}:{directory}")).hexdigest()[:16]
        )
        self.log_path = self._base_path.with_suffix(".log")
        self._status_path = self._base_path.with_suffix(".json")
        self._write_lock = threading.Lock()

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Hold the lock that serializes mounting and unmounting between processes."""
        with self._base_path.with_suffix(".turn").open("a") as file:
            lock_file(file.fileno(), fcntl.LOCK_EX, _LOCK_REMEDY)
            yield

    def register_user(self) -> IO[str]:
        """Register this process as a user of the mount, until `release_user` or its exit."""
        file = self._base_path.with_suffix(".users").open("a+")  # on NFS, LOCK_SH needs read access
        lock_file(file.fileno(), fcntl.LOCK_SH, _LOCK_REMEDY)
        return file

    @contextmanager
    def release_user(self, users_file: IO[str]) -> Iterator[bool]:
        """Unregister a user and yield whether it was the last. If so, none can register until the block ends."""
        with users_file:
            fcntl.flock(users_file, fcntl.LOCK_UN)  # unlock first, or two concurrent calls would see each other
            try:
                fcntl.flock(users_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                is_last = False
            else:
                is_last = True
            try:
                yield is_last
            finally:
                fcntl.flock(users_file, fcntl.LOCK_UN)  # closing is not enough if the process has forked

    @property
    def hold_count(self) -> int:
        """The number of mount calls that need an explicit unmount. Access it only under `lock`."""
        try:
            return int(self._base_path.with_suffix(".holds").read_text())
        except (FileNotFoundError, ValueError):
            return 1

    @hold_count.setter
    def hold_count(self, count: int) -> None:
        self._base_path.with_suffix(".holds").write_text(str(count))

    def write_status(self, status: dict[str, Any]) -> None:
        """Replace the status file atomically."""
        with self._write_lock:
            self._base_path.parent.mkdir(0o700, exist_ok=True)
            self._base_path.with_suffix(".new").write_text(json.dumps(status))
            self._base_path.with_suffix(".new").replace(self._status_path)

    def read_status(self, mounted: MountEntry) -> dict[str, Any]:
        """Return the status that the daemon of `mounted` wrote at its last `statfs`, or {} if there is none."""
        try:
            status: dict[str, Any] = json.loads(self._status_path.read_text())
        except (FileNotFoundError, ValueError):
            return {}
        return status if (status.pop("device"), status.pop("source")) == (mounted.device, mounted.source) else {}
