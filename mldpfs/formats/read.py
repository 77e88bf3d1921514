"""Reading files of any format as one table: detect the format, infer the types, then yield the rows."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import pyarrow as pa

from mldpfs.arrow.spill import SpillQueue
from mldpfs.errors import BadData, InvalidArgument, format_values
from mldpfs.formats.arrow_ipc import ARROW_FILE_MAGIC, ArrowReader
from mldpfs.formats.base_reader import FormatReader, SelfDescribingReader
from mldpfs.formats.input_file import InputFile, prefetch_small_files
from mldpfs.formats.json.coco import CocoReader, is_coco_prefix
from mldpfs.formats.options import ReadOptions
from mldpfs.formats.path_columns import get_captures, get_partitions, infer_partition_type, with_path_columns
from mldpfs.formats.registry import PARQUET_MAGIC, READABLE_FORMATS, get_format_by_suffix, split_codec
from mldpfs.formats.tfrecord.framing import is_tfrecord_prefix
from mldpfs.runtime.pools import map_with_prefetch

_PREFIX_BYTES = 1 << 16
_MAX_PENDING_SCHEMAS = 16


def detect_format(source: InputFile, options: ReadOptions | None = None) -> str | None:
    """Return the format of `source` from its suffix or else its first bytes, or None if it is unknown."""
    suffix_format = get_format_by_suffix(source.path)
    if suffix_format and not split_codec(source.path)[0].lower().endswith(".json"):
        return suffix_format
    with source.wrap_parse_errors(), source.open_decompressed(prefetch=False) as file:
        prefix = file.read(_PREFIX_BYTES)
    if suffix_format:
        return "coco" if is_coco_prefix(prefix) else suffix_format
    matches = {
        "parquet": prefix.startswith(PARQUET_MAGIC),
        "arrow": prefix.startswith(ARROW_FILE_MAGIC),
        "webdataset": prefix[257:262] == b"ustar",
        "tfrecord": is_tfrecord_prefix(prefix),
        "csv": bool(options and (options.names or options.separator or options.header)),
    }
    return next((format for format, is_match in matches.items() if is_match), None)


def read_tables(
    sources: Sequence[InputFile],
    format: str | None = None,
    options: ReadOptions | None = None,
    existing_schema: pa.Schema | None = None,
) -> tuple[pa.Schema, Iterator[pa.Table]]:
    """Return the schema that fits all `sources`, and their rows in order.

    `existing_schema` is that of the dataset to which the rows will be appended.
    """
    reader = create_reader(sources, format, options, existing_schema)
    spill_queue = SpillQueue()
    try:
        table_counts = infer_types(reader, sources, spill_queue)
        plan, sources = build_read_plan(reader, sources, existing_schema)
    except BaseException:
        spill_queue.close()
        raise

    def iter_tables() -> Iterator[pa.Table]:
        parsed_tables = spill_queue.drain()
        for source, table_count in zip(sources, table_counts):
            yield from plan.finalize_tables(source, islice(parsed_tables, table_count))
        spill_queue.close()
        yield from plan.read_files(sources[len(table_counts) :])

    return plan.schema, iter_tables()


def create_reader(
    sources: Sequence[InputFile], format: str | None, options: ReadOptions | None, existing_schema: pa.Schema | None
) -> FormatReader:
    """Return the reader for `format`, or for the detected format of `sources` if it is None."""
    if format is None:
        # Files without a known suffix get the first file's format, which saves a request for each.
        format = detect_format(sources[0], options)
        if format is None:
            raise InvalidArgument(f"cannot infer the format of {sources[0]}: pass `format=`")
        compatible_formats = {None, format, get_format_by_suffix(sources[0].path)}
        for source in sources:
            if get_format_by_suffix(source.path) not in compatible_formats:
                raise InvalidArgument(
                    f"{sources[0]} and {source} differ in format: import one, then the other with `append=True`"
                )
    return _import_reader_class(format)(options or ReadOptions(), existing_schema)


def _import_reader_class(format: str) -> type[FormatReader]:
    """Return the reader class of `format`. The imports are deferred, because Arrow's parsers load slowly."""
    match format:
        case "arrow":
            return ArrowReader
        case "coco":
            return CocoReader
        case "parquet":
            from mldpfs.formats.parquet import ParquetReader

            return ParquetReader
        case "csv" | "tsv":
            from mldpfs.formats.csv.reader import CsvReader, TsvReader

            return CsvReader if format == "csv" else TsvReader
        case "jsonl":
            from mldpfs.formats.json.jsonl import JsonReader

            return JsonReader
        case "webdataset":
            from mldpfs.formats.webdataset.samples import WebDatasetReader

            return WebDatasetReader
        case "tfrecord":
            from mldpfs.formats.tfrecord.reader import TfRecordReader

            return TfRecordReader
    raise InvalidArgument(f"`format=` must be one of {format_values(READABLE_FORMATS)}, got {format!r}")


def infer_types(reader: FormatReader, sources: Sequence[InputFile], spill_queue: SpillQueue | None = None) -> list[int]:
    """Record the type observations of all `sources` in `reader`.

    Parsed tables are added to `spill_queue` until it is full. The result has the table count of each of the leading
    files that it holds completely; the other files must be parsed again.
    """
    if isinstance(reader, SelfDescribingReader):
        for source, schema in zip(
            sources, map_with_prefetch("blocks", reader.read_schema, sources, _MAX_PENDING_SCHEMAS)
        ):
            reader.record_schema(source, schema)
        return []
    table_counts: list[int] = []
    for source in prefetch_small_files(sources):
        tables, table_count = reader.parse_file(source), 0
        while spill_queue and not (spill_queue.is_full or reader.needs_reparse):
            if (table := next(tables, None)) is None:
                table_counts.append(table_count)
                break
            spill_queue.add(table)
            table_count += 1
        deque(tables, maxlen=0)  # parse the rest for its observations only
    return [] if reader.needs_reparse else table_counts


@dataclass(frozen=True)
class ReadPlan:
    """A reader and its final schema. Any process can use it to read the files whose types were inferred."""

    reader: FormatReader
    file_schema: pa.Schema
    schema: pa.Schema  # `file_schema` followed by the path columns

    def read_files(self, sources: Sequence[InputFile]) -> Iterator[pa.Table]:
        """Yield the rows of `sources` with `schema`."""
        for source in prefetch_small_files(sources):
            yield from self.finalize_tables(source, self.reader.parse_file(source))

    def finalize_tables(self, source: InputFile, parsed_tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
        """Cast the parsed tables of `source` to `file_schema`, and append the path columns."""
        row_count = 0
        path_fields = list(self.schema)[len(self.file_schema) :]
        for table in parsed_tables:
            table = self.reader.cast_table(table, self.file_schema, source, row_count)
            row_count += len(table)
            for field in path_fields:
                values = pa.repeat(source.columns[field.name], len(table))
                if pa.types.is_dictionary(field.type):
                    values = values.dictionary_encode()
                table = table.append_column(field, values.cast(field.type))
            yield table


def build_read_plan(
    reader: FormatReader, sources: Sequence[InputFile], existing_schema: pa.Schema | None
) -> tuple[ReadPlan, list[InputFile]]:
    """Return the plan after `infer_types`, and `sources` with the typed values of their path columns."""
    captures = get_captures(sources)
    partitions = get_partitions(sources) if reader.has_partition_columns else {}
    reader.path_columns = {*captures, *partitions}
    file_schema = reader.build_schema()
    if conflicts := captures.keys() & file_schema.names:
        raise BadData(
            f"the pattern captures {format_values(conflicts)}, and the sources have such a column: rename the capture"
        )
    data_types = dict.fromkeys(captures, pa.string())
    for name, texts in partitions.items():
        is_new_name = name not in file_schema.names and name not in captures
        if is_new_name and (not existing_schema or name in reader.target_types):
            data_types[name] = infer_partition_type(texts)
    fields = [pa.field(name, reader.target_types.get(name, data_type)) for name, data_type in data_types.items()]
    schema = pa.schema([*file_schema, *fields], file_schema.metadata)
    return ReadPlan(reader, file_schema, schema), with_path_columns(sources, partitions | captures, fields)
