"""The documents that every side packs, and the timed loop. The peers' environment imports this too."""

from __future__ import annotations

import time
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

SEQUENCE_LENGTH = 4096
BATCH_SIZE = 16
PAD_TOKEN = 0
_WARMUP_BATCHES = 8
_PARQUET_FILE_ROWS = 8192


def write_documents(token_count: int, directory: Path) -> None:
    """Write the same documents as NumPy files, as Parquet and as a store.

    Their lengths are log-normal with a median of 403. None exceeds a sequence, as the peers' best fit requires.
    """
    import mldpfs

    rng = np.random.default_rng(0)
    lengths = np.minimum(np.ceil(rng.lognormal(6, 1, token_count // 640)), SEQUENCE_LENGTH).astype(np.int32)
    offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    tokens = rng.integers(PAD_TOKEN + 1, 100_000, offsets[-1], np.int32)
    np.save(directory / "tokens.npy", tokens)
    np.save(directory / "offsets.npy", offsets)
    table = pa.table({"input_ids": pa.ListArray.from_arrays(offsets, tokens)})
    (directory / "parquet").mkdir()
    for start in range(0, len(table), _PARQUET_FILE_ROWS):
        rows, path = table.slice(start, _PARQUET_FILE_ROWS), directory / f"parquet/{start:09}.parquet"
        pq.write_table(rows, path, row_group_size=256, compression="none", use_dictionary=False)
    mldpfs.write(table, f"{directory}/store/documents")


def map_documents(directory: str) -> list[dict[str, np.ndarray]]:
    """Return each document as a view of the mapped tokens: a source that costs a peer no reading or decoding."""
    tokens = np.asarray(np.load(f"{directory}/tokens.npy", mmap_mode="r"))
    return [{"input_ids": document} for document in np.split(tokens, np.load(f"{directory}/offsets.npy")[1:-1])]


def consume_batches(batches: Iterable[np.ndarray], seconds: float) -> dict[str, float]:
    """Read token batches for `seconds` after a warmup. Return the tokens a second without padding, and the fill."""
    batches = iter(batches)
    list(islice(batches, _WARMUP_BATCHES))
    token_count = slot_count = 0
    start = time.perf_counter()
    for tokens in batches:
        if tokens.shape[1] != SEQUENCE_LENGTH:
            raise RuntimeError(f"expected sequences of {SEQUENCE_LENGTH} tokens, got the shape {tokens.shape}")
        token_count += int(np.count_nonzero(tokens))
        slot_count += tokens.size
        if time.perf_counter() - start >= seconds:
            break
    return {"tokens": token_count / (time.perf_counter() - start), "fill": 100 * token_count / slot_count}
