"""The Arrow extension type for JSON values that no struct or list type holds unchanged.

The storage is JSON text, and `to_pylist` parses it. Importing this module registers the type with Arrow.
"""

import json
from typing import Any

import pyarrow as pa


class JsonScalar(pa.ExtensionScalar):  # type: ignore[misc]
    """A scalar of `JsonType`."""

    def as_py(self, **options: Any) -> Any:
        """Return the parsed value, or None for a null."""
        return None if self.value is None else json.loads(self.value.as_py())


class JsonType(pa.ExtensionType):  # type: ignore[misc]
    """The extension type `mldpfs.json`, stored as JSON text."""

    def __init__(self) -> None:
        super().__init__(pa.string(), "mldpfs.json")

    def __arrow_ext_serialize__(self) -> bytes:
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, storage_type: pa.DataType, serialized: bytes) -> "JsonType":
        return cls()

    def __arrow_ext_scalar_class__(self) -> type[JsonScalar]:
        return JsonScalar

    def __hash__(self) -> int:
        return hash(self.extension_name)

    def __str__(self) -> str:
        return "json"


JSON = JsonType()
pa.register_extension_type(JSON)


def is_json(data_type: pa.DataType | None) -> bool:
    return isinstance(data_type, JsonType)


def contains_json(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is JSON or has a JSON field at any depth."""
    return is_json(data_type) or any(
        contains_json(data_type.field(index).type) for index in range(data_type.num_fields)
    )
