"""Limiting the memory of a measurement, page cache included, with a cgroup. This needs root or a delegated cgroup."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def create_memory_cgroup(max_bytes: int) -> Iterator[Path]:
    """Yield a new child of this process's memory cgroup, with a limit of `max_bytes`."""
    paths = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    if "memory" in paths:  # cgroup v1
        parent, limit_name = f"/sys/fs/cgroup/memory{paths['memory']}", "memory.limit_in_bytes"
    else:
        parent, limit_name = f"/sys/fs/cgroup{paths['']}", "memory.max"
    cgroup = Path(parent, f"mldpfs-benchmark-{os.getpid()}")
    cgroup.mkdir()
    try:
        (cgroup / limit_name).write_text(str(max_bytes))
        yield cgroup
    finally:
        deadline = time.monotonic() + 10
        while (cgroup / "cgroup.procs").read_text() and time.monotonic() < deadline:
            time.sleep(0.05)  # killed workers take a moment to exit
        cgroup.rmdir()


def evict_from_page_cache(directory: Path) -> None:
    """Drop every file under `directory` from the page cache."""
    for path in filter(Path.is_file, directory.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
