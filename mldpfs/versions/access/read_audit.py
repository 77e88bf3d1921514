"""The audit trail of reads, written by every reader that has write access to the store."""

import os
import socket
import threading
import time
from contextlib import suppress
from typing import Any

from mldpfs.arrow.arrays import Bytes, as_bytes
from mldpfs.cache.disk import derive_cache_key
from mldpfs.cache.object_reader import ObjectReader
from mldpfs.errors import MldpfsError
from mldpfs.runtime.environment import read_variable
from mldpfs.runtime.fork import ProcessLocal
from mldpfs.spec.log_entries import Entry
from mldpfs.spec.refs import Ref, Version
from mldpfs.store.base import Store
from mldpfs.versions.log.log import create_entry, encode_audit_file, get_current_author, read_audit_files

READS_DIRECTORY = "reads"
_RECORD_INTERVAL_SECONDS = 3600
_JOIN_TIMEOUT_SECONDS = 5

_writers: ProcessLocal[set[threading.Thread]] = ProcessLocal(set)


def record_read(store: Store, ref: Ref, **fields: Any) -> None:
    """Try once to write a read record. Errors are ignored, because a reader may lack write access."""
    entry = create_entry("read", **{"version": str(Version(*ref.version)), "host": socket.gethostname(), **fields})
    with suppress(MldpfsError, OSError):
        store.try_put(*encode_audit_file(READS_DIRECTORY, ref.full_name, entry))


def record_read_in_background(objects: ObjectReader, ref: Ref, purpose: str | None) -> None:
    """Write a read record on a thread, at most once an hour for all ranks and workers of a machine."""
    if read_variable("MLDPFS_AUDIT_READS") == "0":
        return
    hour = int(time.time() // _RECORD_INTERVAL_SECONDS)
    key = derive_cache_key("read", str(ref), objects.store.endpoint, get_current_author(), purpose, hour)

    def write() -> Bytes:
        record_read(objects.store, ref, purpose=purpose)
        return as_bytes(b"recorded")

    def write_once() -> None:
        try:
            objects.cache.get_or_create(key, write)
        finally:
            _writers.get().discard(writer)

    if key not in objects.cache:
        # Not a daemon thread, so that a short command still writes its record before it exits.
        writer = threading.Thread(target=write_once, name="mldpfs-audit", daemon=False)
        writer.start()
        _writers.get().add(writer)


def flush_read_records() -> None:
    """Wait, up to a timeout, for this process's background writes."""
    for writer in list(_writers.get()):
        writer.join(_JOIN_TIMEOUT_SECONDS)
        _writers.get().discard(writer)


def list_recorded_reads(store: Store, name: str) -> list[Entry]:
    """Return the read records of `name`, oldest first."""
    flush_read_records()
    return read_audit_files(store, READS_DIRECTORY, name)


os.register_at_fork(before=flush_read_records)  # the writer may hold an import lock, which a child would inherit
