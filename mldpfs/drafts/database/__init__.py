"""The SQL databases that store drafts. They differ only in connecting, locking and removing deleted bytes."""

import os

import platformdirs

from mldpfs.drafts.database.base import Database
from mldpfs.drafts.database.postgres import PostgresDatabase
from mldpfs.drafts.database.sqlite import SqliteDatabase
from mldpfs.errors import InvalidArgument
from mldpfs.runtime.environment import read_variable
from mldpfs.spec.objects import compute_digest
from mldpfs.store.base import Store
from mldpfs.store.local import LocalStore


def open_database(store: Store, location: str | os.PathLike[str] | None) -> Database:
    """Return the database at `location`, a PostgreSQL URL or an SQLite path, without connecting to it."""
    location = os.fspath(location or read_variable("MLDPFS_DRAFTS"))
    endpoint = None if isinstance(store, LocalStore) else store.endpoint
    if location.startswith(("postgresql://", "postgres://")):
        return PostgresDatabase(location, f"{store.url}/", endpoint)
    if "://" in location:
        raise InvalidArgument("`drafts=` or MLDPFS_DRAFTS must be a postgresql:// URL or the path of an SQLite file")
    if location:
        return SqliteDatabase(os.path.abspath(os.path.expanduser(location)), f"{store.url}/", endpoint)
    if isinstance(store, LocalStore):
        return SqliteDatabase(f"{store.url}/drafts/drafts.sqlite", "")
    legacy_endpoint = store.endpoint if store.legacy_endpoint is None else store.legacy_endpoint
    name = compute_digest(f"{legacy_endpoint} {store.url}".encode())[:32]
    return SqliteDatabase(str(platformdirs.user_data_path("mldpfs") / "drafts" / f"{name}.sqlite"), "", endpoint)
