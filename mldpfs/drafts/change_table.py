"""A draft's pending changes in the database. Each is a one-row Arrow record batch, stored under its key."""

import os
import random
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing
from typing import NamedTuple

import pyarrow as pa

from mldpfs.drafts.database import open_database
from mldpfs.drafts.database.base import Database
from mldpfs.errors import BadData, Corrupt
from mldpfs.spec.objects import compute_checksum
from mldpfs.store.base import Store
from mldpfs.versions.commit.erased_keys import encode_keys

MAX_KEY_BYTES = 2000  # a PostgreSQL index entry, including the draft's id, has at most 2,704 bytes
MAX_ROW_BYTES = 256 << 20
_TARGET_PAGE_BYTES = 16 << 20
_MAX_PAGE_ROWS = 20_000
_DELETE_BATCH_SIZE = 2000  # writers can acquire the lock between batches
_token_generator = random.SystemRandom()

_UPSERT_STATEMENT = """
    INSERT INTO mldpfs_draft_rows SELECT draft, ?, ?, ?, ?, ? FROM mldpfs_drafts WHERE draft = ? AND generation = ?
    ON CONFLICT (draft, key) DO UPDATE
    SET token = excluded.token, deleted = excluded.deleted, schema_id = excluded.schema_id, arrow = excluded.arrow
"""


class Change(NamedTuple):
    """Rows that were put, or keys that were deleted."""

    deleted: bool  # if True, `rows` has only the key column
    rows: pa.Table


class ChangeTable:
    """The pending changes of one draft.

    Each write stores a random token with its rows, so a publish can delete exactly the rows of its snapshot.
    """

    def __init__(self, database: Database, name: str) -> None:
        self.database = database
        self.id = database.scope + name
        self._schemas: dict[int, bytes] = {}
        self._last_schema: tuple[pa.Schema, int] | None = None

    def register_key_column(self, key: str) -> None:
        """Store the name of the key column, for processes that open the draft before it has a base version."""
        if self.read_key_column() != key:
            insert = "INSERT INTO mldpfs_drafts VALUES (?, ?, 0) ON CONFLICT (draft) DO UPDATE SET key_column = ?"
            self.database.execute(insert, self.id, key, key)

    def read_key_column(self) -> str | None:
        rows = self.database.execute("SELECT key_column FROM mldpfs_drafts WHERE draft = ?", self.id)
        return rows[0][0] if rows else None

    def read_generation(self) -> int:
        """Return a counter that increases whenever a publish or an erasure changes the draft's base version."""
        rows = self.database.execute("SELECT generation FROM mldpfs_drafts WHERE draft = ?", self.id)
        return int(rows[0][0]) if rows else 0

    def count_changes(self) -> int:
        return int(self.database.execute("SELECT count(*) FROM mldpfs_draft_rows WHERE draft = ?", self.id)[0][0])

    def read_schemas(self) -> list[pa.Schema]:
        """Return the schemas that at least one row uses."""
        is_used = "EXISTS (SELECT 1 FROM mldpfs_draft_rows r WHERE r.draft = s.draft AND r.schema_id = s.id)"
        select = f"SELECT arrow FROM mldpfs_draft_schemas s WHERE draft = ? AND {is_used} ORDER BY id"
        return [pa.ipc.read_schema(pa.py_buffer(ipc_bytes)) for (ipc_bytes,) in self.database.execute(select, self.id)]

    def add_schema(self, schema: pa.Schema) -> int:
        """Store `schema` unless it is already stored, and return its id."""
        cached = self._last_schema
        if cached is None or cached[0] != schema:
            ipc_bytes = schema.remove_metadata().serialize().to_pybytes()
            cached = schema, compute_checksum(ipc_bytes) >> 1
            if cached[1] not in self._schemas:
                insert = "INSERT INTO mldpfs_draft_schemas VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
                self.database.execute(insert, self.id, cached[1], ipc_bytes)
                self._schemas[cached[1]] = ipc_bytes
            self._last_schema = cached
        return cached[1]

    def write(self, changes: Iterable[Change], key: str, generation: int) -> bool:
        """Write `changes` atomically; the last row for a key wins. Return False if `generation` is out of date."""
        token, rows_by_key = _token_generator.getrandbits(63), {}
        for deleted, rows in changes:
            schema_id = self.add_schema(rows.schema)
            for batch in rows.to_batches():
                for index, encoded_key in enumerate(encode_keys(batch[key])):
                    # Copied, because Arrow pads a slice with the bytes of the adjacent rows.
                    ipc_bytes = pa.concat_batches([batch.slice(index, 1)]).serialize().to_pybytes()
                    if len(encoded_key) > MAX_KEY_BYTES or len(ipc_bytes) > MAX_ROW_BYTES:
                        raise BadData(f"in a draft, a key has at most {MAX_KEY_BYTES:,} bytes and a row 256 MiB")
                    rows_by_key[encoded_key] = (
                        encoded_key,
                        token,
                        int(deleted),
                        schema_id,
                        ipc_bytes,
                        self.id,
                        generation,
                    )
        # Sorted by key, so that two concurrent batches cannot deadlock.
        return self.database.execute_many(
            _UPSERT_STATEMENT, sorted(rows_by_key.values()), min_row_count=len(rows_by_key)
        ) == len(rows_by_key)

    def read(self, key: bytes) -> Change | None:
        """Return the change for the encoded `key`, or None."""
        select = "SELECT deleted, schema_id, arrow FROM mldpfs_draft_rows WHERE draft = ? AND key = ?"
        for deleted, schema_id, ipc_bytes in self.database.execute(select, self.id, key):
            return Change(bool(deleted), self._decode_rows(schema_id, [ipc_bytes]))
        return None

    def iter_changes(self, snapshot_tokens: list[tuple[bytes, int]]) -> Iterator[Change]:
        """Yield all changes, and append each one's key and token to `snapshot_tokens`.

        This reads in pages, so call it inside a snapshot transaction.
        """
        select = (
            "SELECT key, token, deleted, schema_id, arrow FROM mldpfs_draft_rows"
            " WHERE draft = ? AND key >= ? ORDER BY key LIMIT ?"
        )
        start_key, limit = b"", 4
        while page := self.database.execute(select, self.id, start_key, limit):
            batches_by_schema = defaultdict(list)
            for key, token, deleted, schema_id, ipc_bytes in page:
                snapshot_tokens.append((key, token))
                batches_by_schema[deleted, schema_id].append(ipc_bytes)
            for (deleted, schema_id), batches in batches_by_schema.items():
                yield Change(bool(deleted), self._decode_rows(schema_id, batches))
            target_row_count = _TARGET_PAGE_BYTES * len(page) // sum(len(row[-1]) for row in page)
            start_key, limit = page[-1][0] + b"\0", max(1, min(target_row_count, 8 * limit, _MAX_PAGE_ROWS))

    def delete_published(self, snapshot_tokens: list[tuple[bytes, int]]) -> None:
        """Delete the changes of a published snapshot, except for keys that have been written again since."""
        # The generation changes first, so that a reader that misses a deleted row reloads its base version.
        self.database.execute("UPDATE mldpfs_drafts SET generation = generation + 1 WHERE draft = ?", self.id)
        for offset in range(0, len(snapshot_tokens), _DELETE_BATCH_SIZE):
            self.database.execute_many(
                "DELETE FROM mldpfs_draft_rows WHERE draft = ? AND key = ? AND token = ?",
                [(self.id, *row) for row in snapshot_tokens[offset : offset + _DELETE_BATCH_SIZE]],
            )

    def discard(self) -> None:
        """Delete all changes and the name of the key column."""
        with self.database.open_transaction():
            self.database.execute("DELETE FROM mldpfs_draft_rows WHERE draft = ?", self.id)
            reset = "UPDATE mldpfs_drafts SET generation = generation + 1, key_column = NULL WHERE draft = ?"
            self.database.execute(reset, self.id)

    def _decode_rows(self, schema_id: int, batches: list[bytes]) -> pa.Table:
        """Return the serialized record batches as one validated table."""
        if schema_id not in self._schemas:
            self._schemas.update(
                self.database.execute("SELECT id, arrow FROM mldpfs_draft_schemas WHERE draft = ?", self.id)
            )
        try:
            rows = pa.ipc.open_stream(b"".join([self._schemas[schema_id], *batches])).read_all()
            rows.validate(full=True)
        except (pa.ArrowException, OSError, KeyError) as error:
            raise Corrupt(
                f"the draft {self.id} has a corrupt row ({error}): put it again, or discard the draft"
            ) from error
        return rows.combine_chunks()


def erase_from_drafts(
    store: Store, location: str | os.PathLike[str] | None, dataset: str, keys: Collection[bytes]
) -> int:
    """Delete `keys` from the drafts of a dataset and its parts, and from the database's files. Return the row count."""
    erased_count = 0
    with closing(open_database(store, location)) as database:
        dataset_id = database.scope + dataset
        draft_ids = (
            [draft_id for (draft_id,) in database.execute("SELECT draft FROM mldpfs_drafts")]
            if database.exists()
            else []
        )
        if draft_ids := [
            draft_id for draft_id in draft_ids if draft_id == dataset_id or draft_id.startswith(f"{dataset_id}:")
        ]:
            database.execute_many(
                "UPDATE mldpfs_drafts SET generation = generation + 1 WHERE draft = ?",
                [[draft_id] for draft_id in draft_ids],
            )
            rows = sorted((draft_id, key) for draft_id in draft_ids for key in keys)
            erased_count = database.execute_many("DELETE FROM mldpfs_draft_rows WHERE draft = ? AND key = ?", rows)
            database.purge_deleted_rows()
    return erased_count
