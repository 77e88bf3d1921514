"""Reading and writing Parquet."""

import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from mldpfs.arrow.arrays import to_numpy
from mldpfs.arrow.json_type import JSON
from mldpfs.arrow.text import flatten_lists
from mldpfs.arrow.types import is_list_like, replace_types
from mldpfs.formats.base_reader import SelfDescribingReader
from mldpfs.formats.input_file import InputFile
from mldpfs.formats.python.values import encode_json_fields
from mldpfs.formats.registry import PARQUET_MAGIC

_BATCH_BYTES = 16 << 20
_MAX_BATCH_ROWS = 1 << 16
_MAX_NANOSECONDS = 2**63 - 1
_WIDE_INT96 = ("wide INT96",)  # the key in `type_observations` of the columns that need microseconds


@contextmanager
def _open_seekable(source: InputFile, prefetch: bool) -> Iterator[IO[bytes]]:
    """Open `source` as a seekable file. With `prefetch`, a remote file is first copied to a temporary file."""
    with source.open() as file:
        # A suffix such as `.parquet.gz` usually names the page compression, but the whole file may be compressed.
        is_compressed = source.codec and file.read(len(PARQUET_MAGIC)) != PARQUET_MAGIC
        if not (is_compressed or (prefetch and source.remote)):
            yield file
            return
    stream = source.remote.open_sequential() if source.remote and not is_compressed else source.open_decompressed()
    with stream as content, tempfile.TemporaryFile() as temporary_file:
        shutil.copyfileobj(content, temporary_file, 1 << 20)
        yield temporary_file


def _find_wide_int96_columns(source: InputFile, file: IO[bytes]) -> list[str]:
    """Return the columns with INT96 timestamps outside 1677-2262, which overflow Arrow's default of nanoseconds."""
    reader = pq.ParquetFile(file)
    paths = [column.path for column in reader.schema if column.physical_type == "INT96"]
    if not paths:
        return []
    coarse_reader = pq.ParquetFile(file, metadata=reader.metadata, coerce_int96_timestamp_unit="us")
    wide_columns: dict[str, None] = {}
    precise_column = None
    is_written_by_arrow = reader.metadata.created_by.startswith("parquet-cpp")
    batches = (parquet_file.iter_batches(columns=paths, use_threads=False) for parquet_file in (reader, coarse_reader))
    for fine_batch, coarse_batch in zip(*batches):
        for name, fine, coarse in zip(fine_batch.schema.names, fine_batch.columns, coarse_batch.columns):
            for nanoseconds, microseconds in zip(_extract_timestamps(fine), _extract_timestamps(coarse)):
                is_wide = np.abs(microseconds) >= _MAX_NANOSECONDS // 1000
                is_precise = nanoseconds != microseconds * 1000  # both sides overflow alike
                if is_written_by_arrow:
                    # Arrow 21 stores a negative time of day before 1970. It reads back correctly as nanoseconds, but
                    # 2**64 nanoseconds too late as microseconds. Arrow writes no wide value with nanoseconds.
                    is_wide &= ~(is_precise & (nanoseconds < 0) & (microseconds > 0))
                if is_wide.any():
                    wide_columns[name] = None
                if is_precise.any():
                    precise_column = name
    if wide_columns and precise_column:
        raise source.make_parse_error(
            f"column {precise_column!r}",
            f"its INT96 timestamps need nanoseconds, but those of {next(iter(wide_columns))!r} lie outside 1677-2262 "
            "and need microseconds: write the file again with INT64 timestamps",
        )
    return list(wide_columns)


def _extract_timestamps(array: pa.Array) -> Iterator[np.ndarray]:
    """Yield the non-null values of each timestamp leaf of `array` as integers."""
    if pa.types.is_timestamp(array.type):
        yield to_numpy(array.drop_null().cast(pa.int64()))
    elif pa.types.is_struct(array.type):
        for child in array.flatten():
            yield from _extract_timestamps(child)
    elif is_list_like(array.type):
        yield from _extract_timestamps(flatten_lists(array)[0])


def _replace_nanoseconds(data_type: pa.DataType) -> pa.DataType:
    is_nanoseconds = pa.types.is_timestamp(data_type) and data_type.unit == "ns"
    return pa.timestamp("us", data_type.tz) if is_nanoseconds else data_type


def _replace_empty_struct(data_type: pa.DataType) -> pa.DataType:
    return JSON if data_type == pa.struct([]) else data_type


class ParquetReader(SelfDescribingReader):
    """Reads Parquet files, and verifies their page checksums."""

    def read_schema(self, source: InputFile) -> pa.Schema:
        with source.wrap_parse_errors(lambda: "footer"), _open_seekable(source, prefetch=False) as file:
            wide_columns = _find_wide_int96_columns(source, file)
            for name in wide_columns:
                self.record_observation(_WIDE_INT96, name)
            return pq.ParquetFile(file, coerce_int96_timestamp_unit="us" if wide_columns else None).schema_arrow

    def infer_fields(self) -> list[pa.Field]:
        wide_columns = self.type_observations.get(_WIDE_INT96, ())
        return [
            field.with_type(replace_types(field.type, _replace_nanoseconds)) if field.name in wide_columns else field
            for field in super().infer_fields()
        ]

    def parse_file(self, source: InputFile) -> Iterator[pa.Table]:
        row_count = 0
        with (
            source.wrap_parse_errors(lambda: f"after row {row_count:,}"),
            _open_seekable(source, prefetch=True) as file,
        ):
            reader = pq.ParquetFile(
                file,
                buffer_size=1 << 20,
                pre_buffer=False,
                page_checksum_verification=True,
                coerce_int96_timestamp_unit="us" if _find_wide_int96_columns(source, file) else None,
            )
            for index in range(reader.num_row_groups):
                group = reader.metadata.row_group(index)
                row_size_bytes = max(group.total_byte_size / max(group.num_rows, 1), 1)
                batch_size = min(max(int(_BATCH_BYTES / row_size_bytes), 1), _MAX_BATCH_ROWS)
                for batch in reader.iter_batches(batch_size, [index]):
                    row_count += len(batch)
                    yield pa.Table.from_batches([batch])


def write_parquet(file: IO[bytes], schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    """Write `tables` as one Parquet file. Parquet has no struct without fields, so those become JSON."""
    fields = [field.with_type(replace_types(field.type, _replace_empty_struct)) for field in schema]
    stored_schema = pa.schema(fields, schema.metadata)
    with pq.ParquetWriter(file, stored_schema, write_page_checksum=True) as writer:
        for table in tables:
            if stored_schema != schema:
                columns = list(map(encode_json_fields, table.columns, fields))
                table = pa.table(columns, schema.names).cast(stored_schema)
            writer.write_table(table)
