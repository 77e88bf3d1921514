"""The audit trail of a name: its changes, recorded reads and training runs."""

from collections.abc import Iterator
from typing import Any

from mldpfs.governance.lineage import RUNS_DIRECTORY
from mldpfs.spec.log_entries import Entry
from mldpfs.spec.refs import Ref, Version
from mldpfs.store.base import Store
from mldpfs.versions.access.read_audit import list_recorded_reads
from mldpfs.versions.log.history import History
from mldpfs.versions.log.log import Log, list_names, read_audit_files

_DETAIL_FIELDS = ("message", "reason", "terms", "purpose", "host", "via", "model", "succeeds", "rows", "keys")


def read_audit_trail(store: Store, ref: Ref) -> list[dict[str, Any]]:
    """Return the events of `ref`, oldest first.

    A dataset's trail includes its parts. If `ref` has a version, events of other versions are omitted.
    """
    entries = Log(store, ref.full_name).refresh().entries
    history = History(entries)
    if not history.list_versions(ref.version, "published", "archived", "purged"):
        history.resolve(ref)  # raises NotFound
    logs = {ref.full_name: entries}
    if not (ref.part or ref.version):
        part_names = (name for name in list_names(store) if name.startswith(f"{ref.name}:"))
        logs.update({name: Log(store, name).refresh().entries for name in part_names})
    events = [
        event
        for name, log_entries in logs.items()
        for entry in [*log_entries, *list_recorded_reads(store, name), *read_audit_files(store, RUNS_DIRECTORY, name)]
        for event in _iter_events(name, entry)
        if event["version"] is None or Version.parse(event["version"])[: len(ref.version)] == ref.version
    ]
    return sorted(events, key=lambda event: event["time"])


def _iter_events(name: str, entry: Entry) -> Iterator[dict[str, Any]]:
    """Yield one event for each version that `entry` concerns."""
    if entry["op"] == "revoke":
        return
    for successor in entry.get("successors", ()):
        yield from _iter_events(name, successor)
    details = {field: entry[field] for field in _DETAIL_FIELDS if entry.get(field) not in (None, "")}
    versions = entry.get("versions") or [entry.get("version")]
    if entry["op"] == "run":
        input_refs = map(Ref.parse, entry["inputs"])
        versions = [str(Version(*ref.version)) for ref in input_refs if ref.full_name == name and not ref.store]
    for version in versions:
        yield {
            "time": entry["time"],
            "author": entry["author"],
            "action": entry["op"],
            "name": name,
            "version": version,
            **details,
        }
