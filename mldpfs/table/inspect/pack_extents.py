"""The extents that a table lists, grouped by pack."""

from collections.abc import Iterator

import numpy as np

from mldpfs.arrow.arrays import combine_chunks
from mldpfs.arrow.hashing import Indices
from mldpfs.spec.objects import ObjectId
from mldpfs.spec.packs import ExtentArrays, is_link
from mldpfs.table.storage.table import Table


def iterate_pack_extents(table: Table) -> Iterator[tuple[ObjectId, ExtentArrays, Indices]]:
    """Yield, for each segment and each of its packs: the pack, the segment's extents, and the indices of those in it.

    The indices are sorted by offset. Links are skipped.
    """
    for column in table.manifest.packed_columns:
        for segment in table.reader_by_column[column].scan():
            extents = ExtentArrays(combine_chunks(segment[column]))
            order = np.lexsort((extents.offsets, extents.pack_indices))
            for indices in filter(len, np.split(order, np.flatnonzero(np.diff(extents.pack_indices[order])) + 1)):
                if not is_link(name := extents.get_pack_name(int(extents.pack_indices[indices[0]]))):
                    yield ObjectId.parse(name), extents, indices
