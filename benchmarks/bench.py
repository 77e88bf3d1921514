"""Resources for the suites: cached data, scratch directories, S3 servers and subprocesses."""

from __future__ import annotations

import mmap
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from benchmarks import environments
from benchmarks.processes import ForkServer
from benchmarks.server import S3, run_s3_server


class Bench(ExitStack):
    """The resources of one benchmark run. Servers start on first use and stop on exit."""

    def __init__(self, work: Path, *, quick: bool = False, sweep: bool = False) -> None:
        super().__init__()
        self.quick = quick  # small data and short runs: a smoke test, not a measurement
        self.sweep = sweep  # every setting of each side, not just the best known
        self.home = work / ("quick" if quick else "full")
        self._environments = work / "envs"
        self._servers: dict[bool, tuple[S3, S3]] = {}
        self._fork_servers: dict[str, ForkServer] = {}

    def ensure_data(self, name: str, build: Callable[[Path], object], version: str = "") -> Path:
        """Return the cached data directory `name`. Call `build` to fill it if it is missing or `version` changed."""
        directory = self.home / "data" / name
        marker_path = directory.with_name(f"{directory.name}.made")
        if not (marker_path.exists() and marker_path.read_text() == version):
            print(f"  making {name}", file=sys.stderr)
            marker_path.unlink(missing_ok=True)
            shutil.rmtree(directory, ignore_errors=True)
            directory.mkdir(parents=True)
            build(directory)
            os.sync()  # prevents writeback from competing with the next measurement
            marker_path.write_text(version)
        return directory

    @contextmanager
    def create_scratch_directory(self) -> Iterator[Path]:
        """Yield a temporary directory on the same filesystem as the data."""
        self.home.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="scratch-", dir=self.home, ignore_cleanup_errors=True) as directory:
            yield Path(directory)

    def get_s3(self, *, tls: bool = False, delayed: bool = False) -> S3:
        """Return a MinIO server whose objects persist between runs. The HTTP and TLS servers have separate objects."""
        if tls not in self._servers:
            self._servers[tls] = self.enter_context(run_s3_server(self.home / ("s3-tls" if tls else "s3"), tls))
        direct, shaped = self._servers[tls]
        return shaped if delayed else direct

    def call(self, function: str, *, environment: str | None = None, env: dict[str, str], **arguments: Any) -> Any:
        """Run `module:function` in a fresh process that has the module imported. Arguments and result are JSON.

        `environment` names one in `environments.PACKAGES`; `env` holds variables to add, such as `S3.env`.
        """
        key = environment or function.split(":")[0]  # peers share one import of PyTorch, which takes seconds
        if key not in self._fork_servers:
            python = (
                environments.ensure_environment(self._environments, environment)
                if environment
                else Path(sys.executable)
            )
            self._fork_servers[key] = self.enter_context(ForkServer(python, self.home / "processes.log"))
        return self._fork_servers[key].call(function, env, arguments)


def read_into_page_cache(directory: Path) -> None:
    """Load every file under `directory` into the page cache, in huge pages, as a recent large write leaves it."""
    for path in directory.rglob("*"):
        if path.is_file() and path.stat().st_size:
            with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as memory:
                memory.madvise(mmap.MADV_HUGEPAGE)
                memory[:: 16 * mmap.PAGESIZE]


def touch_memory(size_bytes: int) -> None:
    """Fault in `size_bytes` of memory before a measurement.

    In a virtual machine, the first access to a page can cost more than the I/O, which would penalize the first side.
    """
    with mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        memory[:: mmap.PAGESIZE] = bytes(len(range(0, size_bytes, mmap.PAGESIZE)))
