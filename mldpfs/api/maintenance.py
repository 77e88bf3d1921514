"""Prefetching a version into the cache, and verifying it in the store."""

from collections.abc import Sequence
from typing import Any

from typing_extensions import Unpack

from mldpfs.api.dataset import open as open_dataset
from mldpfs.spec.refs import RefLike
from mldpfs.table.inspect.prefetch import prefetch_view
from mldpfs.table.inspect.verify import verify_table
from mldpfs.versions.access.resolved_version import ResolvedVersion
from mldpfs.versions.settings import Settings
from mldpfs.versions.settings_keywords import SettingsKeywords


def prefetch(
    ref: RefLike,
    *,
    columns: Sequence[str] | None = None,
    where: str | None = None,
    split: str | None = None,
    progress: bool = True,
    **settings: Unpack[SettingsKeywords],
) -> dict[str, Any]:
    """Download a version, or a selection of it, into the cache. Its pinned reference then reads without the store.

    Args:
        ref: The version, such as `pets` or `pets@1.2.0`.
        columns: The columns to read. By default, all.
        where: A SQL condition on one row, which selects the rows.
        split: A split name, which selects the rows of that split.
        progress: Whether to show a progress bar on a terminal.
        **settings: See `SettingsKeywords`.

    Returns:
        A dict with `ref`, the number of `objects`, their size in `bytes`, and the `fetched_bytes` of this call.

    Raises:
        InvalidArgument: The selection does not fit in the cache.
        NotFound: No version matches the reference.
        NotPermitted: The version was purged, or its terms forbid the access.
    """
    dataset = open_dataset(ref, **settings)
    return prefetch_view(dataset.ref, dataset.select(columns, where, split), dataset.pinned.check_access, progress)


def verify(ref: RefLike, *, progress: bool = True, **settings: Unpack[SettingsKeywords]) -> dict[str, Any]:
    """Read every object of a version from the store, bypassing all caches, and check its hash.

    A linked file is checked for its version only.

    Args:
        ref: The version, such as `pets` or `pets@1.2.0`.
        progress: Whether to show a progress bar on a terminal.
        **settings: See `SettingsKeywords`.

    Returns:
        A dict with `ref`, the numbers of `objects` and `links`, their size in `bytes`, and `problems`: a message for
        each missing or corrupt object, with the rows that need it.

    Raises:
        NotFound: No version matches the reference.
    """
    version = ResolvedVersion(ref, Settings(**settings), metadata_only=True)
    return {"ref": str(version.ref), **verify_table(version.table, version.record.manifest_id, progress)}
