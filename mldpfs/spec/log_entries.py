"""Encoding and validation of log files. docs/format.md and docs/format-lifecycle.md are the specification.

An entry is a dict with the stored keys. The typed dicts here only validate it, and ignore keys that they do not list.
"""

import json
from datetime import datetime
from typing import Annotated, Any, TypedDict

import msgspec

from mldpfs.spec.json_validation import FORMAT, Count, load_document
from mldpfs.spec.objects import compute_checksum

Entry = dict[str, Any]

_VERSION_PATTERN = r"[0-9]{1,9}\.[0-9]{1,9}\.[0-9]{1,9}"
_Version = Annotated[str, msgspec.Meta(pattern=rf"\A{_VERSION_PATTERN}\Z")]
_PinnedRef = Annotated[str, msgspec.Meta(pattern=rf"(?s)\A.+@{_VERSION_PATTERN}\Z")]
_Digest = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]


class _Header(TypedDict):
    """The keys of every entry, even of an unknown operation."""

    op: str
    id: str
    time: str
    author: str


class _LogFile(TypedDict):
    """The first line of a log file."""

    format: int
    entries: list[_Header]


class _Terms(TypedDict, total=False):
    """Terms of use."""

    licence: str
    purposes: list[str]
    expires: str
    personal: list[str]


class _KnownEntry(_Header, total=False):
    """The keys that an entry of any known operation may have."""

    parent: _Version | None
    role: str
    message: str
    reason: str
    pins: list[_PinnedRef]
    inputs: list[str]
    sources: list[str]
    inherits: dict[str, _Terms]
    terms: _Terms
    successors: list[dict[str, Any]]  # each is validated as a `_Successor`


class _Publish(_KnownEntry):
    """A `publish` entry."""

    version: _Version
    manifest: str
    kind: str
    schema: str
    rows: Count
    size: Count


class _Successor(_Publish):
    """A version that an erasure publishes in place of another."""

    succeeds: _Version


class _StatusChange(_KnownEntry):
    """An `archive`, `restore` or `purge` entry."""

    versions: list[_Version]


class _TermsChange(TypedDict):
    """The required key of a `terms` entry."""

    terms: _Terms


class _Erase(_KnownEntry):
    """An `erase` entry."""

    column: str
    keys: Count
    hashes: _Digest


class _Revoke(_KnownEntry):
    """A `revoke` entry."""

    claim: str


_SCHEMAS_BY_OPERATION: dict[str, list[type]] = {
    "publish": [_Publish],
    "archive": [_StatusChange],
    "restore": [_StatusChange],
    "purge": [_StatusChange],
    "terms": [_KnownEntry, _TermsChange],
    "erase": [_Erase],
    "revoke": [_Revoke],
}


def encode_entries(entries: list[Entry]) -> bytes:
    """Return a log file: one line of JSON, and one line with its checksum."""
    body = json.dumps({"format": FORMAT, "entries": entries}).encode()
    return b"%s\n%016x\n" % (body, compute_checksum(body))


def decode_entries(data: bytes, description: str) -> list[Entry]:
    """Return the entries of a log file. Raise ValueError if it is corrupt. The caller rejects unknown operations."""
    body, _, stored_checksum = data.partition(b"\n")
    document = load_document(body, description)
    msgspec.convert(document, _LogFile)
    if stored_checksum != b"%016x\n" % compute_checksum(body):
        raise ValueError("the checksum does not match")
    entries: list[Entry] = document["entries"]
    for entry in entries:
        for schema in _SCHEMAS_BY_OPERATION.get(entry["op"], ()):
            _validate_entry(entry, schema)
            for successor in entry.get("successors", ()):
                _validate_entry(successor, _Successor)
    return entries


def _validate_entry(entry: Entry, schema: type) -> None:
    """Raise ValueError unless `entry` matches `schema` and its timestamps are in ISO 8601."""
    msgspec.convert(entry, schema)
    datetime.fromisoformat(entry["time"])
    for terms in (entry.get("terms", {}), *entry.get("inherits", {}).values()):
        if "expires" in terms:
            datetime.fromisoformat(terms["expires"])
