"""Commands that import and export data."""

import gc
import os
from typing import Any

import click

from mldpfs.cli.format_options import formulas_option, last_option, span_option, tfx_layout_option, with_read_options
from mldpfs.cli.options import (
    columns_option,
    message_option,
    single_writer_option,
    split_option,
    where_option,
    with_settings,
)
from mldpfs.cli.output import print_line
from mldpfs.formats.registry import READABLE_FORMATS, WRITABLE_FORMATS

# A listing makes millions of short-lived objects. At the default threshold, GC takes a third of an import's time.
_COLLECTION_THRESHOLD = 100_000


@click.command("import")
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@click.argument("ref")
@click.option("--format", type=click.Choice(["files", *READABLE_FORMATS]), help="The format of the sources.")
@click.option(
    "--pattern", metavar="GLOB", help="Only these paths, with a column for each capture: '{split}/{label}/*'."
)
@click.option("--exclude", metavar="GLOB", multiple=True, help="Skip these names or paths: '*.tmp'. Repeatable.")
@click.option("--include-hidden", is_flag=True, help="Keep .git, .env, .DS_Store and other hidden files.")
@click.option("--append", is_flag=True, help="Add to the newest version, skipping what it has imported already.")
@click.option("--key", metavar="COL", help="The column that identifies each row of a table.")
@click.option("--sort-by", metavar="COL", multiple=True, help="Store the rows in this order. Repeatable.")
@click.option("--hash-order", is_flag=True, help="Store a table's rows in hash order, as files are.")
@click.option("--link", is_flag=True, help="Record links to the files instead of copying them.")
@click.option("--follow-links", is_flag=True, help="Follow symbolic links that lead outside the sources.")
@click.option("--checksum", is_flag=True, help="Read every file, even if its times or ETag show it unchanged.")
@click.option("--block-size", metavar="SIZE", default="8MiB", help="The unit of shuffling and prefetch [8MiB].")
@span_option
@last_option
@message_option
@single_writer_option
@with_read_options
@with_settings
def import_(
    sources: tuple[str, ...], ref: str, settings: dict[str, Any], read_options: dict[str, Any], **options: Any
) -> None:
    """Publish files or tables as a new version.

    A SOURCE is a path, glob or fsspec URL. A directory is imported as files unless --format says otherwise; a file or
    glob is read according to its suffix. Prints the pinned reference.
    """
    if os.path.isfile(ref):  # as after `mldpfs import *.csv`
        raise click.UsageError(f"{ref} is a file: after the sources, name the dataset to publish")
    gc.set_threshold(_COLLECTION_THRESHOLD)
    from mldpfs.api.importing import import_data

    print_line(import_data(sources, ref, **options, **read_options, **settings))


@click.command("export")
@click.argument("ref")
@click.argument("destination", metavar="DEST")
@click.option("--format", type=click.Choice(["files", *WRITABLE_FORMATS]), help="The output format.")
@columns_option
@split_option
@where_option
@tfx_layout_option
@formulas_option
@with_settings
def export(ref: str, destination: str, settings: dict[str, Any], **options: Any) -> None:
    """Copy a version out, as files or a table.

    DEST is a path or fsspec URL that is new or empty. Without --format its suffix decides; failing that, a dataset of
    files is written as files and any other as Parquet.
    """
    from mldpfs.api.export import export

    export(ref, destination, **options, **settings)


COMMANDS = [import_, export]
