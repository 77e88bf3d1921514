"""A value of any size that one process writes and others read, without locks."""

import os
import struct
import tempfile
import time
import weakref
from multiprocessing import reduction
from typing import Any, Generic, TypeVar

import msgspec
import xxhash

T = TypeVar("T")

_HEADER = struct.Struct("<QQ")  # the size and the checksum of the message
_READ_TIMEOUT_SECONDS = 2.0
_RETRY_SECONDS = 0.001


class Mailbox(Generic[T]):
    """Holds the last message written, as JSON in an unlinked file. Forked and spawned children share it.

    A read that overlaps a write fails the checksum and is retried, so a killed writer blocks nobody.
    """

    def __init__(self, message_type: type[T], inherited_descriptor: Any = None) -> None:
        self._message_type = message_type
        if inherited_descriptor is None:
            with tempfile.TemporaryFile() as file:
                self._descriptor = os.dup(file.fileno())
        else:
            self._descriptor = inherited_descriptor.detach()
        weakref.finalize(self, os.close, self._descriptor).atexit = False  # exit handlers may still iterate

    def __reduce__(self) -> tuple[Any, ...]:
        return Mailbox, (self._message_type, reduction.DupFd(self._descriptor))

    def write(self, message: T) -> None:
        """Replace the message."""
        payload = msgspec.json.encode(message)
        os.pwrite(self._descriptor, _HEADER.pack(len(payload), xxhash.xxh3_64_intdigest(payload)) + payload, 0)

    def read(self) -> T | None:
        """Return the last message, or None if there is none or its writer died while writing it."""
        deadline = time.monotonic() + _READ_TIMEOUT_SECONDS
        while data := os.pread(self._descriptor, os.fstat(self._descriptor).st_size, 0):
            if len(data) >= _HEADER.size:
                size_bytes, checksum = _HEADER.unpack_from(data)
                payload = data[_HEADER.size : _HEADER.size + size_bytes]
                if xxhash.xxh3_64_intdigest(payload) == checksum:
                    return msgspec.json.decode(payload, type=self._message_type)
            if time.monotonic() > deadline:
                break
            time.sleep(_RETRY_SECONDS)
        return None
