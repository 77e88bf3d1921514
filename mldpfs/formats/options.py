"""Options for reading table files, and the parser of type names."""

import codecs
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import pyarrow as pa

from mldpfs.errors import InvalidArgument

_SEPARATOR_ALIASES = {"tab": "\t", "\\t": "\t", "space": " "}
_TYPE_ALIASES = {"int": "int64", "text": "string", "bytes": "binary", "date": "date32", "timestamp": "timestamp[us]"}
_DELIMITER = re.compile(r"[\x01-\t\x0e-\x7f]")  # one ASCII character, except NUL and line breaks


@dataclass(frozen=True)
class ReadOptions:
    """The properties of a table file that it does not state itself. The field names are public keywords."""

    names: Sequence[str] | None = None  # the column names of a CSV file without a header
    header: bool | None = None  # None: True unless `names` is given; an ambiguous first row is rejected
    separator: str | None = None  # None: detected
    quote: str | None = None  # a character or "none". None: '"', and a quote that may be literal text is rejected
    escape: str | None = None  # precedes a quote inside a quoted cell, in files that do not double it
    decimal: str | None = None  # None: a point, and no thousands separators
    encoding: str = "utf-8"
    nulls: Sequence[str] = ()  # cells that mean null, in addition to the empty cell
    keep_empty_rows: bool = False  # whether a line of only separators is a row of nulls
    skip_lines: int = 0
    types: Mapping[str, Any] = field(default_factory=dict)  # {column name: Arrow type or type name}

    def __post_init__(self) -> None:
        if isinstance(self.names, str):
            object.__setattr__(self, "names", self.names.split(","))
        if isinstance(self.nulls, str):
            object.__setattr__(self, "nulls", [self.nulls])
        object.__setattr__(self, "separator", _SEPARATOR_ALIASES.get(self.separator or "", self.separator))
        object.__setattr__(self, "types", {name: parse_type(value) for name, value in self.types.items()})
        self._validate()

    def _validate(self) -> None:
        quote = '"' if self.quote is None else self.quote
        delimiters = [value for value in (self.separator, quote, self.escape) if value is not None and value != "none"]
        if len(set(delimiters)) < len(delimiters) or not all(map(_DELIMITER.fullmatch, delimiters)):
            raise InvalidArgument(
                f"`separator=`, `quote=` and `escape=` must be different single ASCII characters, got {delimiters}"
            )
        if self.decimal not in (None, ".", ","):
            raise InvalidArgument(f"`decimal=` must be '.' or ',', got {self.decimal!r}")
        if not isinstance(self.skip_lines, int) or self.skip_lines < 0:
            raise InvalidArgument(f"`skip_lines=` must be a non-negative integer, got {self.skip_lines!r}")
        if self.header is False and not self.names:
            raise InvalidArgument("`header=False` requires the column names: pass `names=`")
        try:
            "".encode(codecs.lookup(self.encoding).name)
        except LookupError:
            raise InvalidArgument(
                f"`encoding=` must be a text encoding, such as utf-8, cp1252 or utf-16, got {self.encoding!r}"
            ) from None

    @classmethod
    def pop_from_arguments(cls, arguments: dict[str, Any]) -> "ReadOptions":
        """Remove the read options from the keyword `arguments` and return them. None selects the default."""
        values = {option.name: arguments.pop(option.name, None) for option in fields(cls)}
        return cls(**{name: value for name, value in values.items() if value is not None})


def parse_type(type_name: Any) -> pa.DataType:
    """Return the Arrow type for a name such as `list<int32>`. An Arrow type is returned unchanged."""
    if isinstance(type_name, pa.DataType):
        return type_name
    text = str(type_name).strip()
    try:
        if match := re.fullmatch(r"list<(.+)>(?:\[([0-9]{1,9})\])?", text):
            return pa.list_(parse_type(match[1]), int(match[2] or -1))
        if match := re.fullmatch(r"decimal(?:128)?\(([0-9]{1,2}), ?([0-9]{1,2})\)", text):
            return pa.decimal128(int(match[1]), int(match[2]))
        if match := re.fullmatch(r"timestamp\[(\w+), ?tz=(.+)\]", text):
            return pa.timestamp(match[1], match[2])
        return pa.type_for_alias(_TYPE_ALIASES.get(text, text))
    except ValueError:
        raise InvalidArgument(
            f"unknown type {type_name!r}: use a name such as string, binary, bool, int32, float32, date, "
            "timestamp[s], timestamp[ms, tz=UTC], decimal(10,2), list<int32> or list<float32>[784]"
        ) from None
