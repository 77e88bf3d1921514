"""The command that measures read throughput."""

import signal
from typing import Any

import click

from mldpfs.cli.flag_names import translate_keywords
from mldpfs.cli.options import columns_option, json_option, split_option, where_option, with_settings
from mldpfs.cli.output import print_fields, print_json, print_line, print_message, print_table
from mldpfs.spec.byte_sizes import format_size


@click.command("bench")
@click.argument("ref")
@click.option("--seconds", default=3.0, show_default=True, help="The length of each measurement.")
@click.option("--batch-size", default=64, show_default=True, help="The stream's batch size.")
@click.option("--images", metavar="COLUMN", help="Have the stream decode this column to augmented 224 x 224 images.")
@click.option("--mount/--no-mount", "by_mount", default=True, help="Measure a mount as well as a stream.")
@columns_option
@split_option
@where_option
@json_option
@with_settings
def bench(ref: str, as_json: bool, settings: dict[str, Any], **options: Any) -> None:
    """Measure how fast this machine reads a version.

    Times a shuffled stream and a mount, each with an empty cache and then a full one, and says what limits them. It
    uses a scratch cache, and leaves yours as it is.
    """
    from mldpfs.diagnostics.bench.runner import run_benchmark

    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that SIGTERM also cleans up
    try:
        report = run_benchmark(ref, announce=lambda step: print_message(f"{step}..."), **options, **settings)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    if as_json:
        print_json(report)
    else:
        _print_report(report)


def _print_report(report: dict[str, Any]) -> None:
    context = click.get_current_context()
    store, disk_rate, listing_rate = report["store"], report["disk_bytes_per_second"], report["listed_files_per_second"]
    print_fields(
        {
            "version": f"{report['ref']}: {report['rows']:,} rows, about {format_size(report['bytes'])}",
            "store": store
            and f"{1000 * store['latency_seconds']:.1f} ms a request, {format_size(store['one_connection'])}/s on one "
            f"connection, {format_size(store['many_connections'])}/s on many",
            "cache": disk_rate and f"writes {format_size(disk_rate)}/s",
            "mount": listing_rate and f"lists {listing_rate:,.0f} files/s",
        }
    )
    print_line("")
    print_table(map(_format_measurement, report["runs"]), ["", "rate", "data", "first", "limit"])
    print_line("")
    for run in report["runs"]:
        print_line(f"{run['by'].capitalize()}, {run['state']}: {translate_keywords(run['why'], context)}.")
    for text in report["notes"]:
        print_line(translate_keywords(text, context))


def _format_measurement(run: dict[str, Any]) -> list[str]:
    rate, unit = run["items_per_second"], "rows" if run["by"] == "stream" else "files"
    return [
        f"{run['by']}, {run['state']}",
        f"{rate:,.{0 if rate >= 10 else 2}f} {unit}/s",
        f"{format_size(run['bytes_per_second'])}/s",
        f"{1000 * run['first_seconds']:,.0f} ms",
        run["limit"],
    ]


COMMANDS = [bench]
