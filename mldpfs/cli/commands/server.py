"""The command that runs a server."""

from typing import Any

import click

from mldpfs.cli.options import with_settings
from mldpfs.cli.output import print_line
from mldpfs.server.limits import DEFAULT_PORT, DEFAULT_TIMEOUT_SECONDS


@click.command("serve")
@click.argument("url", metavar="[STORE]", required=False)
@click.option("--host", default="127.0.0.1", show_default=True, help="Any address but loopback needs a token.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=DEFAULT_PORT, show_default=True, help="0 selects a free port."
)
@click.option(
    "--request-seconds",
    type=click.FloatRange(0, min_open=True),
    default=DEFAULT_TIMEOUT_SECONDS,
    show_default=True,
    help="The timeout for the start of a response.",
)
@with_settings
def serve(url: str | None, host: str, port: int, request_seconds: float, settings: dict[str, Any]) -> None:
    """Serve a store: a shared cache, a REST API and a catalogue page. Prints its URL when it is ready."""
    from mldpfs.server.main import run_server
    from mldpfs.versions.settings import Settings

    if url:
        settings["store"] = url
    run_server(host, port, request_seconds, Settings(**settings), on_ready=print_line)


COMMANDS = [serve]
