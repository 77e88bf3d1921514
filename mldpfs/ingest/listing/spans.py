"""TFX ExampleGen spans: selects the files that a pattern such as `span-{SPAN}/v{VERSION}/*` names."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date

import pyarrow as pa

from mldpfs.errors import BadData, InvalidArgument, NotFound, format_values
from mldpfs.ingest.listing.pattern import SPAN_CAPTURE_WIDTHS, Pattern

_SPAN_CAPTURE = re.compile(rf"\{{({'|'.join(SPAN_CAPTURE_WIDTHS)})(?::[^{{}}]*)?\}}")
_DATE_CAPTURES = ("YYYY", "MM", "DD")
_EPOCH = date(1970, 1, 1)

Digits = dict[str, str]  # the text of each numeric capture, with any leading zeros


@dataclass(frozen=True)
class Span:
    """One version of one span."""

    number: int  # for a date, the days since 1970, as in TFX
    version: int | None
    pattern: str  # with the span and version substituted; other captures remain


def has_spans(pattern: str | None) -> bool:
    """Return whether `pattern` has a span, version or date capture."""
    return bool(pattern and _SPAN_CAPTURE.search(pattern))


def select_spans(
    pattern: str, paths: Iterable[pa.Array], span: int | str | None = None, last: int = 1, include_hidden: bool = False
) -> list[Span]:
    """Return the highest version of the `last` highest spans, oldest first. `span` sets the highest span."""
    if last < 1:
        raise InvalidArgument(f"`last=` must be at least 1, got {last}")
    matches: dict[int, list[Digits]] = {}
    for digits in _find_span_digits(Pattern(pattern, include_hidden=include_hidden), paths):
        matches.setdefault(_compute_span_number(pattern, digits), []).append(digits)
    if not matches:
        raise NotFound(f"no file matches the pattern {pattern!r}: it starts below the source directory")
    numbers = sorted(matches)
    if span is not None:
        if (requested_number := _parse_span(span)) not in matches:
            raise NotFound(f"there is no span {span}: the highest are {format_values(reversed(numbers))}")
        numbers = numbers[: numbers.index(requested_number) + 1]
    return [_select_newest_version(pattern, number, matches[number]) for number in numbers[-last:]]


def _find_span_digits(pattern: Pattern, paths: Iterable[pa.Array]) -> list[Digits]:
    """Return the distinct values of the numeric captures among the matching `paths`."""
    names = [name for name in pattern.capture_names if name in SPAN_CAPTURE_WIDTHS]
    if set(names) - {"VERSION"} not in ({"SPAN"}, set(_DATE_CAPTURES)):
        raise InvalidArgument(
            f"the pattern {pattern.text!r} needs either {{SPAN}} or all of {{YYYY}}, {{MM}} and {{DD}}, "
            "then {VERSION} if there are versions"
        )
    matches: set[tuple[str, ...]] = set()
    for batch in paths:
        captured = pattern.extract_captures(batch.filter(pattern.matches(batch)))
        matches.update(zip(*(captured[name].to_pylist() for name in names)))
    return [dict(zip(names, digits)) for digits in sorted(matches)]


def _select_newest_version(pattern: str, number: int, candidates: list[Digits]) -> Span:
    version = max(int(digits["VERSION"]) for digits in candidates) if "VERSION" in candidates[0] else None
    newest = [
        _substitute_digits(pattern, digits)
        for digits in candidates
        if version is None or int(digits["VERSION"]) == version
    ]
    if len(newest) > 1:
        raise BadData(f"span {number} is spelled in two ways ({format_values(newest)}): keep one")
    return Span(number, version, newest[0])


def _substitute_digits(pattern: str, digits: Digits) -> str:
    return _SPAN_CAPTURE.sub(lambda spec: digits[spec[1]], pattern)


def _compute_span_number(pattern: str, digits: Digits) -> int:
    if "SPAN" in digits:
        return int(digits["SPAN"])
    try:
        return (date(*(int(digits[name]) for name in _DATE_CAPTURES)) - _EPOCH).days
    except (ValueError, OverflowError) as error:
        raise BadData(f"{_substitute_digits(pattern, digits)} has an invalid date ({error}): rename it") from None


def _parse_span(span: int | str) -> int:
    """Return the span number for an integer or an ISO date."""
    try:
        return int(span) if str(span).isdigit() else (date.fromisoformat(str(span)) - _EPOCH).days
    except ValueError:
        raise InvalidArgument(f"`span=` must be a number or a date such as 2025-01-31, got {span!r}") from None
