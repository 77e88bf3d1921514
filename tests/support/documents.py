"""Token documents whose values identify their row and offset, and readers of a stream's optimizer steps."""

from itertools import islice

import numpy as np
import pyarrow as pa

import mldpfs

ROW_STRIDE = 10_000  # token t of row r is `ROW_STRIDE * (r + 1) + t`


def write_token_documents(name, lengths, first_row=0, block_size=2000):
    """Write and return documents of `lengths`, with the aligned column `weights` and the key `id`."""
    row_ids = range(first_row, first_row + len(lengths))
    documents = [list(range(ROW_STRIDE * (row + 1), ROW_STRIDE * (row + 1) + n)) for row, n in zip(row_ids, lengths)]
    table = pa.table(
        {
            "id": np.array(row_ids),
            "tokens": pa.array(documents, pa.list_(pa.int32())),
            "weights": pa.array([[token / 2 for token in tokens] for tokens in documents], pa.list_(pa.float64())),
        }
    )
    mldpfs.write(table, name, key="id", block_size=block_size)
    return documents


def draw_lognormal_lengths(count, mean, sigma=1.0, seed=0):
    """Return positive lengths whose logarithms are normal with `mean` and `sigma`."""
    return np.ceil(np.random.default_rng(seed).lognormal(mean, sigma, count)).astype(np.int64)


def write_constant_documents(name, lengths, **options):
    """Write the column `tokens`, with a list of ones for each of `lengths`."""
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    tokens = pa.LargeListArray.from_arrays(offsets, np.ones(offsets[-1], np.uint8))
    mldpfs.write(pa.table({"tokens": tokens}), name, **options)


def concatenate_batches(batches):
    """Return the concatenation of each column of `batches`."""
    batches = list(batches)
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def read_global_steps(streams, column, step_count=None):
    """Return the sorted rows of `column` in each step of `streams`, which are the ranks of one job."""
    steps = zip(*(islice(stream, step_count) for stream in streams), strict=True)
    return [sorted(row.tolist() for batch in step for row in batch[column]) for step in steps]
