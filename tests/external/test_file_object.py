"""Remote external files as file objects."""

import io
import random

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mldpfs.external.file_info import SourceChanged
from mldpfs.external.file_object import RemoteFile
from mldpfs.external.reader import ExternalFileReader

LARGE_BYTES = 9 << 20  # above the size up to which a file is downloaded whole


def make_remote_file(url, data):
    fsspec.filesystem("memory").pipe_file(url, data)
    reader = ExternalFileReader()
    return RemoteFile(reader, reader.stat_file(url))


@pytest.fixture
def url(tmp_path):
    yield f"memory://{tmp_path.name}/file"
    fsspec.filesystem("memory").rm(tmp_path.name, recursive=True)


def test_seeks_and_reads_match_an_in_memory_file(url):
    rng = random.Random(0)
    data = rng.randbytes(LARGE_BYTES)
    with make_remote_file(url, data).open() as actual, io.BytesIO(data) as expected:
        for _ in range(200):
            target = rng.choice([(rng.randrange(len(data) + 9), 0), (rng.randrange(99), 1), (-rng.randrange(99), 2)])
            size_bytes = rng.choice([0, 1, 512, 70_000, 300_000])
            assert actual.seek(*target) == expected.seek(*target)
            assert actual.read(size_bytes) == expected.read(size_bytes)


def test_parquet_reads_a_large_remote_file(url):
    table = pa.table({"data": [random.Random(index).randbytes(LARGE_BYTES // 4) for index in range(4)]})
    pq.write_table(table, encoded := io.BytesIO(), row_group_size=1)
    with make_remote_file(url, encoded.getvalue()).open() as file:
        assert pq.ParquetFile(file).read() == table


def test_read_fails_after_the_file_is_replaced(url):
    with make_remote_file(url, bytes(LARGE_BYTES)).open() as file:
        assert file.read(1) == b"\0"
        make_remote_file(url, b"x" * LARGE_BYTES)
        file.seek(1 << 20)
        with pytest.raises(SourceChanged):
            file.read(1)
