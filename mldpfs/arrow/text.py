"""Vectorized formatting of columns as text and JSON."""

import base64
import json
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mldpfs.arrow.arrays import combine_chunks, get_value_offsets, to_numpy
from mldpfs.arrow.json_type import is_json
from mldpfs.arrow.types import is_any_binary, is_list_like, is_number, is_text

TEXT_TYPE = pa.large_string()
_ESCAPES = {"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r", "\t": "\\t"}


def to_decoded_array(column: "pa.Array | pa.ChunkedArray") -> pa.Array:
    """Return `column` as one array, with an extension type unwrapped and a dictionary decoded."""
    array = combine_chunks(column)
    array = getattr(array, "storage", array)
    return array.dictionary_decode() if pa.types.is_dictionary(array.type) else array


def flatten_lists(lists: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Return the items of the non-null lists, and the length of each list, which is 0 for a null."""
    if pa.types.is_map(lists.type):
        lists = lists.cast(pa.list_(lists.type.field(0)))
    return lists.flatten(), to_numpy(pc.list_value_length(lists).fill_null(0)).astype(np.int64)


def join_strings(*parts: "pa.Array | str", separator: str = "") -> pa.Array:
    """Concatenate arrays and constant strings element-wise. The result is null where any part is null."""
    return pc.binary_join_element_wise(
        *(pa.scalar(part, TEXT_TYPE) if isinstance(part, str) else part for part in (*parts, separator))
    )


def format_cells(column: "pa.Array | pa.ChunkedArray") -> pa.Array:
    """Return each cell as text: bytes as base64, and lists and structs as JSON. Nulls are preserved."""
    array = to_decoded_array(column)
    data_type = array.type
    if pa.types.is_nested(data_type):
        return pc.if_else(array.is_valid(), format_json(array), None)
    if is_any_binary(data_type):
        return pa.array([None if cell is None else base64.b64encode(cell) for cell in array.to_pylist()], TEXT_TYPE)
    if not pa.types.is_floating(data_type):
        return array.cast(TEXT_TYPE)
    text = (array.cast(pa.float32()) if data_type == pa.float16() else array).cast(TEXT_TYPE)
    is_integral = pc.ascii_is_decimal(pc.ascii_ltrim(text, "-"))  # would be parsed back as an integer
    return pc.if_else(is_integral, join_strings(text, ".0"), text) if pc.any(is_integral).as_py() else text


def format_json(column: pa.Array) -> pa.Array:
    """Return each cell as JSON text. Non-finite floats are spelled as Python's `json` module spells them."""
    array = to_decoded_array(column)
    data_type = array.type
    if is_json(column.type):
        text = array.cast(TEXT_TYPE)
    elif pa.types.is_struct(data_type):
        parts: list[pa.Array | str] = []
        for field, values in zip(data_type, array.flatten()):
            comma = "," if parts else ""
            parts += [comma + json.dumps(field.name, ensure_ascii=False) + ":", format_json(values)]
        text = pc.if_else(array.is_valid(), join_strings("{", *parts, "}"), None)
    elif is_list_like(data_type):
        items, counts = flatten_lists(array)
        lists = pa.LargeListArray.from_arrays(np.cumsum(np.r_[0, counts]), format_json(items), mask=array.is_null())
        text = join_strings("[", pc.binary_join(lists, pa.scalar(",", TEXT_TYPE)), "]")
    elif is_number(data_type) or data_type == pa.bool_() or data_type == pa.null():
        text = format_cells(array)
        if pa.types.is_floating(data_type) and not pc.all(pc.is_finite(array.cast(pa.float64())), min_count=0).as_py():
            text = pc.replace_substring(pc.replace_substring(text, "nan", "NaN"), "inf", "Infinity")
    else:
        text = (
            _quote_json_strings(format_cells(array))
            if is_text(data_type)
            else join_strings('"', format_cells(array), '"')
        )
    return text.fill_null("null")


def _quote_json_strings(text: pa.Array) -> pa.Array:
    """Return each string escaped and quoted as a JSON string."""
    counts = np.bincount(np.frombuffer(text.buffers()[2] or b"", np.uint8), minlength=256)
    controls = {chr(code): f"\\u{code:04x}" for code in range(32) if chr(code) not in _ESCAPES}
    for character, escape in (_ESCAPES | controls).items():
        if counts[ord(character)]:
            text = pc.replace_substring(text, character, escape)
    return join_strings('"', text, '"')


def get_value_bytes(cells: pa.Array) -> memoryview:
    """Return the concatenated bytes of a string or binary array, without a copy."""
    offsets = get_value_offsets(cells)
    return memoryview(cells.buffers()[2] or b"")[offsets[0] : offsets[-1]]


def write_lines(file: IO[bytes], lines: pa.Array) -> None:
    """Write each string of `lines` to `file`, followed by a newline."""
    file.write(get_value_bytes(join_strings(lines, "\n")))
