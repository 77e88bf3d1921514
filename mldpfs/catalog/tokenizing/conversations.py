"""Reading and validating conversations and tool definitions."""

import json
from typing import Any

import pyarrow as pa

from mldpfs.arrow.types import is_ragged
from mldpfs.errors import BadData

Message = dict[str, Any]


def read_json_values(column: pa.ChunkedArray) -> list[Any]:
    """Return the Python values of `column` without null struct fields, which stand for keys that an object lacked."""
    return [_drop_null_fields(value, column.type) for value in column.to_pylist()]


def _drop_null_fields(value: Any, data_type: pa.DataType) -> Any:
    if value is None:
        return None
    if isinstance(data_type, pa.StructType):
        return {name: _drop_null_fields(item, data_type[name].type) for name, item in value.items() if item is not None}
    if isinstance(data_type, pa.MapType):
        return {name: _drop_null_fields(item, data_type.item_type) for name, item in value}
    if is_ragged(data_type) or pa.types.is_fixed_size_list(data_type):
        return [_drop_null_fields(item, data_type.value_type) for item in value]
    return json.loads(value) if isinstance(data_type, pa.JsonType) else value


def parse_messages(value: Any) -> list[Message]:
    """Return the messages of a conversation without their null values, or raise BadData."""
    messages = parse_objects(value, "a conversation")
    if invalid_messages := [message for message in messages if not isinstance(message.get("role"), str)]:
        raise BadData(f"each message needs a 'role', got the keys {list(invalid_messages[0])}")
    if "assistant" not in (roles := [message["role"] for message in messages]):
        raise BadData(
            f"no message has the role 'assistant', so no token would have a label; the roles are {sorted(set(roles))}: "
            "rename the role, or exclude the row with `where`"
        )
    return [{name: item for name, item in message.items() if item is not None} for message in messages]


def parse_objects(value: Any, description: str) -> list[dict[str, Any]]:
    """Return `value`, a list of objects or its JSON text, as a list of dicts. Raise BadData for anything else."""
    try:
        objects = json.loads(value) if isinstance(value, str) else value
    except ValueError:
        objects = None
    if not isinstance(objects, list) or not all(isinstance(item, dict) for item in objects):
        raise BadData(f"{description} must be a list of objects, got {value!r:.80}")
    return objects
