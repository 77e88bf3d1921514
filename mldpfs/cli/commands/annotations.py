"""Commands that publish annotations, splits and packages."""

from typing import Any

import click

from mldpfs.catalog.split_arguments import parse_split_arguments
from mldpfs.cli.format_options import with_read_options
from mldpfs.cli.options import message_option, single_writer_option, where_option, with_settings
from mldpfs.cli.output import print_line
from mldpfs.errors import InvalidArgument
from mldpfs.formats.registry import READABLE_FORMATS

dataset_option = click.option("--dataset", metavar="REF", help="The version of the dataset [its newest].")


@click.command("annotate")
@click.argument("ref", metavar="NAME:PART")
@click.argument("source")
@click.option("--on", metavar="COL", help="The column of SOURCE that holds the dataset's key.")
@click.option("--key-prefix", metavar="TEXT", default="", help="A prefix for each key, such as train2017/.")
@click.option("--upsert", is_flag=True, help="Keep the labels of all other rows.")
@click.option("--lists/--no-lists", default=None, help="Gather each key's rows in lists [if any key has several].")
@click.option("--format", type=click.Choice(READABLE_FORMATS), help="The format of SOURCE [by its suffix].")
@dataset_option
@message_option
@single_writer_option
@with_read_options
@with_settings
def annotate(settings: dict[str, Any], read_options: dict[str, Any], **options: Any) -> None:
    """Publish a table of labels for a dataset. No data is copied."""
    from mldpfs.api.annotations import annotate

    print_line(annotate(**options, **read_options, **settings))


def _parse_splits(_context: click.Context, _option: click.Parameter, pairs: tuple[str, ...]) -> dict[str, float | str]:
    try:
        return parse_split_arguments(pairs)
    except InvalidArgument as error:
        raise click.BadParameter(str(error)) from None


@click.command("split")
@click.argument("ref", metavar="NAME:PART")
@click.argument("sides", metavar="SIDE=WEIGHT...", nargs=-1, callback=_parse_splits)
@click.option("--by", metavar="COL", help="Keep rows with the same value of this column in one split [the key].")
@click.option("--tfx", is_flag=True, help="Hash as TFX's ExampleGen does.")
@dataset_option
@message_option
@single_writer_option
@with_settings
def split(settings: dict[str, Any], **options: Any) -> None:
    """Publish a rule that assigns each row to a split, such as train=8 eval=2.

    Instead of a weight, each split may have a SQL condition. A row goes to the first one that it matches.
    """
    from mldpfs.api.annotations import split

    print_line(split(**options, **settings))


@click.command("package")
@click.argument("ref", metavar="NAME")
@click.argument("members", metavar="DATASET [PART...]", nargs=-1)
@where_option
@click.option("--refresh", is_flag=True, help="Repeat the package's recipe on the newest versions.")
@message_option
@single_writer_option
@with_settings
def package(ref: str, members: tuple[str, ...], settings: dict[str, Any], **options: Any) -> None:
    """Pin a dataset, its annotations, a split and a filter under one name."""
    from mldpfs.api.annotations import package

    print_line(package(ref, members[0] if members else None, members[1:], **options, **settings))


COMMANDS = [annotate, split, package]
