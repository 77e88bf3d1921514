"""Importing directories and table files."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from typing_extensions import Unpack

from mldpfs.ingest.import_job import SourcePath, open_import_job
from mldpfs.ingest.keywords import ReadKeywords
from mldpfs.spec.manifest import BLOCK_BYTES
from mldpfs.spec.refs import Ref, RefLike

if TYPE_CHECKING:
    pass


def import_data(
    sources: SourcePath | Sequence[SourcePath],
    ref: RefLike,
    *,
    format: str | None = None,
    pattern: str | None = None,
    exclude: str | Sequence[str] = (),
    include_hidden: bool = False,
    append: bool = False,
    key: str | None = None,
    sort_by: str | Sequence[str] | None = None,
    hash_order: bool = False,
    link: bool = False,
    follow_links: bool = False,
    checksum: bool = False,
    span: int | str | None = None,
    last: int = 1,
    message: str = "",
    block_size: int | str = BLOCK_BYTES,
    single_writer: bool = False,
    progress: bool = True,
    source_options: dict[str, Any] | None = None,
    **options: Unpack[ReadKeywords],
) -> Ref:
    """Publish directories, files, globs or URLs as the next version of a dataset.

    Args:
        sources: One path, glob or URL, or a list of them.
        ref: The dataset's name.
        format: A table format, or `files`. By default a directory is imported as files, and the format of a file or
            glob is detected.
        pattern: A pattern that selects paths. Its `{name}` fields become columns, and `{SPAN}` or date fields define
            spans.
        exclude: Globs of paths to skip.
        include_hidden: Keep `.git`, `.env` and the other names that are skipped by default, and let wildcards match
            hidden names.
        append: Add to the newest version instead of replacing it. Files that were already imported are skipped.
        key: The column that identifies a row, for table files.
        sort_by: Columns to sort the stored rows by, so that filters on them read few blocks.
        hash_order: Store the rows in the order of their hashes, which mixes them.
        link: Store references to the source files instead of copies.
        follow_links: Follow symbolic links that lead outside the source.
        checksum: Read every file to detect changes, instead of trusting its size and modification time.
        span: The span to import. By default, the newest.
        last: The number of spans to import, ending with `span`.
        message: A note for the new version's log entry.
        block_size: The target size of a block, in bytes or as text such as "8MB". From 64 bytes to 128 MiB.
        single_writer: Promise that no other process writes this name, on a store without create-only writes.
        progress: Whether to show a progress bar on a terminal.
        source_options: fsspec options for remote sources, if they differ from the store's `storage_options`.
        **options: Parsing options and settings. See `ReadKeywords`.

    Returns:
        The pinned reference of the new version, or of the newest version if nothing changed.

    Raises:
        BadData: A file cannot be parsed, or its rows do not fit the dataset.
        NotFound: A source does not exist.
        InvalidArgument: The options contradict each other.
        Conflict: A concurrent writer made a conflicting change. Nothing was published.
    """
    with open_import_job(
        sources,
        ref,
        format=format,
        pattern=pattern,
        exclude=exclude,
        include_hidden=include_hidden,
        append=append,
        key=key,
        sort_by=sort_by,
        hash_order=hash_order,
        link=link,
        follow_links=follow_links,
        checksum=checksum,
        span=span,
        last=last,
        message=message,
        block_size=block_size,
        single_writer=single_writer,
        progress=progress,
        source_options=source_options,
        **options,
    ) as job:
        tables = job.list_table_files()
        return job.publish_files() if tables is None else job.publish_tables(tables)
