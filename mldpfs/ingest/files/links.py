"""Cells that link to external files instead of copying them."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mldpfs.arrow.arrays import combine_chunks, compute_offsets, to_numpy
from mldpfs.errors import BadData
from mldpfs.ingest.listing.file_versions import mask_strong_versions
from mldpfs.spec.packs import LINK_EXTENT_BYTES, LINK_PREFIX, assemble_cells, compute_cell_digest

_FILES_PER_BLOCK = 64  # up to twice this
_MIN_BLOCK_BYTES = 256 << 10


def choose_linked_block_bytes(file_count: int, size_bytes: int) -> int:
    """Return a block size that bounds the files per block, because each linked file costs one request."""
    return max(1 << (_FILES_PER_BLOCK * size_bytes // max(file_count, 1)).bit_length(), _MIN_BLOCK_BYTES)


def add_link_cells(files: pa.Table) -> pa.Table:
    """Return the listing `files` with the column `data`, without reading any file."""
    if len(unversioned_urls := files["url"].filter(pc.invert(mask_strong_versions(files["version"])))):
        raise BadData(
            f"{unversioned_urls[0].as_py().partition('?')[0]} cannot be linked, because it has no strong ETag or "
            "version ID, and a modification time does not detect every change: omit `link=True`"
        )
    if pc.any(pc.match_substring_regex(files["url"], r"^https?://.*\?")).as_py():
        raise BadData("a URL with a query cannot be linked, because it may hold a secret: omit `link=True`")
    sizes = to_numpy(files["size"])
    parts = files["size"].cast("string"), files["version"], files["url"]
    names = combine_chunks(pc.binary_join_element_wise(LINK_PREFIX, pc.binary_join_element_wise(*parts, "\0"), ""))
    digests = list(map(compute_cell_digest, names.cast(pa.binary()).to_pylist()))
    extent_counts = -(-sizes // LINK_EXTENT_BYTES)
    first_extents, file_indices = (
        compute_offsets(extent_counts),
        np.repeat(np.arange(len(files), dtype=np.int32), extent_counts),
    )
    offsets = (np.arange(len(file_indices)) - first_extents[file_indices]) * LINK_EXTENT_BYTES
    columns = [
        pa.DictionaryArray.from_arrays(file_indices, names),
        offsets,
        np.minimum(sizes[file_indices] - offsets, LINK_EXTENT_BYTES),
        pa.repeat(b"", len(file_indices)),
    ]
    return files.append_column("data", assemble_cells(digests, extent_counts, columns))
