"""Flags for reading and writing file formats."""

import functools
import re
from typing import Any

import click

from mldpfs.cli.options import Command, split_commas


def _parse_types(_context: click.Context, _option: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    """Parse COLUMN=TYPE pairs. A column name may contain `=`, and so may a type's `tz=`."""
    types = {}
    for pair in pairs:
        if not (match := re.fullmatch(r"(.*?)=([^=]*(?:, ?tz=[^=]*)?)", pair)):
            raise click.BadParameter(f"write COLUMN=TYPE, such as zip=string, not {pair!r}")
        types[match[1]] = match[2]
    return types


_READ_FLAGS: dict[str, tuple[str, dict[str, Any]]] = {
    "names": (
        "--names",
        {"metavar": "A,B", "callback": split_commas, "help": "Column names, for a CSV file with no header."},
    ),
    "header": ("--header/--no-header", {"default": None, "help": "Whether a CSV file's first row holds names."}),
    "quote": ("--quote", {"metavar": "CHAR", "help": 'The CSV quote character, or `none` ["].'}),
    "keep_empty_rows": (
        "--keep-empty-rows",
        {"is_flag": True, "default": None, "help": "Read a CSV line of only separators as a row of nulls."},
    ),
    "escape": ("--escape", {"metavar": "CHAR", "help": "The character that escapes a quote in a CSV cell."}),
    "decimal": (
        "--decimal",
        {"type": click.Choice([".", ","]), "help": "A CSV file's decimal mark. Naming it allows thousands marks."},
    ),
    "separator": ("--separator", {"metavar": "CHAR", "help": "The CSV separator: a character, or `tab`."}),
    "encoding": ("--encoding", {"metavar": "NAME", "help": "The text encoding, such as cp1252 or utf-16 [utf-8]."}),
    "nulls": ("--null", {"metavar": "TEXT", "multiple": True, "help": "A CSV cell that means no value. Repeatable."}),
    "skip_lines": (
        "--skip-lines",
        {"metavar": "N", "type": click.IntRange(0), "help": "Skip each file's first lines."},
    ),
    "types": (
        "--type",
        {
            "metavar": "COL=TYPE",
            "multiple": True,
            "callback": _parse_types,
            "help": "A column's type, such as zip=string. Repeatable.",
        },
    ),
}


def with_read_options(command: Command) -> Command:
    """Add the flags of `ReadOptions`. The command receives those that are set in the dict `read_options`."""

    @functools.wraps(command)
    def call_with_read_options(*arguments: Any, **options: Any) -> Any:
        read_options = {name: value for name in _READ_FLAGS if (value := options.pop(name)) not in (None, (), {})}
        return command(*arguments, read_options=read_options, **options)

    wrapped: Command = call_with_read_options
    for name, (flag, attributes) in reversed(_READ_FLAGS.items()):
        wrapped = click.option(flag, name, **attributes)(wrapped)
    return wrapped


tfx_layout_option = click.option("--tfx", is_flag=True, help="Write TFX's layout: gzipped TFRecords in Split-NAME/.")
span_option = click.option("--span", metavar="N|DATE", help="The span or date of the pattern to import [the highest].")
last_option = click.option("--last", metavar="N", type=click.IntRange(1), default=1, help="Import the last N spans.")
formulas_option = click.option(
    "--formulas",
    type=click.Choice(["keep", "escape"]),
    help="For CSV text that a spreadsheet would run: write it as it is, or after a '.",
)
