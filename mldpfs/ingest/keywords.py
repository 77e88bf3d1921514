"""Types of the keyword arguments that describe an import, for use as `**options: Unpack[...]`."""

from collections.abc import Mapping, Sequence
from typing import Any

from mldpfs.versions.settings_keywords import SettingsKeywords


class ReadKeywords(SettingsKeywords, total=False):
    """The options for parsing table files, in addition to the settings in `SettingsKeywords`.

    Attributes:
        names: Column names for a CSV file without a header, as a list or separated by commas.
        header: Whether the first CSV row is a header. By default it is, unless `names` is given.
        separator: The CSV field separator. By default it is detected.
        quote: The CSV quote character, or "none".
        escape: The character that escapes a quote inside a quoted field. By default a quote is doubled.
        decimal: The decimal mark, "." or ",".
        encoding: The text encoding. The default is UTF-8.
        nulls: Cell values that mean null, in addition to the empty cell.
        keep_empty_rows: Whether a CSV line that contains only separators becomes a row of nulls.
        skip_lines: Number of lines to skip at the start of each file.
        types: An Arrow type, or its name, for each column whose type should not be inferred.
    """

    names: str | Sequence[str] | None
    header: bool | None
    separator: str | None
    quote: str | None
    escape: str | None
    decimal: str | None
    encoding: str | None
    nulls: str | Sequence[str] | None
    keep_empty_rows: bool | None
    skip_lines: int | None
    types: Mapping[str, Any] | None


class ImportKeywords(ReadKeywords, total=False):
    """All keyword arguments of `mldpfs.import_data`, which documents them."""

    format: str | None
    pattern: str | None
    exclude: str | Sequence[str]
    include_hidden: bool
    append: bool
    key: str | None
    sort_by: str | Sequence[str] | None
    hash_order: bool
    link: bool
    follow_links: bool
    checksum: bool
    span: int | str | None
    last: int
    message: str
    block_size: int | str
    single_writer: bool
    progress: bool
    source_options: dict[str, Any] | None
