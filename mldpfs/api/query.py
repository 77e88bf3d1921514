"""SQL over references."""

from collections.abc import Mapping
from typing import Any, overload

import pyarrow as pa
from typing_extensions import Unpack

from mldpfs.api.dataset import Dataset
from mldpfs.errors import InvalidArgument
from mldpfs.spec.refs import Ref, RefLike
from mldpfs.sql.publish import publish_query
from mldpfs.sql.query import Query
from mldpfs.versions.commit.publisher import open_publisher
from mldpfs.versions.settings import Settings
from mldpfs.versions.settings_keywords import SettingsKeywords


@overload
def query(
    sql: str,
    into: None = None,
    *,
    tables: Mapping[str, Any] | None = ...,
    limit: int | None = ...,
    key: str | None = ...,
    upsert: bool = ...,
    message: str = ...,
    single_writer: bool = ...,
    **settings: Unpack[SettingsKeywords],
) -> pa.Table: ...
@overload
def query(
    sql: str,
    into: RefLike,
    *,
    tables: Mapping[str, Any] | None = ...,
    limit: int | None = ...,
    key: str | None = ...,
    upsert: bool = ...,
    message: str = ...,
    single_writer: bool = ...,
    **settings: Unpack[SettingsKeywords],
) -> Ref: ...
def query(
    sql: str,
    into: RefLike | None = None,
    *,
    tables: Mapping[str, Any] | None = None,
    limit: int | None = None,
    key: str | None = None,
    upsert: bool = False,
    message: str = "",
    single_writer: bool = False,
    **settings: Unpack[SettingsKeywords],
) -> "pa.Table | Ref":
    """Run a DuckDB SELECT whose tables are references, as in `FROM 'pets@1'`.

    Args:
        sql: The statement.
        into: Publish the result under this name. `DATASET:PART` publishes an annotation, or a split if the only column
            other than the key is `split`.
        tables: Arrow tables, DataFrames or datasets, by the table name that `sql` uses.
        limit: The maximum number of result rows.
        key: The key column of the dataset `into`.
        upsert: Keep the rows or labels of `into` whose keys are not in the result.
        message: A note for the new version's log entry.
        single_writer: Promise that no other process writes this name, on a store without create-only writes.
        **settings: See `SettingsKeywords`.

    Returns:
        The result as an Arrow table, or with `into` the pinned reference of the published version.

    Raises:
        InvalidArgument: `sql` is not one valid SELECT, or it fails.
        NotFound: No version matches the reference.
        NotPermitted: The version was purged, or its terms forbid the access.
    """
    tables = tables or {}
    versions = {name: table.pinned for name, table in tables.items() if isinstance(table, Dataset)}
    sources = {**tables, **versions}
    if into is None:
        if key or upsert or message:
            raise InvalidArgument("`key=`, `upsert=True` and `message=` are for publishing the result: add `into=REF`")
        with Query(sql, Settings(**settings), sources).run(limit) as (schema, results):
            return pa.concat_tables([pa.Table.from_batches([], schema), *results])
    with open_publisher(into, Settings(**settings), single_writer, message) as publisher:
        statement = Query(sql, publisher.settings, sources)
        return publish_query(publisher, statement, list(versions.values()), limit, key, upsert)
