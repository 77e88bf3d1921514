"""The tables of a drafts database, and the connection handling that all back ends share."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any

from mldpfs.runtime.fork import ProcessLocal

LOCK_TIMEOUT_SECONDS = 120
TABLE_DEFINITIONS = (
    "mldpfs_drafts (draft TEXT PRIMARY KEY, key_column TEXT, generation BIGINT NOT NULL)",
    "mldpfs_draft_schemas (draft TEXT, id BIGINT, arrow BYTEA NOT NULL, PRIMARY KEY (draft, id))",
    """mldpfs_draft_rows (draft TEXT, key BYTEA, token BIGINT NOT NULL, deleted INTEGER NOT NULL,
    schema_id BIGINT NOT NULL, arrow BYTEA NOT NULL, PRIMARY KEY (draft, key))""",
)


class Session:
    """One process's connection, and the lock that serializes its use by threads."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.connection: Any = None


class Database(ABC):
    """A drafts database with one connection per process. It can be shared by threads, forked and pickled."""

    begin_write_statement: str
    begin_snapshot_statement: str

    def __init__(self, location: str, scope: str, endpoint: str | None = None) -> None:
        self._location = location
        self._url_scope = scope
        self._endpoint = endpoint  # None for a directory store
        self._session = ProcessLocal(Session)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._location, self._url_scope, self._endpoint)

    @cached_property
    def scope(self) -> str:
        """The prefix of this store's draft ids, which separates them from other stores' in the same database.

        The first endpoint to use a store URL keeps format 1's prefix, and so its drafts. Any other adds its endpoint.
        """
        if self._endpoint is None or not self.exists():
            return self._url_scope
        with self._acquire_connection() as connection:
            is_first = self._register_endpoint(connection) == self._endpoint
        return self._url_scope if is_first else f"[{self._endpoint}] {self._url_scope}"

    def _register_endpoint(self, connection: Any) -> str:
        """Record this endpoint unless the store URL already has one, and return the recorded endpoint."""
        row_id = f"endpoint of {self._url_scope}"
        select = self._translate_statement("SELECT key_column FROM mldpfs_drafts WHERE draft = ?")
        if not connection.execute(select, [row_id]).fetchall():
            insert = self._translate_statement(
                "INSERT INTO mldpfs_drafts VALUES (?, ?, 0) ON CONFLICT (draft) DO NOTHING"
            )
            connection.execute(insert, [row_id, self._endpoint])
        return str(connection.execute(select, [row_id]).fetchall()[0][0])

    def execute(self, statement: str, *values: Any) -> list[Any]:
        """Execute a statement with `?` placeholders, and return its result rows."""
        with self._acquire_connection() as connection:
            cursor = connection.execute(self._translate_statement(statement), values)
            return list(cursor.fetchall()) if cursor.description else []

    def execute_many(self, statement: str, rows: Sequence[Sequence[Any]], min_row_count: int = 0) -> int:
        """Execute `statement` for all `rows` in one transaction, and return the number of changed rows.

        The transaction is rolled back if that number is below `min_row_count`.
        """
        if len(rows) == 1:
            with self._acquire_connection() as connection:
                return int(connection.execute(self._translate_statement(statement), rows[0]).rowcount)
        with self.open_transaction() as connection:
            cursor = connection.cursor()
            cursor.executemany(self._translate_statement(statement), rows)
            if (changed_count := max(int(cursor.rowcount), 0)) < min_row_count:
                connection.rollback()
            return changed_count

    @contextmanager
    def open_transaction(self, snapshot: bool = False) -> Iterator[Any]:
        """Yield the connection in a write transaction, or with `snapshot` in a repeatable-read transaction."""
        with self._acquire_connection() as connection:
            connection.execute(self.begin_snapshot_statement if snapshot else self.begin_write_statement)
            try:
                yield connection
                connection.commit()
            except BaseException:
                connection.rollback()
                raise

    def close(self) -> None:
        session = self._session.get()
        with session.lock:
            if session.connection is not None:
                session.connection.close()
                session.connection = None

    def clone(self) -> "Database":
        """Return the same database with a separate connection."""
        return type(self)(self._location, self._url_scope, self._endpoint)

    def exists(self) -> bool:
        """Return False if the database is known not to exist, without creating it."""
        return True

    @abstractmethod
    def lock_exclusive(self, name: str) -> AbstractContextManager[None]:
        """Return a cross-process lock that does not block writers, and is released if its process is killed."""

    @abstractmethod
    def purge_deleted_rows(self) -> None:
        """Remove the bytes of deleted rows from the database's files."""

    @abstractmethod
    def _connect(self) -> Any:
        """Return a new connection, and create the tables if they are missing."""

    @abstractmethod
    def _translate_errors(self) -> AbstractContextManager[None]:
        """Return a context manager that raises the driver's errors as StoreUnavailable."""

    def _translate_statement(self, statement: str) -> str:
        """Convert the `?` placeholders to the driver's syntax."""
        return statement

    @contextmanager
    def _acquire_connection(self) -> Iterator[Any]:
        """Lock and yield this process's connection, connecting first if necessary."""
        session = self._session.get()
        with session.lock, self._translate_errors():
            if session.connection is None:
                session.connection = self._connect()
                if self._endpoint is not None:
                    self._register_endpoint(session.connection)
            yield session.connection
