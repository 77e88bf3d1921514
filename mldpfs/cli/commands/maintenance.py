"""Commands for the local cache, and for checking a version or a machine."""

from typing import Any

import click

from mldpfs.cli.flag_names import translate_keywords
from mldpfs.cli.options import columns_option, json_option, split_option, where_option, with_settings
from mldpfs.cli.output import print_fields, print_json, print_line, print_message, print_table
from mldpfs.errors import Corrupt
from mldpfs.spec.byte_sizes import format_size


@click.command("prefetch")
@click.argument("ref")
@columns_option
@split_option
@where_option
@json_option
@with_settings
def prefetch(ref: str, as_json: bool, settings: dict[str, Any], **selection: Any) -> None:
    """Bring a version into the cache.

    Prints the pinned reference, which then mounts and streams while the store is down.
    """
    from mldpfs.api.maintenance import prefetch

    report = prefetch(ref, **selection, **settings)
    if as_json:
        print_json(report)
    else:
        print_message(
            f"Fetched {format_size(report['fetched_bytes'])}; {format_size(report['bytes'])} is in the cache."
        )
        print_line(report["ref"])


@click.group("cache")
def cache() -> None:
    """Inspect or clear the local cache."""


@cache.command("info")
@json_option
@with_settings
def info(as_json: bool, settings: dict[str, Any]) -> None:
    """Print the cache's directory, usage and size limit."""
    from mldpfs.cache.disk import DiskCache

    disk_cache = DiskCache(settings.get("cache_dir"), settings.get("cache_size"))
    entry_count, used_bytes = disk_cache.measure_usage()
    if as_json:
        print_json(
            {
                "directory": disk_cache.directory,
                "entries": entry_count,
                "bytes": used_bytes,
                "limit": disk_cache.max_bytes,
            }
        )
    else:
        sizes = {"used": format_size(used_bytes), "limit": format_size(disk_cache.max_bytes)}
        print_fields({"directory": disk_cache.directory, "entries": f"{entry_count:,}", **sizes})


@cache.command("clear")
@with_settings
def clear(settings: dict[str, Any]) -> None:
    """Remove every entry that is not in use."""
    from mldpfs.cache.disk import DiskCache

    disk_cache = DiskCache(settings.get("cache_dir"), settings.get("cache_size"))
    _, bytes_before = disk_cache.measure_usage()
    disk_cache.clear()
    _, bytes_after = disk_cache.measure_usage()
    print_message(
        f"Freed {format_size(max(bytes_before - bytes_after, 0))}"
        + (f"; {format_size(bytes_after)} is in use." if bytes_after else ".")
    )


@click.command("verify")
@click.argument("ref")
@json_option
@with_settings
def verify(ref: str, as_json: bool, settings: dict[str, Any]) -> None:
    """Check every byte of a version in the store."""
    from mldpfs.api.maintenance import verify

    report = verify(ref, **settings)
    problems = report["problems"]
    if as_json:
        print_json(report)
    elif problems:
        for problem in problems:
            print_line(problem)
    else:
        links = f", and {report['links']:,} linked files" if report["links"] else ""
        print_line(f"{report['ref']} is intact: {report['objects']:,} objects of {format_size(report['bytes'])}{links}")
    if problems:
        raise Corrupt(f"{report['ref']} cannot be read in full: {len(problems):,} of its objects must be restored")


@click.command("doctor")
@click.argument("url", metavar="[STORE]", required=False)
@json_option
@with_settings
def doctor(url: str | None, as_json: bool, settings: dict[str, Any]) -> None:
    """Check FUSE, the cache, the store and credentials.

    Says what is wrong and how to fix it. Exits with 1 if a check fails; a warning does not count.
    """
    from mldpfs.diagnostics.doctor import run_checks

    findings = run_checks(**{**settings, "store": url or settings.get("store")})
    context = click.get_current_context()
    records = [
        {
            "check": finding.check,
            "status": finding.status,
            "detail": translate_keywords(finding.detail, context),
            "remedy": translate_keywords(finding.remedy, context),
        }
        for finding in findings
    ]
    if as_json:
        print_json(records)
    else:
        print_table(map(_format_finding, records))
    if any(finding.status == "failed" for finding in findings):
        raise SystemExit(1)


def _format_finding(finding: dict[str, str]) -> list[str]:
    text = f"{finding['detail']}: {finding['remedy']}" if finding["remedy"] else finding["detail"]
    return [finding["check"], finding["status"], text]


COMMANDS = [prefetch, cache, verify, doctor]
