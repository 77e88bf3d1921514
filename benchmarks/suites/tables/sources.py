"""The tables to import, each in four files."""

from __future__ import annotations

import tarfile
from collections.abc import Iterator
from itertools import groupby, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet as pq

ROW_COUNTS = {"csv": 400_000, "jsonl": 400_000, "parquet": 800_000, "tfrecord": 200_000, "tar": 40_000}
TITLES = {
    "csv": "CSV, 16 columns",
    "jsonl": "JSON Lines, 700 bytes of text",
    "parquet": "Parquet, 16 columns",
    "tfrecord": "TFRecord, 16 features",
    "tar": "WebDataset, 8 kB samples",
}
FILE_COUNT = 4


def generate_files(name: str, row_count: int, directory: Path) -> None:
    """Write `row_count` rows in the format `name` to `directory`."""
    from fsspec.implementations.local import LocalFileSystem

    from mldpfs.formats.write import write_tables

    rng, rows_per_file = np.random.default_rng(0), row_count // FILE_COUNT
    words = pa.array(["".join(rng.choice(list("etaoinshrdlu"), size)) for size in rng.integers(2, 10, 5000)])
    for file_index in range(FILE_COUNT):
        columns = {"id": np.arange(rows_per_file) + file_index * rows_per_file}
        if name == "jsonl":
            ends = np.cumsum(np.r_[0, rng.integers(20, 200, rows_per_file)])
            lists = pa.ListArray.from_arrays(ends, words.take(rng.zipf(1.3, ends[-1]) % len(words)))
            columns |= {"text": pa.compute.binary_join(lists, " "), "score": rng.random(rows_per_file).round(4)}
        elif name == "tar":
            columns |= {"bin": [rng.bytes(8000) for _ in range(rows_per_file)]}
        else:
            columns |= {f"n{index}": rng.integers(0, 10 ** (index + 1), rows_per_file) for index in range(5)}
            float_type = np.float32 if name == "tfrecord" else np.float64
            columns |= {
                f"x{index}": rng.normal(0, 100, rows_per_file).round(4).astype(float_type) for index in range(7)
            }
            columns |= {
                f"s{index}": words.take(rng.integers(0, 10 ** (index + 1), rows_per_file)) for index in range(3)
            }
        table = pa.table(columns)
        format = "webdataset" if name == "tar" else name
        write_tables(format, table.schema, [table], LocalFileSystem(), str(directory / f"{file_index}.{name}"))
        if name == "tfrecord":
            pq.write_table(table, directory / f"{file_index}.parquet")


def read_batches(path: str) -> Iterator[pa.RecordBatch]:
    """Parse `path` for the peers' writers. They have no TFRecord reader, so those rows are read from Parquet."""
    if path.endswith((".parquet", ".tfrecord")):
        return pq.ParquetFile(Path(path).with_suffix(".parquet")).iter_batches()
    if path.endswith(".tar"):
        samples = read_rows(path)
        return map(pa.RecordBatch.from_pylist, iter(lambda: list(islice(samples, 1000)), []))
    return iter(pyarrow.csv.open_csv(path) if path.endswith(".csv") else pyarrow.json.open_json(path))


def read_rows(path: str) -> Iterator[dict[str, object]]:
    """Yield each row of `path` as a dict."""
    if path.endswith(".tar"):
        with tarfile.open(path) as archive:
            for key, members in groupby(archive, lambda member: member.name.partition(".")[0]):
                yield {"key": key} | {
                    member.name.partition(".")[2]: archive.extractfile(member).read() for member in members
                }
    else:
        for batch in read_batches(path):
            yield from batch.to_pylist()
