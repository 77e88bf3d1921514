"""Redacted packs: a server replaces with zeros the bytes that no live, permitted version lists."""

from collections.abc import Iterable

import numpy as np

from mldpfs.arrow.arrays import Bytes
from mldpfs.errors import NotPermitted
from mldpfs.spec.objects import ObjectId

REDACTED_DIRECTORY = "redacted"

ByteRange = tuple[int, int]


class PackRedacted(NotPermitted):
    """The server does not send this pack whole. Read its extents by range, and verify their chunk checksums."""


def get_redacted_path(pack: ObjectId) -> str:
    """Return the path of the redacted pack in a served store."""
    return f"{REDACTED_DIRECTORY}/{pack.name}"


def merge_ranges(byte_ranges: Iterable[ByteRange]) -> list[ByteRange]:
    """Return the union of `byte_ranges` as sorted ranges that neither overlap nor touch."""
    merged: list[ByteRange] = []
    for start, stop in sorted(byte_ranges):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], stop)
        else:
            merged.append((start, stop))
    return merged


def redact_range(data: Bytes, listed_ranges: Iterable[ByteRange], start: int, stop: int) -> Bytes:
    """Return a copy of `data[start:stop]` with zeros outside `listed_ranges`."""
    redacted = np.zeros(stop - start, np.uint8)
    for listed_start, listed_stop in listed_ranges:
        copy_start, copy_stop = max(listed_start, start), min(listed_stop, stop)
        if copy_start < copy_stop:
            redacted[copy_start - start : copy_stop - start] = data[copy_start:copy_stop]
    return redacted
