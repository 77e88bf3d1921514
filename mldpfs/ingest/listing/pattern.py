"""Patterns of paths: `*`, `?`, `[abc]` and `**` as in a glob, and `{name}` to capture part of a path as a column."""

import re
import unicodedata

import pyarrow as pa
import pyarrow.compute as pc

from mldpfs.errors import InvalidArgument
from mldpfs.spec.path_encoding import encode_path

MAX_PATTERN_LENGTH = 4096
_TOKEN = re.compile(r"\{([^{}]*)\}|\*\*/|\*+|\?|\[[!^]?[^/\]]+\]|.", re.DOTALL)
# The captures that match only digits, and their usual widths.
SPAN_CAPTURE_WIDTHS = {"SPAN": None, "VERSION": None, "YYYY": "4", "MM": "2", "DD": "2"}
_CAPTURE = re.compile(r"([A-Za-z_][A-Za-z0-9_]*)(?::([1-9][0-9]?))?")


class Pattern:
    """A path pattern, matched by RE2 in linear time. In a glob (`captures=False`), braces are literal.

    Unless `include_hidden`, only a literal dot matches the dot that starts a name. RE2 has no lookahead, so that dot is
    replaced by NUL, which no path contains and no wildcard matches. With `descendants`, paths under a match also match.
    """

    def __init__(
        self, text: str, captures: bool = True, include_hidden: bool = False, descendants: bool = False
    ) -> None:
        self._include_hidden = include_hidden
        self.text = text
        self.capture_names: list[str] = []
        if not 0 < len(text) <= MAX_PATTERN_LENGTH:
            raise InvalidArgument(f"a pattern has 1 to {MAX_PATTERN_LENGTH:,} characters, got {len(text):,}")
        tokens = _TOKEN.finditer(encode_path(text.removeprefix("./")))
        self._regex = "(?s)^" + "".join(self._translate(token, captures) for token in tokens)
        self._regex += "(?:/.*)?$" if descendants else "$"
        try:
            self.matches(pa.array([""]))
        except pa.ArrowInvalid as error:
            raise InvalidArgument(f"{text!r} is not a valid pattern: {error}") from None

    def matches(self, paths: pa.Array) -> pa.Array:
        return pc.match_substring_regex(self._mark_hidden(paths), self._regex)

    def extract_captures(self, paths: pa.Array) -> dict[str, pa.Array]:
        """Return the values of each capture. All `paths` must match."""
        if not self.capture_names:
            return {}
        return dict(
            zip(self.capture_names, pc.extract_regex(self._mark_hidden(paths), self._regex).flatten(), strict=True)
        )

    def _mark_hidden(self, paths: pa.Array) -> pa.Array:
        if self._include_hidden:
            return paths
        return pc.replace_substring_regex(pc.replace_substring(paths, "/.", "/\0"), r"^\.", "\0", max_replacements=1)

    def _translate(self, match: re.Match[str], captures: bool) -> str:
        """Return the regular expression for one token of the pattern."""
        token = match[0]
        if token[0] in "{}" and captures:
            return self._translate_capture(match[1])
        if token[0] == "*":
            return {"*": r"[^/\x00]*", "**/": r"(?:[^\x00]*/)?"}.get(token, r"[^\x00]*")
        if token[0] == "[" and len(token) > 1:
            members = token[2:-1] if token[1] in "!^" else token[1:-1]
            return (r"[^/\x00" if token[1] in "!^" else "[") + "-".join(map(_escape_literal, members.split("-"))) + "]"
        if token == "?":
            return r"[^/\x00]"
        if token == "." and (match.start() == 0 or match.string[match.start() - 1] == "/"):
            return r"[.\x00]"
        decomposed = unicodedata.normalize("NFD", token)  # as macOS spells file names
        return (
            _escape_literal(token)
            if decomposed == token
            else f"(?:{_escape_literal(token)}|{_escape_literal(decomposed)})"
        )

    def _translate_capture(self, capture_spec: str | None) -> str:
        match = _CAPTURE.fullmatch(capture_spec or "")
        if not match or match[1] in self.capture_names:
            raise InvalidArgument(
                f"{self.text!r} is not a valid pattern: write each capture once, as a name in braces, "
                "like '{split}/{label}/*'"
            )
        self.capture_names.append(match[1])
        width = match[2] or SPAN_CAPTURE_WIDTHS.get(match[1])
        character = "[0-9]" if match[1] in SPAN_CAPTURE_WIDTHS else r"[^/\x00]"
        return f"(?P<{match[1]}>{character}{{{width or '1,'}}})"


def _escape_literal(text: str) -> str:
    return "".join(character if character.isalnum() else f"\\x{{{ord(character):x}}}" for character in text)
