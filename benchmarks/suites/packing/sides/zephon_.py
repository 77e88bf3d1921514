"""Zephon, over documents that are already in memory, or over uncompressed Parquet."""

import numpy as np
from zephon import Pipeline
from zephon.io import Dataset, InMemoryShard
from zephon.work import StaticMixtureWorkSource

from benchmarks.suites.packing.documents import BATCH_SIZE, PAD_TOKEN, SEQUENCE_LENGTH, consume_batches, map_documents

_SHARD_ROWS = 8192


def _open_dataset(directory, source):
    if source == "parquet":
        return Dataset.from_path("documents", f"{directory}/parquet")
    rows = map_documents(directory)
    shards = [InMemoryShard(rows[start : start + _SHARD_ROWS]) for start in range(0, len(rows), _SHARD_ROWS)]
    return Dataset.from_dict("documents", dict(enumerate(shards)))


def measure_packing(directory, strategy, seconds, source, bins=4, fetch_batch=64, **options):
    work = StaticMixtureWorkSource(
        [_open_dataset(directory, source)],
        {"documents": 1.0},
        shuffle_within_shard=source == "memory",  # in Parquet it would decode a row group for every few rows
        exhausted_policy="repeat",
    )
    algorithm = {"algorithm": "best_fit", "num_bins": bins} if strategy == "best_fit" else {"algorithm": "wrap"}
    pipeline = (
        Pipeline(work)
        .fetch(max_batch=fetch_batch)
        .pack_flat(SEQUENCE_LENGTH, tokens_field="input_ids", pad_token_id=PAD_TOKEN, **algorithm)
        .batch(BATCH_SIZE)
        .options(**options)
    )
    return consume_batches((batch.to_training(dtype=np.int32)["input_ids"] for batch in pipeline), seconds)
