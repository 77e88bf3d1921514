"""Arrays and types that contain the JSON extension type."""

import json
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from mldpfs.arrow.json_type import JSON

JsonPath = tuple[str | None, ...]  # the column name, then object keys; None stands for a list's items


def is_tool_arguments(path: JsonPath) -> bool:
    """Return whether `path` names the arguments of a tool call.

    Each tool has its own parameters, so these objects are JSON even if all rows so far have the same keys.
    """
    return path[-1] == "arguments" or (path[-1] == "args" and len(path) > 1)


def _convert_numpy_scalar(value: Any) -> Any:
    if isinstance(value, np.integer | np.floating | np.bool_):
        return value.item()
    raise TypeError(f"JSON cannot hold a value of type {type(value).__name__}")


encode_json = json.JSONEncoder(ensure_ascii=False, default=_convert_numpy_scalar).encode


def build_json_array(values: Iterable[Any]) -> pa.Array:
    """Return a JSON array of `values`. Raise TypeError if JSON cannot hold one unchanged."""
    texts = []
    for value in values:
        texts.append(None if value is None else encode_json(value))
        _check_string_keys(value)
    return pa.ExtensionArray.from_storage(JSON, pa.array(texts, pa.string()))


def _check_string_keys(value: Any) -> None:
    """Raise TypeError for a dict key that the encoder would silently convert to a string."""
    if isinstance(value, dict):
        if not all(isinstance(key, str) for key in value):
            raise TypeError(f"the keys of a JSON object must be strings, got {list(value)!r:.60}")
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            _check_string_keys(item)
