"""File names as Arrow strings.

A file name is any bytes, and an Arrow string is UTF-8. Each byte that is not part of valid UTF-8 is stored as one of
the last 128 private-use characters; those characters themselves are stored byte by byte, so that no two names collide.
"""

import re

from mldpfs.errors import Corrupt

_ESCAPE_BASE = 0x10FF00
_NEEDS_ESCAPE = re.compile("[\udc80-\udcff\U0010ff80-\U0010ffff]")
_ESCAPED = re.compile("[\U0010ff80-\U0010ffff]")
_SURROGATE_BASE = 0xDC00


def encode_path(path: str) -> str:
    """Convert a path from `os`, which may contain surrogate escapes, to its stored form."""
    return _NEEDS_ESCAPE.sub(
        lambda match: "".join(chr(_ESCAPE_BASE + byte) for byte in match[0].encode(errors="surrogateescape")), path
    )


def decode_path(stored: str) -> str:
    """Convert a stored path to the form that `os` accepts."""
    if stored.isascii():
        return stored
    escaped = _ESCAPED.sub(lambda match: chr(ord(match[0]) - _ESCAPE_BASE + _SURROGATE_BASE), stored)
    return escaped.encode(errors="surrogateescape").decode(errors="surrogateescape")


def check_relative_path(stored: str) -> str:
    """Return `stored`, or raise Corrupt if it could escape the directory that it is joined to."""
    if "\0" in stored or not {"", ".", ".."}.isdisjoint(stored.split("/")):
        raise Corrupt(f"{stored!r} is not a relative file path: this version is malformed")
    return stored
