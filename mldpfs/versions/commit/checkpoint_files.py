"""The names and the deletion of the files in which an unfinished `map` keeps its results."""

import logging
import re
import time
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from mldpfs.errors import MldpfsError
from mldpfs.runtime.pools import map_all
from mldpfs.spec.objects import compute_digest
from mldpfs.spec.refs import Version
from mldpfs.store.base import Store
from mldpfs.versions.log.history import History

log = logging.getLogger("mldpfs")

CHECKPOINTS_DIRECTORY = "gc/checkpoints"
MAX_IDLE_SECONDS = 7 * 24 * 3600
_NAME_PATTERN = re.compile(r"([0-9a-f]{32})-([0-9a-f]{32})-([0-9a-f]{32})-(0|[1-9][0-9]*)-(0|[1-9][0-9]*)")


class CheckpointFile(NamedTuple):
    """One file of results. All fields but the size make up its name."""

    source: str  # a hash of the mapped version's name and number
    scope: str  # a hash of the selected rows and the annotation's name
    job: str  # a hash of the function and its options
    first_batch_index: int
    unix_time: int
    size_bytes: int = 0

    @property
    def path(self) -> str:
        return f"{CHECKPOINTS_DIRECTORY}/{'-'.join(map(str, self[:-1]))}"


def hash_text(text: str) -> str:
    """Return a hash of the length that file names use."""
    return compute_digest(text.encode())[:32]


def hash_source(name: str, version: Version) -> str:
    """Return the `source` field of the checkpoints that were computed from a version."""
    return hash_text(f"{name}@{version}")


def list_checkpoints(store: Store) -> list[CheckpointFile]:
    return [
        CheckpointFile(match[1], match[2], match[3], int(match[4]), int(match[5]), entry.size)
        for entry in store.list_directory(CHECKPOINTS_DIRECTORY)
        if (match := _NAME_PATTERN.fullmatch(entry.name))
    ]


def _delete_files(store: Store, files: Iterable[CheckpointFile]) -> None:
    map_all("requests", store.delete, [file.path for file in files])


def try_delete_checkpoints(store: Store, predicate: Callable[[CheckpointFile], bool]) -> None:
    """Delete the files that match `predicate`. A failure, such as a missing permission, is logged as a warning."""
    try:
        _delete_files(store, filter(predicate, list_checkpoints(store)))
    except (MldpfsError, OSError) as error:
        log.warning("could not delete the checkpoints of a map, which stay until `mldpfs gc`: %s", error)


def delete_obsolete_checkpoints(store: Store, histories: Mapping[str, History]) -> None:
    """Delete the checkpoints of the purged versions in `histories`, and of jobs idle for `MAX_IDLE_SECONDS`."""
    if not (files := list_checkpoints(store)):
        return
    purged_sources = {
        hash_source(name, record.version)
        for name, history in histories.items()
        for record in history.records.values()
        if not record.is_live
    }
    active_jobs = {(file.scope, file.job) for file in files if time.time() - file.unix_time < MAX_IDLE_SECONDS}
    _delete_files(
        store, [file for file in files if file.source in purged_sources or (file.scope, file.job) not in active_jobs]
    )
