"""The `preview` format of a page: short text for each value, and a summary for each binary cell."""

import json
import mimetypes
from typing import Any

import pyarrow as pa

from mldpfs.arrow.arrays import combine_chunks
from mldpfs.arrow.hashing import Indices
from mldpfs.errors import NotPermitted
from mldpfs.server.http.responses import BINARY_MEDIA_TYPE, encode_json
from mldpfs.server.services.binary_cells import IMAGE_SIGNATURES, BinaryCell, get_binary_values
from mldpfs.server.services.row_pages import check_value_count, convert_to_python, get_packed_sizes, split_into_reads
from mldpfs.spec.json_encoding import to_json_value
from mldpfs.table.query.view import View

_MAX_CHARACTERS = 300
_MAX_LIST_ITEMS = 16


def build_preview(view: View, row_indices: Indices) -> list[dict[str, Any]]:
    """Return one dict per row. A binary cell becomes `{"bytes": SIZE, "picture": BOOL}`, and any other value text."""
    check_value_count(len(row_indices) * len(view.columns))
    records: list[dict[str, Any]] = []
    for batch_indices in filter(len, split_into_reads(view, row_indices)):
        table = view.table.take(batch_indices, view.columns)
        columns = [_format_column(view, batch_indices, name, combine_chunks(table[name])) for name in view.columns]
        records += (dict(zip(view.columns, row)) for row in zip(*columns))
    return records


def _format_column(view: View, row_indices: Indices, column: str, values: pa.Array) -> list[Any]:
    if column in view.table.manifest.packed_columns:
        sizes = get_packed_sizes(values).tolist()
    elif (binary_values := get_binary_values(values)) is not None:
        values = binary_values
        sizes = [len(cell.as_buffer() or b"") if cell.is_valid else 0 for cell in values]
    elif pa.types.is_integer(values.type) or values.type in (pa.float32(), pa.float64()):
        return convert_to_python(values.cast(pa.string()))
    else:
        return [_format_value(value) for value in values]
    validity = values.is_valid().to_pylist()
    image_flags = _classify_images(view, row_indices, column, validity)
    return [
        {"bytes": size_bytes, "picture": is_image} if is_valid else None
        for size_bytes, is_image, is_valid in zip(sizes, image_flags, validity)
    ]


def _classify_images(view: View, row_indices: Indices, column: str, validity: list[bool]) -> list[bool]:
    """Return whether each cell is an image: by its path for files, and by the first non-null cell for a table."""
    if view.table.manifest.kind == "files":
        paths = view.table.take(row_indices, ["path"])[0].to_pylist()
        return [mimetypes.guess_type("/" + path)[0] in IMAGE_SIGNATURES or path.endswith(".webp") for path in paths]
    is_image = any(validity) and _is_image(view, int(row_indices[validity.index(True)]), column)
    return [is_image] * len(row_indices)


def _is_image(view: View, row_index: int, column: str) -> bool:
    try:
        return BinaryCell(view, row_index, column).infer_media_type() != BINARY_MEDIA_TYPE
    except NotPermitted:  # a link that this server may not follow
        return False


def _format_value(value: pa.Scalar) -> str | None:
    """Return `value` as truncated text, or None for a null."""
    if not value.is_valid:
        return None
    if isinstance(value, pa.ExtensionScalar) and isinstance(value.value, pa.ListScalar):
        value = value.value
    if isinstance(value, pa.ListScalar) and len(value.values) > _MAX_LIST_ITEMS:
        first_items = encode_json(convert_to_python(value.values[:_MAX_LIST_ITEMS])).decode()
        prefix = first_items.removesuffix("]").replace(",", ", ")
        return f"{prefix[:_MAX_CHARACTERS]}, … {len(value.values):,} items]"
    python_value = convert_to_python(pa.repeat(value, 1))[0] if pa.types.is_temporal(value.type) else value.as_py()
    json_value = to_json_value(python_value)
    text = json_value if isinstance(json_value, str) else json.dumps(json_value, ensure_ascii=False)
    return text if len(text) <= _MAX_CHARACTERS else text[:_MAX_CHARACTERS] + "…"
