"""Options that several commands share."""

import functools
from collections.abc import Callable
from typing import Any

import click

Command = Callable[..., Any]

_SETTING_FLAGS = {
    "store": ("URL", "The store, for a reference that names none [MLDPFS_STORE]."),
    "cache_dir": ("DIR", "The local cache [MLDPFS_CACHE_DIR]."),
    "cache_size": ("SIZE", "The cache's size limit, such as 200MB or 1TiB [MLDPFS_CACHE_SIZE]."),
    "purpose": ("TEXT", "What the data is for, if its terms require a purpose [MLDPFS_PURPOSE]."),
    "cache_servers": ("URL,URL", "Read through these `mldpfs serve` caches [MLDPFS_CACHE_SERVERS]."),
    "allow_links": ("URL,URL", "Where linked files may be read from [MLDPFS_ALLOW_LINKS]."),
    "token": ("TEXT", "The servers' token. Other users can see flags, so prefer MLDPFS_TOKEN."),
}


def with_settings(command: Command) -> Command:
    """Add the flags of `Settings`. The command receives those that are set in the dict `settings`."""

    @functools.wraps(command)
    def call_with_settings(*arguments: Any, **options: Any) -> Any:
        settings = {name: value for name in _SETTING_FLAGS if (value := options.pop(name)) is not None}
        return command(*arguments, settings=settings, **options)

    wrapped: Command = call_with_settings
    for name, (metavar, text) in reversed(_SETTING_FLAGS.items()):
        wrapped = click.option("--" + name.replace("_", "-"), metavar=metavar, help=text)(wrapped)
    return wrapped


def split_commas(_context: click.Context, _option: click.Parameter, text: str | None) -> list[str] | None:
    """Parse an option's comma-separated value, and strip spaces from each item."""
    return None if text is None else [item.strip() for item in text.split(",")]


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
split_option = click.option("--split", metavar="NAME", help="Only the rows of this split.")
where_option = click.option("--where", metavar="SQL", help="Only the rows for which this condition holds.")
message_option = click.option("-m", "--message", default="", metavar="TEXT", help="What changed, for the log.")
single_writer_option = click.option(
    "--single-writer", is_flag=True, help="Publish to a store without atomic creation, as its only writer."
)
columns_option = click.option(
    "--columns",
    metavar="A,B",
    callback=lambda _context, _option, text: None if text is None else text.split(","),
    help="Only these columns.",
)
