"""The data that every loader reads, as one Arrow file per shape. Each row contains its index, for verification.

table   `data`: 39 float32; the bits of the first are the row index
tokens  `data`: 2,048 int32 with Zipf frequencies, the first of them the row index
photos  `data`: a JPEG of about 500 x 375 and 110 kB; `id`: the row index
volumes `data`: 147 MB of random bytes, like a sample of MLPerf Storage's 3D U-Net; `id`: the row index

The first three have at least 4 GiB. The `-small` shapes, for first epochs from S3, have an eighth of that.
"""

from __future__ import annotations

import io
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa


@dataclass(frozen=True)
class Shape:
    row_count: int
    batch_size: int
    dtype: str | None = None  # None: binary cells
    width: int = 0  # the values in a row, or the bytes in a cell of random bytes


SHAPES = {
    "table": Shape(27_648_000, 1024, "float32", 39),
    "tokens": Shape(524_288, 64, "int32", 2048),
    "photos": Shape(40_960, 128),
    "volumes": Shape(28, 7, width=147_000_000),
    "tokens-small": Shape(65_536, 64, "int32", 2048),
    "photos-small": Shape(5_120, 128),
}
_CHUNK_BYTES = 256 << 20
_CHUNK_PHOTOS = 2048
VOCABULARY_SIZE = 50_257


def generate_table(name: str, row_count: int, path: Path) -> None:
    """Write `row_count` rows of the shape `name` to the Arrow file `path`."""
    chunks = _generate_chunks(SHAPES[name], row_count)
    first_chunk = next(chunks)
    with pa.ipc.new_file(path, first_chunk.schema) as writer:
        for chunk in chain([first_chunk], chunks):
            writer.write_table(chunk)


def _generate_chunks(shape: Shape, row_count: int) -> Iterator[pa.Table]:
    rng = np.random.default_rng(0)
    chunk_rows = max(1, _CHUNK_BYTES // (4 * shape.width)) if shape.width else _CHUNK_PHOTOS
    for start in range(0, row_count, chunk_rows):
        ids = np.arange(start, min(start + chunk_rows, row_count))
        if shape.dtype is None:
            cells = [rng.bytes(shape.width) for _ in ids] if shape.width else generate_photos(len(ids), rng)
            yield pa.table({"data": pa.array(cells, pa.binary()), "id": ids})
            continue
        values = rng.random((len(ids), shape.width), np.float32)
        if shape.dtype == "int32":
            values = (np.float32(VOCABULARY_SIZE) ** values).astype(np.int32)
        values.view(np.int32)[:, 0] = ids  # a float32 cannot hold every index
        yield pa.table({"data": pa.FixedSizeListArray.from_arrays(values.ravel(), shape.width)})


def generate_photos(count: int, rng: np.random.Generator) -> Iterator[bytes]:
    """Yield JPEG crops of scikit-learn's two sample photographs, with noise. Half have no chroma subsampling."""
    from PIL import Image
    from sklearn.datasets import load_sample_images

    originals = [
        np.clip(photo + rng.normal(0, 4, (*photo.shape[:2], 1)), 0, 255).astype(np.uint8)
        for photo in load_sample_images().images
    ]
    for index in range(count):
        photo = originals[index % 2]
        height, width = rng.integers(350, 401), rng.integers(470, 531)
        top, left = rng.integers(photo.shape[0] - height), rng.integers(photo.shape[1] - width)
        encoded = io.BytesIO()
        crop = Image.fromarray(photo[top : top + height, left : left + width])
        crop.save(encoded, "JPEG", quality=int(rng.integers(93, 98)), subsampling=int(rng.choice([0, 2])))
        yield encoded.getvalue()


def load_table(path: str) -> pa.Table:
    """Memory-map the Arrow file at `path`."""
    return pa.ipc.open_file(pa.memory_map(path)).read_all()


def to_matrix(table: pa.Table) -> np.ndarray:
    """Return the `data` column as a 2-D array."""
    column = table["data"]
    cells = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return cells.flatten().to_numpy().reshape(len(table), -1)


def iter_samples(table: pa.Table) -> Iterator[dict[str, Any]]:
    """Return an iterator of one dict per row, which is the input of most peers' writers."""
    if "id" in table.column_names:
        return (row for batch in table.to_batches(256) for row in batch.to_pylist())
    return ({"data": row} for row in to_matrix(table))
