"""Inferring the type of a CSV column from its text. A type is chosen only if it loses no information.

Each chunk of a column has a category: "null", "bool", "int", "large_int" (a double would round it), "float" or "text".
"""

from collections.abc import Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mldpfs.arrow.arrays import get_value_offsets, to_numpy
from mldpfs.formats.base_reader import MAX_EXACT_FLOAT_INTEGER, compute_max_magnitude

NUMBER_PATTERN = r"^\s*-?(0|[1-9][0-9]{0,15})(\.[0-9]*)?([eE][-+]?[0-9]{1,2})?\s*$"
_SAMPLE_CELLS = 16
_LOWERCASE_BIT = 0x20


def infer_column_type(categories: Collection[str]) -> pa.DataType:
    """Return the type of a column whose chunks have these categories."""
    value_categories = set(categories) - {"null"}
    if not value_categories:
        return pa.string()
    if value_categories == {"bool"}:
        return pa.bool_()
    if value_categories <= {"int", "large_int"}:
        return pa.int64()
    return pa.float64() if value_categories <= {"int", "float"} else pa.string()


def normalize_numbers(text: pa.Array, decimal: str | None) -> pa.Array:
    """Remove the thousands separators, and replace the `decimal` mark with a point.

    A cell with a misplaced separator does not parse as a number afterwards.
    """
    if decimal is None:
        return text
    separator = "[" + (",'" if decimal == "." else ".'") + r" \x{a0}\x{202f}]"
    grouped_pattern = rf"^[-+]?[1-9][0-9]{{0,2}}({separator}[0-9]{{3}})+([{decimal}][0-9]*)?$"
    is_grouped = pc.match_substring_regex(text, grouped_pattern)
    if pc.any(is_grouped).as_py():
        text = pc.if_else(is_grouped, pc.replace_substring_regex(text, separator, ""), text)
    return text if decimal == "." else pc.replace_substring(pc.replace_substring(text, ".", "?"), ",", ".")


def parse_cells(cells: pa.Array, decimal: str | None) -> tuple[str, pa.Array]:
    """Return the category of `cells` and their values."""
    if cells.null_count == len(cells):
        return "null", pa.nulls(len(cells))
    # A failing cast is slow, because it formats an error for every cell. A sample avoids most such casts.
    sample = (cells.drop_null() if cells.null_count else cells)[:_SAMPLE_CELLS]
    sample_category = _try_casts(sample, decimal, None)[0]
    return ("text", cells) if sample_category == "text" else _try_casts(cells, decimal, sample_category)


def _try_casts(cells: pa.Array, decimal: str | None, sample_category: str | None) -> tuple[str, pa.Array]:
    """Return the first category that fits `cells`, and the values. Skip those that `sample_category` excludes."""
    text = cells
    if (np.frombuffer(text.buffers()[2] or b"", np.uint8) <= ord(" ")).any():
        text = pc.ascii_trim_whitespace(text)
        text = pc.if_else(pc.equal(text, ""), None, text)
        if text.null_count == len(text):
            return "null", pa.nulls(len(text))
    text = normalize_numbers(text, decimal)
    if sample_category != "bool" and not _has_identifier(text):
        if sample_category != "float" and (values := _try_cast(text, pa.int64())) is not None:
            return "large_int" if compute_max_magnitude(values) > MAX_EXACT_FLOAT_INTEGER else "int", values
        if (values := _try_cast(text, pa.float64())) is not None and not _is_lossy(text, values):
            return "float", values
    if sample_category in (None, "bool") and pc.all(pc.match_substring_regex(text, "(?i)^(true|false)$")).as_py():
        return "bool", text.cast(pa.bool_())
    return "text", cells


def _try_cast(text: pa.Array, data_type: pa.DataType) -> pa.Array | None:
    try:
        return text.cast(data_type)
    except pa.ArrowInvalid:
        return None


def _has_identifier(text: pa.Array) -> bool:
    """Return whether a cell is like 007, 0x1F or +4412345, which Arrow would parse as a number."""
    offsets, data = get_value_offsets(text), np.frombuffer(text.buffers()[2] or b"\0", np.uint8)
    starts, stops = offsets[:-1].astype(np.intp), offsets[1:]
    is_candidate = stops > starts + 1
    if text.null_count:
        is_candidate &= to_numpy(text.is_valid())
    first_bytes = data.take(starts, mode="clip")
    has_plus = is_candidate & (first_bytes == ord("+"))
    if has_plus.any() and pc.any(pc.match_substring_regex(text, r"^\+[0-9]{5,}$")).as_py():
        return True
    starts += (first_bytes == ord("-")) | has_plus  # skip the sign
    has_leading_zero = (data.take(starts, mode="clip") == ord("0")) & (stops > starts + 1) & is_candidate
    next_bytes = data.take(starts + 1, mode="clip")
    return bool((has_leading_zero & (next_bytes != ord(".")) & (next_bytes | _LOWERCASE_BIT != ord("e"))).any())


def _is_lossy(text: pa.Array, values: pa.Array) -> bool:
    """Return whether the float `values` round an integer of `text`, or overflow on a cell such as 12e999."""
    if compute_max_magnitude(values) < MAX_EXACT_FLOAT_INTEGER:
        return False
    is_large = pc.greater_equal(pc.abs(values), float(MAX_EXACT_FLOAT_INTEGER))
    is_rounded = pc.and_(is_large, pc.match_substring_regex(text, "^-?[0-9]+$"))
    has_overflowed = pc.and_(pc.is_inf(values), pc.match_substring_regex(text, "[0-9]"))
    return bool(pc.any(pc.or_(is_rounded, has_overflowed)).as_py())
