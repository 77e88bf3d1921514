"""Writing CSV and TSV."""

from collections.abc import Iterable
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc

from mldpfs.arrow.text import TEXT_TYPE, format_cells, join_strings, to_decoded_array, write_lines
from mldpfs.arrow.types import is_text
from mldpfs.errors import BadData

# A spreadsheet evaluates every cell with a formula prefix, but only an active formula can call a function or program.
_FORMULA_PREFIX_PATTERN = r"^\s*[-=+@]"
_ACTIVE_FORMULA_PATTERN = r"(?s)^\s*(=.|[-+@].*(\w\(|\|.*!))"
_NEEDS_QUOTES_PATTERN = '^$|^\\s|[",;|\t\r\n]'


def write_csv(
    file: IO[bytes], schema: pa.Schema, tables: Iterable[pa.Table], separator: str, formulas: str | None = None
) -> None:
    """Write a header and the rows. `formulas` is "keep", "escape", or None to reject an active formula."""
    header = _format_cells(pa.array(schema.names, TEXT_TYPE), "the header", formulas)
    file.write((separator.join(header.to_pylist()) + "\n").encode())
    for table in tables:
        columns = [_format_cells(column, repr(name), formulas) for name, column in zip(schema.names, table.columns)]
        lines = join_strings(*columns, separator=separator)
        # Readers skip a line of only separators, so a row of nulls gets a quoted cell.
        is_null_row = pc.equal(pc.binary_length(lines), len(schema) - 1)
        if pc.any(is_null_row).as_py():
            lines = pc.if_else(is_null_row, join_strings('""', lines), lines)
        write_lines(file, lines)


def _format_cells(column: pa.Array, description: str, formulas: str | None) -> pa.Array:
    """Return the cells as CSV text, quoted where necessary. `description` names the column in an error."""
    array = to_decoded_array(column)
    text = format_cells(array)
    if is_text(array.type):
        text = _escape_formulas(text, description, formulas)
    if is_text(array.type) or pa.types.is_nested(array.type):
        needs_quotes = pc.match_substring_regex(text, _NEEDS_QUOTES_PATTERN)
        if pc.any(needs_quotes).as_py():
            text = pc.if_else(needs_quotes, join_strings('"', pc.replace_substring(text, '"', '""'), '"'), text)
    return text.fill_null("")


def _escape_formulas(text: pa.Array, description: str, formulas: str | None) -> pa.Array:
    if formulas == "escape":
        return pc.if_else(pc.match_substring_regex(text, _FORMULA_PREFIX_PATTERN), join_strings("'", text), text)
    if formulas is None and len(matches := text.filter(pc.match_substring_regex(text, _ACTIVE_FORMULA_PATTERN))):
        raise BadData(
            f"a spreadsheet would run {matches[0].as_py()!r:.60} in {description} as a formula: "
            'pass `formulas="keep"` if only programs will read the file, '
            'or `formulas="escape"` to prefix such cells with an apostrophe'
        )
    return text
