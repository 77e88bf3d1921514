"""Detecting a CSV file's separator, header and column names from its first lines. Ambiguous files are rejected."""

import csv
import importlib.util
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from mldpfs.formats.base_reader import check_column_names
from mldpfs.formats.input_file import MAX_RECORD_BYTES, InputFile
from mldpfs.formats.options import ReadOptions

_CANDIDATE_SEPARATORS = ",\t;|"
_SAMPLE_ROWS = 200
_NUMBER = re.compile(r"[-+]?([0-9]+[.,]?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_POSSIBLE_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}\.[0-9]{3}")
_EXCEL_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?(\r\n?|\n)')


def _load_csv_parser() -> Any:
    """Return a private instance of the `_csv` extension module: the field size limit is state of the instance."""
    specification: Any = importlib.util.find_spec("_csv")
    module = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    module.field_size_limit(MAX_RECORD_BYTES)
    return module


csv_parser = _load_csv_parser()


@dataclass(frozen=True)
class Dialect:
    """The syntax and the columns of one CSV file."""

    separator: str
    quote: str | None
    escape: str | None
    is_padded: bool = False  # a space follows each separator
    names: tuple[str, ...] = ()  # "" for an unnamed column, which must be empty
    header_line_count: int = 0  # lines between `skip_lines` and the first row
    keep_empty_rows: bool = False
    may_have_literal_quotes: bool = False  # the format is often written without quoting, and no quote was named

    def create_reader(self, lines: Iterable[str], strict: bool = True) -> Any:
        """Return a `csv.reader` over `lines`."""
        return csv_parser.reader(
            lines,
            delimiter=self.separator,
            quotechar=self.quote,
            quoting=csv.QUOTE_MINIMAL if self.quote else csv.QUOTE_NONE,
            escapechar=self.escape,
            skipinitialspace=self.is_padded,
            strict=strict,
        )


@dataclass(frozen=True)
class _SampleRow:
    cells: list[str]
    last_line_number: int  # relative to the sample

    @property
    def non_blank_count(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def is_blank(cells: list[str]) -> bool:
    return not "".join(cells).strip()


def detect_dialect(source: InputFile, sample: str, options: ReadOptions, default_separator: str) -> Dialect | None:
    """Return the dialect of a file that starts with the complete lines `sample`, or None if it has no columns."""
    excel_line = _EXCEL_SEPARATOR_LINE.match(sample)
    excel_line_count = 1 if excel_line else 0
    if excel_line:
        sample = sample[excel_line.end() :]
    dialect = Dialect(default_separator, None if options.quote == "none" else options.quote or '"', options.escape)
    separator = options.separator or (
        excel_line[1] if excel_line else _detect_separator(source, sample, dialect, options)
    )
    dialect = replace(
        dialect,
        separator=separator,
        keep_empty_rows=options.keep_empty_rows,
        may_have_literal_quotes=options.quote is None and separator not in ",;",
    )
    dialect = replace(dialect, is_padded=_is_padded(sample, dialect))
    rows = list(_parse_sample(sample, dialect))
    if not rows:
        return replace(dialect, names=tuple(options.names)) if options.names else None
    skipped_line_count = options.skip_lines + excel_line_count
    _reject_title_rows(source, rows, options, skipped_line_count)
    if separator == ";" and options.decimal is None:
        _reject_ambiguous_points(source, rows, skipped_line_count)
    location = f"line {skipped_line_count + rows[0].last_line_number}"
    names, has_header = _detect_names(source, location, rows, options)
    header_line_count = excel_line_count + (rows[0].last_line_number if has_header else 0)
    return replace(dialect, names=names, header_line_count=header_line_count)


def _parse_sample(sample: str, dialect: Dialect) -> Iterator[_SampleRow]:
    """Yield the first non-blank rows of `sample`, up to the first syntax error."""
    reader = dialect.create_reader(io.StringIO(sample, newline=""), strict=False)
    with suppress(csv_parser.Error):
        yield from islice((_SampleRow(cells, reader.line_num) for cells in reader if not is_blank(cells)), _SAMPLE_ROWS)


def _find_common_width(rows: list[_SampleRow]) -> tuple[int, float]:
    """Return the most frequent cell count, and the fraction of `rows` that have it."""
    row_counts = Counter(len(row.cells) for row in rows)
    width = max(row_counts, key=lambda width: (row_counts[width], width), default=1)
    return width, row_counts[width] / max(len(rows), 1)


def _detect_separator(source: InputFile, sample: str, dialect: Dialect, options: ReadOptions) -> str:
    """Return the separator that gives the most consistent row width, or else that of `dialect`."""
    scores = {}
    for separator in _CANDIDATE_SEPARATORS:
        if separator not in sample or separator in (dialect.quote, dialect.escape):
            continue
        rows = list(_parse_sample(sample, replace(dialect, separator=separator, is_padded=True)))
        width, fraction = _find_common_width(rows)
        header_width = len(options.names or (rows[0].cells if rows else ()))
        # This excludes a single column whose cells contain '|' or ';'.
        has_title = fraction > 0.5 and any(len(row.cells) == width and _is_header(row.cells) for row in rows[1:6])
        if header_width > 1 or (width > 1 and (separator == dialect.separator or has_title or options.names)):
            scores[separator] = (header_width > 1 and header_width == width, width > 1, fraction)
    best_separators = [separator for separator, score in scores.items() if score == max(scores.values())]
    if len(best_separators) > 1 and "\t" not in best_separators:
        raise source.make_parse_error(
            f"line {options.skip_lines + 1}",
            f"{best_separators[0]!r} and {best_separators[1]!r} both give rows of equal width: pass `separator=`",
        )
    if not best_separators or (options.names and len(options.names) == 1):
        return dialect.separator
    return "\t" if "\t" in best_separators else best_separators[0]


def _is_header(cells: list[str]) -> bool:
    """Return whether every cell could be a column name."""
    return all(cell.strip() and not _is_number(cell) for cell in cells)


def _is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell.strip()))


def _is_padded(sample: str, dialect: Dialect) -> bool:
    """Return whether a space follows every separator, so that it is not part of the cells."""
    if dialect.quote:
        quote = re.escape(dialect.quote)
        sample = re.sub(f"{quote}[^{quote}]*{quote}", "\0", sample)  # some writers put no space before a quote
    if dialect.separator == " " or dialect.separator + " " not in sample:
        return False
    lines = [line for line in sample.splitlines()[:_SAMPLE_ROWS] if line.strip(dialect.separator + " ")]
    unpadded_separator = re.compile(f"{re.escape(dialect.separator)}[^ \0{re.escape(dialect.separator)}]")
    # A header added by hand may lack the spaces. With two columns it counts, as the values may start with a space.
    if lines and lines[0].count(dialect.separator) > 1:
        lines = lines[1:]
    return not any(map(unpadded_separator.search, lines))


def _reject_title_rows(
    source: InputFile, rows: list[_SampleRow], options: ReadOptions, skipped_line_count: int
) -> None:
    """Raise BadData if the first row looks like a title or comment above the table."""
    width = len(options.names) if options.names else _find_common_width(rows[1:] or rows)[0]
    first_row = rows[0]
    max_non_blank_count = max(row.non_blank_count for row in rows)
    max_title_cells = min(2, max_non_blank_count - (1 if first_row.cells[0] else 2))
    is_sparse = not options.names and options.header is None and first_row.non_blank_count <= max_title_cells
    if not is_sparse and len(first_row.cells) >= min(width, max_non_blank_count):
        return
    is_table_row = [len(row.cells) >= width and row.non_blank_count > first_row.non_blank_count for row in rows]
    if not any(is_table_row):
        return
    start_index = is_table_row.index(True)
    if options.names or _is_header(rows[start_index].cells[: rows[start_index].non_blank_count]):
        title_line_count = skipped_line_count + rows[start_index - 1].last_line_number
        raise source.make_parse_error(
            f"line {skipped_line_count + first_row.last_line_number}",
            f"{first_row.cells[0][:40]!r} does not fit the {width} columns below it: "
            f"if it is a title or comment, pass `skip_lines={title_line_count}`; "
            "if it is the header, pass `separator=` or quote the cells",
        )


def _reject_ambiguous_points(source: InputFile, rows: list[_SampleRow], skipped_line_count: int) -> None:
    """Raise BadData if every point in a number may be a thousands separator.

    Spreadsheets use semicolons in locales with a decimal comma, where 1.234 is an integer.
    """
    numbers = [(row, cell.strip()) for row in rows for cell in row.cells if "." in cell and _is_number(cell)]
    if numbers and all(_POSSIBLE_THOUSANDS.fullmatch(cell) for _, cell in numbers):
        row, cell = numbers[0]
        raise source.make_parse_error(
            f"line {skipped_line_count + row.last_line_number}",
            f'the point in {cell!r} may mark decimals or thousands: pass `decimal="."` or `decimal=","`',
        )


def _detect_names(
    source: InputFile, location: str, rows: list[_SampleRow], options: ReadOptions
) -> tuple[tuple[str, ...], bool]:
    """Return the column names, and whether the first row is a header."""
    first_cells = [cell.strip() for cell in rows[0].cells]
    null_texts = {"", *options.nulls}
    columns = [
        [cell for cell in map(str.strip, column) if cell not in null_texts]
        for column in zip(*(row.cells for row in rows[1:]))
    ]
    cells_above_numbers = [
        first_cell
        for first_cell, column in zip(first_cells, columns)
        if first_cell not in null_texts and column and all(map(_is_number, column))
    ]
    if options.names:
        names, has_header = list(options.names), options.header
        if has_header is None:
            has_header = [cell.lower() for cell in first_cells] == [name.lower() for name in names]
            if not has_header and cells_above_numbers and _is_header(first_cells):
                raise source.make_parse_error(
                    location,
                    "this looks like a header: pass `header=True` to replace it with `names=`, "
                    "or `header=False` to read it as a row",
                )
    else:
        names, has_header = [first_cells[0] or "index", *first_cells[1:]], True  # pandas leaves its index unnamed
        checked_cells = cells_above_numbers if columns else first_cells
        if options.header is None and checked_cells and all(map(_is_number, checked_cells)):
            raise source.make_parse_error(
                location,
                "this looks like data, not a header: pass the column names in `names=`, "
                "or `header=True` if these are the names",
            )
    check_column_names(source, location, [name for name in names if name])
    return tuple(names), has_header
