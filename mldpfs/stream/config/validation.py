"""Checks that the option classes share."""

from numbers import Integral

from mldpfs.errors import InvalidArgument


def check_integer(name: str, value: object, minimum: int = 1, maximum: int = 1 << 62, optional: bool = True) -> None:
    """Raise InvalidArgument unless `value` is an integer from `minimum` to `maximum`, or None where `optional`."""
    if optional and value is None:
        return
    if not isinstance(value, Integral) or isinstance(value, bool) or not minimum <= int(value) <= maximum:
        raise InvalidArgument(f"{name} must be an integer from {minimum} to {maximum:,}, got {value!r}")
