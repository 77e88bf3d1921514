"""Commands that mount, unmount and monitor mounts."""

from typing import Any

import click

from mldpfs.cli.options import json_option, split_option, where_option, with_settings
from mldpfs.cli.output import print_fields, print_json, print_line, print_message, print_table
from mldpfs.spec.byte_sizes import format_size


@click.command("mount")
@click.argument("ref")
@click.argument("directory", metavar="DIR")
@split_option
@where_option
@click.option("--prefetch", is_flag=True, help="Fill the cache in the background.")
@click.option("--foreground", is_flag=True, help="Serve from this process, until it is unmounted or signalled.")
@click.option("--allow-other", is_flag=True, help="Let every user of this machine read it.")
@with_settings
def mount(ref: str, directory: str, foreground: bool, settings: dict[str, Any], **options: Any) -> None:
    """Mount a version read-only, and print its pinned reference when it is ready."""
    from mldpfs.fuse.launcher import MountRequest, start_daemon
    from mldpfs.fuse.mount_control import resolve_mount_path

    request = MountRequest(ref, resolve_mount_path(directory), settings, **options)
    if foreground:
        from mldpfs.fuse.daemon import serve_mount

        serve_mount(request, print_line)
    print_line(start_daemon(request))


@click.command("unmount")
@click.argument("directory", metavar="DIR")
@click.option("--lazy", is_flag=True, help="Detach it even if it is in use; open files last until they are closed.")
def unmount(directory: str, lazy: bool) -> None:
    """Unmount a directory."""
    from mldpfs.api import mount as api

    api.unmount(directory, lazy=lazy)


@click.command("status")
@click.argument("directory", metavar="[DIR]", required=False)
@json_option
def status(directory: str | None, as_json: bool) -> None:
    """Show the mounts of this machine, with their hits, bytes and errors."""
    from mldpfs.api.mount import mounts

    statuses = mounts(directory)
    formatted = [
        {name: format_size(value) if "bytes" in name else value for name, value in mount_status.items()}
        for mount_status in statuses
    ]
    if as_json:
        print_json(statuses)
    elif directory:
        print_fields(formatted[0])
    elif statuses:
        columns = ["directory", "ref", "state", "hits", "misses", "bytes_read", "store_bytes", "errors"]
        print_table(
            [[mount_status.get(name, "-") for name in columns] for mount_status in formatted],
            [name.upper() for name in columns],
        )
    else:
        print_message("Nothing is mounted.")


COMMANDS = [mount, unmount, status]
