"""References: `[STORE/]NAME[:PART][@VERSION]`."""

import os
import re
from dataclasses import dataclass
from typing import NamedTuple

from mldpfs.errors import InvalidArgument

_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}"
_TAIL = re.compile(rf"({_NAME})(?::({_NAME}))?(?:@(latest|[0-9]{{1,9}}(?:\.[0-9]{{1,9}}){{0,2}}))?")
_CHAIN_SEPARATOR = re.compile(r"::(?=\w+://)")
# A colon in the authority, then "@" anywhere: a password may contain "/". pathlib collapses "://" to ":/".
_USER_INFO = re.compile(r":(?://|/(?!/))(?:[^/:\[]|\[[0-9A-Fa-f:.]*\]|\[(?![0-9A-Fa-f:.]*\]))*:(.*)@", re.DOTALL)
_PORT_AND_PATH = re.compile(r"[0-9]{1,5}/")
_BUCKET_URL = re.compile(r"(s3a?|gs|gcs|az|abfss?):", re.IGNORECASE)


class Version(NamedTuple):
    """A version number, `SCHEMA.REVISION.PATCH`."""

    schema: int
    revision: int
    patch: int

    @classmethod
    def parse(cls, text: str) -> "Version":
        return cls(*map(int, text.split(".")))

    def __str__(self) -> str:
        return ".".join(map(str, self))


def _truncate_after_last_at(url: str) -> str:
    """Drop the text after the last "@". `_USER_INFO` cannot match there, but would take quadratic time to fail."""
    return url[: url.rfind("@") + 1]


def reject_url_password(url: str, is_store: bool = False) -> None:
    """Raise InvalidArgument, without the URL, if `url` contains a password. URLs are printed and recorded.

    `scheme://a:123/b@c` is ambiguous. It is a port and a path in a file's URL, and is rejected if `is_store`.
    """
    for chained_url in _CHAIN_SEPARATOR.split(url):
        if not (match := _USER_INFO.search(_truncate_after_last_at(chained_url))):
            continue
        may_be_port = _PORT_AND_PATH.match(match[1]) and not _BUCKET_URL.match(chained_url)
        if is_store or not may_be_port:
            hint = "; if it has a port and '@' in its path, pass the port there" if may_be_port else ""
            raise InvalidArgument(
                f"a URL must not contain a password: pass it in storage_options or fsspec's config{hint}"
            )


@dataclass(frozen=True)
class Ref:
    """A parsed reference. Its `str` is `[STORE/]NAME[:PART][@VERSION]`.

    Attributes:
        store: The store's URL or directory, or None for the default store.
        name: The name of the dataset or package.
        part: The name of an annotation or split, or None.
        version: A prefix of a version number, with up to three integers. It is empty for `latest`.
    """

    store: str | None
    name: str
    part: str | None = None
    version: tuple[int, ...] = ()

    @classmethod
    def parse(cls, ref: "RefLike") -> "Ref":
        """Parse a reference.

        Args:
            ref: A string, a path or a `Ref`.

        Returns:
            The parsed reference.

        Raises:
            InvalidArgument: `ref` is malformed or contains a password.
        """
        if isinstance(ref, Ref):
            return ref
        if not isinstance(ref, str | os.PathLike):
            raise InvalidArgument(f"a reference is text such as 'pets@1', not a {type(ref).__name__}")
        text = os.fspath(ref)
        store, slash, tail = text.rpartition("/")
        reject_url_password(store, is_store=True)
        match = _TAIL.fullmatch(tail)
        if not match or store.endswith(":/"):
            reject_url_password(text)
            head = _truncate_after_last_at(text)
            printable = _USER_INFO.sub("://...@", head) + text[len(head) :]
            raise InvalidArgument(
                f"{printable!r} is not a reference: write [STORE/]NAME[:PART][@VERSION], "
                "such as s3://bucket/ml/pets@1.2.0; a name has at most 100 letters, digits, '_', '-' and '.'"
            )
        name, part, version = match.groups()
        numbers = () if version in (None, "latest") else tuple(map(int, version.split(".")))
        return cls(store or slash or None, name, part, numbers)

    @property
    def full_name(self) -> str:
        """`NAME` or `NAME:PART`, which identifies a log."""
        return f"{self.name}:{self.part}" if self.part else self.name

    @property
    def pinned(self) -> bool:
        """Whether the reference has a full version number."""
        return len(self.version) == len(Version._fields)

    def __str__(self) -> str:
        store = "" if self.store is None else self.store.removesuffix("/") + "/"
        return store + self.full_name + ("@" + ".".join(map(str, self.version)) if self.version else "")


RefLike = str | os.PathLike[str] | Ref
