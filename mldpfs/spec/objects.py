"""Objects: immutable bytes, named by their hash."""

import re
from typing import NamedTuple

import pyarrow as pa
import xxhash
from blake3 import blake3

from mldpfs.arrow.arrays import Bytes, BytesLike, as_bytes
from mldpfs.errors import BadData, Corrupt

MAX_OBJECT_BYTES = 2**31 - 1
MAX_DECOMPRESSED_BYTES = 256 << 20  # limits the memory that a compression bomb can consume
_SAMPLE_BYTES = 128 << 10
_ID = re.compile(r"([0-9a-f]{64})(?:-([0-9]{1,9}))?:([0-9]{1,10}):([0-9]{1,10}):([0-9a-f]{16})")


def compute_checksum(data: BytesLike) -> int:
    """Return the XXH3-64 of `data`, a fast hash that detects corruption."""
    return xxhash.xxh3_64_intdigest(memoryview(data))  # type: ignore[arg-type]


def compute_digest(data: BytesLike) -> str:
    """Return the BLAKE3 of `data` in hex, the cryptographic hash that names objects."""
    return blake3(memoryview(data)).hexdigest()  # type: ignore[arg-type]


class ObjectId(NamedTuple):
    """The name of an object, with the sizes and checksum needed to read and verify it."""

    digest: str  # of the stored bytes
    generation: int  # above 0 only where gc had condemned the earlier names
    size: int  # stored; below uncompressed_size if and only if the object is compressed
    uncompressed_size: int
    checksum: int  # of the uncompressed bytes

    @classmethod
    def parse(cls, text: str) -> "ObjectId":
        """Parse `NAME:SIZE:PLAIN_SIZE:CHECKSUM`. Raise Corrupt if it is malformed or exceeds the size limits."""
        if match := _ID.fullmatch(text):
            object_id = cls(match[1], int(match[2] or 0), int(match[3]), int(match[4]), int(match[5], 16))
            max_size = MAX_DECOMPRESSED_BYTES if object_id.is_compressed else MAX_OBJECT_BYTES
            if object_id.size <= object_id.uncompressed_size <= max_size:
                return object_id
        raise Corrupt(f"{text[:120]!r} is not a valid object id: the version's metadata is corrupt")

    @property
    def is_compressed(self) -> bool:
        return self.size != self.uncompressed_size

    @property
    def name(self) -> str:
        return f"{self.digest}-{self.generation}" if self.generation else self.digest

    @property
    def path(self) -> str:
        return f"objects/{self.digest[:2]}/{self.name}"

    def __str__(self) -> str:
        return f"{self.name}:{self.size}:{self.uncompressed_size}:{self.checksum:016x}"


def encode_object(data: Bytes, max_compression_ratio: float) -> tuple[ObjectId, Bytes]:
    """Return the id and stored bytes of `data`.

    It is compressed if that shrinks it below `max_compression_ratio` of its size. A ratio of 0 disables compression.
    """
    if len(data) > MAX_OBJECT_BYTES:
        raise BadData(f"a row of {len(data):,} bytes is over the limit of 2 GiB: import such data as files")
    stored = data
    if (
        max_compression_ratio
        and len(data) <= MAX_DECOMPRESSED_BYTES
        and _is_sample_compressible(data, max_compression_ratio)
    ):
        compressed = as_bytes(pa.compress(data, "zstd"))
        if len(compressed) < max_compression_ratio * len(data):
            stored = compressed
    return ObjectId(compute_digest(stored), 0, len(stored), len(data), compute_checksum(data)), stored


def _is_sample_compressible(data: Bytes, max_ratio: float) -> bool:
    """Estimate from evenly spaced slices whether compressing `data` pays. Small data is always tried."""
    slice_count = 16
    if len(data) <= 4 * _SAMPLE_BYTES:
        return True
    sample = (
        data[: len(data) // slice_count * slice_count]
        .reshape(slice_count, -1)[:, : _SAMPLE_BYTES // slice_count]
        .ravel()
    )
    return len(pa.compress(sample, "zstd")) < max_ratio * len(sample)


def decode_object(object_id: ObjectId, stored: Bytes) -> Bytes:
    """Verify the `stored` bytes against the digest, and return them uncompressed."""
    if compute_digest(stored) != object_id.digest:
        raise make_corrupt_object_error(object_id)
    if not object_id.is_compressed:
        return stored
    try:
        return as_bytes(pa.decompress(stored, object_id.uncompressed_size, "zstd"))
    except OSError as error:
        raise make_corrupt_object_error(object_id) from error


def make_corrupt_object_error(object_id: ObjectId, state: str = "corrupt") -> Corrupt:
    """Return the error for an object that is in `state`, such as "missing", in the store."""
    return Corrupt(f"{object_id.path} is {state} in the store: restore it from a backup")
