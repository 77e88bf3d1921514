"""An Arrow IPC file that is served from the rows' own buffers, without copying them."""

import io
from bisect import bisect_right
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa

from mldpfs.arrow.arrays import Bytes, as_bytes
from mldpfs.errors import Corrupt


class _BufferSink(io.RawIOBase):
    """A file object that collects references to the written buffers."""

    def __init__(self) -> None:
        self.written: list[Bytes] = []

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self.written.append(as_bytes(data))
        return len(data)


class VirtualArrowFile:
    """A sequence of buffers that reads as one Arrow IPC file."""

    def __init__(self, rows: pa.Table, size: int | None = None) -> None:
        """Lay out `rows`, padded to `size` with zeros between the batch and the footer, which readers skip."""
        sink = _BufferSink()
        with pa.ipc.new_file(sink, rows.schema) as writer:
            writer.write_table(rows.unify_dictionaries().combine_chunks())
            body, sink.written = sink.written, []
        # Closing wrote the end-of-stream marker, the footer, the footer's length and the magic bytes.
        trailer = np.concatenate(sink.written)
        footer_offset = len(trailer) - 10 - int.from_bytes(trailer[-10:-6].tobytes(), "little")
        required_bytes = sum(map(len, body)) + len(trailer)
        self.size = size or required_bytes
        if required_bytes > self.size:
            raise Corrupt("a block's rows are larger than this version's manifest says")
        self._buffers = [
            *body,
            trailer[:footer_offset],
            np.broadcast_to(np.uint8(0), self.size - required_bytes),
            trailer[footer_offset:],
        ]
        self._offsets = [0, *accumulate(map(len, self._buffers))]

    def read(self, offset: int, size: int) -> Bytes:
        offset, stop = min(offset, self.size), min(offset + size, self.size)
        first_index = min(bisect_right(self._offsets, offset), len(self._buffers)) - 1
        slices = [
            self._buffers[index][max(offset - self._offsets[index], 0) : stop - self._offsets[index]]
            for index in range(first_index, min(bisect_right(self._offsets, max(stop - 1, offset)), len(self._buffers)))
        ]
        return np.ascontiguousarray(slices[0]) if len(slices) == 1 else np.concatenate(slices)
