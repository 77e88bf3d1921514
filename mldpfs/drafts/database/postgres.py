"""Drafts in PostgreSQL, for writers on any number of machines."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mldpfs.arrow.hashing import derive_key
from mldpfs.drafts.database.base import LOCK_TIMEOUT_SECONDS, TABLE_DEFINITIONS, Database
from mldpfs.errors import Conflict, MissingDependency, StoreUnavailable


class PostgresDatabase(Database):
    """A drafts database in PostgreSQL 13 or later."""

    begin_write_statement, begin_snapshot_statement = "BEGIN", "BEGIN ISOLATION LEVEL REPEATABLE READ"

    @contextmanager
    def lock_exclusive(self, name: str) -> Iterator[None]:
        lock_owner = self.clone()
        try:
            lock_owner.execute("SELECT pg_advisory_lock(?)", derive_key("mldpfs", name) >> 1)
            yield
        finally:
            lock_owner.close()

    def purge_deleted_rows(self) -> None:
        # A row stays, even through VACUUM FULL, while a snapshot from before its deletion is open.
        deadline = time.monotonic() + LOCK_TIMEOUT_SECONDS
        [(transaction_id,)] = self.execute("SELECT pg_current_xact_id()::xid::text")
        has_older_snapshot = (
            "datname = current_database() AND pid <> pg_backend_pid() AND age(backend_xmin) > age(?::xid)"
        )
        while self.execute(f"SELECT 1 FROM pg_stat_activity WHERE {has_older_snapshot}", transaction_id):
            if time.monotonic() > deadline:
                raise Conflict("an open transaction keeps erased rows in PostgreSQL: run the same erase again")
            time.sleep(0.1)
        self.execute("VACUUM FULL mldpfs_draft_rows")

    def _connect(self) -> Any:
        connection = _import_psycopg().connect(self._location, autocommit=True, connect_timeout=10)
        if connection.execute("SELECT to_regclass('mldpfs_draft_rows')").fetchone()[0] is None:
            with connection.transaction():
                connection.execute("SELECT pg_advisory_xact_lock(%s)", [derive_key("mldpfs") >> 1])
                for table in TABLE_DEFINITIONS:
                    connection.execute(f"CREATE TABLE IF NOT EXISTS {table}")
        return connection

    def _translate_statement(self, statement: str) -> str:
        return statement.replace("?", "%s")

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        psycopg, session = _import_psycopg(), self._session.get()
        try:
            yield
        except psycopg.Error as error:
            # Only the message for a malformed URL could quote the password.
            is_url_malformed = session.connection is None and isinstance(error, psycopg.ProgrammingError)
            cause = "the URL is malformed" if is_url_malformed else str(error).partition("\n")[0]
            if session.connection is not None and session.connection.closed:
                session.connection = None  # the next call connects again
            raise StoreUnavailable(
                f"the drafts' PostgreSQL failed ({cause}): check MLDPFS_DRAFTS and the server"
            ) from None


def _import_psycopg() -> Any:
    try:
        import psycopg
    except ImportError as error:
        raise MissingDependency("drafts in PostgreSQL need psycopg: pip install 'mldpfs[postgres]'") from error
    return psycopg
