"""The conversion of keys that users supply to the type of a key column, for every operation that takes keys."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from mldpfs.arrow.arrays import combine_chunks
from mldpfs.arrow.types import get_decoded_type, is_bytes, is_text
from mldpfs.errors import InvalidArgument


class KeyText(str):
    """A key as text, as in a command line or a URL. Unlike a plain `str`, it is parsed as the key column's type."""


class KeyOutOfRange(InvalidArgument):
    """The key is of the right type, but outside the range or precision of the key column, so no row has it."""


def list_keys(keys: Any) -> list[Any]:
    """Return one key, or a one-dimensional collection of keys, as a list."""
    if isinstance(keys, str | bytes | bytearray | memoryview | pa.Scalar) or getattr(keys, "ndim", None) == 0:
        return [keys]
    if isinstance(keys, Mapping) or len(getattr(keys, "shape", ())) > 1:
        raise InvalidArgument(
            f"`keys` must be one key or a 1-D sequence of keys, got a {type(keys).__name__}: pass only the key column"
        )
    if isinstance(keys, pa.Array | pa.ChunkedArray):
        return list(keys.to_pylist())
    if isinstance(keys, np.ndarray) and keys.dtype.kind == "M":  # `tolist` would turn nanoseconds into integers
        return list(keys)
    if hasattr(keys, "tolist"):  # NumPy, pandas and PyTorch
        return list(keys.tolist())
    return list(keys) if isinstance(keys, Iterable) else [keys]


def convert_keys(keys: Any, key_field: pa.Field) -> pa.Array:
    """Return one key, or a collection of keys, as an array of the key column's type. See `convert_key`."""
    data_type = get_decoded_type(key_field.type)
    if isinstance(keys, np.ndarray) and keys.ndim == 1 and keys.dtype.kind in "iu":
        keys = pa.array(keys)
    is_array = isinstance(keys, pa.Array | pa.ChunkedArray) and not keys.null_count
    if is_array and (keys.type == data_type or all(map(pa.types.is_integer, (keys.type, data_type)))):
        with suppress(pa.ArrowInvalid):  # `convert_key` names the key that is out of range
            return combine_chunks(keys.cast(data_type))
    return pa.array([convert_key(key, key_field) for key in list_keys(keys)], data_type)


def convert_key(key: Any, key_field: pa.Field) -> Any:
    """Return `key` as the Python value that the key column would hold, or raise InvalidArgument.

    No value changes its type: a boolean or a float is no integer key, and a number is no text key.
    """
    data_type = get_decoded_type(key_field.type)
    value = _parse_text(key, data_type) if isinstance(key, KeyText) else _unwrap_scalar(key)
    if not _matches_type(value, data_type):
        remedy = "pass the keys that the mask selects" if isinstance(value, bool) else "pass values of that type"
        raise InvalidArgument(f"{_describe_mismatch(key, key_field)}: {remedy}")
    if not _is_representable(value, data_type):
        raise KeyOutOfRange(f"{_describe_mismatch(key, key_field)}, which is outside its range or precision")
    return value


def select_convertible_keys(keys: Sequence[Any], key_field: pa.Field) -> pa.Array:
    """Return the keys that a key column of another version can hold, directly or by their text: 7 matches "7"."""
    values = []
    for key in keys:
        value = _unwrap_scalar(key)
        text = value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)
        for candidate in (key, KeyText(text)):
            with suppress(InvalidArgument):
                values.append(convert_key(candidate, key_field))
                break
    return pa.array(values, get_decoded_type(key_field.type))


def infer_key_field(name: str, key: Any) -> pa.Field:
    """Return the field that a key column with no type yet would get from `key`."""
    try:
        return pa.field(name, pa.scalar(_unwrap_scalar(key)).type)
    except (pa.ArrowException, OverflowError, ValueError) as error:
        raise InvalidArgument(f"{key!r} is not a valid value for the key {name!r}: {error}") from error


def _describe_mismatch(key: Any, key_field: pa.Field) -> str:
    return f"the key {key_field.name!r} has the type {get_decoded_type(key_field.type)}, unlike {key!r}"


def _unwrap_scalar(key: Any) -> Any:
    if isinstance(key, np.datetime64) and np.datetime_data(key.dtype)[0] == "ns":
        return pa.scalar(key).as_py()
    if isinstance(key, pa.Scalar):
        return key.as_py()
    if isinstance(key, bytearray | memoryview):
        return bytes(key)
    return key.item() if getattr(key, "ndim", None) == 0 else key


def _parse_text(text: str, data_type: pa.DataType) -> Any:
    """Return the value that `text` spells, or None if it spells none of this type."""
    if is_text(data_type):
        return str(text)
    if pa.types.is_integer(data_type):  # Arrow would also read 007 as 7, and 0xFF as -1 for int8
        return int(text) if re.fullmatch(r"0|-?[1-9][0-9]{0,39}", text) else None
    with suppress(pa.ArrowException, OverflowError, ValueError):
        return pa.scalar(str(text)).cast(data_type).as_py()
    return None


def _matches_type(value: Any, data_type: pa.DataType) -> bool:
    if isinstance(value, bool):
        return bool(pa.types.is_boolean(data_type))
    if isinstance(value, int):
        return bool(pa.types.is_integer(data_type) or pa.types.is_decimal(data_type))
    if isinstance(value, str):
        return is_text(data_type)
    if isinstance(value, bytes):
        return is_bytes(data_type) or pa.types.is_fixed_size_binary(data_type)
    if isinstance(value, Decimal):
        return value.is_finite() and pa.types.is_decimal(data_type)
    if isinstance(value, datetime):
        is_valid = value == value  # false for pandas' NaT
        return is_valid and pa.types.is_timestamp(data_type) and (value.tzinfo is None) == (data_type.tz is None)
    return isinstance(value, date) and pa.types.is_date(data_type)


def _is_representable(value: Any, data_type: pa.DataType) -> bool:
    # Integers and text avoid `pyarrow.scalar`, which imports pandas.
    if pa.types.is_integer(data_type):
        minimum = -(1 << (data_type.bit_width - 1)) if pa.types.is_signed_integer(data_type) else 0
        return bool(minimum <= value < minimum + (1 << data_type.bit_width))
    try:
        if isinstance(value, str):
            value.encode()  # fails for lone surrogates
            return True
        return is_bytes(data_type) or bool(pa.scalar(value, data_type).as_py() == value)
    except (pa.ArrowException, OverflowError, ValueError):
        return False
