"""Import many small files by the command line, including start-up: to S3, again after edits, and by link."""

from __future__ import annotations

import random
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path

import mldpfs
from benchmarks.bench import Bench, read_into_page_cache
from benchmarks.cases import MLDPFS_SIDE, Case, Metric, Side
from benchmarks.files import FILES_PER_DIRECTORY, ensure_files, write_files
from benchmarks.processes import build_clean_environment
from benchmarks.server import S3

FILE_BYTES = 8000
PREFIX = "import"
MLDPFS = Path(sys.executable).with_name("mldpfs")


def _time_command(command: list[str | Path], env: dict[str, str]) -> float:
    """Run `command`, and return its duration in seconds."""
    start = time.perf_counter()
    process = subprocess.run(command, env=build_clean_environment() | env, capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(process.stderr[-2000:])
    return time.perf_counter() - start


def _time_import(source: str | Path, store: str | Path, env: dict[str, str], scratch: Path, *flags: str) -> float:
    """Import `source` as the dataset `files` in `store`, and return the duration in seconds."""
    command: list[str | Path] = [MLDPFS, "import", source, f"{store}/files", *flags]
    return _time_command(command, env | {"MLDPFS_CACHE_DIR": str(scratch / "cache")})


def _build_upload_sides(bench: Bench) -> Iterator[Side]:
    file_count = 2_000 if bench.quick else 50_000

    def upload_with_mldpfs(source: Path, url: str) -> float:
        with bench.create_scratch_directory() as scratch:
            return _time_import(source, url, bench.get_s3().env, scratch)

    def upload_with_rclone(source: Path, url: str) -> float:
        return _time_command(
            ["rclone", "copy", *flags.split(), source, url.replace("s3://", "s3:")], bench.get_s3().env
        )

    def measure(upload: Callable[[Path, str], float]) -> dict[str, float]:
        source, s3 = ensure_files(bench, file_count, FILE_BYTES), bench.get_s3()
        s3.remove(PREFIX)
        read_into_page_cache(source)
        seconds = upload(source, s3.get_url(PREFIX))
        if (stored_bytes := sum(s3.minio.list_sizes(s3.get_url(PREFIX)).values())) < file_count * FILE_BYTES:
            raise RuntimeError(f"only {stored_bytes} of {file_count * FILE_BYTES} bytes were uploaded")
        s3.remove(PREFIX)
        return {"files": file_count / seconds}

    flags = "--transfers 32 --no-check-dest --s3-no-check-bucket --s3-no-head"
    yield Side(
        MLDPFS_SIDE,
        "defaults",
        partial(measure, upload_with_mldpfs),
        prepare=lambda: ensure_files(bench, file_count, FILE_BYTES),
    )
    yield Side("rclone", flags, partial(measure, upload_with_rclone))


def _measure_reimport(bench: Bench) -> dict[str, float]:
    """Return the growth of the store, in percent, after each of changing, adding and removing 1% of the files."""
    file_count = 5_000 if bench.quick else 100_000
    rng = random.Random(0)
    edits: dict[str, Callable[[Path], object]] = {
        "changed": lambda path: path.write_bytes(rng.randbytes(FILE_BYTES)),
        "added": lambda path: path.with_suffix(".new").write_bytes(rng.randbytes(FILE_BYTES)),
        "removed": Path.unlink,
    }
    with bench.create_scratch_directory() as scratch:
        source, store = scratch / "source", scratch / "store"

        def import_and_get_store_size() -> int:
            _time_import(source, store, {}, scratch)
            if len(mldpfs.open(f"{store}/files")) != sum(1 for _ in source.glob("*/*")):
                raise RuntimeError("the row count of the new version differs from the source's file count")
            return sum(path.stat().st_size for path in store.rglob("*") if path.is_file())

        write_files(source, file_count, FILE_BYTES)
        paths = sorted(source.glob("*/*"))
        initial_bytes = previous_bytes = import_and_get_store_size()
        percentages = {}
        for name, edit in edits.items():
            for path in rng.sample(paths, file_count // 100):
                edit(path)
            current_bytes = import_and_get_store_size()
            percentages[name], previous_bytes = 100 * (current_bytes - previous_bytes) / initial_bytes, current_bytes
        return percentages


def _build_link_sides(bench: Bench) -> Iterator[Side]:
    file_count, prefix = 2_000 if bench.quick else 100_000, "linked"

    @cache
    def prepare_source() -> str:
        s3 = bench.get_s3()
        bench.ensure_data(f"linked-{file_count}", lambda _: _create_objects(s3, prefix, file_count))
        read_into_page_cache(s3.get_directory(prefix))  # so that the first side does not wait for the disk
        return s3.get_url(prefix)

    def measure_linking() -> dict[str, float]:
        url, env = prepare_source(), bench.get_s3().env
        with bench.create_scratch_directory() as scratch:
            seconds = _time_import(url, scratch / "store", env, scratch, "--link")
            if len(mldpfs.open(scratch / "store/files", cache_dir=scratch / "cache")) != file_count:
                raise RuntimeError("not every object was linked")
        return {"objects": file_count / seconds}

    def measure_s3fs_listing() -> dict[str, float]:
        script = f"import s3fs; assert len(s3fs.S3FileSystem().find({prepare_source()!r}, detail=True)) == {file_count}"
        return {"objects": file_count / _time_command([sys.executable, "-c", script], bench.get_s3().env)}

    def measure_rclone_listing() -> dict[str, float]:
        command = ["rclone", "lsf", *flags.split(), prepare_source().replace("s3://", "s3:")]
        return {"objects": file_count / _time_command(command, bench.get_s3().env)}

    flags = "-R --files-only --fast-list --use-server-modtime --format psh --s3-no-check-bucket"
    yield Side(MLDPFS_SIDE, "--link", measure_linking, prepare=prepare_source)
    if bench.sweep:
        yield Side("s3fs", "find, listing only", measure_s3fs_listing)
    yield Side("rclone", f"lsf {flags}", measure_rclone_listing)


def _create_objects(s3: S3, prefix: str, file_count: int) -> None:
    """Create `file_count` objects by uploading one and copying its on-disk form, which is faster than uploading."""
    s3.remove(prefix)
    s3.minio.create_client().put_object(Bucket=s3.minio.bucket, Key=f"{prefix}/first", Body=bytes(100))
    first = s3.get_directory(prefix) / "first"
    metadata = (first / "xl.meta").read_bytes()  # MinIO keeps a small object inside its metadata
    for index in range(file_count):
        (directory := s3.get_directory(prefix) / f"class-{index // FILES_PER_DIRECTORY:04d}/{index:07d}.bin").mkdir(
            parents=True
        )
        (directory / "xl.meta").write_bytes(metadata)
    shutil.rmtree(first)


CASES = [
    Case("link", [Metric("objects", "Link objects, against listing them", "objects/s", 0.5)], _build_link_sides),
    Case("upload", [Metric("files", "Import 8 kB files to S3", "files/s", 10)], _build_upload_sides),
    Case(
        "again",
        [
            Metric(edit, f"Import again, 1% {edit}", "% new bytes", 3, lower_is_better=True, against=None)
            for edit in ("changed", "added", "removed")
        ],
        lambda bench: [Side(MLDPFS_SIDE, "defaults", partial(_measure_reimport, bench))],
    ),
]
