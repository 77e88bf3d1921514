"""Arrow IPC files (Feather 2) and streams. Hugging Face saves its datasets as streams."""

import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO

import pyarrow as pa

from mldpfs.formats.base_reader import SelfDescribingReader
from mldpfs.formats.input_file import InputFile

ARROW_FILE_MAGIC = b"ARROW1"
_FILE_HEADER_BYTES = 8


@contextmanager
def _open_batches(source: InputFile, prefetch: bool) -> Iterator[tuple[pa.Schema, Iterable[pa.RecordBatch]]]:
    """Yield the schema and the batches of an IPC file or stream."""
    with source.open() as file:
        if file.read(len(ARROW_FILE_MAGIC)) == ARROW_FILE_MAGIC:
            reader = pa.ipc.open_file(file)
            yield reader.schema, map(reader.get_batch, range(reader.num_record_batches))
            return
    with source.open_decompressed(prefetch=prefetch) as file:
        buffered_file = io.BufferedReader(file)  # type: ignore[type-var]
        if buffered_file.peek(len(ARROW_FILE_MAGIC)).startswith(ARROW_FILE_MAGIC):
            buffered_file.read(_FILE_HEADER_BYTES)  # a compressed file cannot seek, so read its embedded stream
        reader = pa.ipc.open_stream(buffered_file)
        yield reader.schema, reader


class ArrowReader(SelfDescribingReader):
    """Reads Arrow IPC files and streams."""

    def read_schema(self, source: InputFile) -> pa.Schema:
        with source.wrap_parse_errors(lambda: "schema"), _open_batches(source, prefetch=False) as (schema, _):
            return schema

    def parse_file(self, source: InputFile) -> Iterator[pa.Table]:
        row_count = 0
        with (
            source.wrap_parse_errors(lambda: f"after row {row_count:,}"),
            _open_batches(source, prefetch=True) as (_, batches),
        ):
            for batch in batches:
                batch.validate(full=True)  # the IPC reader does not validate offsets
                row_count += len(batch)
                yield pa.Table.from_batches([batch])


def write_arrow(file: IO[bytes], schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    """Write an IPC file, or a stream if `schema` has a dictionary: a file allows only one dictionary per column."""
    create_writer = pa.ipc.new_stream if "dictionary<" in str(schema) else pa.ipc.new_file
    with create_writer(file, schema) as writer:
        for table in tables:
            writer.write_table(table)
