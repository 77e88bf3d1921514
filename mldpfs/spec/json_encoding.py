"""Conversion of Python values to strict JSON values."""

import base64
import math
from collections.abc import Mapping


def to_json_value(value: object) -> object:
    """Convert `value` recursively. Bytes become base64; NaN, infinities and other non-JSON values become strings."""
    if isinstance(value, str | int | None) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, Mapping):
        return {str(key): to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return str(value)
