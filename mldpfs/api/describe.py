"""Inspecting a store and its versions. Results are plain Python values."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa
from typing_extensions import Unpack

from mldpfs.api.dataset import open as open_dataset
from mldpfs.catalog.summaries import describe_version, preview_rows, summarize_version
from mldpfs.errors import NotFound
from mldpfs.spec.refs import Ref, RefLike
from mldpfs.table.inspect.clustering import describe_clustering, find_clustered_column
from mldpfs.table.query.view import View
from mldpfs.versions.access.resolved_version import ResolvedVersion
from mldpfs.versions.log.offline_cache import OPEN_TIMEOUT_SECONDS
from mldpfs.versions.log.store_histories import read_histories
from mldpfs.versions.settings import Settings
from mldpfs.versions.settings_keywords import SettingsKeywords, SettingsKeywordsWithoutStore


def ls(
    store: str | None = None, *, hidden: bool = False, **settings: Unpack[SettingsKeywordsWithoutStore]
) -> list[dict[str, Any]]:
    """List the newest version of each name in a store.

    Args:
        store: The store's URL or directory. By default, `MLDPFS_STORE`.
        hidden: Include the names whose versions are all archived or purged.
        **settings: See `SettingsKeywords`.

    Returns:
        A dict for each name, with `name` and the fields that `log` returns.

    Raises:
        StoreUnavailable: The store did not respond before the timeout.
    """
    opened_store = Settings(**settings).open_reader(store and str(store)).store.with_retry_timeout(OPEN_TIMEOUT_SECONDS)
    summaries = []
    for name, history in read_histories(opened_store).items():
        if record := history.get_newest() or (history.records[max(history.records)] if hidden else None):
            summaries.append(
                {"name": name, **summarize_version(replace(Ref.parse(name), store=opened_store.url), record)}
            )
    return summaries


def resolve(ref: RefLike, **settings: Unpack[SettingsKeywords]) -> Ref:
    """Resolve a reference.

    Args:
        ref: The version, such as `pets` or `pets@1.2.0`.
        **settings: See `SettingsKeywords`.

    Returns:
        The pinned reference of the version that `ref` currently selects.

    Raises:
        NotFound: No version matches the reference.
    """
    return ResolvedVersion(ref, Settings(**settings), metadata_only=True).ref


def show(ref: RefLike, **settings: Unpack[SettingsKeywords]) -> dict[str, Any]:
    """Describe a version from its metadata and a small sample of its narrow columns.

    Args:
        ref: The version, such as `pets` or `pets@1.2.0`.
        **settings: See `SettingsKeywords`.

    Returns:
        The fields that `log` returns, and `digest`, `key`, `blocks`, `indexes`, `columns`, `terms` and `meta`.
        `advice` is None, or says that `compact` would make shuffled streams cheaper.

    Raises:
        NotFound: No version matches the reference.
    """
    version = ResolvedVersion(ref, Settings(**settings), metadata_only=True)
    column = find_clustered_column(View.from_table(version.table)) if version.is_readable() else None
    return {**describe_version(version), "advice": column and describe_clustering(column)}


def head(
    ref: RefLike,
    count: int = 10,
    *,
    columns: Sequence[str] | None = None,
    where: str | None = None,
    split: str | None = None,
    **settings: Unpack[SettingsKeywords],
) -> pa.Table:
    """Read the first rows of a version for display.

    Args:
        ref: The version, such as `pets` or `pets@1.2.0`.
        count: The maximum number of rows.
        columns: The columns to read. By default, all.
        where: A SQL condition on one row, which selects the rows.
        split: A split name, which selects the rows of that split.
        **settings: See `SettingsKeywords`.

    Returns:
        The rows. A packed cell, which may hold gigabytes, is replaced by its size as text.

    Raises:
        NotFound: No version matches the reference.
        NotPermitted: The version was purged, or its terms forbid the access.
    """
    return preview_rows(open_dataset(ref, **settings).select(columns, where, split), count)


def log(ref: RefLike, **settings: Unpack[SettingsKeywords]) -> list[dict[str, Any]]:
    """List the versions of a name, newest first.

    Args:
        ref: The name. If it includes a version, only matching versions are listed.
        **settings: See `SettingsKeywords`.

    Returns:
        A dict for each version, with `ref`, `version`, `status`, `role`, `kind`, `rows`, `size`, `time`, `author`,
        `message`, `parent`, `sources`, `inputs` and `pins`.

    Raises:
        NotFound: No version matches the reference.
    """
    target, objects = Settings(**settings).connect(ref)
    histories = read_histories(objects.store.with_retry_timeout(OPEN_TIMEOUT_SECONDS), [target.full_name])
    records = (
        histories[target.full_name].list_versions(target.version, "published", "archived", "purged")
        if histories
        else []
    )
    if not records:
        raise NotFound(f"there is no {target}: `mldpfs ls {target.store}` lists what is there")
    return [summarize_version(target, record) for record in reversed(records)]
