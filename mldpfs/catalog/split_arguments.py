"""The text form of a split rule, which the command line and the KFP component share."""

from collections.abc import Iterable

from mldpfs.errors import InvalidArgument


def parse_split_arguments(arguments: Iterable[str]) -> dict[str, float | str]:
    """Parse `NAME=WEIGHT`, `NAME=WEIGHT%` and `NAME=SQL` arguments into a weight or a predicate for each split name."""
    rules: dict[str, float | str] = {}
    for argument in arguments:
        name, _, rule = argument.partition("=")
        if not name or not rule or name in rules:
            raise InvalidArgument(f"give each split name once, as in train=8 or train='year < 2024', got {argument!r}")
        try:
            rules[name] = float(rule.removesuffix("%"))
        except ValueError:
            rules[name] = rule
    return rules
