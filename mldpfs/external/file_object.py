"""A remote file as a file object. Its reads are retried, and never mix two versions of it."""

import io
from collections.abc import Iterator
from typing import IO, Any, NamedTuple, cast

from mldpfs.external.file_info import ExternalFile
from mldpfs.external.reader import ExternalFileReader
from mldpfs.runtime.pools import map_with_prefetch

_CHUNK_BYTES, _MAX_PENDING_CHUNKS = 8 << 20, 8


class RemoteFile(NamedTuple):
    """A remote external file, and the reader that fetches it."""

    reader: ExternalFileReader
    file: ExternalFile

    @property
    def is_small(self) -> bool:
        """Whether the file fits in one chunk."""
        return self.file.size <= _CHUNK_BYTES

    def read(self, start: int = 0, size_bytes: int | None = None) -> memoryview:
        """Return up to `size_bytes` bytes from offset `start`: by default, one chunk."""
        stop = min(start + (size_bytes or _CHUNK_BYTES), self.file.size)
        return self.reader.read(self.file, start, max(start, stop))

    def open(self) -> IO[bytes]:
        """Return a seekable file object. A small file is downloaded whole, and a large one by a request per read."""
        if self.is_small:
            return io.BytesIO(self.read())
        from mldpfs.external.seekable_file import SeekableFile  # fsspec is slow to import

        return cast(IO[bytes], SeekableFile(self.file, self.read))

    def open_sequential(self) -> IO[bytes]:
        """Return a non-seekable file object that prefetches chunks over several connections."""
        starts = range(0, self.file.size, _CHUNK_BYTES)
        return io.BufferedReader(_ChunkReader(map_with_prefetch("requests", self.read, starts, _MAX_PENDING_CHUNKS)))


class _ChunkReader(io.RawIOBase):
    """Presents an iterator of chunks as a raw stream."""

    def __init__(self, chunks: Iterator[memoryview]) -> None:
        self._chunks = chunks
        self._unread = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        unread = self._unread or next(self._chunks, self._unread)
        size_bytes = min(len(buffer), len(unread))
        buffer[:size_bytes], self._unread = unread[:size_bytes], unread[size_bytes:]
        return size_bytes
