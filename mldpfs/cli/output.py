"""Terminal output. Results go to stdout and messages to stderr, with control characters escaped."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence

import click

from mldpfs.spec.json_encoding import to_json_value

# Control characters, bidirectional overrides, and the surrogates that represent non-UTF-8 bytes.
_UNSAFE_CHARACTERS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_control_characters(value: object) -> str:
    return _UNSAFE_CHARACTERS.sub(lambda match: match[0].encode("unicode_escape").decode(), str(value))


def print_line(line: object) -> None:
    """Print one line of a result to stdout."""
    click.echo(escape_control_characters(line))


def print_message(message: object) -> None:
    """Print one line of a status message to stderr."""
    click.echo(escape_control_characters(message), err=True)


def print_json(value: object) -> None:
    """Print strict JSON, with bytes as base64, and NaN, infinities and other non-JSON values as text."""
    click.echo(json.dumps(to_json_value(value), indent=2))


def print_fields(fields: Mapping[str, object]) -> None:
    """Print a `name  value` line for each value that is neither None nor empty text."""
    print_table([(name, value) for name, value in fields.items() if value not in (None, "")])


def print_table(rows: Iterable[Sequence[object]], header: Sequence[str] = ()) -> None:
    """Print `rows` in left-aligned columns."""
    lines = [[escape_control_characters(cell) for cell in row] for row in [header, *rows] if row]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        click.echo("  ".join(map(str.ljust, line, widths)).rstrip())
