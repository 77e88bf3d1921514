"""The state of a name, computed by replaying its log. docs/format-lifecycle.md lists the operations."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from mldpfs.errors import Corrupt, NotFound, NotPermitted, UnsupportedFormat, format_values
from mldpfs.spec.log_entries import Entry
from mldpfs.spec.objects import ObjectId
from mldpfs.spec.refs import Ref, Version
from mldpfs.spec.terms import Terms

Status = Literal["published", "archived", "purged"]
_STATUS_AFTER: dict[str, Status] = {"archive": "archived", "restore": "published", "purge": "purged"}


@dataclass
class VersionRecord:
    """One version's `publish` entry and current status."""

    version: Version
    entry: Entry  # the `publish` entry
    order_index: int  # by age; a successor has the index of the version that it replaces
    status: Status = "published"
    changed_by: Entry | None = None
    successor: Version | None = None

    @property
    def manifest_id(self) -> ObjectId:
        return ObjectId.parse(self.entry["manifest"])

    @property
    def is_live(self) -> bool:
        """Whether the version is published or archived, and not purged."""
        return self.status != "purged"

    @property
    def role(self) -> str:
        return str(self.entry.get("role", "dataset"))

    @property
    def pins(self) -> list[Ref]:
        """The package's members, or the version that a part is aligned with. No store means this version's store."""
        return [Ref.parse(text) for text in self.entry.get("pins", ())]

    @property
    def inputs(self) -> list[Ref]:
        """The versions that this one was computed from."""
        return [Ref.parse(text) for text in self.entry.get("inputs", ())]


class History:
    """The versions, terms, erasures and revoked claims that a log's entries describe."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        self.records: dict[Version, VersionRecord] = {}  # in the order of the log
        self.revoked_claims: set[str] = set()
        self.terms = Terms()
        self.erasures: list[Entry] = []
        try:
            for entry in entries:
                self._apply(entry)
        except KeyError as error:
            raise Corrupt(
                f"a log names the version {error}, which it never published: restore it from a backup"
            ) from None

    def list_versions(self, prefix: tuple[int, ...] = (), *statuses: Status) -> list[VersionRecord]:
        """Return the versions that start with `prefix`, oldest first. `statuses` defaults to all but purged."""
        allowed_statuses = statuses or ("published", "archived")
        records = (
            record
            for record in self.records.values()
            if record.status in allowed_statuses and record.version[: len(prefix)] == prefix
        )
        return sorted(records, key=lambda record: record.order_index)

    def get_newest(self, prefix: tuple[int, ...] = ()) -> VersionRecord | None:
        """Return the newest published version that starts with `prefix`, or None."""
        published = self.list_versions(prefix, "published")
        return published[-1] if published else None

    def get_order_index(self, ref: Ref) -> int:
        """Return the version's index by age. Version numbers differ from that order once there are successors."""
        return self.records[Version(*ref.version)].order_index

    def resolve(self, ref: Ref) -> VersionRecord:
        """Return the version that `ref` selects, or raise NotFound. A pinned `ref` may select a purged one."""
        record = self.records.get(Version(*ref.version)) if ref.pinned else self.get_newest(ref.version)
        if record is not None:
            return record
        if not self.records:
            raise NotFound(f"there is no {ref.full_name} in {ref.store}: `mldpfs ls {ref.store}` lists what is there")
        if archived := self.list_versions(ref.version, "archived"):
            remedy = f"{archived[-1].version} is archived, so pin it or `mldpfs restore` it"
            raise NotFound(f"{ref} matches no published version: {remedy}")
        if not ref.pinned and (purged := self.list_versions(ref.version, "purged")):
            raise NotFound(f"{ref} matches no published version: {self.describe_purge(ref.full_name, purged[-1])}")
        published = (str(record.version) for record in reversed(self.list_versions((), "published")))
        raise NotFound(f"{ref} matches no published version: the newest are {format_values(published)}")

    def check_readable(self, ref: Ref) -> None:
        """Raise NotFound if `ref` selects no version, and NotPermitted if that version is purged."""
        if not (record := self.resolve(ref)).is_live:
            raise NotPermitted(self.describe_purge(str(Ref(ref.store, ref.name, ref.part)), record))

    def describe_purge(self, name: str, record: VersionRecord) -> str:
        """Return a message that says who purged the version, when and why, and names its successor."""
        purge, successor = record.changed_by or {}, self.get_last_successor(record)
        text = f"{name}@{record.version} was purged by {purge['author']} at {purge['time']}"
        text += f": {purge['reason']}" if purge.get("reason") else ""
        return text + (f"; its successor is {name}@{successor.version}" if successor.is_live else "")

    def get_last_successor(self, record: VersionRecord) -> VersionRecord:
        """Return the last version in the chain of successors, or `record` if no erasure replaced it."""
        while record.successor is not None:
            record = self.records[record.successor]
        return record

    def _apply(self, entry: Entry) -> None:
        """Update the state with the next log entry."""
        operation = entry["op"]
        if operation == "publish":
            version = Version.parse(entry["version"])
            self.records[version] = VersionRecord(version, entry, len(self.records))
        elif operation in _STATUS_AFTER:
            for successor in entry.get("successors", ()):
                old, version = self.records[Version.parse(successor["succeeds"])], Version.parse(successor["version"])
                self.records[version] = VersionRecord(version, successor, old.order_index, old.status, old.changed_by)
                old.successor = version
            for version_text in entry["versions"]:
                if (record := self.records[Version.parse(version_text)]).is_live:
                    record.status, record.changed_by = _STATUS_AFTER[operation], entry
        elif operation == "terms":
            self.terms = Terms.from_dict(entry["terms"])
        elif operation == "erase":
            self.erasures.append(entry)
        elif operation == "revoke":
            self.revoked_claims.add(entry["claim"])
        else:
            # An unknown operation may forbid the read, so it cannot be skipped.
            raise UnsupportedFormat(f"this log has the operation {operation!r}, which is unknown here: upgrade mldpfs")
