"""Splitting a CSV file into columns of text.

Arrow parses the chunks that are clearly well formed. It accepts a file that ends inside quotes and reports no line
numbers, so Python's strict parser reads the file from the first other chunk on.
"""

import io
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from mldpfs.arrow.arrays import get_value_offsets
from mldpfs.formats.base_reader import CHUNK_BYTES, compute_chunk_scale, log
from mldpfs.formats.csv.dialect import Dialect, csv_parser, is_blank
from mldpfs.formats.input_file import InputFile

TextColumns = list[pa.Array]

_CELL_OVERHEAD_BYTES = 16


def read_text_columns(
    source: InputFile, file: IO[str], prefix: str, dialect: Dialect, line_number: int
) -> Iterator[TextColumns]:
    """Yield the columns of each chunk of rows. `prefix` was already read from `file`, and starts at `line_number`."""
    chunk_size = CHUNK_BYTES * compute_chunk_scale(len(dialect.names))
    skipped_lines: list[int] = []
    while text := _extend_to_closing_quote(file, prefix + source.read_lines(file, chunk_size, line_number), dialect):
        prefix = ""
        columns = _parse_with_arrow(text.encode(), dialect)
        if columns is None:
            lines = chain(io.StringIO(text, newline=""), file)
            yield from _group_into_chunks(parse_rows(source, lines, dialect, line_number, skipped_lines), dialect)
            break
        if _has_blank_row(columns):  # only the line itself shows whether its cells are quoted
            rows = parse_rows(source, io.StringIO(text, newline=""), dialect, line_number, skipped_lines)
            yield from _group_into_chunks(rows, dialect)
        else:
            yield columns
        line_number += _count_line_breaks(text)
    if skipped_lines:
        log.warning(
            "%s: skipped %s line(s) of only separators, first at line %s; "
            "`keep_empty_rows=True` keeps them as null rows",
            source,
            f"{len(skipped_lines):,}",
            f"{skipped_lines[0]:,}",
        )


def _count_line_breaks(text: str) -> int:
    lone_carriage_returns = text.count("\r") - text.count("\r\n") if "\r" in text else 0
    return text.count("\n") + lone_carriage_returns


def _has_blank_row(columns: TextColumns) -> bool:
    is_blank_row = np.ones(len(columns[0]), bool)
    for cells in columns:
        is_blank_row &= np.diff(get_value_offsets(pc.ascii_trim_whitespace(cells))) == 0
        if not is_blank_row.any():
            return False
    return True


def _extend_to_closing_quote(file: IO[str], text: str, dialect: Dialect) -> str:
    """Append lines of `file` to `text` until its quote count is even, but at most about CHUNK_BYTES."""
    if not dialect.quote or dialect.quote not in text:
        return text
    lines, remaining_size, quote_count = [text], CHUNK_BYTES, text.count(dialect.quote)
    while quote_count % 2 and remaining_size > 0 and (line := file.readline()):
        lines.append(line)
        quote_count += line.count(dialect.quote)
        remaining_size -= len(line)
    return "".join(lines)


def _parse_with_arrow(data: bytes, dialect: Dialect) -> TextColumns | None:
    """Return the columns of `data`, or None if Arrow fails or its result could differ from the strict parser's."""
    has_quotes = bool(dialect.quote and dialect.quote.encode() in data)
    if dialect.escape or (has_quotes and (dialect.is_padded or not _has_valid_quoting(data, dialect))):
        return None
    names = list(map(str, range(len(dialect.names))))
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(data),
            pyarrow.csv.ReadOptions(column_names=names, block_size=len(data) + 1, use_threads=False),
            pyarrow.csv.ParseOptions(
                delimiter=dialect.separator, quote_char=dialect.quote or False, newlines_in_values=has_quotes
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
    except pa.ArrowInvalid:
        return None
    columns = [column.combine_chunks() for column in table.columns]
    if has_quotes and dialect.may_have_literal_quotes and any(_has_embedded_row(cells, dialect) for cells in columns):
        return None
    return [pc.ascii_ltrim(cells, " ") for cells in columns] if dialect.is_padded else columns


def _has_embedded_row(cells: pa.Array, dialect: Dialect) -> bool:
    """Return whether a cell contains both a separator and a line break."""
    cells_with_separator = cells.filter(pc.match_substring(cells, dialect.separator))
    return bool(pc.any(pc.match_substring_regex(cells_with_separator, "[\r\n]")).as_py())


def _has_valid_quoting(data: bytes, dialect: Dialect) -> bool:
    """Return whether each cell that starts with a quote also ends with one."""
    quote = re.escape(dialect.quote or "")
    terminators = rf"\x{ord(dialect.separator):02x}\r\n"
    cell = f"(?:(?:{quote}[^{quote}]*{quote})+|[^{quote}{terminators}][^{terminators}]*|)"
    return bool(pc.match_substring_regex(pa.scalar(data), rf"\A{cell}(?:[{terminators}]{cell})*\z").as_py())


def parse_rows(
    source: InputFile, lines: Iterable[str], dialect: Dialect, first_line_number: int, skipped_lines: list[int]
) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the cells of each row, using the strict parser.

    The numbers of the skipped lines that contain only separators are appended to `skipped_lines`.
    """
    width, line_number = len(dialect.names), first_line_number
    record_lines: list[str] = []

    def record_each_line() -> Iterator[str]:
        for line in lines:
            record_lines.append(line)
            yield line

    reader = dialect.create_reader(record_each_line())
    try:
        for cells in reader:
            if len(record_lines) > 1 and dialect.may_have_literal_quotes:
                _check_quote_is_unambiguous(source, record_lines, dialect, line_number)
            is_blank_row = is_blank(cells)
            if is_blank_row and not (dialect.quote and dialect.quote in record_lines[0]):
                if dialect.keep_empty_rows and (width == 1 or len(cells) > 1):
                    yield line_number, [""] * width
                elif len(cells) > 1:
                    skipped_lines.append(line_number)
            elif len(cells) >= width and is_blank(cells[width:]):
                yield line_number, cells
            elif not is_blank_row:
                raise source.make_parse_error(
                    f"line {line_number:,}",
                    f"{len(cells)} cells where {width} are expected, with the separator {dialect.separator!r}: "
                    "the file may be truncated, or need `separator=`, `quote=`, `names=` or `skip_lines=`",
                )
            record_lines.clear()
            line_number = first_line_number + reader.line_num
    except csv_parser.Error as error:
        raise source.make_parse_error(
            f"line {line_number:,}",
            f"a quoted cell does not end properly ({error}): the file may be truncated; "
            'pass `quote="none"` if its quotes are literal text, or `escape=` with the character that escapes them',
        ) from None


def _check_quote_is_unambiguous(
    source: InputFile, record_lines: list[str], dialect: Dialect, first_line_number: int
) -> None:
    """Raise BadData if each line of a multi-line record would be a complete row without quoting."""
    width = len(dialect.names)
    if width > 1 and all(line.count(dialect.separator) == width - 1 for line in record_lines if line.strip()):
        raise source.make_parse_error(
            f"line {first_line_number:,}",
            f"a quote opens here and closes on line {first_line_number + len(record_lines) - 1:,}, but each of these "
            f'lines has {width} cells: pass `quote="none"` if quotes are literal text, '
            "or `quote='\"'` if the lines are one row",
        )


def _group_into_chunks(rows: Iterable[tuple[int, list[str]]], dialect: Dialect) -> Iterator[TextColumns]:
    """Transpose the result of `parse_rows` to columns, in chunks of about CHUNK_BYTES."""
    width = len(dialect.names)
    batch: list[list[str]] = []
    size_bytes = 0
    for _, cells in rows:
        batch.append(cells)
        size_bytes += len("".join(cells)) + _CELL_OVERHEAD_BYTES * width
        if size_bytes > CHUNK_BYTES:
            yield _transpose_rows(batch, width)
            batch, size_bytes = [], 0
    if batch:
        yield _transpose_rows(batch, width)


def _transpose_rows(rows: list[list[str]], width: int) -> TextColumns:
    return [pa.array(column, pa.string()) for column in list(zip(*rows))[:width]]
