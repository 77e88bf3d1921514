"""Publishing in-memory data."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa
from typing_extensions import Unpack

from mldpfs.api.dataset import list_input_refs
from mldpfs.arrow.cast import cast_lossless
from mldpfs.catalog.dataset_writer import commit_rows, write_rows
from mldpfs.errors import InvalidArgument
from mldpfs.formats.python.data import convert_to_tables
from mldpfs.spec.byte_sizes import parse_size
from mldpfs.spec.manifest import BLOCK_BYTES
from mldpfs.spec.refs import Ref, RefLike
from mldpfs.versions.commit.publisher import open_publisher
from mldpfs.versions.settings import Settings
from mldpfs.versions.settings_keywords import SettingsKeywords

_BLOCK_SIZES = range(64, (128 << 20) + 1)


def write(
    data: Any,
    ref: RefLike,
    key: str | None = None,
    append: bool = False,
    *,
    schema: pa.Schema | None = None,
    sort_by: str | Sequence[str] | None = None,
    hash_order: bool = False,
    message: str = "",
    block_size: int | str = BLOCK_BYTES,
    single_writer: bool = False,
    **settings: Unpack[SettingsKeywords],
) -> Ref:
    """Publish in-memory data as the next version of a dataset.

    Args:
        data: An Arrow table or stream, a DataFrame, a `Dataset`, a dict of columns or an iterable of dicts.
        ref: The dataset's name.
        key: The column that identifies a row.
        append: Add the rows after those of the newest version, converting them to its types.
        schema: The Arrow schema to convert the rows to. By default it is inferred.
        sort_by: Columns to sort the stored rows by, so that filters on them read few blocks.
        hash_order: Store the rows in the order of their hashes, which mixes them.
        message: A note for the new version's log entry.
        block_size: The target size of a block, in bytes or as text such as "8MB". From 64 bytes to 128 MiB.
        single_writer: Promise that no other process writes this name, on a store without create-only writes.
        **settings: See `SettingsKeywords`.

    Returns:
        The pinned reference of the new version, or of the newest version if nothing changed.

    Raises:
        BadData: A key is null or occurs twice, or a value does not fit its column.
        InvalidArgument: `ref` has a version or a part, or an option is invalid.
        Conflict: A concurrent writer made a conflicting change. Nothing was published.
    """
    if parse_size(block_size) not in _BLOCK_SIZES:
        raise InvalidArgument(f"block_size must be between 64 bytes and 128MiB, got {block_size!r}")
    with open_publisher(ref, Settings(**settings), single_writer, message) as publisher:
        base_schema = publisher.base.manifest.schema if append and publisher.base else None
        data_schema, tables = convert_to_tables(data, schema or base_schema)
        if schema is not None:
            data_schema, tables = schema, (cast_lossless(table, schema) for table in tables)
        manifest = write_rows(publisher, data_schema, tables, key, append, parse_size(block_size), sort_by, hash_order)
        return commit_rows(publisher, manifest, append, inputs=list_input_refs(data))
