"""Commands that change the state of versions, and collect garbage."""

from typing import Any

import click

from mldpfs.cli.options import json_option, message_option, single_writer_option, with_settings
from mldpfs.cli.output import print_json, print_line, print_message
from mldpfs.errors import Conflict, InvalidArgument, format_values
from mldpfs.spec.byte_sizes import format_size

reason_option = click.option("-m", "--reason", default="", metavar="TEXT", help="The reason, for the log.")
yes_option = click.option("--yes", is_flag=True, help="Confirm. Without this flag, only the plan is printed.")
drafts_option = click.option("--drafts", metavar="URL", help="PostgreSQL, or an SQLite file [MLDPFS_DRAFTS].")
wait_option = click.option(
    "--wait",
    type=click.FloatRange(0),
    default=30,
    metavar="SECONDS",
    help="How long to wait for running publishes [30].",
)
_all_option = click.option("--all", "all_versions", is_flag=True, help="Every version that REF matches.")


@click.command("publish")
@click.argument("ref")
@message_option
@drafts_option
@single_writer_option
@with_settings
def publish(ref: str, settings: dict[str, Any], **options: Any) -> None:
    """Publish a draft as the next version.

    Writers may continue: their later changes stay in the draft. Prints the pinned reference.
    """
    from mldpfs.api import drafts

    print_line(drafts.publish(ref, **options, **settings))


@click.command("archive")
@click.argument("ref")
@_all_option
@reason_option
@single_writer_option
@with_settings
def archive(ref: str, settings: dict[str, Any], **options: Any) -> None:
    """Hide a version from `latest` and from listings.

    A pinned reference can still read it. Prints what was archived.
    """
    from mldpfs.api import governance

    for version in governance.archive(ref, **options, **settings):
        print_line(version)


@click.command("restore")
@click.argument("ref")
@_all_option
@reason_option
@single_writer_option
@with_settings
def restore(ref: str, settings: dict[str, Any], **options: Any) -> None:
    """Undo `archive`."""
    from mldpfs.api import governance

    for version in governance.restore(ref, **options, **settings):
        print_line(version)


@click.command("purge")
@click.argument("ref")
@yes_option
@_all_option
@click.option("--cascade", is_flag=True, help="Also purge the packages that pin it.")
@reason_option
@single_writer_option
@with_settings
def purge(ref: str, yes: bool, settings: dict[str, Any], **options: Any) -> None:
    """Permanently forbid reading a version.

    A tombstone says who, when and why. Prints what was purged; `gc` then frees its bytes.
    """
    from mldpfs.api import governance

    for version in governance.purge(ref, dry_run=not yes, **options, **settings):
        print_line(version if yes else f"would purge {version}")
    if not yes:
        raise InvalidArgument("nothing was purged, because that cannot be undone: add --yes")
    print_message(
        "`mldpfs gc` frees what no other version shares. To remove certain rows permanently, use `mldpfs erase`."
    )


@click.command("gc")
@click.argument("url", metavar="[STORE]", required=False)
@click.option("--dry-run", is_flag=True, help="Count, and delete nothing.")
@wait_option
@json_option
@with_settings
def gc(url: str | None, dry_run: bool, wait: float, as_json: bool, settings: dict[str, Any]) -> None:
    """Delete the objects that no live version needs.

    It can run concurrently with publishers and readers.
    """
    from mldpfs.api import governance

    result = governance.gc(url, dry_run=dry_run, wait=wait, **settings)
    if as_json:
        print_json(
            {
                "objects": result.objects,
                "bytes": result.bytes,
                "kept_objects": result.kept_objects,
                "kept_bytes": result.kept_bytes,
                "deferred_by": result.deferred_by,
            }
        )
    if result.deferred_by:
        raise Conflict(
            f"nothing was deleted while these publish: {format_values(result.deferred_by)}; run again, or --wait longer"
        )
    if not as_json:
        print_line(f"{'Would free' if dry_run else 'Freed'} {format_size(result.bytes)} in {result.objects:,} objects.")
        print_message(f"{format_size(result.kept_bytes)} in {result.kept_objects:,} objects are in use.")


COMMANDS = [publish, archive, restore, purge, gc]
