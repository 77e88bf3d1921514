"""A name's log: numbered, create-only files. Creating the next file is the only way to make a change visible."""

import getpass
import json
import os
import random
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime, timezone
from typing import Any

from mldpfs.errors import Conflict, Corrupt
from mldpfs.runtime.environment import read_variable
from mldpfs.runtime.pools import map_all
from mldpfs.spec.json_validation import MAX_DOCUMENT_BYTES
from mldpfs.spec.log_entries import Entry, decode_entries, encode_entries
from mldpfs.store.base import DirectoryEntry, Store
from mldpfs.versions.log.name_registry import register_names
from mldpfs.versions.log.numbered_files import format_numbered_path, list_numbered_files

LOGS_DIRECTORY = "logs"
_CHECKPOINT_INTERVAL = 32  # every 32nd file repeats the 31 entries before its own, so a long log takes few requests
_PART_SEPARATOR = "~"  # a colon is not legal in every filesystem
_MAX_COMMIT_ATTEMPTS = 200
_MAX_LISTING_ATTEMPTS = 3  # a listing made during a commit can have a gap


def list_names(store: Store) -> list[str]:
    """Return the names that have a log directory, sorted."""
    return sorted(
        child.name.replace(_PART_SEPARATOR, ":") for child in store.list_directory(LOGS_DIRECTORY) if child.is_directory
    )


def format_current_time() -> str:
    """Return the current time in UTC as ISO 8601 of fixed length."""
    return datetime.now(timezone.utc).isoformat(timespec="microseconds")


def create_entry(operation: str, **fields: Any) -> Entry:
    """Return a new entry with a unique id. The keywords in `fields` become stored keys."""
    return {
        "op": operation,
        "id": uuid.uuid4().hex,
        "time": format_current_time(),
        "author": get_current_author(),
        **fields,
    }


def get_current_author() -> str:
    """Return MLDPFS_AUTHOR, or else the user's login name."""
    try:
        return read_variable("MLDPFS_AUTHOR") or getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return f"uid {os.getuid()}"


def get_name_directory(directory: str, name: str) -> str:
    """Return the path of the subdirectory of `directory` that belongs to `name`."""
    return f"{directory}/{name.replace(':', _PART_SEPARATOR)}"


def encode_audit_file(directory: str, name: str, entry: Entry) -> tuple[str, bytes]:
    """Return the path and bytes of a read or run record. It is outside the log, so readers do not fetch it."""
    return f"{get_name_directory(directory, name)}/{entry['time'][:10]}-{entry['id']}", json.dumps(entry).encode()


def read_audit_files(store: Store, directory: str, name: str) -> list[Entry]:
    """Return the records that `directory` has for `name`, oldest first."""

    def read(file: DirectoryEntry) -> Entry:
        path = f"{get_name_directory(directory, name)}/{file.name}"
        try:
            entry: Entry = json.loads(store.read(path, 0, file.size).tobytes())
            return {**entry, "time": str(entry["time"])}
        except (ValueError, KeyError, TypeError, RecursionError):
            raise Corrupt(f"{store.url}/{path} is corrupt: restore it from a backup, or delete it") from None

    return sorted(
        map_all("requests", read, store.list_directory(get_name_directory(directory, name))),
        key=lambda entry: entry["time"],
    )


class Log:
    """The entries of one name's log that have been read so far, and the operations that extend it."""

    last_change_time = 0.0  # when this process last committed an access change to any log

    def __init__(self, store: Store, name: str, entries: list[Entry] | None = None) -> None:
        self.store = store
        self.name = name
        self.entries = entries or []
        self._directory = get_name_directory(LOGS_DIRECTORY, name)

    def refresh(self, confirm_end: bool = False) -> "Log":
        """Read the new entries. `confirm_end` costs one request and finds those that a truncated listing omits."""
        known_entries = self.entries
        for _ in range(_MAX_LISTING_ATTEMPTS):
            sizes = list_numbered_files(self.store, self._directory, confirm_end)
            if len(sizes) == max(sizes, default=0):
                break
        else:
            raise Corrupt(f"{self.store.url}/{self._directory} has lost an entry: restore it from a backup")
        last = len(sizes)
        unread_numbers = [
            n
            for n in range(len(known_entries) + 1, last + 1)
            if n % _CHECKPOINT_INTERVAL == 0 or n > last - last % _CHECKPOINT_INTERVAL
        ]
        entries = list(known_entries)
        for number, file_entries in zip(
            unread_numbers, map_all("requests", lambda n: self._read(n, sizes[n]), unread_numbers), strict=True
        ):
            entries.extend(file_entries[len(entries) - number :])
        self.entries = entries
        return self

    def append(self, entry: Entry) -> bool:
        """Commit `entry` directly after the entries last read. If that number is taken, refresh and return False."""
        number = len(self.entries) + 1
        file_entries = (
            [*self.entries[1 - _CHECKPOINT_INTERVAL :], entry] if number % _CHECKPOINT_INTERVAL == 0 else [entry]
        )
        if number == 1:
            register_names(self.store, [self.name])
        if self.store.put_if_absent(self._get_path(number), encode_entries(file_entries)):
            self.entries = [*self.entries, entry]
            return True
        if len(self.refresh().entries) < number:
            raise Corrupt(
                f"{self.store.url} does not list {self._get_path(number)}, which exists: it is not consistent"
            )
        return False

    def iter_commit_attempts(self) -> Iterator[int]:
        """Yield once per attempt, with a random backoff in between. Raise Conflict after the last attempt."""
        for attempt in range(_MAX_COMMIT_ATTEMPTS):
            yield attempt
            time.sleep(random.uniform(0, 0.01 * min(attempt, 20)))
        raise Conflict(
            f"{self.name} conflicted with other writers {_MAX_COMMIT_ATTEMPTS} times, "
            "and nothing was changed: run it again"
        )

    def commit_with_retry(self, build_entry: Callable[[list[Entry]], Entry | None]) -> Entry | None:
        """Commit `build_entry(entries)` unless it is None, and return it. Call it again after each conflict."""
        self.refresh(confirm_end=True)
        for _ in self.iter_commit_attempts():
            if (entry := build_entry(self.entries)) is None or self.append(entry):
                break
        Log.last_change_time = time.time()
        return entry

    def _get_path(self, number: int) -> str:
        return format_numbered_path(self._directory, number)

    def _read(self, number: int, size: int) -> list[Entry]:
        """Return the validated entries of the log file with this `number` and `size`."""
        data = self.store.read(self._get_path(number), 0, min(size, MAX_DOCUMENT_BYTES + 1)).tobytes()
        with suppress(ValueError):
            entries = decode_entries(data, f"the log of {self.name}")
            if len(entries) == (1 if number % _CHECKPOINT_INTERVAL else _CHECKPOINT_INTERVAL):
                return entries
        raise Corrupt(f"{self.store.url}/{self._get_path(number)} is corrupt: restore it from a backup")
