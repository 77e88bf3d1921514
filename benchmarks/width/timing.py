"""One measurement. A fork server imports this module, and with it all of mldpfs, and forks for each."""

from __future__ import annotations

import importlib
import os
import pkgutil
import resource
import time
from pathlib import Path

import pandas  # noqa: F401 (Arrow imports these two on first use)
import pyarrow.dataset  # noqa: F401

import mldpfs
from benchmarks.width.calls import CALLS, Job
from benchmarks.width.commands import COMMANDS
from benchmarks.width.shapes import build_store as build_store

ALL_CALLS = CALLS | COMMANDS

for _module in pkgutil.walk_packages(mldpfs.__path__, "mldpfs."):
    if _module.name.split(".")[1] not in ("__main__", "pipelines", "loaders"):
        importlib.import_module(_module.name)


def _get_cpu_seconds() -> float:
    return sum(sum(resource.getrusage(scope)[:2]) for scope in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))


def link_copy(source: Path, copy: Path) -> None:
    """Copy the store `source` by hard links, which is safe because its files are immutable."""
    for directory, _, names in os.walk(source):
        (target_directory := copy / os.path.relpath(directory, source)).mkdir()
        for name in names:
            os.link(f"{directory}/{name}", f"{target_directory}/{name}")


def measure_call(name: str, shape: str, source: str, scratch: str) -> dict[str, float]:
    """Prepare and run the call `name`, and return its wall and CPU time in seconds."""
    call, job = ALL_CALLS[name], Job(shape, Path(source), Path(scratch))
    if call.writes:
        link_copy(job.source / "store", job.scratch / "store")
        os.environ["MLDPFS_STORE"] = str(job.scratch / "store")
    operation = call.prepare(job)
    cpu, wall = _get_cpu_seconds(), time.perf_counter()
    operation()
    return {"wall": time.perf_counter() - wall, "cpu": _get_cpu_seconds() - cpu + job.daemon_seconds}
