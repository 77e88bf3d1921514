"""Writing rows as files of an external format: one file, shards, or TFX's split directories."""

import gzip
import lzma
import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from typing import IO

import fsspec
import pyarrow as pa
import pyarrow.compute as pc
from fsspec.implementations.local import LocalFileSystem

from mldpfs.arrow.text import format_cells
from mldpfs.arrow.types import get_innermost_type
from mldpfs.errors import BadData, InvalidArgument, format_values
from mldpfs.formats.arrow_ipc import write_arrow
from mldpfs.formats.base_reader import log
from mldpfs.formats.csv.writer import write_csv
from mldpfs.formats.json.jsonl import write_jsonl
from mldpfs.formats.parquet import write_parquet
from mldpfs.formats.registry import FORMAT_SUFFIXES, WRITABLE_FORMATS, get_format_by_suffix, split_codec
from mldpfs.formats.tfrecord.framing import write_records
from mldpfs.formats.tfrecord.writer import serialize_examples, write_tfrecord
from mldpfs.formats.webdataset.samples import write_webdataset
from mldpfs.table.query.view import SPLIT_COLUMN

SHARD_BYTES = 512 << 20  # measured as the size of the rows in memory
_GZIP_LEVEL = 3
_MAX_SPLITS = 64  # each has an open file


class _OutputFiles:
    """The files of one export. Local files have hidden names until `commit`, so a killed export leaves no table."""

    def __init__(self, filesystem: fsspec.AbstractFileSystem) -> None:
        self.paths: list[str] = []
        self._filesystem = filesystem
        self._created_directories: list[str] = []

    def ensure_directory(self, path: str) -> None:
        if not self._filesystem.isdir(path):
            self._filesystem.makedirs(path, exist_ok=True)
            self._created_directories.append(path)

    @contextmanager
    def create_file(self, path: str, codec: str | None) -> Iterator[IO[bytes]]:
        """Open a new output file that compresses with `codec`."""
        self.paths.append(path)
        with ExitStack() as stack:
            file = stack.enter_context(self._filesystem.open(self._get_temporary_path(path), "wb"))
            if codec == "gzip":
                file = stack.enter_context(gzip.GzipFile("", "wb", _GZIP_LEVEL, file, mtime=0))
            elif codec == "xz":
                file = stack.enter_context(lzma.open(file, "wb"))
            elif codec:
                file = stack.enter_context(pa.CompressedOutputStream(file, codec))
            yield file

    def commit(self) -> None:
        """Give each file its final name."""
        for path in self.paths:
            if self._get_temporary_path(path) != path:
                self._filesystem.mv(self._get_temporary_path(path), path)

    def abort(self) -> None:
        """Remove the files, and the directories that this export created."""
        for path in self.paths:
            with suppress(OSError):
                self._filesystem.rm_file(self._get_temporary_path(path))
        for path in reversed(self._created_directories):
            with suppress(OSError):
                self._filesystem.rmdir(path)

    def _get_temporary_path(self, path: str) -> str:
        directory, name = posixpath.split(path)
        return f"{directory}/.{name}.unfinished" if isinstance(self._filesystem, LocalFileSystem) else path


def write_tables(
    format: str,
    schema: pa.Schema,
    tables: Iterable[pa.Table],
    filesystem: fsspec.AbstractFileSystem,
    path: str,
    tfx: bool = False,
    formulas: str | None = None,
) -> list[str]:
    """Write `tables` and return the paths of the files.

    `path` is one file if it has the suffix of `format`, and otherwise a directory for shards.
    """
    if formulas not in (None, "keep", "escape"):
        raise InvalidArgument(f"`formulas=` must be 'keep' or 'escape', got {formulas!r}")
    double_names = [field.name for field in schema if get_innermost_type(field.type) == pa.float64()]
    if format == "tfrecord" and double_names:
        log.warning("a TFRecord has only 32-bit floats, so the values of %s are rounded", format_values(double_names))
    output = _OutputFiles(filesystem)
    try:
        if tfx:
            _write_tfx_splits(output, path, schema, tables)
        elif get_format_by_suffix(path) == format and not filesystem.isdir(path):
            with output.create_file(path, None if format == "parquet" else split_codec(path)[1]) as file:
                _write_file(format, file, schema, tables, formulas, first_row_index=0)
        else:
            output.ensure_directory(path)
            for shard_index, (first_row_index, shard) in enumerate(_split_into_shards(tables)):
                with output.create_file(f"{path}/part-{shard_index:05d}{FORMAT_SUFFIXES[format][0]}", None) as file:
                    _write_file(format, file, schema, shard, formulas, first_row_index)
        output.commit()
    except BaseException as error:
        output.abort()
        if isinstance(error, pa.ArrowException):
            raise BadData(f"these rows cannot be written as {format}: {error}") from error
        raise
    return output.paths


def _write_file(
    format: str,
    file: IO[bytes],
    schema: pa.Schema,
    tables: Iterable[pa.Table],
    formulas: str | None,
    first_row_index: int,
) -> None:
    match format:
        case "arrow":
            write_arrow(file, schema, tables)
        case "parquet":
            write_parquet(file, schema, tables)
        case "csv" | "tsv":
            write_csv(file, schema, tables, "," if format == "csv" else "\t", formulas)
        case "jsonl":
            write_jsonl(file, tables)
        case "tfrecord":
            write_tfrecord(file, schema, tables)
        case "webdataset":
            write_webdataset(file, schema, tables, first_row_index)
        case _:
            raise InvalidArgument(f"`format=` must be one of {format_values(WRITABLE_FORMATS)}, got {format!r}")


def _split_into_shards(tables: Iterable[pa.Table]) -> Iterator[tuple[int, Iterator[pa.Table]]]:
    """Yield at least one shard, with the index of its first row. Exhaust each shard before requesting the next."""
    remaining_tables, row_count = iter(tables), 0

    def iter_shard(first_tables: list[pa.Table]) -> Iterator[pa.Table]:
        nonlocal row_count
        size_bytes = 0
        for table in chain(first_tables, remaining_tables):
            row_count += len(table)
            size_bytes += table.nbytes
            yield table
            if size_bytes >= SHARD_BYTES:
                return

    yield 0, iter_shard([])
    for table in remaining_tables:
        yield row_count, iter_shard([table])


def _write_tfx_splits(output: _OutputFiles, root: str, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    """Write ExampleGen's layout, in which the split name is in the directory name and not in the records."""
    if SPLIT_COLUMN not in schema.names or len(schema) == 1:
        raise InvalidArgument(
            f"TFX's layout needs features and a column {SPLIT_COLUMN!r}: package the dataset with a split"
        )
    output.ensure_directory(root)
    open_shards: dict[str, tuple[ExitStack, IO[bytes]]] = {}
    shard_counts: Counter[str] = Counter()
    with ExitStack() as stack:
        for table in tables:
            split_names = format_cells(table[SPLIT_COLUMN])
            records = serialize_examples(table.drop_columns(SPLIT_COLUMN), schema)
            for name in split_names.unique().to_pylist():
                if not re.fullmatch(r"\w[\w-]{0,99}", name or "", re.ASCII):
                    raise BadData(f"TFX's split names may contain only letters, digits, '_' and '-', got {name!r}")
                if name not in open_shards:
                    directory = f"{root}/Split-{name}"
                    path = f"{directory}/data_tfrecord-{shard_counts[name]:05d}.gz"
                    shard_counts[name] += 1
                    if len(shard_counts) > _MAX_SPLITS:
                        raise BadData(f"TFX's layout takes at most {_MAX_SPLITS} splits")
                    output.ensure_directory(directory)
                    shard_stack = stack.enter_context(ExitStack())
                    open_shards[name] = shard_stack, shard_stack.enter_context(output.create_file(path, "gzip"))
                shard_stack, file = open_shards[name]
                write_records(file, records.filter(pc.equal(split_names, name)).to_pylist())
                if file.tell() >= SHARD_BYTES:
                    shard_stack.close()
                    del open_shards[name]
