"""Garbage collection of the objects that no live version needs. docs/format-lifecycle.md describes the protocol."""

import os
import re
import time
import uuid
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

from mldpfs.cache.object_reader import ObjectReader
from mldpfs.errors import Conflict, Corrupt, NotFound
from mldpfs.runtime.pools import map_all
from mldpfs.store.base import Store
from mldpfs.store.local import LocalStore
from mldpfs.table.inspect.reachability import iter_all_objects
from mldpfs.versions.access.cache_eviction import load_table
from mldpfs.versions.commit.checkpoint_files import delete_obsolete_checkpoints
from mldpfs.versions.commit.claims import CONDEMNED_DIRECTORY, wait_for_claims
from mldpfs.versions.log.history import History, VersionRecord
from mldpfs.versions.log.log import LOGS_DIRECTORY
from mldpfs.versions.log.name_registry import read_registered_names, register_names
from mldpfs.versions.log.store_histories import read_confirmed_histories, read_confirmed_logs

DEFAULT_CLAIM_WAIT_SECONDS = 30.0
_MAX_RUN_SECONDS = 24 * 3600  # a run deletes nothing after this time
_STALE_LIST_SECONDS = 7 * 24 * 3600  # far longer than any run, so a condemned list of this age is not in use
_STALE_TEMPORARY_FILE_SECONDS = 60
_OBJECT_NAME_PATTERN = re.compile(r"[0-9a-f]{64}(-[0-9]{1,9})?")
_CONDEMNED_LIST_PATTERN = re.compile(r"([0-9]{1,12})-[0-9a-f]{32}")


@dataclass(frozen=True)
class Collected:
    """The result of `gc`.

    Attributes:
        objects: The number of objects deleted, or in a dry or deferred run the number to delete.
        bytes: Their total size.
        kept_objects: The number of objects that live versions need.
        kept_bytes: Their total size.
        deferred_by: The publishes that were still running after the wait. If there are any, nothing was deleted.
    """

    objects: int
    bytes: int
    kept_objects: int
    kept_bytes: int
    deferred_by: tuple[str, ...] = ()


class ReachableSet:
    """The names of the objects that the added versions reference. Metadata that they share is read once."""

    def __init__(self, objects: ObjectReader) -> None:
        self._objects = objects
        self._visited: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._visited

    def add_version(self, name: str, record: VersionRecord) -> set[str]:
        """Add a version's objects, and return the names of those that were not in the set."""
        manifest_name = record.manifest_id.name
        traversal_marker = f"manifest {manifest_name}"
        if traversal_marker in self._visited:
            return set()
        try:
            references = iter_all_objects(load_table(self._objects, record), self._visited)
            new_names = {reference.object.name for reference in references}
        except Corrupt as error:
            raise Corrupt(
                f"nothing is deleted while {name}@{record.version} is corrupt and not purged: {error}"
            ) from error
        self._visited |= {manifest_name, traversal_marker}
        return new_names | {manifest_name}


def collect_garbage(
    objects: ObjectReader, dry_run: bool = False, wait_seconds: float = DEFAULT_CLAIM_WAIT_SECONDS
) -> Collected:
    """Delete the unreachable objects, unless a publish that has already started runs for over `wait_seconds`.

    The list of condemned objects is stored first, so that publishers that start later do not reuse those objects.
    """
    store, start_time = objects.store, time.time()
    sizes = _list_objects(store)
    if not (store.list_directory(LOGS_DIRECTORY) or store.list_directory("gc") or sizes):
        raise NotFound(f"there is no store at {store.url}: check the path")
    reachable = ReachableSet(objects)
    histories = read_confirmed_histories(store)
    for name, history in histories.items():
        for record in history.list_versions():
            reachable.add_version(name, record)

    def list_garbage() -> list[str]:
        return [name for name in sizes if name not in reachable]

    def build_result(deferred_by: Collection[str] = ()) -> Collected:
        garbage = list_garbage()
        garbage_bytes = sum(sizes[name] for name in garbage)
        live_count, live_bytes = len(sizes) - len(garbage), sum(sizes.values()) - garbage_bytes
        return Collected(len(garbage), garbage_bytes, live_count, live_bytes, tuple(deferred_by))

    if dry_run:
        return build_result()
    if unregistered_names := histories.keys() - read_registered_names(store):  # from a release without the registry
        register_names(store, unregistered_names)
    delete_obsolete_checkpoints(store, histories)
    condemned_path = f"{CONDEMNED_DIRECTORY}/{int(start_time)}-{uuid.uuid4().hex}"
    condemned_names = list_garbage()
    if condemned_names:
        store.put(condemned_path, "\n".join(condemned_names).encode())
    try:
        active_claims = wait_for_claims(store, wait_seconds if condemned_names else 0)
        if condemned_names and not active_claims:
            _add_published_since(histories, objects, reachable)
    except BaseException:
        store.try_delete(condemned_path)
        raise
    if not active_claims:
        _delete_objects(store, list_garbage(), start_time)  # on failure the list stays: a deletion may be in flight
        objects.cache.discard_with_derived(list_garbage())
        _delete_stale_files(store)
    store.delete(condemned_path)
    if not condemned_names:
        return build_result()
    return build_result([f"{claim['name']} by {claim['author']}" for claim in active_claims])


def _add_published_since(histories: dict[str, History], objects: ObjectReader, reachable: ReachableSet) -> None:
    """Add the versions published since `histories` was read.

    Purged ones count too: a publisher that started after the claims were read may be reusing their objects.
    """
    logs = read_confirmed_logs(objects.store)
    if not logs:
        raise Corrupt(
            f"{objects.store.url} has objects but lists no log under {LOGS_DIRECTORY}/, so nothing is deleted: check "
            "the endpoint and run again. If no version was ever published there, run gc after the first publish"
        )
    for name, log in logs.items():
        for version, record in History(log.entries).records.items():
            if name not in histories or version not in histories[name].records:
                reachable.add_version(name, record)


def _list_objects(store: Store) -> dict[str, int]:
    """Return the size of each object by name. Files that are not named like objects are ignored."""
    prefixes = [entry.name for entry in store.list_directory("objects") if entry.is_directory]
    listings = map_all("requests", lambda prefix: store.list_directory(f"objects/{prefix}"), prefixes)
    return {
        name: size_bytes
        for prefix, entries in zip(prefixes, listings, strict=True)
        for name, size_bytes, is_directory in entries
        if _OBJECT_NAME_PATTERN.fullmatch(name) and name[:2] == prefix and not is_directory
    }


def _delete_objects(store: Store, names: list[str], start_time: float) -> None:
    def delete_object(name: str) -> None:
        if time.time() - start_time > _MAX_RUN_SECONDS:
            raise Conflict("gc stopped after a day, with some objects still to delete: run it again")
        store.delete(f"objects/{name[:2]}/{name}")

    map_all("requests", delete_object, names)


def _delete_stale_files(store: Store) -> None:
    """Delete the condemned lists of killed gc runs, and the temporary files of killed writers."""
    for entry in store.list_directory(CONDEMNED_DIRECTORY):
        match = _CONDEMNED_LIST_PATTERN.fullmatch(entry.name)
        if match and time.time() - int(match[1]) > _STALE_LIST_SECONDS:
            store.delete(f"{CONDEMNED_DIRECTORY}/{entry.name}")
    if not isinstance(store, LocalStore):
        return
    for entry in store.list_directory("tmp"):
        with suppress(FileNotFoundError):
            age_seconds = time.time() - os.stat(f"{store.url}/tmp/{entry.name}").st_mtime
            if re.fullmatch("[0-9a-f]{32}", entry.name) and age_seconds > _STALE_TEMPORARY_FILE_SECONDS:
                store.delete(f"tmp/{entry.name}")
