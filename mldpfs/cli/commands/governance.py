"""Commands for terms of use, erasure, the audit trail and lineage."""

import json
from typing import IO, Any

import click

from mldpfs.cli.commands.lifecycle import drafts_option, reason_option, wait_option, yes_option
from mldpfs.cli.flag_names import translate_keywords
from mldpfs.cli.options import json_option, single_writer_option, split_commas, with_settings
from mldpfs.cli.output import print_json, print_line, print_message, print_table
from mldpfs.errors import InvalidArgument, format_values
from mldpfs.spec.byte_sizes import format_size

_EVENT_COLUMNS = ("time", "author", "action", "name", "version")


@click.command("terms")
@click.argument("ref")
@click.option("--licence", "--license", "licence", metavar="TEXT", help="The licence, such as CC-BY-4.0.")
@click.option("--purposes", metavar="A,B", callback=split_commas, help="Readers must then state one of these.")
@click.option("--expires", metavar="DATE", help="When all reading ends, such as 2030-01-31 (UTC).")
@click.option("--personal", metavar="A,B", callback=split_commas, help="The columns that hold personal data.")
@reason_option
@single_writer_option
@json_option
@with_settings
def terms(ref: str, as_json: bool, settings: dict[str, Any], **options: Any) -> None:
    """Show or set terms of use.

    They cover every version, and everything derived from one. An empty value ('') removes a term. Prints the terms
    that apply to REF, including inherited ones.
    """
    from mldpfs.api import governance

    terms_by_name = governance.terms(ref, **options, **settings)
    if as_json:
        print_json(terms_by_name)
    elif terms_by_name:
        rows = [
            (name, term, _format_value(value))
            for name, values in terms_by_name.items()
            for term, value in values.items()
        ]
        print_table(rows, ("SET ON", "TERM", "VALUE"))
    else:
        print_message(f"{ref} has no terms of use.")


@click.command("erase")
@click.argument("ref")
@click.argument("more_keys", metavar="", nargs=-1)
@click.option("--key", "keys", metavar="K...", multiple=True, help="The keys of the rows.")
@click.option("--keys-from", type=click.File(encoding="utf-8-sig"), help="A file with a key on each line.")
@click.option("--on", metavar="COL", help="The key column, for older versions that had another.")
@yes_option
@reason_option
@wait_option
@drafts_option
@single_writer_option
@json_option
@with_settings
def erase(
    ref: str,
    keys: tuple[str, ...],
    more_keys: tuple[str, ...],
    keys_from: IO[str] | None,
    yes: bool,
    as_json: bool,
    settings: dict[str, Any],
    **options: Any,
) -> None:
    """Permanently remove rows from every version, annotation, package and draft.

    Each version that held them is purged, and gets a successor without them. Later imports skip the keys.
    """
    from mldpfs.api import governance

    if more_keys and not keys:
        raise click.UsageError("keys follow --key")
    file_keys = [key for line in keys_from or () if (key := line.rstrip("\r\n"))]
    erasure = governance.erase(ref, [*keys, *more_keys, *file_keys], dry_run=not yes, **options, **settings)
    if as_json:
        print_json(
            {
                "purged": erasure.purged,
                "absent_keys": erasure.absent_keys,
                "out_of_reach": [
                    translate_keywords(line, click.get_current_context()) for line in erasure.out_of_reach
                ],
                "successors": erasure.successors,
                "draft_rows": erasure.draft_rows,
                "freed_bytes": erasure.freed_bytes,
            }
        )
    else:
        for version, reason in erasure.purged.items():
            if successor := erasure.successors.get(version):
                print_line(f"purged {version} ({reason}); its successor is {successor}")
            else:
                print_line(f"would purge {version} ({reason})")
        if erasure.absent_keys:
            print_line(f"in no live version, but kept out of later ones: {format_values(erasure.absent_keys)}")
        if yes:
            print_line(f"removed {erasure.draft_rows:,} rows from drafts, and freed {format_size(erasure.freed_bytes)}")
        print_line("out of reach:")
        for line in erasure.out_of_reach:
            print_line(f"  {translate_keywords(line, click.get_current_context())}")
    if not yes:
        raise InvalidArgument("nothing was erased, because that cannot be undone: add --yes")


@click.command("audit")
@click.argument("ref")
@json_option
@with_settings
def audit(ref: str, as_json: bool, settings: dict[str, Any]) -> None:
    """List who changed and who read a dataset.

    Reads are recorded by readers that may write to the store, and by `mldpfs serve`.
    """
    from mldpfs.api import governance

    events = governance.audit(ref, **settings)
    if as_json:
        return print_json(events)
    rows = [
        [
            event["time"][:19] + "Z",
            *(event[field] or "" for field in _EVENT_COLUMNS[1:]),
            _format_details(event, _EVENT_COLUMNS),
        ]
        for event in events
    ]
    return print_table(rows, [*map(str.upper, _EVENT_COLUMNS), "DETAILS"])


@click.command("lineage")
@click.argument("ref")
@click.option("--up", is_flag=True, help="Only what it was made from.")
@click.option("--down", is_flag=True, help="Only what was made from it.")
@click.option("--depth", type=click.IntRange(0), metavar="N", help="At most this many steps away.")
@json_option
@with_settings
def lineage(ref: str, up: bool, down: bool, depth: int | None, as_json: bool, settings: dict[str, Any]) -> None:
    """Show what a version was made from, and what was made from it."""
    from mldpfs.api import governance

    graph = governance.lineage(ref, up=up or not down, down=down or not up, depth=depth, **settings)
    if as_json:
        return print_json(graph)
    store_prefix = graph["ref"].rpartition("/")[0] + "/"
    parents: dict[str, list[str]] = {node["id"]: [] for node in graph["nodes"]}
    for edge in graph["edges"]:
        parents[edge["to"]].append(edge["from"].removeprefix(store_prefix))
    nodes_by_side = {side: [node for node in graph["nodes"] if node["side"] == side] for side in ("up", "self", "down")}
    rows = [
        [
            node["side"],
            node["id"].removeprefix(store_prefix),
            node["role"],
            ", ".join(parents[node["id"]]),
            _format_details(node, ("id", "side", "role")),
        ]
        for node in [*reversed(nodes_by_side["up"]), *nodes_by_side["self"], *nodes_by_side["down"]]
    ]
    return print_table(rows, ("SIDE", "VERSION", "ROLE", "MADE FROM", "DETAILS"))


def _format_value(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(map(str, value))
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else str(value)


def _format_details(fields: dict[str, Any], excluded_names: tuple[str, ...]) -> str:
    return "; ".join(f"{name}: {_format_value(value)}" for name, value in fields.items() if name not in excluded_names)


@click.command("trace")
@click.argument("state_file", metavar="STATE.json", type=click.File("rb"))
@click.option("--step", type=int, metavar="N", help="List the rows of this optimizer step.")
@click.option("--key", metavar="K", help="List the steps that hold this row. Without a key column, a row index.")
@click.option("--epoch", type=int, metavar="N", help="The epoch [the state's].")
@click.option("--drop-last", is_flag=True, help="The run omitted each epoch's incomplete last step.")
@json_option
@with_settings
def trace(state_file: IO[bytes], as_json: bool, settings: dict[str, Any], **query: Any) -> None:
    """List the rows of a step, or the steps of a row, from a stream's saved state."""
    from mldpfs.api import governance

    try:
        state = json.load(state_file)
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(
            f"{state_file.name} is not JSON ({error}): save the state with json.dump(stream.state_dict(), file)"
        ) from error
    result = governance.trace(state, **query, **settings)
    if as_json:
        print_json(result if isinstance(result, list) else result.to_pylist())
    elif not isinstance(result, list):
        print_table(zip(*result.to_pydict().values()), [name.upper() for name in result.column_names])
    elif result:
        print_line("\n".join(map(str, result)))
    else:
        print_message("No step of this epoch holds the row.")


COMMANDS = [terms, erase, audit, lineage, trace]
