"""The statistics that `stats()` returns."""

from collections import Counter
from typing import Any

import numpy as np

from mldpfs.arrow.hashing import Indices
from mldpfs.stream.inputs import StreamInputs
from mldpfs.table.inspect.clustering import describe_clustering

_BYTE_ORIGINS = ("store", "shared", "cache", "local")


class SourceCounter:
    """Counts the rows and tokens of each source, in arrays: a dict would cost a call for each source and batch."""

    def __init__(self) -> None:
        self._counts: dict[tuple[str, ...], Indices] = {}

    def get_counts(self, inputs: StreamInputs) -> Indices:
        """Return the array to add to: the row count of each source of `inputs`, and below it the token count."""
        names = tuple(source.name for source in inputs.named_sources)
        return self._counts.setdefault(names, np.zeros((2, len(names)), np.int64))

    def to_counter(self) -> Counter[str]:
        """Return the counts under the keys `NAME/rows` and `NAME/tokens`."""
        counter: Counter[str] = Counter()
        for names, (row_counts, token_counts) in self._counts.items():
            counter.update({f"{name}/rows": count for name, count in zip(names, row_counts.tolist())})
            counter.update({f"{name}/tokens": count for name, count in zip(names, token_counts.tolist())})
        return counter


def summarize_counters(counters: Counter[str], inputs: StreamInputs) -> dict[str, Any]:
    """Convert the raw `counters` of a rank, which reads `inputs`, to the documented statistics."""
    read_count = counters["hits"] + counters["misses"]
    bytes_by_origin = {name.removesuffix("_bytes"): size for name, size in counters.items() if name.endswith("_bytes")}
    yielded_bytes = counters["rows"] * inputs.compute_weighted_mean(
        [source.stored_row_bytes for source in inputs.sources]
    )
    return {
        "batches": counters["batches"],
        "rows": counters["rows"],
        "waited_seconds": counters["waited_ns"] / 1e9,
        "hit_rate": counters["hits"] / read_count if read_count else None,
        "bytes": dict.fromkeys(_BYTE_ORIGINS, 0) | bytes_by_origin,
        "fetched_over_share": counters["store_bytes"] / yielded_bytes if yielded_bytes else None,
        "sources": {
            source.name: {
                "rows": counters[f"{source.name}/rows" if inputs.has_source_counts else "rows"],
                "tokens": counters[f"{source.name}/tokens"] if inputs.options.pack else None,
            }
            for source in inputs.named_sources
        },
        "advice": describe_clustering(column)
        if inputs.options.shuffle and (column := inputs.clustered_column)
        else None,
    }
