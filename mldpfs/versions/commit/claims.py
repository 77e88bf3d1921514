"""Claims: the leases that keep gc from deleting objects of a publish in progress.

docs/format-lifecycle.md specifies the protocol.
"""

import json
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import TypedDict

import msgspec

from mldpfs.errors import Conflict, Corrupt, InvalidArgument, MldpfsError
from mldpfs.runtime.pools import submit_task
from mldpfs.spec.log_entries import Entry
from mldpfs.spec.refs import Ref
from mldpfs.store.base import Store
from mldpfs.store.local import LocalStore
from mldpfs.store.uploader import Uploader
from mldpfs.versions.log.history import History
from mldpfs.versions.log.log import Log, create_entry, format_current_time

CLAIMS_DIRECTORY = "gc/claims"
CONDEMNED_DIRECTORY = "gc/condemned"
RENEW_SECONDS = 60.0
CLAIM_TIMEOUT_SECONDS = 900.0
_POLL_SECONDS = 0.1


class _StoredClaim(TypedDict):
    """The keys that gc requires of a claim file."""

    name: str
    time: str
    author: str
    pid: int


@contextmanager
def acquire_claim(store: Store, name: str, single_writer: bool) -> Iterator[tuple[str, Uploader]]:
    """Hold a claim for a publish to `name`. Yield its id, and an uploader that avoids condemned object names."""
    store.conditional_writes = not single_writer
    entry = create_entry("claim", name=name, machine=_get_machine_id(), pid=os.getpid())
    path, body = f"{CLAIMS_DIRECTORY}/{entry['id']}", json.dumps(entry).encode()
    check_atomic(store, single_writer)
    store.with_retry_timeout(10).put_if_absent(path, body)
    try:
        check_atomic(store, single_writer)  # a directory store detects missing hard links in its first `create`
        condemned_lists = submit_task("requests", store.read_directory, CONDEMNED_DIRECTORY)
        # Some servers accept a create-only write and ignore its condition.
        if not single_writer and store.put_if_absent(path, body + b"\n"):
            raise _make_not_atomic_error(store, "lets a create-only write replace a file")
        condemned = {name for names in condemned_lists.result().values() for name in names.decode().split()}
        with _renew_in_background(store, path, entry):
            yield entry["id"], Uploader(store, condemned)
    finally:
        store.try_delete(path)  # gc revokes a claim that is left behind


def check_atomic(store: Store, single_writer: bool) -> None:
    """Raise InvalidArgument if the store lacks atomic create-only writes, unless `single_writer` is set."""
    if not (single_writer or store.creates_atomically):
        reason = "is not known to create files atomically"
        if isinstance(store, LocalStore):
            reason = "is on a filesystem without hard links, which atomic commits need"
        raise _make_not_atomic_error(store, reason)


def check_claim(claim_id: str, history: History, ref: Ref) -> None:
    """Raise Conflict if gc has revoked the claim."""
    if claim_id in history.revoked_claims:
        raise Conflict(
            f"gc revoked the claim of this publish to {ref} as abandoned, and nothing was published: run it again"
        )


def wait_for_claims(store: Store, timeout_seconds: float) -> list[Entry]:
    """Wait for the current claims to end, and revoke abandoned ones. Return those still active at the timeout."""
    deadline, poll_seconds = time.monotonic() + timeout_seconds, _POLL_SECONDS
    claims = _read_confirmed_claims(store)
    while True:
        for abandoned in [entry for entry in claims.values() if is_claim_abandoned(entry)]:
            _revoke_claim(store, abandoned)
            del claims[abandoned["id"]]
        if not claims or time.monotonic() >= deadline:
            return list(claims.values())
        time.sleep(min(poll_seconds := poll_seconds * 1.5, 2, max(deadline - time.monotonic(), 0)))
        listed_claims = read_claims(store)
        claims = {
            claim_id: listed_claims.get(claim_id, entry)
            for claim_id, entry in claims.items()
            if claim_id in listed_claims or store.get_size(f"{CLAIMS_DIRECTORY}/{claim_id}") is not None
        }


def _read_confirmed_claims(store: Store) -> dict[str, Entry]:
    """Return the publishers' claims, from a listing that must include a probe claim written just before it."""
    probe = create_entry("claim", name="gc", machine=_get_machine_id(), pid=os.getpid(), probe=True)
    probe_path = f"{CLAIMS_DIRECTORY}/{probe['id']}"
    store.put(probe_path, json.dumps(probe).encode())
    try:
        claims = read_claims(store)
    finally:
        store.try_delete(probe_path)
    if claims.pop(probe["id"], None) is None:
        raise Corrupt(
            f"{store.url} does not list {probe_path}, which gc has just written, so nothing is deleted: "
            "check the endpoint and run again"
        )
    for claim_id, entry in claims.items():
        if entry.get("probe") and is_claim_abandoned(entry):
            store.delete(f"{CLAIMS_DIRECTORY}/{claim_id}")
    return {claim_id: entry for claim_id, entry in claims.items() if not entry.get("probe")}


def read_claims(store: Store) -> dict[str, Entry]:
    """Return the listed claims by id."""
    claims = {}
    for claim_id, body in store.read_directory(CLAIMS_DIRECTORY).items():
        try:
            entry = json.loads(body)
            msgspec.convert(entry, _StoredClaim)
            datetime.fromisoformat(entry["time"])
            claims[claim_id] = {**entry, "id": claim_id, "name": Ref.parse(entry["name"]).full_name}
        except (ValueError, KeyError, TypeError, RecursionError):
            raise Corrupt(
                f"{store.url}/{CLAIMS_DIRECTORY}/{claim_id} is not a valid claim: delete it while no publish is running"
            ) from None
    return claims


def is_claim_abandoned(entry: Entry) -> bool:
    """Estimate whether the claim's publisher has died. A false positive fails that publish, but loses no data."""
    if entry.get("machine") and entry["machine"] == _get_machine_id() and not os.path.exists(f"/proc/{entry['pid']}"):
        return True
    return time.time() - datetime.fromisoformat(entry["time"]).timestamp() > CLAIM_TIMEOUT_SECONDS


def _revoke_claim(store: Store, entry: Entry) -> None:
    """Fence the publisher: its commit either precedes the `revoke` entry in the log, or sees it and fails."""
    Log(store, entry["name"]).commit_with_retry(lambda _: create_entry("revoke", claim=entry["id"]))
    store.delete(f"{CLAIMS_DIRECTORY}/{entry['id']}")


def _get_machine_id() -> str | None:
    """Return an id of the boot and PID namespace, within which process ids are unique, or None."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    return None


@contextmanager
def _renew_in_background(store: Store, path: str, entry: Entry) -> Iterator[None]:
    """Update the claim's `time` every `RENEW_SECONDS` while the block runs."""
    stop_event = threading.Event()

    def renew() -> None:
        while not stop_event.wait(RENEW_SECONDS):
            with suppress(MldpfsError, OSError):
                # The length is unchanged, so a reader that has the listed size still reads the whole file.
                store.with_retry_timeout(10).put(path, json.dumps({**entry, "time": format_current_time()}).encode())

    renewer = threading.Thread(target=renew, name="mldpfs-claim", daemon=True)
    renewer.start()
    try:
        yield
    finally:
        stop_event.set()
        renewer.join()


def _make_not_atomic_error(store: Store, reason: str) -> InvalidArgument:
    return InvalidArgument(
        f"{store.url} {reason}, so two publishers could lose a version: "
        "pass `single_writer=True` if only one ever runs at a time"
    )
