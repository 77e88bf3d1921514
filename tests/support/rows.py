"""Small datasets for the tests of loaders."""

import numpy as np
import pyarrow as pa

import mldpfs


def write_numbered_rows(row_count, name="rows", block_size=400, start=0, **options):
    """Publish rows whose `id` counts from `start` and whose `x` is (id, -id). A block has about 25 rows."""
    ids = np.arange(start, start + row_count)
    pairs = pa.FixedSizeListArray.from_arrays(np.stack([ids, -ids], 1).astype(np.float32).ravel(), 2)
    return str(mldpfs.write(pa.table({"id": ids, "x": pairs}), name, block_size=block_size, **options))


def write_blob_rows(row_count, name="blobs", size=5000, block_size=50_000, **options):
    """Publish a table whose `data` in row n is `make_blob(n, size)`, and return its reference."""
    cells = [make_blob(row, size) for row in range(row_count)]
    return str(mldpfs.write({"id": np.arange(row_count), "data": cells}, name, block_size=block_size, **options))


def make_blob(row, size=5000):
    return np.random.default_rng(row).bytes(size)


def list_batch_ids(batches):
    """Return one list of ids for each batch."""
    return [batch["id"].tolist() for batch in batches]


def flatten_lists(lists):
    return [item for items in lists for item in items]
