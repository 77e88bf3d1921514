"""Loading the blocks that hold an epoch's positions, from all its sources at once."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from mldpfs.arrow.hashing import Indices
from mldpfs.runtime.pools import map_all
from mldpfs.stream.loading.blocks import RowLocations
from mldpfs.stream.loading.prefetcher import PrefetchBudget, Prefetcher
from mldpfs.stream.loading.row_source import StreamSource
from mldpfs.stream.plan.position_map import PositionMap, SourcePositions

_MAX_SERIAL_SOURCES = 8  # these prefetch enough not to wait, and threads would only contend for the GIL
_MAX_CACHING_SOURCES = 8  # with more, the segments that their tables cache would outnumber the blocks in use


class RowLocator:
    """Holds the prefetchers of one iteration, which divide `budget` among the sources. One thread uses it."""

    def __init__(self, position_map: PositionMap, weights: Sequence[float] | None, budget: PrefetchBudget) -> None:
        self._position_map = position_map
        # Half is divided evenly, because a source with a small weight still holds a window in each lane.
        self._budgets = [budget.scale((weight + 1 / len(weights)) / 2) for weight in weights] if weights else [budget]
        # Computed here, because `close` may run at interpreter exit, after the module's globals are cleared.
        self._has_many_sources = len(self._budgets) > _MAX_CACHING_SOURCES
        self._prefetchers: list[dict[StreamSource, Prefetcher[Any]]] = [{} for _ in self._budgets]

    def locate_rows(self, positions: Indices) -> tuple[RowLocations, Indices]:
        """Load the blocks that hold `positions`. Return where each row lies, and the index of its source."""
        parts_by_source = defaultdict(list)
        for part in self._position_map.iter_source_positions(positions):
            parts_by_source[part.source_index].append(part)
        for index in self._position_map.list_idle_sources(int(positions[0])):
            if index not in parts_by_source:
                self._close_prefetchers(index, retain=False)
        if len(parts_by_source) > _MAX_SERIAL_SOURCES or not all(self._prefetchers[i] for i in parts_by_source):
            results = map_all("sources", self._locate_source_rows, parts_by_source.values())
        else:
            results = list(map(self._locate_source_rows, parts_by_source.values()))
        located = [pair for pairs in results for pair in pairs]
        if len(located) == 1:
            return located[0][1], np.broadcast_to(np.int64(located[0][0].source_index), len(positions))
        merged = RowLocations([], np.empty_like(positions), np.empty_like(positions))
        source_indices = np.empty_like(positions)
        for part, locations in located:
            merged.block_indices[part.indices] = locations.block_indices + len(merged.blocks)
            merged.row_indices[part.indices] = locations.row_indices
            merged.blocks.extend(locations.blocks)
            source_indices[part.indices] = part.source_index
        return merged, source_indices

    def close(self) -> None:
        """Cancel the pending loads at the end of the iteration."""
        for index in range(len(self._prefetchers)):
            self._close_prefetchers(index, retain=True)

    def _locate_source_rows(self, parts: list[SourcePositions]) -> list[tuple[SourcePositions, RowLocations]]:
        """Locate the `parts` of one source, and release the blocks of its sections that have ended."""
        index = parts[0].source_index
        prefetchers = self._prefetchers[index]
        for ended in prefetchers.keys() - {part.source for part in parts}:
            prefetchers.pop(ended).close(retain=False)
        located = []
        for part in parts:
            if part.source not in prefetchers:
                prefetchers[part.source] = part.source.make_prefetcher(self._budgets[index])
            located.append((part, part.source.locate_rows(part.order, part.positions, prefetchers[part.source])))
            self._release_cached_segments(part.source)
        return located

    def _close_prefetchers(self, index: int, retain: bool) -> None:
        while self._prefetchers[index]:
            source, prefetcher = self._prefetchers[index].popitem()
            prefetcher.close(retain=retain)
            self._release_cached_segments(source)

    def _release_cached_segments(self, source: StreamSource) -> None:
        """In a mixture of many sources, leave only the blocks that the prefetcher of `source` holds mapped."""
        if self._has_many_sources:
            for reader in source.view.table.group_readers:
                reader.release_cached_segments()
