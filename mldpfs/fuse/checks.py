"""Checks that the current user can mount on this machine."""

import os
import sys

from mldpfs.fuse.libfuse import load_library
from mldpfs.fuse.mount_table import MountError, find_fusermount


def check_fuse() -> None:
    """Raise an MldpfsError that names the missing requirement and its fix."""
    if sys.platform != "linux":
        raise MountError("a mount needs Linux: read mldpfs:// through fsspec, or use `mldpfs export`")
    load_library()
    find_fusermount()
    if not os.path.exists("/dev/fuse"):
        raise MountError("/dev/fuse is missing: run `modprobe fuse`, or give the container `--device /dev/fuse`")
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        raise MountError("this user may not open /dev/fuse: ask for its usual mode, 0666, or read mldpfs:// instead")
