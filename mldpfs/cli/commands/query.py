"""The command that runs SQL."""

from typing import Any

import click

from mldpfs.cli.options import json_option, message_option, single_writer_option, with_settings
from mldpfs.cli.output import print_json, print_line, print_message, print_table

_MAX_PRINTED_ROWS = 1000


@click.command("query")
@click.argument("sql")
@click.option(
    "--into", metavar="REF", help="Publish the result: as a dataset, or as the annotation or split NAME:PART."
)
@click.option("--key", metavar="COL", help="With --into a dataset: its key.")
@click.option("--upsert", is_flag=True, help="With --into: keep the rows or labels of all other keys.")
@json_option
@message_option
@single_writer_option
@with_settings
def query(sql: str, as_json: bool, settings: dict[str, Any], **options: Any) -> None:
    """Run a SELECT over references, such as "SELECT label, count(*) FROM 'pets@1' GROUP BY label"."""
    from mldpfs.api.query import query
    from mldpfs.catalog.summaries import format_out_of_range_times

    result = query(sql, **options, limit=None if as_json or options["into"] else _MAX_PRINTED_ROWS + 1, **settings)
    if options["into"]:
        print_line(result)
        return
    for index, name in enumerate(result.column_names):
        result = result.set_column(index, name, format_out_of_range_times(result.column(index)))
    if as_json:
        print_json(result.to_pylist())
    else:
        print_table(
            zip(*(map(_format_cell, column.to_pylist()) for column in result[:_MAX_PRINTED_ROWS].columns)),
            result.column_names,
        )
        if len(result) > _MAX_PRINTED_ROWS:
            print_message(
                f"These are the first {_MAX_PRINTED_ROWS:,} rows: --json prints all, and --into publishes them."
            )


def _format_cell(value: object) -> object:
    if isinstance(value, bytes):
        return f"<{len(value):,} bytes>"
    return "null" if value is None else value


COMMANDS = [query]
