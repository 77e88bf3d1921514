"""Trees of incompressible files."""

from __future__ import annotations

import random
from pathlib import Path

from benchmarks.bench import Bench

FILES_PER_DIRECTORY = 500


def write_files(root: Path, file_count: int, size_bytes: int) -> None:
    rng = random.Random(file_count)
    for index in range(file_count):
        directory = root / f"class-{index // FILES_PER_DIRECTORY:04d}"
        if index % FILES_PER_DIRECTORY == 0:
            directory.mkdir(parents=True)
        (directory / f"{index:07d}.bin").write_bytes(rng.randbytes(size_bytes))


def ensure_files(bench: Bench, file_count: int, size_bytes: int) -> Path:
    """Return a cached directory of `file_count` random files of `size_bytes` each."""
    return bench.ensure_data(f"files-{file_count}x{size_bytes}", lambda root: write_files(root, file_count, size_bytes))
