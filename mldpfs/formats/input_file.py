"""A local or remote input file, with decompression, text decoding and parse errors that name it."""

import codecs
import io
import lzma
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import IO, Any, AnyStr

import pyarrow as pa

from mldpfs.errors import BadData, MldpfsError
from mldpfs.external.file_object import RemoteFile
from mldpfs.external.urls import strip_url_query
from mldpfs.formats.hidden_files import is_skipped_name
from mldpfs.formats.registry import split_codec
from mldpfs.runtime.pools import map_with_prefetch

MAX_RECORD_BYTES = 1 << 30
ENCODING_REMEDY = (
    'pass the file\'s encoding, such as `encoding="cp1252"` or `encoding="utf-16"`; '
    "a compressed file needs its suffix, such as .gz"
)
_MAX_PREFETCHED_FILES = 16
_MAX_POINTER_BYTES = 1024  # the limit in Git LFS's specification
_POINTER_PREFIXES = {
    b"version https://git-lfs.github.com/spec/": ("Git LFS", "git lfs pull"),
    b"/annex/objects/": ("git-annex", "git annex get"),
}


@dataclass(frozen=True)
class InputFile:
    """One file to read as a table."""

    path: str  # an absolute path or a URL
    columns: Mapping[str, Any] = field(default_factory=dict)  # added to every row, such as a pattern's captures
    remote: RemoteFile | None = None
    content: memoryview | None = field(default=None, repr=False)  # replaces `remote` after a prefetch
    given_path: str | None = None  # the user's argument and the path below it; only this part names partitions
    include_hidden: bool = False

    def __str__(self) -> str:
        return strip_url_query(self.path)

    @property
    def codec(self) -> str | None:
        """The compression that the file's suffix names."""
        return split_codec(self.path)[1]

    def is_hidden_member(self, member_path: str) -> bool:
        """Return whether to skip this member of an archive, as the same path in a directory would be skipped."""
        return not self.include_hidden and any(map(is_skipped_name, member_path.split("/")))

    def open(self) -> IO[bytes]:
        """Open the stored bytes as a seekable file."""
        file: IO[bytes]
        if self.remote:
            file = self.remote.open()
        else:
            file = pa.OSFile(self.path) if self.content is None else io.BytesIO(self.content)
        self._reject_pointer(file)
        return file

    def _reject_pointer(self, file: IO[bytes]) -> None:
        """Raise BadData if `file` is a pointer to content that Git has not downloaded."""
        file.seek(0, io.SEEK_END)
        size_bytes = file.tell()
        file.seek(0)
        if size_bytes < _MAX_POINTER_BYTES:
            content = file.read(size_bytes)
            file.seek(0)
            for prefix, (tool, command) in _POINTER_PREFIXES.items():
                if content.startswith(prefix) and (tool == "Git LFS" or content.count(b"\n") <= 1):
                    file.close()
                    raise self.make_parse_error("", f"this is a {tool} pointer, not the data: run `{command}` first")

    @contextmanager
    def open_decompressed(self, codec: str | None = None, prefetch: bool = True) -> Iterator[IO[bytes]]:
        """Open the content, decompressed with `codec` or else by the suffix.

        With `prefetch`, a large remote file is downloaded ahead of the reads.
        """
        codec = codec or self.codec
        remote = self.remote
        with remote.open_sequential() if remote and prefetch and not remote.is_small else self.open() as file:
            if codec is None:
                yield file
            else:
                with lzma.open(file) if codec == "xz" else pa.CompressedInputStream(file, codec) as decompressed:
                    yield decompressed

    @contextmanager
    def open_utf8(self, encoding: str) -> Iterator[IO[bytes]]:
        """Open the text as UTF-8 without a byte-order mark.

        A UnicodeError in the `with` block becomes BadData with the line number. A UTF-8 file passes through
        unchanged, so the caller's parser must validate it.
        """
        try:
            with self.open_decompressed() as file:
                stream = file if isinstance(file, pa.NativeFile) else pa.PythonFile(file, "r")
                utf8_file = io.BufferedReader(pa.transcoding_input_stream(stream, encoding, "utf-8"))
                if utf8_file.peek(len(codecs.BOM_UTF8)).startswith(codecs.BOM_UTF8):
                    utf8_file.read(len(codecs.BOM_UTF8))
                yield utf8_file
        except UnicodeError:
            location = f"line {self._find_undecodable_line(encoding):,}"
            raise self.make_parse_error(location, f"the text is not valid {encoding}: {ENCODING_REMEDY}") from None

    def _find_undecodable_line(self, encoding: str) -> int:
        """Read the file again, and return the number of the first line that is invalid in `encoding`."""
        decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
        line_number = 1
        with self.open_decompressed() as file, suppress(UnicodeError):
            while block := file.read(1 << 16):
                state = decoder.getstate()
                try:
                    line_number += decoder.decode(block).count("\n")
                except UnicodeError:  # decode the block again, up to the invalid byte
                    decoder.setstate(state)
                    for byte in block:
                        line_number += decoder.decode(bytes([byte])).count("\n")
        has_pending_carriage_return = decoder.getstate()[1] & 1
        return line_number + has_pending_carriage_return

    def read_lines(self, file: IO[AnyStr], size: int, line_number: int) -> AnyStr:
        """Read `size` bytes or characters, and the rest of that line. `line_number` is the position of `file`."""
        text = file.read(size)
        text += file.readline(MAX_RECORD_BYTES)
        if len(text) > MAX_RECORD_BYTES:
            cause = f"a line exceeds the limit of {MAX_RECORD_BYTES >> 30} GiB"
            raise self.make_parse_error(f"after line {line_number:,}", cause)
        return text

    def make_parse_error(self, location: str, cause: object) -> BadData:
        """Return an error that names this file and `location`, such as "line 3", which may be empty."""
        prefix = f"{self}, {location}" if location else str(self)
        return BadData(f"{prefix}: {str(cause).strip()}")

    @contextmanager
    def wrap_parse_errors(self, get_location: Callable[[], str] = lambda: "") -> Iterator[None]:
        """Convert a parser's or decompressor's error to BadData that names this file and `get_location()`."""
        try:
            yield
        except (MldpfsError, FileNotFoundError, PermissionError, ConnectionError, TimeoutError):
            raise
        except (pa.ArrowException, OSError, EOFError, UnicodeError, lzma.LZMAError, zlib.error) as error:
            cause = f"truncated or malformed ({str(error).strip()[:300]})"
            raise self.make_parse_error(get_location(), cause) from error


def prefetch_small_files(sources: Sequence[InputFile]) -> Iterator[InputFile]:
    """Yield `sources` in order. Small remote files are downloaded concurrently, because latency dominates them."""

    def fetch_if_small(source: InputFile) -> InputFile:
        remote = source.remote
        return replace(source, remote=None, content=remote.read()) if remote and remote.is_small else source

    if not any(source.remote for source in sources):
        return iter(sources)
    return map_with_prefetch("requests", fetch_if_small, sources, _MAX_PREFETCHED_FILES)
