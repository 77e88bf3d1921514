"""Reading CSV and TSV."""

import io
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice, pairwise
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mldpfs.arrow.arrays import get_value_offsets, to_numpy
from mldpfs.arrow.float_cast import cast_without_overflow
from mldpfs.arrow.types import get_decoded_type, is_number, is_text
from mldpfs.errors import BadData
from mldpfs.formats.base_reader import FormatReader, is_written_as_text, log, warn_missing_columns
from mldpfs.formats.csv.dialect import Dialect, detect_dialect
from mldpfs.formats.csv.parser import TextColumns, parse_rows, read_text_columns
from mldpfs.formats.csv.type_inference import NUMBER_PATTERN, infer_column_type, normalize_numbers, parse_cells
from mldpfs.formats.input_file import ENCODING_REMEDY, InputFile
from mldpfs.formats.tfrecord.writer import CSV_FORMAT, SOURCE_FORMAT_KEY
from mldpfs.runtime.pools import map_with_prefetch

_SAMPLE_CHARACTERS = 1 << 18
_DECODE_BYTES = 1 << 18
_HEADERS = None  # the key in `type_observations` of the files' column names
_LOCALIZED_NUMBER_PATTERN = r"^\s*-?[0-9]+([., \x{a0}\x{202f}][0-9]{3})*([.,][0-9]+)?\s*$"
_FORMATTED_NUMBER_PATTERN = r"^\s*[-(\p{Sc}\x{2212} ]*\p{Nd}[\p{Nd},]*([.\x{ff0e}]\p{Nd}*)?[-)%\p{Sc} ]*$"
_MAX_PENDING_CHUNKS = 3


class _ParsedColumn(NamedTuple):
    cells: pa.Array  # the text
    category: str  # as `parse_cells` returns it
    values: pa.Array


class CsvReader(FormatReader):
    """Reads CSV files. A column's observations are the categories of its chunks."""

    default_separator = ","

    def parse_file(self, source: InputFile) -> Iterator[pa.Table]:
        row_count = 0
        with source.wrap_parse_errors(lambda: f"after row {row_count:,}"), self._open_text(source) as file:
            dialect, prefix, line_number = self._read_header(source, file)
            if dialect is None:
                return
            self.record_observation(_HEADERS, tuple(filter(None, dialect.names)), str(source))
            chunks = read_text_columns(source, file, prefix, dialect, line_number)
            parse_chunk = partial(self._parse_chunk, source, dialect)
            for columns in map_with_prefetch("blocks", parse_chunk, chunks, _MAX_PENDING_CHUNKS):
                table = pa.table(
                    {name: self._record_column(name, column, source, row_count) for name, column in columns.items()}
                )
                row_count += len(table)
                yield table

    def find_line_number(self, source: InputFile, row_index: int) -> int | None:
        with source.wrap_parse_errors(), self._open_text(source) as file:
            dialect, prefix, line_number = self._read_header(source, file)
            if dialect is None:
                return None
            rows = parse_rows(source, chain(io.StringIO(prefix, newline=""), file), dialect, line_number, [])
            return next((line_number for line_number, _ in islice(rows, row_index, None)), None)

    def build_schema(self) -> pa.Schema:
        return super().build_schema().with_metadata({SOURCE_FORMAT_KEY: CSV_FORMAT})

    def infer_fields(self) -> list[pa.Field]:
        paths_by_header = self.type_observations.get(_HEADERS, {})
        names = list(dict.fromkeys(chain.from_iterable(paths_by_header)))
        for (header, path), (next_header, next_path) in pairwise(paths_by_header.items()):
            if set(header).isdisjoint(next_header):
                raise BadData(
                    f"{path} and {next_path} have no column in common: exclude one with a glob or `pattern=`, "
                    "or pass `names=` if they have no header"
                )
        common_names = set(names).intersection(*paths_by_header)
        warn_missing_columns([name for name in names if name not in common_names])
        fields = [pa.field(name, infer_column_type(self.type_observations.get(name, ()))) for name in names]
        for field in fields:
            if is_text(field.type) and field.name not in self.target_types:
                for explanation in filter(None, self.type_observations.get(field.name, {}).values()):
                    log.warning("the column %r stays text because of %s", field.name, explanation)
        return fields

    def convert_column(self, column: pa.ChunkedArray, field: pa.Field) -> pa.ChunkedArray:
        data_type = get_decoded_type(field.type)
        if is_text(column.type) and not is_text(data_type):
            if field.name in self.options.types or is_written_as_text(data_type) or data_type == pa.uint64():
                if not pa.types.is_binary(data_type):
                    column = pc.ascii_trim_whitespace(column)
                if is_number(data_type) or pa.types.is_decimal(data_type):
                    column = normalize_numbers(column, self.options.decimal)
                return cast_without_overflow(column, field.type)
            column = pa.chunked_array([parse_cells(column.combine_chunks(), self.options.decimal)[1]])
        if pa.types.is_floating(column.type) and pa.types.is_floating(data_type):
            return cast_without_overflow(column, field.type)  # decimal text is rounded at any float width
        return super().convert_column(column, field)

    @contextmanager
    def _open_text(self, source: InputFile) -> Iterator[IO[str]]:
        """Open `source` after `skip_lines`, with its line breaks untranslated."""
        with source.open_utf8(self.options.encoding) as file, io.TextIOWrapper(file, "utf-8", newline="") as text_file:
            text_file._CHUNK_SIZE = _DECODE_BYTES  # type: ignore[attr-defined]
            deque(islice(iter(text_file.readline, ""), self.options.skip_lines), maxlen=0)
            yield text_file

    def _read_header(self, source: InputFile, file: IO[str]) -> tuple[Dialect | None, str, int]:
        """Return the dialect, the text that was read beyond the header, and the line number at which that starts."""
        line_number = self.options.skip_lines + 1
        sample = source.read_lines(file, _SAMPLE_CHARACTERS, line_number)
        if "\0" in sample.partition("\n")[0]:
            raise source.make_parse_error(f"line {line_number}", f"the line contains NUL characters: {ENCODING_REMEDY}")
        dialect = detect_dialect(source, sample, self.options, self.default_separator)
        if dialect is None:
            return None, "", line_number
        prefix = "".join(islice(io.StringIO(sample, newline=""), dialect.header_line_count, None))
        return dialect, prefix, line_number + dialect.header_line_count

    def _parse_chunk(self, source: InputFile, dialect: Dialect, chunk: TextColumns) -> dict[str, _ParsedColumn]:
        """Parse each named column of `chunk`. This runs in a worker thread, so it records no observations."""
        columns = {}
        for index, (name, cells) in enumerate(zip(dialect.names, chunk)):
            cells = self._mask_nulls(cells)
            has_values = cells.null_count < len(cells)
            if not name:
                if has_values:
                    raise source.make_parse_error(
                        f"line {self.options.skip_lines + max(dialect.header_line_count, 1)}",
                        f"column {index + 1} has values but no name: name it, or pass `names=` or `skip_lines=`",
                    )
            elif self._is_parsed_on_conversion(name) or "text" in self.type_observations.get(name, ()):
                columns[name] = _ParsedColumn(cells, "text" if has_values else "null", cells)
            else:
                columns[name] = _ParsedColumn(cells, *parse_cells(cells, self.options.decimal))
        return columns

    def _is_parsed_on_conversion(self, name: str) -> bool:
        """Return whether the column stays text until `convert_column` casts it to its target type."""
        if name in self.options.types:
            return True
        data_type = self.target_types.get(name)
        if data_type is None:
            return False
        return data_type == pa.uint64() or not (is_number(data_type) or data_type == pa.bool_())

    def _mask_nulls(self, cells: pa.Array) -> pa.Array:
        """Replace the empty cells and those in `options.nulls` with nulls."""
        is_null = np.diff(get_value_offsets(cells)) == 0
        if self.options.nulls:
            is_null |= to_numpy(pc.is_in(pc.ascii_trim_whitespace(cells), pa.array(self.options.nulls, pa.string())))
        return pc.if_else(is_null, None, cells) if is_null.any() else cells

    def _record_column(self, name: str, column: _ParsedColumn, source: InputFile, first_row_index: int) -> pa.Array:
        """Record the category of `column`. Return its text if the whole column is now text, else its values."""
        categories = self.type_observations.setdefault(name, {})
        was_typed = not is_text(infer_column_type(categories))
        if column.category not in categories:
            explanation = None
            if column.category == "text" and name not in self.target_types:
                explanation = _explain_text_fallback(column.cells, source, first_row_index, was_typed)
            self.record_observation(name, column.category, explanation)
        if is_text(infer_column_type(categories)):
            self.needs_reparse |= was_typed
            return column.cells
        return column.values


class TsvReader(CsvReader):
    """Reads tab-separated files."""

    default_separator = "\t"


def _explain_text_fallback(cells: pa.Array, source: InputFile, first_row_index: int, was_typed: bool) -> str | None:
    """Return the cell that keeps a numeric-looking column as text, and a remedy. Return None for ordinary text."""
    is_numeric = pc.match_substring_regex(cells, NUMBER_PATTERN)
    index = pc.index(is_numeric, False).as_py()
    if index < 0 or (cell := cells[index].as_py()).strip("+- ").isdigit():
        return None  # identifiers such as 007 are meant to stay text
    if pc.all(pc.match_substring_regex(cells, _LOCALIZED_NUMBER_PATTERN)).as_py():
        remedy = 'pass `decimal=","` or `decimal="."` to read it as a number'
    elif pc.all(pc.match_substring_regex(cells, _FORMATTED_NUMBER_PATTERN)).as_py():
        remedy = "write plain numbers, with no unit or brackets and with '-' first"
    elif was_typed or pc.mean(is_numeric).as_py() >= 0.5:
        remedy = "fix it, or pass it in `nulls=` if it marks a missing value"
    else:
        return None
    return f"{cell!r:.60} ({source}, row {first_row_index + index + 1:,}): {remedy}"
