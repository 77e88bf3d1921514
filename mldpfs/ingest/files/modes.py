"""The side table `tree`: which files are executable, and which directories are empty."""

from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from mldpfs.errors import BadData, format_values
from mldpfs.ingest.listing.walker import DIRECTORY_MODE
from mldpfs.spec.manifest import Manifest
from mldpfs.store.uploader import Uploader
from mldpfs.table.index.runs import IndexReader
from mldpfs.table.storage.pages import write_pages
from mldpfs.table.storage.table import Table

TREE_SCHEMA = pa.schema({"path": pa.string(), "mode": pa.int32()})


def with_modes(uploader: Uploader, table: Table, added: list[pa.Table], is_single_directory: bool) -> Manifest:
    """Return the manifest of `table` with the entries `added` in its side table `tree`.

    Unless `is_single_directory`, raise BadData if a path is both a file and a directory.
    """
    manifest, existing = table.manifest, table.read_side_table("tree")
    entries = pa.concat_tables([TREE_SCHEMA.empty_table() if existing is None else existing.cast(TREE_SCHEMA), *added])
    if not is_single_directory:
        index = IndexReader(table.objects, manifest.indexes["path"])
        empty_directories = entries["path"].filter(pc.equal(entries["mode"], DIRECTORY_MODE))
        parent_directories = _find_ancestors(empty_directories).union(
            *(_find_ancestors(rows["value"]) for run in index.runs for rows in run.scan())
        )
        if (conflicts := index.find_entries([*parent_directories, *empty_directories.to_pylist()])) is not None:
            raise BadData(
                f"{format_values(conflicts['value'].to_pylist())} would be both a file and a directory: "
                "rename one of them"
            )
        entries = entries.filter(pc.invert(pc.is_in(entries["path"], pa.array(list(parent_directories), pa.string()))))
        if len(entries):
            entries = entries.group_by(TREE_SCHEMA.names, use_threads=False).aggregate([])
    tables = {name: pages for name, pages in manifest.tables.items() if name != "tree"}
    if len(entries):
        tables["tree"] = write_pages(uploader, entries.take(pc.sort_indices(entries["path"])))
    return replace(manifest, tables=tables)


def _find_ancestors(paths: pa.ChunkedArray) -> set[str]:
    """Return every ancestor directory of `paths`."""
    ancestors: set[str] = set()
    for directory in pc.replace_substring_regex(paths, "/?[^/]*$", "", max_replacements=1).unique().to_pylist():
        while directory and directory not in ancestors:
            ancestors.add(directory)
            directory = directory.rpartition("/")[0]
    return ancestors
