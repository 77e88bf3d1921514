"""Commands that change rows, columns and layout, and compare versions."""

from typing import Any

import click

from mldpfs.cli.format_options import with_read_options
from mldpfs.cli.options import Command, json_option, message_option, single_writer_option, with_settings
from mldpfs.cli.output import print_json, print_line
from mldpfs.formats.registry import READABLE_FORMATS


def _add_publish_options(command: Command) -> Command:
    wrapped: Command = message_option(single_writer_option(with_settings(command)))
    return wrapped


@click.command("upsert")
@click.argument("data", metavar="SOURCE")
@click.argument("ref")
@click.option("--key", metavar="COL", help="The key, if REF does not exist yet.")
@click.option("--format", type=click.Choice(READABLE_FORMATS), help="The format of SOURCE [by its suffix].")
@with_read_options
@_add_publish_options
def upsert(settings: dict[str, Any], read_options: dict[str, Any], **options: Any) -> None:
    """Update the rows whose keys are in SOURCE, and append its other rows."""
    from mldpfs.api.update import upsert

    print_line(upsert(**options, **read_options, **settings))


@click.command("delete")
@click.argument("ref")
@click.option("--where", metavar="SQL", required=True, help="The rows to delete.")
@_add_publish_options
def delete(settings: dict[str, Any], **options: Any) -> None:
    """Publish a version without some rows. Earlier versions keep them; `erase` removes them permanently."""
    from mldpfs.api.update import delete

    print_line(delete(**options, **settings))


@click.command("add-column")
@click.argument("ref")
@click.argument("name")
@click.argument("values", metavar="SQL")
@_add_publish_options
def add_column(settings: dict[str, Any], **options: Any) -> None:
    """Add a column that is computed from each row, such as 'width * height'. Nothing else is written."""
    from mldpfs.api.update import add_column

    print_line(add_column(**options, **settings))


@click.command("drop-column")
@click.argument("ref")
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
@_add_publish_options
def drop_column(ref: str, names: tuple[str, ...], settings: dict[str, Any], **options: Any) -> None:
    """Publish a version without some columns."""
    from mldpfs.api.update import drop_column

    print_line(drop_column(ref, *names, **options, **settings))


@click.command("compact")
@click.argument("ref")
@click.option("--sort-by", metavar="COL", multiple=True, help="Also sort the rows. Repeatable.")
@click.option("--hash-order", is_flag=True, help="Also order the rows by a hash of their key.")
@_add_publish_options
def compact(settings: dict[str, Any], **options: Any) -> None:
    """Rewrite the layout of the rows, after many appends and edits."""
    from mldpfs.api.update import compact

    print_line(compact(**options, **settings))


@click.command("index")
@click.argument("ref")
@click.argument("column", metavar="COL")
@click.option("--drop", is_flag=True, help="Remove the index.")
@_add_publish_options
def index(settings: dict[str, Any], **options: Any) -> None:
    """Index a column, so that filters on it read only the blocks that match."""
    from mldpfs.api.update import index

    print_line(index(**options, **settings))


@click.command("diff")
@click.argument("old", metavar="REF")
@click.argument("new", metavar="REF")
@click.option("-n", "--limit", type=click.IntRange(0), help="Keys to list of each kind [10; with --json, all].")
@json_option
@with_settings
def diff(old: str, new: str, limit: int | None, as_json: bool, settings: dict[str, Any]) -> None:
    """Show the columns and keys that differ between two versions."""
    from mldpfs.api.update import diff
    from mldpfs.catalog.summaries import format_out_of_range_times

    result = diff(old, new, **settings)
    keys_by_change = {"added": result.added, "removed": result.removed, "changed": result.changed}
    if as_json:
        counts = {"counts": {change: len(keys) for change, keys in keys_by_change.items()}}
        listed_keys = {
            change: format_out_of_range_times(keys[:limit]).to_pylist() for change, keys in keys_by_change.items()
        }
        versions = {"old": result.old, "new": result.new, "key": result.key}
        column_changes = {
            "added_columns": result.added_columns,
            "removed_columns": result.removed_columns,
            "retyped_columns": result.retyped_columns,
        }
        print_json(versions | column_changes | listed_keys | counts)
        return
    for sign, columns in (("+", result.added_columns), ("-", result.removed_columns)):
        for name, data_type in columns.items():
            print_line(f"{sign} column {name}: {data_type}")
    for name, (old_type, new_type) in result.retyped_columns.items():
        print_line(f"~ column {name}: {old_type} -> {new_type}")
    for sign, keys in zip("+-~", keys_by_change.values(), strict=True):
        printed_keys = format_out_of_range_times(keys[: 10 if limit is None else limit]).to_pylist()
        for key in printed_keys:
            print_line(f"{sign} {key if result.key else f'row {key}'}")
        if len(keys) > len(printed_keys) > 0:
            print_line(f"{sign} ... and {len(keys) - len(printed_keys):,} more")
    print_line(", ".join(f"{len(keys):,} {change}" for change, keys in keys_by_change.items()))


COMMANDS = [upsert, delete, add_column, drop_column, compact, index, diff]
