"""The inputs. Each is a store whose dataset `data` has the key `id` (or `path`) and a `label` of 100 values."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from PIL import Image

import mldpfs

PATTERN = "{label}/*"
ROWS_APPENDED = 100


@dataclass(frozen=True)
class Shape:
    description: str
    sizes: tuple[int, int, int]  # tiny, usual, and ten times that
    columns: Callable[[int], dict[str, Any]] | None = None  # in addition to `id` and `label`
    build: Callable[[Path, int], None] | None = None  # for shapes that are not a single table write


def _create_rng() -> np.random.Generator:
    return np.random.default_rng(0)


def _generate_text(row_count: int, length: int) -> pa.Array:
    letters = _create_rng().choice(np.frombuffer(b"etaoinshrdlu    ", np.uint8), row_count * length)
    offsets = np.arange(row_count + 1, dtype=np.int32) * length
    return pa.StringArray.from_buffers(row_count, pa.py_buffer(offsets), pa.py_buffer(letters))


def _generate_plain_columns(row_count: int) -> dict[str, Any]:
    return {"score": _create_rng().random(row_count), "title": _generate_text(row_count, 40)}


def _generate_wide_columns(row_count: int) -> dict[str, Any]:
    return {f"c{index}": values for index, values in enumerate(_create_rng().random((498, row_count), np.float32))}


def _generate_nested_columns(row_count: int) -> dict[str, Any]:
    rng = _create_rng()
    offsets = np.concatenate([[0], rng.integers(0, 6, row_count).cumsum()]).astype(np.int32)
    boxes = pa.StructArray.from_arrays(list(rng.random((4, offsets[-1]), np.float32)), list("xywh"))
    note = pc.if_else(rng.random(row_count) < 0.3, None, _generate_text(row_count, 20))
    return {
        "boxes": pa.ListArray.from_arrays(offsets, boxes),
        "tokens": pa.ListArray.from_arrays(offsets * 4, rng.integers(0, 50_000, offsets[-1] * 4, np.int32)),
        "camera": pa.StructArray.from_arrays(
            [rng.integers(0, 9, row_count), _generate_text(row_count, 8)], ["lens", "maker"]
        ),
        "score": pa.array(rng.random(row_count), mask=rng.random(row_count) < 0.3),
        "note": note,
    }


def generate_table(columns: Callable[[int], dict[str, Any]], row_count: int, first_id: int = 0) -> pa.Table:
    ids = np.arange(first_id, first_id + row_count)
    return pa.table({"id": ids, "label": ids * 37 % 100, **columns(row_count)})


def _build_files_store(directory: Path, count: int) -> None:
    rng = _create_rng()
    for index in range(count):
        path = directory / "source" / str(index * 37 % 100) / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (48, 48, 3), np.uint8)).save(path)
    mldpfs.import_data(directory / "source", "data", pattern=PATTERN, progress=False)


def _build_appends_store(directory: Path, count: int) -> None:
    for index in range(count):
        mldpfs.write(
            generate_table(_generate_plain_columns, ROWS_APPENDED, index * ROWS_APPENDED), "data", "id", append=True
        )


def _build_versions_store(directory: Path, count: int) -> None:
    for index in range(count):
        mldpfs.write(generate_table(_generate_plain_columns, 100 + index % 2), "data", "id")


def _build_names_store(directory: Path, count: int) -> None:
    for name in ["data", *(f"other-{index}" for index in range(1, count))]:
        mldpfs.write(generate_table(_generate_plain_columns, 100), name, "id")


SHAPES = {
    "plain": Shape("rows of 4 columns, 68 B each", (100, 50_000, 500_000), _generate_plain_columns),
    "wide": Shape("rows of 500 columns, 2 kB each", (100, 2_000, 20_000), _generate_wide_columns),
    "strings": Shape(
        "rows with a string of 20 kB", (10, 200, 2_000), lambda row_count: {"text": _generate_text(row_count, 20_000)}
    ),
    "nested": Shape("rows of lists, structs and nulls", (100, 20_000, 200_000), _generate_nested_columns),
    "files": Shape("JPEG files of 2 kB", (10, 1_000, 10_000), build=_build_files_store),
    "appends": Shape(f"appends of {ROWS_APPENDED} rows", (2, 100, 1_000), build=_build_appends_store),
    "versions": Shape("versions of 100 rows", (2, 100, 1_000), build=_build_versions_store),
    "names": Shape("names in one store", (2, 100, 1_000), build=_build_names_store),
}


def build_store(shape: str, size: int, directory: str) -> None:
    """Fill the default store, and write the latest version's rows to `rows.parquet` in `directory`."""
    definition = SHAPES[shape]
    if definition.columns:
        mldpfs.write(generate_table(definition.columns, size), "data", "id")
    else:
        definition.build(Path(directory), size)
    pq.write_table(mldpfs.open("data").to_arrow(), Path(directory, "rows.parquet"))
