"""Rows from an argument that is either Python data or the location of table files."""

import os
from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from mldpfs.external.reader import ExternalFileReader
from mldpfs.formats.options import ReadOptions
from mldpfs.formats.python.data import convert_to_tables
from mldpfs.versions.commit.erased_keys import ErasedKeys
from mldpfs.versions.commit.source_names import LoggedSources
from mldpfs.versions.settings import Settings


def read_source(
    source: Any,
    format: str | None,
    options: ReadOptions,
    known_schema: pa.Schema | None,
    settings: Settings,
    store: str,
    key: str | None = None,
    erased_keys: ErasedKeys | None = None,
) -> tuple[pa.Schema, Iterable[pa.Table], list[str] | None]:
    """Return the schema, the rows, and the source names for the log (None for Python data).

    Columns of text formats take their types from `known_schema`. Values of the column `key` are masked in the source
    names while the rows are read.
    """
    if not isinstance(source, str | os.PathLike):
        return *convert_to_tables(source), None
    from mldpfs.formats.read import read_tables
    from mldpfs.ingest.listing.sources import ImportSources
    from mldpfs.ingest.table_files import list_table_sources

    sources = ImportSources(
        [os.fspath(source)],
        ExternalFileReader(settings.storage_options, store_url=store),
        excluded_directories=(),
        follow_links=True,
        pin_versions=False,
    )
    files = list_table_sources(sources)
    schema, tables = read_tables(files, format, options, known_schema)
    logged_sources = LoggedSources([sources.all[0].display_url], len(files), erased_keys)
    return (
        schema,
        logged_sources.observe_tables(tables, key) if key and key in schema.names else tables,
        logged_sources.names,
    )
