"""Parsing and formatting of sizes such as `200MB`."""

import re

from mldpfs.errors import InvalidArgument

_PREFIXES = "kmgtp"


def parse_size(size: int | str) -> int:
    """Return `size` in bytes: `200MB` is 200 x 1000^2 and `1TiB` is 1024^4."""
    match = re.fullmatch(rf"(\d{{1,20}}(?:\.\d+)?) *(?:([{_PREFIXES}])(i?))?b?", str(size).strip().lower())
    if not match:
        raise InvalidArgument(f"{size!r} is not a size: pass a number of bytes, or text such as 200MB or 1TiB")
    number, prefix, is_binary = match.groups()
    base = 1024 if is_binary else 1000
    exponent = _PREFIXES.index(prefix) + 1 if prefix else 0
    return int(float(number) * base**exponent)


def format_size(size: float) -> str:
    """Return a size in bytes as text with a decimal prefix, such as `1.5 MB`."""
    power = min((len(str(int(size))) - 1) // 3, len(_PREFIXES))
    return f"{size / 1000**power:.1f} {'kMGTP'[power - 1]}B" if power else f"{int(size)} B"
