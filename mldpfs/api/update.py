"""Publishing a change to the newest version, and comparing two versions."""

from collections.abc import Iterable, Sequence
from typing import Any

from typing_extensions import Unpack

from mldpfs.api.dataset import list_input_refs
from mldpfs.catalog.dataset_writer import commit_change, commit_delete, commit_new_column
from mldpfs.catalog.diff import Diff, diff_members
from mldpfs.catalog.members import Member
from mldpfs.errors import InvalidArgument
from mldpfs.formats.options import ReadOptions
from mldpfs.ingest.keyed_import import import_upsert
from mldpfs.ingest.keywords import ReadKeywords
from mldpfs.spec.refs import Ref, RefLike
from mldpfs.table.update import columns as column_changes
from mldpfs.table.update.compact import compact_table
from mldpfs.versions.commit.publisher import open_publisher
from mldpfs.versions.settings import Settings
from mldpfs.versions.settings_keywords import SettingsKeywords


def upsert(
    data: Any,
    ref: RefLike,
    key: str | None = None,
    *,
    format: str | None = None,
    message: str = "",
    single_writer: bool = False,
    **options: Unpack[ReadKeywords],
) -> Ref:
    """Update the rows whose keys exist, in the columns that `data` has, and append the other rows.

    Args:
        data: A path, glob or URL of table files, or anything that `write` accepts.
        ref: The name of the dataset or annotation to change.
        key: The key column. Required only for the first version.
        format: The format of the source files. By default it is detected.
        message: A note for the new version's log entry.
        single_writer: Promise that no other process writes this name, on a store without create-only writes.
        **options: Parsing options and settings. See `ReadKeywords`.

    Returns:
        The pinned reference of the new version, or of the newest version if nothing changed.

    Raises:
        BadData: A key occurs twice, or a value does not fit its column.
        InvalidArgument: `key` is missing for a new dataset, or differs from the existing key.
        Conflict: A concurrent writer made a conflicting change. Nothing was published.
    """
    arguments: dict[str, Any] = dict(options)
    read_options = ReadOptions.pop_from_arguments(arguments)
    with open_publisher(ref, Settings(**arguments), single_writer, message) as publisher:
        return import_upsert(publisher, data, format, read_options, key, list_input_refs(data))


def delete(
    ref: RefLike,
    where: str | None = None,
    keys: Iterable[Any] | None = None,
    *,
    message: str = "",
    single_writer: bool = False,
    **settings: Unpack[SettingsKeywords],
) -> Ref:
    """Publish a version without some rows. Earlier versions keep them: see `erase`.

    In an annotation, the rows lose their labels instead.

    Args:
        ref: The name of the dataset or annotation to change.
        where: A SQL condition that selects the rows to delete.
        keys: The keys of the rows to delete.
        message: A note for the new version's log entry.
        single_writer: Promise that no other process writes this name, on a store without create-only writes.
        **settings: See `SettingsKeywords`.

    Returns:
        The pinned reference of the new version, or of the newest version if nothing changed.

    Raises:
        InvalidArgument: Not exactly one of `where` and `keys` is given.
        NotFound: No version matches the reference.
        Conflict: A concurrent writer made a conflicting change. Nothing was published.
    """
    if (where is None) == (keys is None) or isinstance(keys, str | bytes):
        raise InvalidArgument("delete takes either `where=` or a list of `keys=`, but not both")
    with open_publisher(ref, Settings(**settings), single_writer, message) as publisher:
        return commit_delete(publisher, where, keys)


def add_column(
    ref: RefLike,
    name: str,
    values: Any,
    *,
    message: str = "",
    single_writer: bool = False,
    **settings: Unpack[SettingsKeywords],
) -> Ref:
    """Publish a version with one more column.

    Args:
        ref: The name of the dataset or annotation to change.
        name: The new column's name.
        values: A SQL expression over each row, a sequence with one value for each row, or an Arrow type for a column of
            nulls.
        message: A note for the new version's log entry.
        single_writer: Promise that no other process writes this name, on a store without create-only writes.
        **settings: See `SettingsKeywords`.

    Returns:
        The pinned reference of the new version, or of the newest version if nothing changed.

    Raises:
        InvalidArgument: The column exists, or `values` is an invalid expression.
        NotFound: No version matches the reference.
        Conflict: A concurrent writer made a conflicting change. Nothing was published.
    """
    with open_publisher(ref, Settings(**settings), single_writer, message) as publisher:
        return commit_new_column(publisher, name, values)


def drop_column(
    ref: RefLike, *names: str, message: str = "", single_writer: bool = False, **settings: Unpack[SettingsKeywords]
) -> Ref:
    """Publish a version without some columns.

    Args:
        ref: The name of the dataset or annotation to change.
        *names: The columns to drop.
        message: A note for the new version's log entry.
        single_writer: Promise that no other process writes this name, on a store without create-only writes.
        **settings: See `SettingsKeywords`.

    Returns:
        The pinned reference of the new version, or of the newest version if nothing changed.

    Raises:
        InvalidArgument: A column does not exist, or is the key.
        NotFound: No version matches the reference.
        Conflict: A concurrent writer made a conflicting change. Nothing was published.
    """
    with open_publisher(ref, Settings(**settings), single_writer, message) as publisher:
        return commit_change(publisher, lambda base: column_changes.drop_columns(publisher.uploader, base, names))


def compact(
    ref: RefLike,
    sort_by: str | Sequence[str] | None = None,
    hash_order: bool = False,
    *,
    message: str = "",
    single_writer: bool = False,
    **settings: Unpack[SettingsKeywords],
) -> Ref:
    """Rewrite the storage layout of the newest version, keeping or changing the order of its rows.

    Args:
        ref: The name of the dataset or annotation to change.
        sort_by: Columns to sort the stored rows by, so that filters on them read few blocks.
        hash_order: Store the rows in the order of their hashes, which mixes them.
        message: A note for the new version's log entry.
        single_writer: Promise that no other process writes this name, on a store without create-only writes.
        **settings: See `SettingsKeywords`.

    Returns:
        The pinned reference of the new version, or of the newest version if nothing changed.

    Raises:
        InvalidArgument: Both orders are given, or `ref` is an annotation and an order is given.
        NotFound: No version matches the reference.
        Conflict: A concurrent writer made a conflicting change. Nothing was published.
    """
    with open_publisher(ref, Settings(**settings), single_writer, message) as publisher:
        if publisher.ref.part and (sort_by or hash_order):
            raise InvalidArgument(f"{publisher.ref} keeps the order of its dataset: reorder that instead")
        return commit_change(
            publisher, lambda base: compact_table(publisher.uploader, base, sort_by, hash_order), relayout=True
        )


def index(
    ref: RefLike,
    column: str,
    drop: bool = False,
    *,
    message: str = "",
    single_writer: bool = False,
    **settings: Unpack[SettingsKeywords],
) -> Ref:
    """Index a column, so that `where`, `find` and SQL read only the blocks with the requested values.

    Later changes keep the index up to date.

    Args:
        ref: The name of the dataset or annotation to change.
        column: The column name.
        drop: Remove the index instead.
        message: A note for the new version's log entry.
        single_writer: Promise that no other process writes this name, on a store without create-only writes.
        **settings: See `SettingsKeywords`.

    Returns:
        The pinned reference of the new version, or of the newest version if nothing changed.

    Raises:
        InvalidArgument: The column cannot be indexed, or has no index to drop.
        NotFound: No version matches the reference.
        Conflict: A concurrent writer made a conflicting change. Nothing was published.
    """
    with open_publisher(ref, Settings(**settings), single_writer, message) as publisher:
        if drop:
            return commit_change(publisher, lambda base: column_changes.drop_index(base, column))
        return commit_change(publisher, lambda base: column_changes.add_index(publisher.uploader, base, column))


def diff(old: RefLike, new: RefLike, **settings: Unpack[SettingsKeywords]) -> Diff:
    """Compare the schemas and the rows of two versions.

    Args:
        old: The first version.
        new: The second version.
        **settings: See `SettingsKeywords`.

    Returns:
        The differences.

    Raises:
        NotFound: No version matches the reference.
        NotPermitted: The version was purged, or its terms forbid the access.
    """
    return diff_members(*Member.open_all([old, new], Settings(**settings)))
