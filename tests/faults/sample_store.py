"""A small store with one dataset of each type: files, a table, an annotation and a package."""

import pyarrow as pa

import mldpfs
from mldpfs.store.factory import open_store
from mldpfs.versions.log.store_histories import make_version_ref, read_histories
from tests.support.rows import make_blob
from tests.support.trees import make_tree

BLOCK_BYTES = 16_000


def make_files(indices):
    """Return the contents of numbered files in two directories, by path."""
    return {f"{'ab'[index % 2]}/{index}": make_blob(index, 3000) for index in indices}


def make_rows(indices):
    """Return a table with one row for each index, and cells large enough to be packed."""
    return pa.table(
        {
            "id": list(indices),
            "text": [f"row {index}" for index in indices],
            "data": [make_blob(100 + index, 4200) for index in indices],
        }
    )


def publish_sample_store(directory):
    """Publish the sample datasets to the default store, writing their source files under `directory`."""
    source = make_tree(directory / "first", make_files(range(6)) | {"large": make_blob(99, 2 * BLOCK_BYTES)})
    mldpfs.import_data(source, "files", block_size=BLOCK_BYTES, progress=False)
    mldpfs.write(make_rows(range(4)), "table", key="id", block_size=BLOCK_BYTES)
    mldpfs.write(make_rows(range(4, 6)), "table", append=True)
    mldpfs.annotate("table:labels", {"id": [1, 2, 5], "label": ["one", "two", "five"]})
    mldpfs.package("study", "table", "table:labels", where="id > 0")


def list_live_versions():
    """Return the reference of every version in the default store that is not purged."""
    histories = read_histories(open_store())
    return [make_version_ref(name, record) for name, history in histories.items() for record in history.list_versions()]
