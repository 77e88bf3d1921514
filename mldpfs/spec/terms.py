"""Terms of use: the value type, and validation of user input for it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date, datetime, timezone
from typing import Any

from mldpfs.errors import InvalidArgument, format_values

_MAX_TEXT_LENGTH = 10_000
_MAX_ITEM_COUNT = 1_000


@dataclass(frozen=True)
class Terms:
    """The terms of use of one name. It is false if no term is set."""

    licence: str | None = None
    purposes: tuple[str, ...] = ()  # empty allows any purpose
    expires: str | None = None  # ISO 8601, in UTC
    personal: tuple[str, ...] = ()  # columns that hold personal data

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Terms":
        """Build terms from their stored form."""
        return cls(
            fields.get("licence"),
            tuple(fields.get("purposes", ())),
            fields.get("expires"),
            tuple(fields.get("personal", ())),
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the stored form, which omits the terms that are not set."""
        fields = {
            "licence": self.licence,
            "purposes": list(self.purposes),
            "expires": self.expires,
            "personal": list(self.personal),
        }
        return {name: value for name, value in fields.items() if value}

    def __bool__(self) -> bool:
        return bool(self.licence or self.purposes or self.expires or self.personal)

    @property
    def deadline(self) -> float:
        """The Unix time at which the terms expire, or infinity."""
        return datetime.fromisoformat(self.expires).timestamp() if self.expires else math.inf

    def get_denial_reason(self, name: str, purpose: str | None) -> str | None:
        """Return why these terms, set on `name`, forbid reading for `purpose`, or None if they allow it."""
        if not self.purposes or purpose in self.purposes:
            return None
        allowed = f"the terms of {name} allow it only for {format_values(self.purposes)}"
        if purpose:
            return f"{allowed}, not for {purpose!r}"
        return f"{allowed}: declare one with `purpose=` or MLDPFS_PURPOSE"


def parse_expiry(expires: str | date) -> str:
    """Return `expires` in ISO 8601 and UTC. A date means its midnight, and a time without a zone is in UTC."""
    try:
        timestamp = datetime.fromisoformat(str(expires).replace("Z", "+00:00"))
        return timestamp.replace(tzinfo=timestamp.tzinfo or timezone.utc).astimezone(timezone.utc).isoformat()
    except (ValueError, OverflowError):
        raise InvalidArgument(
            f"`expires=` must be a date such as 2030-01-31 or 2030-01-31T12:00+01:00, got {expires!r}"
        ) from None


def validate_text(text: str, description: str) -> str:
    """Return `text` if it is a string within the length limit. `description` names it in the error."""
    if not isinstance(text, str):
        raise InvalidArgument(f"{description} must be a string, got {type(text).__name__}")
    if len(text) > _MAX_TEXT_LENGTH:
        raise InvalidArgument(f"{description} must have at most {_MAX_TEXT_LENGTH:,} characters, got {len(text):,}")
    return text


def validate_names(names: str | Iterable[str], description: str) -> tuple[str, ...]:
    """Return the distinct, non-empty names in order. A string counts as one name."""
    names = [names] if isinstance(names, str) else names
    distinct_names = dict.fromkeys(validate_text(name, description) for name in names)
    if len(distinct_names) > _MAX_ITEM_COUNT:
        raise InvalidArgument(
            f"terms list at most {_MAX_ITEM_COUNT:,} purposes or columns, got {len(distinct_names):,}"
        )
    return tuple(name for name in distinct_names if name)
