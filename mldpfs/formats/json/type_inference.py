"""Arrow types for JSON values. Values that no other type holds unchanged get the JSON extension type."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

import pyarrow as pa

from mldpfs.arrow.float_cast import cast_without_overflow
from mldpfs.arrow.json_type import JSON, contains_json, is_json
from mldpfs.arrow.types import get_decoded_type, get_innermost_type, is_list_like, is_text, replace_types
from mldpfs.errors import BadData
from mldpfs.formats.base_reader import MAX_EXACT_FLOAT_INTEGER, FormatReader, is_written_as_text, log
from mldpfs.formats.input_file import InputFile
from mldpfs.formats.json.arrays import JsonPath, encode_json, is_tool_arguments
from mldpfs.table.write.layout import MAX_COLUMNS, MAX_NESTING_DEPTH

_MAX_STRUCT_FIELDS = 1000  # a nested object with more keys is a lookup table, not a record
_CATEGORIES = {dict: "objects", list: "lists", str: "text", float: "floats", int: "integers", bool: "booleans"}
_BEYOND_FLOAT64 = "integers beyond 2^53"
_BEYOND_INT64 = "integers beyond 2^63"
_DIFFERENT_KEYS = "objects with different keys"
_SCALAR_TYPES = {
    frozenset(): pa.null(),
    frozenset({"text"}): pa.string(),
    frozenset({"booleans"}): pa.bool_(),
    frozenset({"integers"}): pa.int64(),
    frozenset({"integers", _BEYOND_FLOAT64}): pa.int64(),
    frozenset({"floats"}): pa.float64(),
    frozenset({"floats", "integers"}): pa.float64(),
}


def _is_nested_too_deep(value: Any, depth: int) -> bool:
    """Return whether `value`, which is `depth` levels below its row, has a value below the maximum depth."""
    if depth > MAX_NESTING_DEPTH:
        return True
    if isinstance(value, dict):
        value = list(value.values())
    return isinstance(value, list) and any(_is_nested_too_deep(child, depth + 1) for child in value)


def _extract_keys(observations: Iterable[Any]) -> list[str]:
    return [observation[0] for observation in observations if isinstance(observation, tuple)]


class JsonTypedReader(FormatReader):
    """Type inference for readers of JSON.

    `type_observations` is indexed by JsonPath. A path's observations are the categories of its values, and each key of
    its objects as a 1-tuple.
    """

    preserves_objects = True  # whether a nested object must keep its own keys and number types

    def convert_objects(
        self, source: InputFile, numbered_objects: list[tuple[int, dict[str, Any]]], path: JsonPath = ()
    ) -> pa.Array:
        """Record the observations of the (line number, object) pairs at `path`, and return a struct array."""
        objects = [value for _, value in numbered_objects]
        try:
            self.record_values(source, objects, path)
        except BadData:
            for line_number, value in numbered_objects:
                if _is_nested_too_deep(value, len(path)):
                    cause = f"a value is nested more than {MAX_NESTING_DEPTH} deep"
                    raise source.make_parse_error(f"line {line_number:,}", cause) from None
            raise
        for text_path in self.find_text_paths():
            if text_path[: len(path)] == path:
                objects = self._encode_as_text(objects, text_path, len(path))
        data_type = self.infer_type(path)
        array = pa.array(objects, replace_types(data_type, _get_json_storage_type))
        return array.cast(data_type) if contains_json(data_type) else array

    def record_values(self, source: InputFile, values: list[Any], path: JsonPath = ()) -> None:
        """Record the observations of `values`, which are all at `path`, and of their children."""
        if len(path) > MAX_NESTING_DEPTH:
            raise source.make_parse_error("", f"the column {path[0]!r} is nested more than {MAX_NESTING_DEPTH} deep")
        observations = self.type_observations.setdefault(path, {})
        had_values, had_objects = bool(observations), "objects" in observations
        was_text, was_json = self._is_stored_as_text(path), self._is_json_encoded(path)
        classes = set(map(type, values))

        def select_values(value_class: type) -> list[Any]:
            if value_class not in classes:
                return []
            return values if len(classes) == 1 else [value for value in values if type(value) is value_class]

        observations.update(dict.fromkeys(name for value_class, name in _CATEGORIES.items() if value_class in classes))
        if integers := select_values(int):
            max_magnitude = max(max(integers), -1 - min(integers))
            if max_magnitude >= MAX_EXACT_FLOAT_INTEGER:
                observations[_BEYOND_INT64 if max_magnitude >= 2**63 else _BEYOND_FLOAT64] = None
        objects = [] if was_text else select_values(dict)
        keys = dict.fromkeys(chain.from_iterable(objects))
        if objects and path:
            earlier_keys = self._get_keys(path)
            key_count = len({*keys, *earlier_keys})
            if min(map(len, objects)) < key_count or (had_objects and len(earlier_keys) < key_count):
                observations[_DIFFERENT_KEYS] = None
        observations.update(dict.fromkeys((key,) for key in keys))
        if not path and len(observations) > MAX_COLUMNS:
            raise source.make_parse_error("", f"its rows have more than {MAX_COLUMNS:,} different keys")
        if self._is_stored_as_text(path):
            self.needs_reparse |= had_values and (not was_text or was_json != self._is_json_encoded(path))
            return
        for key in keys:
            self.record_values(source, [value.get(key) for value in objects], (*path, key))
        if list in classes:
            self.record_values(source, list(chain.from_iterable(select_values(list))), (*path, None))

    def infer_type(self, path: JsonPath) -> pa.DataType:
        """Return the type of the values at `path`."""
        if self._is_stored_as_text(path):
            return JSON if self._is_json_encoded(path) and not self._is_declared_text(path) else pa.string()
        categories = self._get_categories(path)
        if categories == {"objects"}:
            return pa.struct([(key, self.infer_type((*path, key))) for key in self._get_keys(path)])
        return pa.list_(self.infer_type((*path, None))) if categories == {"lists"} else _SCALAR_TYPES[categories]

    def merge_observations(self, other: FormatReader) -> None:
        for path, other_observations in other.type_observations.items():
            observations = self.type_observations.get(path, {})
            both_have_objects = "objects" in observations and "objects" in other_observations
            if both_have_objects and set(self._get_keys(path)) != set(_extract_keys(other_observations)):
                observations[_DIFFERENT_KEYS] = None
        super().merge_observations(other)

    def find_text_paths(self) -> list[JsonPath]:
        """Return the outermost paths whose values are stored as text or JSON."""
        paths = dict.fromkeys(path for path in self.type_observations if self._is_stored_as_text(path))
        return [path for path in paths if not any(path[:depth] in paths for depth in range(len(path)))]

    def infer_fields(self) -> list[pa.Field]:
        for path in self.find_text_paths():
            if path[0] not in self.target_types and self._get_categories(path) != {"objects"}:
                log.warning(
                    "%r is stored as %s, because it contains %s",
                    "".join("[]" if key is None else f".{key}" for key in path)[1:],
                    "JSON" if self._is_json_encoded(path) else "text",
                    " and ".join(sorted(self._get_categories(path))),
                )
        return list(self.infer_type(())) if self._get_keys(()) else []

    def convert_column(self, column: pa.ChunkedArray, field: pa.Field) -> pa.ChunkedArray:
        value_type = get_innermost_type(field.type)
        parses_text = is_text(column.type) and (is_written_as_text(value_type) or value_type == pa.uint64())
        rounds_floats = get_innermost_type(column.type) == pa.float64() and pa.types.is_floating(value_type)
        if parses_text or rounds_floats:
            return cast_without_overflow(column, field.type)
        return super().convert_column(column, field)

    def _get_keys(self, path: JsonPath) -> list[str]:
        return _extract_keys(self.type_observations.get(path, ()))

    def _get_categories(self, path: JsonPath) -> frozenset[str]:
        observations = self.type_observations.get(path, ())
        categories = (*_CATEGORIES.values(), _BEYOND_FLOAT64, _BEYOND_INT64)
        return frozenset(category for category in categories if category in observations)

    def _get_declared_type(self, path: JsonPath) -> pa.DataType | None:
        """Return the type that `target_types` gives the values at `path`, if any."""
        data_type = self.target_types.get(path[0] or "") if path else None
        for key in path[1:]:
            if data_type is None:
                break
            if key is None:
                data_type = data_type.value_type if is_list_like(data_type) and not pa.types.is_map(data_type) else None
            else:
                has_field = pa.types.is_struct(data_type) and data_type.get_field_index(key) >= 0
                data_type = data_type.field(key).type if has_field else None
        return data_type

    def _is_declared_text(self, path: JsonPath) -> bool:
        data_type = self._get_declared_type(path)
        return data_type is not None and is_text(get_decoded_type(data_type))

    def _is_json_encoded(self, path: JsonPath) -> bool:
        """Return whether strings at `path` are quoted, if its values are stored as text."""
        if not self._get_categories(path).isdisjoint({"objects", "lists"}) or is_json(self._get_declared_type(path)):
            return True
        is_in_object = any(key is not None for key in path[1:])
        return self.preserves_objects and is_in_object and not self._is_declared_text(path)

    def _is_stored_as_text(self, path: JsonPath) -> bool:
        """Return whether the values at `path` must be encoded as text or JSON."""
        if not path:
            return False
        categories, declared_type = self._get_categories(path), self._get_declared_type(path)
        if is_json(declared_type):
            return True
        if categories <= {"text"}:
            return False
        if self._is_declared_text(path):
            return True
        preserves_values = self.preserves_objects and declared_type is None
        if categories == {"objects"}:
            key_count = len(self._get_keys(path))
            has_different_keys = _DIFFERENT_KEYS in self.type_observations[path]
            if preserves_values and (has_different_keys or not key_count or is_tool_arguments(path)):
                return True
            return key_count > _MAX_STRUCT_FIELDS
        if categories == {"floats", "integers"}:
            return preserves_values and len(path) > 1 and path[-1] is not None
        return categories != {"lists"} and categories not in _SCALAR_TYPES

    def _encode_as_text(self, values: Iterable[Any], path: JsonPath, depth: int) -> list[Any]:
        """Return copies of `values`, which are at `path[:depth]`, with the values at `path` encoded as text."""
        quotes_strings = self._is_json_encoded(path)

        def encode_value(value: Any, depth: int) -> Any:
            if value is None:
                return None
            if depth == len(path):
                return value if isinstance(value, str) and not quotes_strings else encode_json(value)
            if (key := path[depth]) is None:
                return [encode_value(item, depth + 1) for item in value]
            return {**value, key: encode_value(value.get(key), depth + 1)}

        return [encode_value(value, depth) for value in values]


def _get_json_storage_type(data_type: pa.DataType) -> pa.DataType:
    return data_type.storage_type if is_json(data_type) else data_type
