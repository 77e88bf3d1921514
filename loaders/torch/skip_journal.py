"""The rows that DataLoader workers skip, sent to the training process through a file."""

import os
import tempfile
import weakref
from multiprocessing import reduction
from typing import Any

import msgspec

from mldpfs.stream.skipping.row_log import BatchSkips

_DECODER = msgspec.json.Decoder(tuple[int, BatchSkips])


class SkipJournal:
    """JSON lines in an unlinked file, to which one worker appends. Forked and spawned children share it."""

    def __init__(self, inherited_descriptor: Any = None) -> None:
        if inherited_descriptor is None:
            with tempfile.TemporaryFile() as file:
                self._descriptor = os.dup(file.fileno())
        else:
            self._descriptor = inherited_descriptor.detach()
        self._read_offset = 0
        weakref.finalize(self, os.close, self._descriptor).atexit = False  # exit handlers may still iterate

    def __reduce__(self) -> tuple[Any, ...]:
        return SkipJournal, (reduction.DupFd(self._descriptor),)

    def append(self, iteration: int, skips: BatchSkips) -> None:
        """Record a batch of the loader's `iteration`. Call this before the batch is sent."""
        with open(self._descriptor, "ab", closefd=False) as file:
            file.write(msgspec.json.encode((iteration, skips)) + b"\n")

    def read_new(self) -> list[tuple[int, BatchSkips]]:
        """Return the complete entries that no earlier call returned."""
        data = os.pread(self._descriptor, os.fstat(self._descriptor).st_size - self._read_offset, self._read_offset)
        complete_size = data.rfind(b"\n") + 1
        self._read_offset += complete_size
        return _DECODER.decode_lines(data[:complete_size])
