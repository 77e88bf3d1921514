"""Drafts in an SQLite file, for the processes of one machine. Open connections are closed before a fork."""

import fcntl
import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from weakref import WeakSet

from mldpfs.drafts.database.base import LOCK_TIMEOUT_SECONDS, TABLE_DEFINITIONS, Database, Session
from mldpfs.errors import Conflict, StoreUnavailable
from mldpfs.runtime.file_locks import lock_file, open_lock_file
from mldpfs.spec.objects import compute_digest
from mldpfs.store.local import LocalStore


class SqliteDatabase(Database):
    """A drafts database in one SQLite file."""

    begin_write_statement, begin_snapshot_statement = "BEGIN IMMEDIATE", "BEGIN"

    def exists(self) -> bool:
        return os.path.exists(self._location)

    @contextmanager
    def lock_exclusive(self, name: str) -> Iterator[None]:
        with open_lock_file(Path(f"{self._location}-{compute_digest(name.encode())[:16]}.lock")) as lock:
            lock_file(lock, fcntl.LOCK_EX, "set MLDPFS_DRAFTS to a file on a local disk or to a PostgreSQL URL")
            yield

    def purge_deleted_rows(self) -> None:
        self.execute("VACUUM")
        if self.execute("PRAGMA wal_checkpoint(TRUNCATE)")[0][0]:
            raise Conflict(f"a reader keeps erased rows in {self._location}-wal: run the same erase again")

    def _connect(self) -> sqlite3.Connection:
        directory = Path(self._location).parent
        directory.mkdir(parents=True, exist_ok=True)
        connection = sqlite3.connect(
            self._location, timeout=LOCK_TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False
        )
        _open_databases.add(self)
        if not connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'mldpfs_draft_rows'").fetchall():
            with self.lock_exclusive(""):  # SQLite's busy timeout does not cover a change of journal mode
                if LocalStore(str(directory)).get_local_path(
                    ""
                ):  # on a network filesystem, a write-ahead log is unsafe
                    connection.execute("PRAGMA journal_mode = WAL")
                for table in TABLE_DEFINITIONS:
                    connection.execute(f"CREATE TABLE IF NOT EXISTS {table}")
        if connection.execute("PRAGMA journal_mode").fetchall() == [("wal",)]:
            # A commit reaches the kernel, so it survives a kill. An fsync for each would allow a few hundred a second.
            connection.execute("PRAGMA synchronous = NORMAL")
        return connection

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise StoreUnavailable(
                f"the drafts in {self._location} cannot be used ({error}): check that file"
            ) from error


# A child process that inherits an SQLite connection assumes that it holds its parent's locks, and can corrupt it.
_open_databases: WeakSet[SqliteDatabase] = WeakSet()
_locked_sessions: list[Session] = []


def _close_before_fork() -> None:
    for database in list(_open_databases):
        database._session.get().lock.acquire()
        _locked_sessions.append(database._session.get())
        database.close()


def _release_after_fork() -> None:
    while _locked_sessions:
        _locked_sessions.pop().lock.release()


os.register_at_fork(
    before=_close_before_fork, after_in_parent=_release_after_fork, after_in_child=_locked_sessions.clear
)
