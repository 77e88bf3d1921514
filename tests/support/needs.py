"""Checks for programs that a test requires. A missing one skips the test; in CI, `strict_skips` makes it fail."""

import ctypes.util
import os
import shutil

import pytest

UNSUPPORTED_PREFIX = "unsupported here: "


def skip_unsupported(reason: str) -> None:
    """Skip a test that no installation step could enable, such as one that needs root or a GPU. CI allows this skip."""
    pytest.skip(UNSUPPORTED_PREFIX + reason)


def skip_missing(reason: str) -> None:
    """Skip a test whose requirement could be installed. CI treats this skip as a failure."""
    pytest.skip(reason)


def require_program(name: str, remedy: str = "install it") -> None:
    if shutil.which(name) is None:
        skip_missing(f"{name} is not on PATH: {remedy}")


def require_fuse() -> None:
    require_program("fusermount3", "install the fuse3 package")
    if ctypes.util.find_library("fuse3") is None:
        skip_missing("libfuse 3 is missing: install the fuse3 package")
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        skip_missing("/dev/fuse is missing or not accessible to this user: in a container, pass --device /dev/fuse")
