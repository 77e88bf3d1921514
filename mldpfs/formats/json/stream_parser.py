"""An incremental parser that reads JSON text of any length one value at a time, and tracks line numbers."""

import codecs
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from mldpfs.errors import BadData
from mldpfs.formats.input_file import MAX_RECORD_BYTES, InputFile

_NON_WHITESPACE = re.compile(r"[^ \t\r\n]")
_SURROGATE_PREFIX = re.compile(r"\\u[dD][89a-fA-F]")
_ESCAPE = re.compile(r"\\(?:ud[89ab]..\\ud[c-f]..|(?P<lone_surrogate>ud[89a-f]..)|.)", re.IGNORECASE)
_READ_BYTES = 1 << 20
_MAX_TOKEN_LENGTH = 16  # an error this close to the end of the buffer may be a token that continues after it


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return `pairs` as a dict. Raise ValueError for a duplicate key."""
    result = dict(pairs)
    if len(result) < len(pairs):
        [(duplicate_key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {duplicate_key!r:.60} occurs twice in one object")
    return result


_DECODER = json.JSONDecoder(object_pairs_hook=_build_object)


class JsonStreamParser:
    """Parses the UTF-8 `prefix`, which starts at `line_number`, and calls `read(size_bytes)` when it needs more."""

    def __init__(
        self, source: InputFile, read: Callable[[int], bytes], prefix: bytes = b"", line_number: int = 1
    ) -> None:
        self._source = source
        self._read = read
        self._decoder = codecs.getincrementaldecoder("utf-8")()
        self._buffer = self._decoder.decode(prefix)
        self._offset = 0
        self._counted_offset = 0
        self._counted_line_number = line_number  # the line at `_counted_offset`
        self.parsed_length = 0  # the total characters of the values read

    @property
    def line_number(self) -> int:
        """The line of the current position."""
        self._counted_line_number += self._buffer.count("\n", self._counted_offset, self._offset)
        self._counted_offset = self._offset
        return self._counted_line_number

    def make_error(self, cause: object) -> BadData:
        """Return an error that names the file and the current line."""
        return self._source.make_parse_error(f"line {self.line_number:,}", cause)

    def has_buffered_value(self) -> bool:
        """Skip whitespace, and return whether the buffer has more text."""
        match = _NON_WHITESPACE.search(self._buffer, self._offset)
        self._offset = match.start() if match else len(self._buffer)
        return bool(match)

    def peek(self) -> str:
        """Return the next non-whitespace character, or "" at the end of the file."""
        while not self.has_buffered_value():
            if not self._fill_buffer():
                return ""
        return self._buffer[self._offset]

    def read_value(self) -> Any:
        """Parse and return the next value."""
        self.peek()
        while True:
            try:
                value, end_offset = _DECODER.raw_decode(self._buffer, self._offset)
            except json.JSONDecodeError as error:
                if self._can_continue(error.pos) and self._fill_buffer():
                    continue
                raise self._make_syntax_error(error) from None
            except RecursionError:
                raise self.make_error("nested too deep") from None
            except ValueError as error:
                raise self.make_error(error) from None
            is_complete = isinstance(value, dict | list) or end_offset + _MAX_TOKEN_LENGTH < len(self._buffer)
            if is_complete or not self._fill_buffer():
                self._check_surrogates(end_offset)
                self.parsed_length += end_offset - self._offset
                self._offset = end_offset
                return value

    def iter_items(self) -> Iterator[tuple[int, Any]]:
        """Yield the first line number and the value of each item of the next array."""
        for _ in self._iter_members("[", "]"):
            self.peek()
            yield self.line_number, self.read_value()

    def iter_keys(self) -> Iterator[str]:
        """Yield the keys of the next object. The caller must read the value after each."""
        for _ in self._iter_members("{", "}"):
            if self.peek() != '"':
                self._consume_delimiter('"')  # raises
            key = self.read_value()
            self._consume_delimiter(":")
            yield key

    def _iter_members(self, opening: str, closing: str) -> Iterator[None]:
        """Consume the brackets and commas of an array or object, and yield before each member."""
        self._consume_delimiter(opening)
        if self.peek() == closing:
            self._consume_delimiter(closing)
            return
        yield
        while self._consume_delimiter("," + closing) == ",":
            yield

    def _consume_delimiter(self, allowed_characters: str) -> str:
        character = self.peek()
        if not character or character not in allowed_characters:
            raise self.make_error(f"truncated or malformed JSON: expected {' or '.join(map(repr, allowed_characters))}")
        self._offset += 1
        return character

    def _can_continue(self, error_offset: int) -> bool:
        """Return whether more input could resolve a syntax error at `error_offset`."""
        if error_offset + _MAX_TOKEN_LENGTH >= len(self._buffer):
            return True
        if self._buffer[error_offset] != '"':
            return False
        try:  # the decoder reports an unterminated string at its opening quote
            _DECODER.raw_decode(self._buffer, error_offset)
        except json.JSONDecodeError as string_error:
            return string_error.pos == error_offset or string_error.pos + _MAX_TOKEN_LENGTH >= len(self._buffer)
        return False

    def _make_syntax_error(self, error: json.JSONDecodeError) -> BadData:
        cause = f"{error.msg.removesuffix(' at')} at {self._buffer[error.pos : error.pos + 20]!r}"
        # The decoder detects an incomplete line only on a later one, so the error names the value's first line.
        if later_line_count := self._buffer.count("\n", self._offset, error.pos):
            cause += f" on line {self.line_number + later_line_count:,}"
        return self.make_error(f"truncated or malformed JSON ({cause})")

    def _check_surrogates(self, end_offset: int) -> None:
        """Raise BadData if the value that ends at `end_offset` escapes half of a surrogate pair."""
        if _SURROGATE_PREFIX.search(self._buffer, self._offset, end_offset):
            for escape in _ESCAPE.finditer(self._buffer, self._offset, end_offset):
                if escape["lone_surrogate"]:
                    self._offset = escape.start()
                    raise self.make_error(
                        f"{escape[0]} is half of a surrogate pair, which UTF-8 cannot encode: remove it"
                    )

    def _fill_buffer(self) -> bool:
        """Drop the parsed text and read more. Return False at the end of the file."""
        unparsed_length = len(self._buffer) - self._offset
        if unparsed_length > MAX_RECORD_BYTES:
            raise self.make_error(f"a value exceeds the limit of {MAX_RECORD_BYTES >> 30} GiB")
        data = self._read(max(_READ_BYTES, unparsed_length))
        text = self._decoder.decode(data, final=not data)
        if not data:
            return False
        self._counted_line_number = self.line_number
        self._buffer = self._buffer[self._offset :] + text
        self._offset = self._counted_offset = 0
        return True
