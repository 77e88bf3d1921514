"""The request headers with which a reader identifies itself to a server."""

import re
from dataclasses import dataclass, field
from urllib.parse import quote

from mldpfs.errors import InvalidArgument
from mldpfs.runtime.environment import read_variable

REF_HEADER = "Mldpfs-Ref"
PURPOSE_HEADER = "Mldpfs-Purpose"  # percent-encoded
AUTHOR_HEADER = "Mldpfs-Author"  # percent-encoded


@dataclass
class ClientIdentity:
    """Who is reading, and why. If `token` or `purpose` is None, the environment variable applies."""

    token: str | None = field(default=None, repr=False)
    purpose: str | None = None
    author: str = ""
    ref: str = ""  # NAME[:PART][@VERSION] being read, so that the server need not search its other versions

    def build_headers(self) -> dict[str, str]:
        """Return the headers for the purpose, author and reference, omitting empty ones. The token is never sent."""
        purpose = read_variable("MLDPFS_PURPOSE", self.purpose)
        headers = {
            PURPOSE_HEADER: quote(purpose, errors="replace"),
            AUTHOR_HEADER: quote(self.author, errors="replace"),
            REF_HEADER: self.ref,
        }
        return {name: value for name, value in headers.items() if value}


def read_token(override: str | None) -> str:
    """Return `override` or else MLDPFS_TOKEN, validated, or "" if neither is set."""
    token = (override or read_variable("MLDPFS_TOKEN")).strip()
    if not re.fullmatch("[!-~]*", token):
        raise InvalidArgument(
            "the token (MLDPFS_TOKEN) must be ASCII without spaces: generate one with `openssl rand -hex 24`"
        )
    return token
