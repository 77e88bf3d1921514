"""mldpfs with its defaults, reading its own store."""

from itertools import chain, repeat

import mldpfs
from benchmarks.suites.packing.documents import BATCH_SIZE, SEQUENCE_LENGTH, consume_batches
from mldpfs.api.maintenance import prefetch


def measure_packing(directory, strategy, seconds):
    ref = f"{directory}/store/documents"
    prefetch(ref, progress=False)  # compressed data is read from the cache
    stream = mldpfs.Stream(ref, BATCH_SIZE, True, pack=mldpfs.Pack("input_ids", SEQUENCE_LENGTH, strategy=strategy))
    return consume_batches((batch["input_ids"] for batch in chain.from_iterable(repeat(stream))), seconds)


def measure_buckets(directory):
    """Return the percentage of padding in one epoch, with and without length buckets."""
    percentages = {}
    for key, bucket_by in ("padding", "input_ids"), ("padding without buckets", None):
        stream = mldpfs.Stream(f"{directory}/store/documents", 32, True, pad={"input_ids": 0}, bucket_by=bucket_by)
        token_counts, slot_counts = zip(*((batch["attention_mask"].sum(), batch["input_ids"].size) for batch in stream))
        percentages[key] = float(100 * (1 - sum(token_counts) / sum(slot_counts)))
    return percentages
