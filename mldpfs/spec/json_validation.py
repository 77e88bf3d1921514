"""Parsing of untrusted JSON from a store in bounded memory, and checks of its format number."""

import json
from collections.abc import Collection
from typing import Annotated, Any

import msgspec

from mldpfs.errors import UnsupportedFormat, format_values

FORMAT = 1  # of log files, and of documents that use no feature
MAX_FORMAT = 2
CLASSES_FEATURE = "classes"
CLUSTERED_FEATURE = "clustered"
PACKING_FEATURE = "packing"
PLAN_FEATURE = "plan"
SAMPLING_FEATURE = "sampling"
_SUPPORTED_FEATURES = frozenset({CLASSES_FEATURE, CLUSTERED_FEATURE, PACKING_FEATURE, PLAN_FEATURE, SAMPLING_FEATURE})
MAX_DOCUMENT_BYTES = 64 << 20
_MAX_VALUE_COUNT = 2_000_000  # each takes up to 200 bytes as a Python object, and as few as 2 in the text

Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]
PositiveCount = Annotated[int, msgspec.Meta(ge=1, lt=1 << 62)]


def is_too_large(data: bytes) -> bool:
    """Return whether the JSON `data` exceeds the limit on bytes or, estimated from its punctuation, on values."""
    if len(data) <= _MAX_VALUE_COUNT:
        return False
    return len(data) > MAX_DOCUMENT_BYTES or sum(map(data.count, (b",", b"[", b"{"))) > _MAX_VALUE_COUNT


def load_document(data: bytes, description: str) -> Any:
    """Parse JSON within the size limits, and check its format number. Raise ValueError if it is malformed."""
    if is_too_large(data):
        raise ValueError(f"it has more than {MAX_DOCUMENT_BYTES:,} bytes or {_MAX_VALUE_COUNT:,} values")
    try:
        document = json.loads(data)  # msgspec would reject the NaN and lone surrogates that `json.dumps` writes
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if isinstance(document, dict) and type(document.get("format")) is int:
        check_format(document, description)
    return document


def matches_type(value: object, expected_type: Any) -> bool:
    """Return whether the parsed JSON `value` has `expected_type`, which is any type that msgspec supports."""
    try:
        msgspec.convert(value, expected_type)
    except ValueError:
        return False
    return True


def describe_format(features: Collection[str]) -> dict[str, Any]:
    """Return the format fields of a document whose reader must implement `features`."""
    return {"format": MAX_FORMAT, "features": sorted(features)} if features else {"format": FORMAT}


def check_format(document: dict[str, Any], description: str) -> None:
    """Raise UnsupportedFormat unless this release implements the format and all features of `document`."""
    if document["format"] > MAX_FORMAT:
        raise UnsupportedFormat(
            f"{description} has format {document['format']}, "
            f"and this mldpfs reads up to format {MAX_FORMAT}: upgrade mldpfs"
        )
    if document["format"] == MAX_FORMAT:
        features = document.get("features")
        if not features or not matches_type(features, list[str]):
            raise UnsupportedFormat(f"{description} has format {MAX_FORMAT} without a list of features: upgrade mldpfs")
        if unknown := sorted(set(features) - _SUPPORTED_FEATURES):
            raise UnsupportedFormat(
                f"{description} requires the unknown feature {format_values(unknown)}: upgrade mldpfs"
            )
