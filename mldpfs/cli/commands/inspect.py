"""Commands that list, search and describe datasets."""

import json
import textwrap
from typing import Any

import click

from mldpfs.cli.options import (
    columns_option,
    json_option,
    single_writer_option,
    split_option,
    where_option,
    with_settings,
)
from mldpfs.cli.output import print_fields, print_json, print_line, print_message, print_table
from mldpfs.spec.byte_sizes import format_size

_MAX_CELL_WIDTH = 48


@click.command("ls")
@click.argument("url", metavar="[STORE]", required=False)
@click.option("-a", "--all", "hidden", is_flag=True, help="Also the names that are wholly archived or purged.")
@json_option
@with_settings
def ls(url: str | None, hidden: bool, as_json: bool, settings: dict[str, Any]) -> None:
    """List the names in a store."""
    from mldpfs.api.describe import ls

    summaries = ls(hidden=hidden, **{**settings, "store": url or settings.get("store")})
    if as_json:
        print_json(summaries)
    elif summaries:
        rows = [
            (
                summary["name"],
                summary["version"],
                _format_kind(summary),
                *_format_rows_size_time(summary),
                _format_status(summary),
            )
            for summary in summaries
        ]
        print_table(rows, ["NAME", "VERSION", "KIND", "ROWS", "SIZE", "PUBLISHED", ""])
    else:
        print_message("The store holds no datasets: publish one with `mldpfs import SOURCE NAME`.")


@click.command("resolve")
@click.argument("ref")
@json_option
@with_settings
def resolve(ref: str, as_json: bool, settings: dict[str, Any]) -> None:
    """Print the pinned reference that REF means now."""
    from mldpfs.api.describe import resolve

    pinned = resolve(ref, **settings)
    if as_json:
        version = ".".join(map(str, pinned.version))
        print_json({"ref": str(pinned), "store": pinned.store, "name": pinned.full_name, "version": version})
    else:
        print_line(pinned)


@click.command("show")
@click.argument("ref")
@json_option
@with_settings
def show(ref: str, as_json: bool, settings: dict[str, Any]) -> None:
    """Describe a version and its columns."""
    from mldpfs.api.describe import show

    summary = show(ref, **settings)
    if as_json:
        print_json(summary)
        return
    columns, meta = summary.pop("columns"), summary.pop("meta")
    summary.update(zip(["rows", "size", "time"], _format_rows_size_time(summary), strict=True))
    del summary["version"]
    # The version's own fields come first, and take precedence over metadata of the same name.
    print_fields({name: _format_field(value) for name, value in {**summary, **meta, **summary}.items()})
    print_line("")
    print_table(columns.items(), ["COLUMN", "TYPE"])


@click.command("head")
@click.argument("ref")
@click.option("-n", "--rows", "count", type=click.IntRange(0), default=10, help="How many rows [10].")
@columns_option
@split_option
@where_option
@json_option
@with_settings
def head(ref: str, count: int, as_json: bool, settings: dict[str, Any], **selection: Any) -> None:
    """Print the first rows. Large binary cells, such as files, are given as their size."""
    from mldpfs.api.describe import head

    rows = head(ref, count, **selection, **settings)
    if as_json:
        print_json(rows.to_pylist())
    else:
        print_table(zip(*([_format_cell(value) for value in column] for column in rows.columns)), rows.column_names)


@click.command("log")
@click.argument("ref")
@json_option
@with_settings
def log(ref: str, as_json: bool, settings: dict[str, Any]) -> None:
    """List a name's versions, newest first."""
    from mldpfs.api.describe import log

    summaries = log(ref, **settings)
    if as_json:
        print_json(summaries)
    else:
        rows = [
            (
                summary["version"],
                summary["status"],
                *_format_rows_size_time(summary),
                summary["author"] or "",
                "; ".join(filter(None, [summary["message"], summary.get("function")])),
            )
            for summary in summaries
        ]
        print_table(rows, ["VERSION", "STATUS", "ROWS", "SIZE", "PUBLISHED", "AUTHOR", "MESSAGE"])


@click.command("search")
@click.argument("words", metavar="TEXT", nargs=-1)
@json_option
@with_settings
def search(words: tuple[str, ...], as_json: bool, settings: dict[str, Any]) -> None:
    """Find datasets by name, description, tag or column. tag:WORD and column:WORD match exactly."""
    from mldpfs.api.search import search

    summaries = search(" ".join(words), **settings)
    if as_json:
        print_json(summaries)
    elif not summaries:
        print_message("Nothing matches.")
    else:
        rows = [
            [
                f"{summary['name']}@{summary['version']}",
                f"{summary['rows']:,}",
                ",".join(summary["tags"]),
                ",".join(summary["matched"]),
            ]
            + [textwrap.shorten(summary["description"], 70, placeholder="...")]
            for summary in summaries
        ]
        print_table(rows, ["NAME", "ROWS", "TAGS", "FOUND IN", "DESCRIPTION"])


@click.command("describe")
@click.argument("ref")
@click.option("--description", metavar="TEXT", help="Replace the description.")
@click.option("--tag", "tags", multiple=True, metavar="TAG", help="Add this tag. May be repeated.")
@click.option("--untag", multiple=True, metavar="TAG", help="Remove this tag. May be repeated.")
@single_writer_option
@with_settings
def describe(
    ref: str,
    description: str | None,
    tags: tuple[str, ...],
    untag: tuple[str, ...],
    single_writer: bool,
    settings: dict[str, Any],
) -> None:
    """Set the description and tags that search finds. Publishes a patch version."""
    from mldpfs.api.search import describe

    if description is None and not tags and not untag:
        raise click.UsageError("give --description, --tag or --untag; `mldpfs show` prints the current values")
    print_line(describe(ref, description, tags, untag=untag, single_writer=single_writer, **settings))


def _format_kind(summary: dict[str, Any]) -> str:
    return str(summary["kind"] if summary["role"] == "dataset" else summary["role"])


def _format_status(summary: dict[str, Any]) -> str:
    return "" if summary["status"] == "published" else str(summary["status"])


def _format_rows_size_time(summary: dict[str, Any]) -> tuple[str, str, str]:
    return f"{summary['rows']:,}", format_size(summary["size"]), f"{summary['time'][:19]}Z"


def _format_field(value: object) -> object:
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return ", ".join(value)
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False) if value else ""
    return value


def _format_cell(scalar: Any) -> str:
    """Return an Arrow scalar as text that fits a table cell."""
    value = scalar.as_py()
    if isinstance(value, bytes | list):
        value = value[: _MAX_CELL_WIDTH + 1]  # avoids formatting all of a large value
    text = "null" if value is None else str(value)
    return text if len(text) <= _MAX_CELL_WIDTH else text[: _MAX_CELL_WIDTH - 3] + "..."


COMMANDS = [ls, resolve, show, head, log, search, describe]
