"""The suite's files: on the local disk, as a dataset in the bucket, and as one object per file for the peers."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from benchmarks.bench import Bench
from benchmarks.files import FILES_PER_DIRECTORY
from benchmarks.suites.mount.mounters import MLDPFS, OBJECTS_PREFIX, STORE_PREFIX, build_mldpfs_environment, run_command

BATCH_ROWS = 100_000


def ensure_uploaded(bench: Bench, source: Path, for_peers: bool) -> str:
    """Upload `source` on first use, and return its name in the bucket."""
    s3, name = bench.get_s3(), source.name

    def publish(scratch: Path) -> None:
        run_command(
            [MLDPFS, "import", source, f"{s3.get_url(STORE_PREFIX)}/{name}"], build_mldpfs_environment(s3, scratch)
        )

    def copy(_: Path) -> None:
        prefix = f"{OBJECTS_PREFIX}/{name}"
        flags = ["--transfers", "16", "--size-only", "--s3-no-check-bucket", "--s3-no-head"]
        run_command(["rclone", "copy", *flags, source, s3.get_url(prefix).replace("s3://", "s3:")], s3.env)
        # Objects that mark directories, which save s3fs two requests per directory.
        client = s3.minio.create_client()
        for directory in [prefix, *(f"{prefix}/{path.name}" for path in source.iterdir())]:
            client.put_object(Bucket=s3.minio.bucket, Key=f"{directory}/")

    bench.ensure_data(f"mount-{'loose' if for_peers else 'store'}-{name}", copy if for_peers else publish)
    return name


def ensure_many_files(bench: Bench, count: int) -> str:
    """Publish a dataset of `count` files on first use, and return its name."""
    name = f"many-{count}"

    def publish(scratch: Path) -> None:
        bench.call(
            f"{__name__}:write_many", env=build_mldpfs_environment(bench.get_s3(), scratch), ref=ref, count=count
        )

    ref = f"{bench.get_s3().get_url(STORE_PREFIX)}/{name}"
    bench.ensure_data(f"mount-store-{name}", publish)
    return name


def write_many(ref: str, count: int) -> None:
    """Publish `count` files with identical content as `ref`, a fifth of them in one directory."""
    from mldpfs.spec.manifest import Group, Manifest
    from mldpfs.spec.packs import build_cell_array
    from mldpfs.table.storage.pack_writer import pack_large_cell
    from mldpfs.table.write.writer import write_stored_rows
    from mldpfs.versions.commit.publisher import open_publisher
    from mldpfs.versions.settings import Settings

    content = bytes(100)
    layout = Manifest(
        pa.schema({"path": pa.string(), "size": pa.int64(), "data": pa.large_binary()}),
        kind="files",
        key="path",
        packed_columns=("data",),
        groups=(Group(("path", "size")), Group(("data",))),
        indexes={"path": ()},
    )

    def format_path(index: int) -> str:
        directory = "flat" if index < count // 5 else f"train/class-{index // FILES_PER_DIRECTORY:05d}"
        return f"{directory}/image-{index:08d}.jpeg"

    def generate_batches(cell: pa.Array) -> Iterator[pa.Table]:
        for indices in np.array_split(np.random.default_rng(0).permutation(count), -(-count // BATCH_ROWS)):
            paths = [format_path(index) for index in indices.tolist()]
            zeros = np.zeros(len(paths), np.int64)
            yield pa.table({"path": paths, "size": zeros + len(content), "data": cell.take(zeros)})

    with open_publisher(ref, Settings()) as publisher:
        cell = build_cell_array([pack_large_cell(publisher.uploader, [content])])
        manifest = write_stored_rows(publisher.uploader, layout, generate_batches(cell))
        publisher.commit(lambda _: manifest)
