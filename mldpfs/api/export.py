"""Exporting a version to files."""

import os
from collections.abc import Sequence

from typing_extensions import Unpack

from mldpfs.api.dataset import open as open_dataset
from mldpfs.spec.refs import RefLike
from mldpfs.versions.settings_keywords import SettingsKeywords
from mldpfs.vfs.export_job import choose_export_format, export_view, resolve_destination


def export(
    ref: RefLike,
    destination: str | os.PathLike[str],
    format: str | None = None,
    *,
    columns: Sequence[str] | None = None,
    where: str | None = None,
    split: str | None = None,
    tfx: bool = False,
    formulas: str | None = None,
    progress: bool = True,
    **settings: Unpack[SettingsKeywords],
) -> str:
    """Write a version, or a selection of it, to a path or URL. A failed export removes what it wrote.

    Args:
        ref: The version, such as `pets` or `pets@1.2.0`.
        destination: A file or directory that does not exist, or an empty directory.
        format: A table format, or `files`. By default the suffix of `destination` decides. Without one, a dataset of
            files is written as files and a table as Parquet.
        columns: The columns to read. By default, all.
        where: A SQL condition on one row, which selects the rows.
        split: A split name, which selects the rows of that split.
        tfx: Write TFRecords in the layout of TFX's ExampleGen.
        formulas: What to do with CSV text that a spreadsheet would run as a formula: `keep` it, or `escape` it with
            an apostrophe. By default it is an error.
        progress: Whether to show a progress bar on a terminal.
        **settings: See `SettingsKeywords`.

    Returns:
        The absolute path or URL of `destination`.

    Raises:
        InvalidArgument: `destination` is not empty, or the format does not suit the dataset.
        NotFound: No version matches the reference.
        NotPermitted: The version was purged, or its terms forbid the access.
    """
    url = resolve_destination(destination)
    dataset = open_dataset(ref, **settings)
    format = choose_export_format(dataset.pinned, url, format, tfx, columns)
    view = dataset.select(columns, where, split)
    is_whole = where is None and split is None
    export_view(
        dataset.pinned,
        view,
        url,
        format,
        tfx=tfx,
        formulas=formulas,
        include_empty_directories=is_whole,
        progress=progress,
    )
    return url
