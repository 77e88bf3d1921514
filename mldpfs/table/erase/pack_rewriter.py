"""Replacing packs by copies that hold only the bytes that a remaining row refers to."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from mldpfs.arrow.arrays import combine_chunks, compute_offsets, from_indices
from mldpfs.arrow.hashing import Indices
from mldpfs.runtime.pools import map_all, map_with_prefetch
from mldpfs.spec.objects import ObjectId
from mldpfs.spec.packs import CELL_TYPE, EXTENT_TYPE, ExtentArrays, drop_unused_packs, is_link
from mldpfs.store.uploader import NO_COMPRESSION_RATIO, Uploader
from mldpfs.table.storage.group_reader import GroupReader, Segment
from mldpfs.table.storage.table import Table


class _ByteRanges(NamedTuple):
    """Sorted byte ranges that neither overlap nor touch."""

    starts: Indices
    stops: Indices

    def merge(self, starts: Indices, stops: Indices) -> "_ByteRanges":
        """Return the union of these ranges and the ranges `starts` to `stops`."""
        starts, stops = np.concatenate([self.starts, starts]), np.concatenate([self.stops, stops])
        order = np.argsort(starts, kind="stable")
        starts, max_stops = starts[order], np.maximum.accumulate(stops[order])
        is_gap = starts[1:] > max_stops[:-1]
        return _ByteRanges(starts[np.concatenate([[True], is_gap])], max_stops[np.concatenate([is_gap, [True]])])

    @property
    def size(self) -> int:
        return int((self.stops - self.starts).sum())


_NO_RANGES = _ByteRanges(np.zeros(0, np.int64), np.zeros(0, np.int64))


class PackRewriter:
    """Rewrites the packs that keep unreferenced bytes once rows are removed from tables that share them.

    `losses` pairs each table with the sorted indices of its removed rows. `dirty_packs` are chosen from the packs of
    those rows and `suspected`, or with `any_pack` from all packs.
    """

    def __init__(
        self, losses: Sequence[tuple[Table, Indices]], any_pack: bool = False, suspected: Iterable[str] = ()
    ) -> None:
        self._objects = losses[0][0].objects
        self._live_ranges: dict[str, _ByteRanges] = {}
        self._packs_by_segment: dict[ObjectId, set[str]] = {}
        self._replacements: dict[str, str] = {}
        self.removed_digests: set[bytes] = set()  # of the cells in the removed rows
        self.links: set[str] = set()  # the external files that the removed rows refer to
        candidate_packs = set(suspected)
        for table, row_indices in losses:
            for column in table.manifest.packed_columns if len(row_indices) else ():
                cells = combine_chunks(table.take(row_indices, [column])[0]).drop_null()
                extents = ExtentArrays(cells)
                candidate_packs.update(map(extents.get_pack_name, np.unique(extents.pack_indices).tolist()))
                self.removed_digests.update(cells.filter(extents.compute_cell_sizes() > 0).field("digest").to_pylist())
        self.links = set(filter(is_link, candidate_packs))
        if candidate_packs or any_pack:
            self._collect_live_ranges(losses)
        self.dirty_packs = {
            pack
            for pack in (candidate_packs | self._live_ranges.keys() if any_pack else candidate_packs)
            if not is_link(pack) and self._live_ranges.get(pack, _NO_RANGES).size < ObjectId.parse(pack).size
        }

    def has_dirty_pack(self, table: Table) -> bool:
        """Return whether `table`, which must be one of `losses`, refers to a dirty pack."""
        segments = (
            segment
            for column in table.manifest.packed_columns
            for segment in table.reader_by_column[column].iter_segments()
        )
        return bool(self.dirty_packs) and any(
            self.dirty_packs & self._packs_by_segment[segment.object] for segment in segments
        )

    def rewrite_extents(self, uploader: Uploader, rows: pa.Table) -> pa.Table:
        """Return the rows of one packed column with their extents moved from dirty packs to the replacements."""
        cells = drop_unused_packs(combine_chunks(rows[0]))
        extents, lists = ExtentArrays(cells), cells.field("extents")
        packs, _, lengths, checksums = lists.values.flatten()
        names, offsets = packs.dictionary.to_pylist(), extents.offsets.copy()
        dirty = [(pack_index, name) for pack_index, name in enumerate(names) if name in self.dirty_packs]
        for (pack_index, name), new_name in zip(
            dirty, map_all("objects", lambda indexed_name: self._write_replacement(uploader, indexed_name[1]), dirty)
        ):
            live_ranges, is_in_pack = self._live_ranges[name], extents.pack_indices == pack_index
            range_indices = live_ranges.starts.searchsorted(offsets[is_in_pack], "right") - 1
            offsets[is_in_pack] += (
                compute_offsets(live_ranges.stops - live_ranges.starts)[range_indices]
                - live_ranges.starts[range_indices]
            )
            names[pack_index] = new_name
        distinct = pa.array(names, pa.string()).dictionary_encode()  # two packs may have become the same
        packs = pa.DictionaryArray.from_arrays(distinct.indices.take(packs.indices), distinct.dictionary)
        new_extents = pa.StructArray.from_arrays(
            [packs, from_indices(offsets), lengths, checksums], fields=list(EXTENT_TYPE)
        )
        fields = [cells.field("digest"), pa.ListArray.from_arrays(lists.offsets, new_extents)]
        return rows.set_column(
            0, rows.field(0), pa.StructArray.from_arrays(fields, fields=list(CELL_TYPE), mask=cells.is_null())
        )

    def _write_replacement(self, uploader: Uploader, pack: str) -> str:
        """Upload the live ranges of `pack` as a new pack, once, and return its object id."""
        if pack not in self._replacements:
            data = self._objects.read(ObjectId.parse(pack))
            pieces = [data[start:stop] for start, stop in zip(*self._live_ranges[pack], strict=True)]
            self._replacements[pack] = str(uploader.put(np.concatenate(pieces), NO_COMPRESSION_RATIO))
        return self._replacements[pack]

    def _collect_live_ranges(self, losses: Sequence[tuple[Table, Indices]]) -> None:
        """Record the byte ranges of each pack that remaining rows refer to, and the packs of each segment."""
        tasks: dict[tuple[ObjectId, bytes], tuple[GroupReader, Segment, Indices]] = {}
        for table, row_indices in losses:
            for reader in (table.reader_by_column[column] for column in table.manifest.packed_columns):
                for segment in reader.iter_segments():
                    removed = (
                        row_indices[slice(*row_indices.searchsorted([segment.start, segment.stop]))] - segment.start
                    )
                    tasks[segment.object, removed.tobytes()] = reader, segment, removed
        loaded = map_with_prefetch(
            "objects", lambda task: ExtentArrays(combine_chunks(task[0].load_segment(task[1])[0])), tasks.values()
        )
        for (_, segment, removed), extents in zip(tasks.values(), loaded, strict=True):
            self._packs_by_segment[segment.object] = set(
                map(extents.get_pack_name, np.unique(extents.pack_indices).tolist())
            )
            extent_rows = np.repeat(np.arange(len(extents.row_starts) - 1), np.diff(extents.row_starts))
            live_extents = np.flatnonzero(~np.isin(extent_rows, removed))
            live_extents = live_extents[np.argsort(extents.pack_indices[live_extents], kind="stable")]
            for extent_indices in (
                np.split(live_extents, np.flatnonzero(np.diff(extents.pack_indices[live_extents])) + 1)
                if len(live_extents)
                else ()
            ):
                if not is_link(pack := extents.get_pack_name(int(extents.pack_indices[extent_indices[0]]))):
                    starts = extents.offsets[extent_indices]
                    self._live_ranges[pack] = self._live_ranges.get(pack, _NO_RANGES).merge(
                        starts, starts + extents.lengths[extent_indices]
                    )
