"""The caller's side of a mount: its handle, its path and its status."""

import os
from pathlib import Path
from typing import IO, Any

from mldpfs.fuse.mount_state import MountState
from mldpfs.fuse.mount_table import MountEntry, MountError, detach_mount, find_mount
from mldpfs.spec.refs import Ref

Directory = str | os.PathLike[str]


class Mount(os.PathLike[str]):
    """A mounted version, returned by `mount`. As a context manager it yields its path, and unmounts at the end.

    Attributes:
        ref: The pinned reference.
        path: The mount point.
    """

    def __init__(self, ref: Ref, path: Path, usage_lock: IO[str]) -> None:
        self.ref = ref
        self.path = path
        self._usage_lock = usage_lock

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"<Mount of {self.ref} at {self.path}>"

    def __enter__(self) -> Path:
        state = MountState(str(self.path))
        with state.lock():
            state.hold_count -= 1
        return self.path

    def __exit__(self, *_: object) -> None:
        """Unmount, unless another `with` block uses the mount or a caller mounted it without a block."""
        state = MountState(str(self.path))
        with state.release_user(self._usage_lock) as is_last, state.lock():
            if is_last and state.hold_count <= 0 and find_mount(str(self.path)):
                detach_mount(str(self.path), lazy=True)  # arrays that are still mapped stay valid


def resolve_mount_path(directory: Directory) -> str:
    """Return the absolute path of `directory`, with `~` and symbolic links resolved."""
    return os.path.realpath(os.path.expanduser(directory))


def require_mount(path: str) -> MountEntry:
    """Return the mount at `path`, or raise MountError."""
    if mounted := find_mount(path):
        return mounted
    raise MountError(f"{path} is not a mount of mldpfs: `mldpfs status` lists them")


def get_mount_status(mounted: MountEntry) -> dict[str, Any]:
    """Return the state and counters that `mounts` reports for one mount."""
    is_dead = mounted.is_dead()  # a live daemon refreshes its status when it is probed
    status = {"directory": mounted.directory, "ref": mounted.source, "state": "ready"}
    status |= MountState(mounted.directory).read_status(mounted)
    return status | {"state": "dead"} if is_dead else status
