"""Helpers that read and write table files without a store, and run the command line."""

import pyarrow as pa
from click.testing import CliRunner
from fsspec.implementations.local import LocalFileSystem

from mldpfs.cli import main
from mldpfs.external.reader import ExternalFileReader
from mldpfs.formats.options import ReadOptions
from mldpfs.formats.read import read_tables
from mldpfs.formats.write import write_tables
from mldpfs.ingest.table_files import find_table_sources


def read_table(*paths, format=None, existing=None, **options):
    """Return the rows of `paths` as one validated table. `existing` is the schema to append to."""
    schema, tables = read_tables(
        find_table_sources(paths, ExternalFileReader()), format, ReadOptions(**options), existing
    )
    tables = list(tables)
    assert all(table.schema == schema for table in tables)
    result = pa.Table.from_batches([batch for table in tables for batch in table.to_batches()], schema)
    result.validate(full=True)
    return result


def write_table(table, format, path, **options):
    """Write `table` in three chunks, and return the paths of the files."""
    chunks = [pa.Table.from_batches([batch]) for batch in table.to_batches(max(len(table) // 3, 1))]
    return write_tables(format, table.schema, chunks, LocalFileSystem(), str(path), **options)


def save_file(directory, name, content):
    path = directory / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def run_cli(*arguments, expect_failure=False):
    """Run the command line. Return its stdout, or its stderr if `expect_failure` is set."""
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert bool(result.exit_code) == expect_failure, result.output
    return (result.stderr if expect_failure else result.stdout).strip()
