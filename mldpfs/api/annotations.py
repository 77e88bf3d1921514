"""Annotations, splits and packages."""

from collections.abc import Mapping, Sequence
from typing import Any

from typing_extensions import Unpack

from mldpfs.api.dataset import list_input_refs
from mldpfs.catalog.annotations import select_upsert_base
from mldpfs.catalog.members import apply_default_store, copy_description, open_dataset_of_part
from mldpfs.catalog.packages import create_package, refresh_package
from mldpfs.catalog.splits import make_split_rule, write_split
from mldpfs.errors import InvalidArgument
from mldpfs.formats.options import ReadOptions
from mldpfs.ingest.keyed_import import import_labels
from mldpfs.ingest.keywords import ReadKeywords
from mldpfs.spec.refs import Ref, RefLike
from mldpfs.versions.commit.publisher import open_publisher
from mldpfs.versions.settings import Settings
from mldpfs.versions.settings_keywords import SettingsKeywords


def annotate(
    ref: RefLike,
    source: Any,
    on: str | None = None,
    key_prefix: str = "",
    upsert: bool = False,
    *,
    lists: bool | None = None,
    dataset: RefLike | None = None,
    format: str | None = None,
    message: str = "",
    single_writer: bool = False,
    **options: Unpack[ReadKeywords],
) -> Ref:
    """Publish labels as an annotation of a dataset.

    Args:
        ref: The annotation's name, `DATASET:PART`.
        source: A path, glob or URL of table files, or anything that `write` accepts.
        on: The column of `source` that holds the dataset's key. By default, the column with the key's name.
        key_prefix: Text to prepend to each key of `source`.
        upsert: Keep the labels of all other rows. Otherwise `source` is the whole annotation.
        lists: Whether the rows of one key are grouped into a list in each column. By default they are if any key has
            several rows, or if the annotation already holds such lists.
        dataset: The dataset version to annotate. By default, the newest.
        format: The format of the source files. By default it is detected.
        message: A note for the new version's log entry.
        single_writer: Promise that no other process writes this name, on a store without create-only writes.
        **options: Parsing options and settings. See `ReadKeywords`.

    Returns:
        The pinned reference of the new version, or of the newest version if nothing changed.

    Raises:
        BadData: A label has a key that the dataset lacks, or a value that its column cannot hold.
        InvalidArgument: `ref` is not of the form `DATASET:PART`, or the dataset has no key.
        NotFound: No version matches the reference.
        Conflict: A concurrent writer made a conflicting change. Nothing was published.
    """
    arguments: dict[str, Any] = dict(options)
    read_options = ReadOptions.pop_from_arguments(arguments)
    with open_publisher(ref, Settings(**arguments), single_writer, message) as publisher:
        member = open_dataset_of_part(publisher.ref, publisher.settings, dataset)
        if upsert and dataset:
            member = select_upsert_base(publisher, member)
        return import_labels(
            publisher,
            member,
            source,
            format,
            read_options,
            on=on,
            key_prefix=key_prefix,
            upsert=upsert,
            lists=lists,
            inputs=list_input_refs(source),
        )


def split(
    ref: RefLike,
    sides: Mapping[str, float | str] | None = None,
    by: str | None = None,
    tfx: bool = False,
    *,
    dataset: RefLike | None = None,
    message: str = "",
    single_writer: bool = False,
    **settings: Unpack[SettingsKeywords],
) -> Ref:
    """Publish a rule that assigns each row of a dataset a split name.

    Args:
        ref: The split's name, `DATASET:PART`.
        sides: A weight for each split name, as in `{"train": 8, "eval": 2}`, or a SQL condition for each, as in
            `{"train": "year < 2024", "eval": "true"}`.
        by: The column whose hash the weights divide. By default the key, or the whole row if there is no key.
        tfx: Use the hash of TFX's ExampleGen. The default weights are then train=2 and eval=1.
        dataset: The dataset version to split. By default, the newest.
        message: A note for the new version's log entry.
        single_writer: Promise that no other process writes this name, on a store without create-only writes.
        **settings: See `SettingsKeywords`.

    Returns:
        The pinned reference of the new version, or of the newest version if nothing changed.

    Raises:
        InvalidArgument: `sides` mixes weights and conditions, or names an unknown column.
        NotFound: No version matches the reference.
    """
    rule = make_split_rule(sides or {}, by, tfx)
    with open_publisher(ref, Settings(**settings), single_writer, message) as publisher:
        member = open_dataset_of_part(publisher.ref, publisher.settings, dataset)
        manifest = write_split(publisher.uploader, member, rule)
        return publisher.commit(lambda base: copy_description(base, manifest), role="split", pins=[member.ref])


def package(
    ref: RefLike,
    dataset: RefLike | None = None,
    *parts: RefLike | Sequence[RefLike],
    where: str | None = None,
    refresh: bool = False,
    message: str = "",
    single_writer: bool = False,
    **settings: Unpack[SettingsKeywords],
) -> Ref:
    """Publish a package, which pins a dataset, some of its parts and a filter under one name.

    Args:
        ref: The package's name.
        dataset: The dataset version. Required unless `refresh` is set.
        *parts: Annotations and splits of the dataset, singly or in lists.
        where: A SQL condition on one row, which selects the rows.
        refresh: Rebuild the existing package from the newest version of each member.
        message: A note for the new version's log entry.
        single_writer: Promise that no other process writes this name, on a store without create-only writes.
        **settings: See `SettingsKeywords`.

    Returns:
        The pinned reference of the new version, or of the newest version if nothing changed.

    Raises:
        InvalidArgument: The members do not belong together, or two parts have the same column.
        NotFound: No version matches the reference.
        NotPermitted: The version was purged, or its terms forbid the access.
    """
    if refresh == (dataset is not None) or (refresh and where is not None):
        raise InvalidArgument("a package takes either a dataset with its parts and filter, or `refresh=True` alone")
    target = Ref.parse(ref) if dataset is None else apply_default_store(ref, Ref.parse(dataset))
    with open_publisher(target, Settings(**settings), single_writer, message) as publisher:
        if dataset is None:
            return refresh_package(publisher)
        return create_package(publisher, dataset, parts, where)
