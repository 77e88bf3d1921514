"""The kernel's mount table, and unmounting. This module must stay fast to import."""

import errno
import os
import re
import shutil
import subprocess
from typing import NamedTuple

from mldpfs.errors import MissingDependency, MldpfsError

FILESYSTEM_SUBTYPE = "mldpfs"
INSTALL_HINT = (
    "install the package fuse3 (`apt install fuse3`, `dnf install fuse3 fuse3-libs`), or read mldpfs:// instead"
)
_OCTAL_ESCAPE = re.compile(rb"\\([0-7]{3})")


class MountError(MldpfsError, OSError):
    """The directory cannot be mounted or unmounted in its current state."""


class MountEntry(NamedTuple):
    """One mldpfs mount in the kernel's mount table."""

    directory: str
    source: str  # NAME@VERSION
    device: str

    def is_dead(self) -> bool:
        """Return whether the daemon has exited. Only `statfs` can tell, because the kernel caches other responses."""
        try:
            os.statvfs(self.directory)
        except OSError as error:
            return error.errno in (errno.ENOTCONN, errno.ECONNABORTED)
        return False


def list_mounts() -> list[MountEntry]:
    """Return the mldpfs mounts that this process can see."""
    if not os.path.exists("/proc/self/mountinfo"):
        return []
    with open("/proc/self/mountinfo", "rb") as table:
        lines = [[_unescape_field(field) for field in line.rstrip(b"\n").split(b" ")] for line in table]
    return [
        MountEntry(fields[4], fields[-2], fields[2]) for fields in lines if fields[-3] == f"fuse.{FILESYSTEM_SUBTYPE}"
    ]


def find_mount(directory: str) -> MountEntry | None:
    """Return the topmost mldpfs mount at `directory`, or None."""
    return next((entry for entry in reversed(list_mounts()) if entry.directory == directory), None)


def find_fusermount() -> str:
    """Return the path of `fusermount3`. Raise MissingDependency if it is not installed."""
    if path := shutil.which("fusermount3"):
        return path
    raise MissingDependency(f"a mount needs the program fusermount3: {INSTALL_HINT}")


def detach_mount(directory: str, lazy: bool) -> None:
    """Unmount `directory`. With `lazy`, a busy mount is detached too, and its open files stay readable."""
    command = [find_fusermount(), "-u", *(["-z"] if lazy else []), "--", directory]
    process = subprocess.run(
        command, capture_output=True, text=True, errors="replace", env=os.environ | {"LC_ALL": "C"}
    )
    if process.returncode and find_mount(directory):
        if "busy" in process.stderr:
            raise MountError(
                f"{directory} is busy: a process has a file or its working directory there. "
                f"End it (`fuser -vm {directory}` names it), or unmount with `lazy=True`"
            )
        raise MountError(f"{directory} could not be unmounted: {process.stderr.strip()}")


def _unescape_field(field: bytes) -> str:
    return os.fsdecode(_OCTAL_ESCAPE.sub(lambda match: bytes([int(match[1], 8)]), field))
