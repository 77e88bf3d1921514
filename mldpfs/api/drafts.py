"""Opening and publishing drafts."""

import os

import pyarrow as pa
from typing_extensions import Unpack

from mldpfs.drafts.draft import Draft
from mldpfs.spec.refs import Ref, RefLike
from mldpfs.versions.settings import Settings
from mldpfs.versions.settings_keywords import SettingsKeywords


def draft(
    ref: RefLike,
    key: str | None = None,
    *,
    schema: pa.Schema | None = None,
    drafts: str | os.PathLike[str] | None = None,
    **settings: Unpack[SettingsKeywords],
) -> Draft:
    """Open the draft of a dataset or an annotation.

    Args:
        ref: The name of the dataset or annotation to change.
        key: The key column. Required for a new dataset.
        schema: The Arrow schema of a new dataset. By default it is inferred from the rows.
        drafts: A PostgreSQL URL, for writers on many machines, or the path of an SQLite file (`MLDPFS_DRAFTS`).
        **settings: See `SettingsKeywords`.

    Returns:
        The draft, which is also a context manager.

    Raises:
        InvalidArgument: `ref` has a version, or `key` is missing or differs from the existing key.
    """
    return Draft(ref, key, schema, drafts, Settings(**settings))


def publish(
    ref: RefLike,
    message: str = "",
    *,
    drafts: str | os.PathLike[str] | None = None,
    single_writer: bool = False,
    **settings: Unpack[SettingsKeywords],
) -> Ref:
    """Publish a draft as the next version.

    Args:
        ref: The name whose draft to publish.
        message: A note for the new version's log entry.
        drafts: A PostgreSQL URL, for writers on many machines, or the path of an SQLite file (`MLDPFS_DRAFTS`).
        single_writer: Promise that no other process writes this name, on a store without create-only writes.
        **settings: See `SettingsKeywords`.

    Returns:
        The pinned reference of the new version, or of the newest version if nothing changed.

    Raises:
        NotFound: The name has no version, and its draft has no rows.
        Conflict: A concurrent writer made a conflicting change. Nothing was published.
    """
    with draft(ref, drafts=drafts, **settings) as opened:
        return opened.publish(message, single_writer)
