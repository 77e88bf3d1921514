"""JSON Lines, a sequence of objects that span lines, or one array of objects.

Arrow parses the chunks that fit the types inferred so far. Python parses the others, records their type observations,
and reports line numbers.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from typing import IO, Any, NamedTuple

import pyarrow as pa

from mldpfs.arrow.text import format_json, write_lines
from mldpfs.formats.base_reader import CHUNK_BYTES
from mldpfs.formats.input_file import InputFile
from mldpfs.formats.json.arrow_parser import find_line_ends, try_parse_chunk
from mldpfs.formats.json.stream_parser import JsonStreamParser
from mldpfs.formats.json.type_inference import JsonTypedReader
from mldpfs.runtime.pools import map_with_prefetch
from mldpfs.table.write.layout import MAX_COLUMNS

_FIRST_CHUNK_BYTES = 1 << 15
_MAX_PENDING_CHUNKS = 4
_MAX_PYTHON_TABLE_CELLS = 1 << 22  # bounds the memory of rows that each use a few of very many keys
_MAX_ARROW_TABLE_CELLS = 1 << 25
_PLACEHOLDER_COLUMN = "\0"  # keeps the row count of a table of empty objects


class _Chunk(NamedTuple):
    data: bytes
    line_count: int
    schema: pa.Schema | None
    table: pa.Table | None  # None unless Arrow parsed `data` with `schema`


class JsonReader(JsonTypedReader):
    """Reads JSON objects as rows."""

    def parse_file(self, source: InputFile) -> Iterator[pa.Table]:
        line_number = self.options.skip_lines + 1
        with (
            source.wrap_parse_errors(lambda: f"after line {line_number:,}"),
            source.open_utf8(self.options.encoding) as file,
        ):
            prefix = self._read_prefix(file)
            if _is_array(prefix):
                parser = JsonStreamParser(source, file.read, prefix, line_number)
                yield from self._build_tables(source, parser, parser.iter_items())
                if parser.peek():
                    raise parser.make_error("text follows the array: each row must be an object")
                return
            schema = self._get_arrow_schema()

            def read_chunks() -> Iterator[tuple[bytes, pa.Schema | None]]:
                data, size_bytes = prefix + source.read_lines(file, 0, line_number), _FIRST_CHUNK_BYTES
                while data:
                    yield data, schema
                    size_bytes = min(4 * size_bytes, CHUNK_BYTES)
                    data = source.read_lines(file, size_bytes, line_number)

            chunks = map_with_prefetch(
                "blocks", lambda task: self._parse_chunk(*task), read_chunks(), _MAX_PENDING_CHUNKS
            )
            for chunk in chunks:
                if chunk.table is None and chunk.schema is not schema:
                    chunk = self._parse_chunk(chunk.data, schema)
                if chunk.table is not None:
                    line_number += chunk.line_count
                    yield chunk.table
                else:
                    parser = JsonStreamParser(source, partial(_read_following_chunks, chunks), chunk.data, line_number)
                    yield from self._build_tables(source, parser, _iter_buffered_values(parser))
                    line_number, schema = parser.line_number, self._get_arrow_schema()

    def find_line_number(self, source: InputFile, row_index: int) -> int | None:
        with source.wrap_parse_errors(), source.open_utf8(self.options.encoding) as file:
            prefix = self._read_prefix(file)
            parser = JsonStreamParser(source, file.read, prefix, self.options.skip_lines + 1)
            rows = parser.iter_items() if _is_array(prefix) else _iter_values(parser)
            return next((line_number for line_number, _ in islice(rows, row_index, None)), None)

    def _read_prefix(self, file: IO[bytes]) -> bytes:
        """Return the first bytes after `skip_lines`."""
        deque(islice(file, self.options.skip_lines), maxlen=0)
        return file.read(_FIRST_CHUNK_BYTES)

    def _build_tables(
        self, source: InputFile, parser: JsonStreamParser, values: Iterable[tuple[int, Any]]
    ) -> Iterator[pa.Table]:
        """Convert the (line number, object) pairs from `parser` to tables of bounded size."""
        rows: list[tuple[int, dict[str, Any]]] = []
        keys = set(self._get_keys(()))
        start_length = parser.parsed_length
        for line_number, value in values:
            if not isinstance(value, dict):
                raise parser.make_error(f"each row must be an object, not {value!r:.40}")
            rows.append((line_number, value))
            keys.update(value)
            if len(keys) > MAX_COLUMNS:
                raise parser.make_error(f"the rows have more than {MAX_COLUMNS:,} different keys")
            cell_count = len(rows) * max(len(keys), len(self.type_observations))
            if parser.parsed_length - start_length > CHUNK_BYTES // 4 or cell_count > _MAX_PYTHON_TABLE_CELLS:
                yield self._build_table(source, rows)
                rows, start_length = [], parser.parsed_length
        if rows:
            yield self._build_table(source, rows)

    def _build_table(self, source: InputFile, rows: list[tuple[int, dict[str, Any]]]) -> pa.Table:
        array = self.convert_objects(source, rows)
        if not array.type.num_fields:
            return pa.table({_PLACEHOLDER_COLUMN: pa.nulls(len(rows))})
        return pa.Table.from_struct_array(array)

    def _get_arrow_schema(self) -> pa.Schema | None:
        """Return the schema for Arrow's parser, or None if no column is known or a value is stored as text."""
        if len(self.type_observations) < 2 or self.find_text_paths():
            return None
        return pa.schema(self.infer_type(()))

    def _parse_chunk(self, data: bytes, schema: pa.Schema | None) -> _Chunk:
        line_ends, table = find_line_ends(data), None
        if schema is not None and len(line_ends) * len(self.type_observations) <= _MAX_ARROW_TABLE_CELLS:
            table = try_parse_chunk(data, line_ends, schema, self.type_observations)
        return _Chunk(data, len(line_ends), schema, table)


def _is_array(prefix: bytes) -> bool:
    return prefix.lstrip().startswith(b"[")


def _read_following_chunks(chunks: Iterator[_Chunk], size_bytes: int) -> bytes:
    """Consume at least `size_bytes` of `chunks`, for an object that continues past the end of its chunk."""
    parts = []
    while size_bytes > 0 and (chunk := next(chunks, None)):
        parts.append(chunk.data)
        size_bytes -= len(chunk.data)
    return b"".join(parts)


def _iter_buffered_values(parser: JsonStreamParser) -> Iterator[tuple[int, Any]]:
    while parser.has_buffered_value():
        yield parser.line_number, parser.read_value()


def _iter_values(parser: JsonStreamParser) -> Iterator[tuple[int, Any]]:
    while parser.peek():
        yield parser.line_number, parser.read_value()


def write_jsonl(file: IO[bytes], tables: Iterable[pa.Table]) -> None:
    """Write each row as a JSON object on its own line."""
    for table in tables:
        for batch in table.to_batches():
            write_lines(file, format_json(batch.to_struct_array()))
