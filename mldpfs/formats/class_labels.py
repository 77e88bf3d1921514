"""Consistency of Hugging Face `ClassLabel` columns, which store integers and list their names in schema metadata."""

import json
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from mldpfs.errors import BadData, format_values


class ClassLabelNames:
    """Checks that the schemas of rows that will be joined give each class number the same name."""

    def __init__(self) -> None:
        self._names_by_column: dict[str, tuple[list[str], str]] = {}
        self._checked_metadata: set[bytes] = set()

    def check_schema(self, schema: pa.Schema, origin: str) -> None:
        """Raise BadData if `schema` disagrees with an earlier one. `origin` names it in the message."""
        metadata = (schema.metadata or {}).get(b"huggingface")
        if metadata is None or metadata in self._checked_metadata:
            return
        self._checked_metadata.add(metadata)
        for column, names in _parse_class_names(metadata):
            if column.partition(".")[0] not in schema.names and column not in schema.names:
                continue
            first_names, first_origin = self._names_by_column.setdefault(column, (names, origin))
            if names != first_names:
                raise BadData(
                    f"the ClassLabel column {column!r} has the names {format_values(names)} in {origin}, and "
                    f"{format_values(first_names)} in {first_origin}, so its numbers mean different classes: give both "
                    "the same names with Dataset.align_labels_with_mapping, or store the names as text"
                )


def _parse_class_names(metadata: bytes) -> list[tuple[str, list[str]]]:
    """Return the dotted path and the class names of each ClassLabel in the `huggingface` metadata."""
    try:
        return list(_find_class_names(json.loads(metadata)["info"]["features"], ()))
    except (ValueError, KeyError, TypeError, RecursionError):  # metadata in another layout names no classes
        return []


def _find_class_names(feature: Any, path: tuple[str, ...]) -> Iterator[tuple[str, list[str]]]:
    if isinstance(feature, list):
        for item in feature:
            yield from _find_class_names(item, path)
    elif isinstance(feature, dict):
        if feature.get("_type") == "ClassLabel":
            yield ".".join(path), list(feature["names"])
        elif isinstance(feature.get("_type"), str):
            yield from _find_class_names(feature.get("feature"), path)
        else:
            for name, child in feature.items():
                yield from _find_class_names(child, (*path, name))
