"""fsspec's buffered file over the version-checked range reads of one external file."""

from collections.abc import Callable

from fsspec.spec import AbstractBufferedFile

from mldpfs.external.file_info import ExternalFile

_READAHEAD_BYTES = 1 << 16


class SeekableFile(AbstractBufferedFile):  # type: ignore[misc]
    """A read-only file object. `read_range(start, size_bytes)` fetches its bytes."""

    def __init__(self, file: ExternalFile, read_range: Callable[[int, int], memoryview]) -> None:
        self._read_range = read_range
        self.details = {"name": file.url, "size": file.size}  # fsspec would otherwise ask a filesystem
        super().__init__(None, file.url, block_size=_READAHEAD_BYTES)

    def _fetch_range(self, start: int, end: int) -> bytes:
        return bytes(self._read_range(start, end - start)) if end > start else b""
