"""The description of a mixture: its sources, and their weights by optimizer step."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any, NamedTuple

from mldpfs.errors import InvalidArgument, format_values
from mldpfs.spec.refs import Ref, RefLike
from mldpfs.stream.config.validation import check_integer

MAX_SOURCES = 1000
MAX_SCHEDULE_ENTRIES = 1000


@dataclass(frozen=True)
class Source:
    """One source of a `Mix`, with a selection of rows or a name of its own.

    Args:
        ref: The dataset or package.
        split: Select the rows with this value in the column `split`, in place of the stream's `split`.
        where: A SQL condition that selects rows, in addition to the stream's `where`.
        name: The name in states, `stats()` and `source_column`. The default is the name in `ref`.

    Raises:
        InvalidArgument: `ref` is malformed, or another argument is not text.
    """

    ref: RefLike
    split: str | None = None
    where: str | None = None
    name: str | None = None

    def __post_init__(self) -> None:
        Ref.parse(self.ref)
        for parameter in ("split", "where", "name"):
            if not isinstance(value := getattr(self, parameter), str | None) or value == "":
                raise InvalidArgument(f"Source: {parameter} must be a non-empty string or None, got {value!r}")


class NamedSource(NamedTuple):
    """A source of a stream, with its parsed reference and a unique name."""

    name: str
    ref: Ref
    split: str | None = None
    where: str | None = None
    has_explicit_name: bool = False


@dataclass(frozen=True)
class Mix:
    """Several datasets, streamed in given proportions. An exhausted source is reshuffled and repeated.

    Args:
        weights: The relative weight of each reference or `Source`, as in `{"web@3": 0.7, "code@1": 0.3}`.
        schedule: `{step: weights}`: the weights from that optimizer step on. An omitted source has the weight 0.
        rows: The number of rows in an epoch. The default is the total of all sources.
        endless: Make an epoch that never ends.

    Raises:
        InvalidArgument: A weight is negative, all are 0, two sources have one name, or there are more than 1,000.
    """

    weights: Mapping[Any, float]
    _: KW_ONLY
    schedule: Mapping[int, Mapping[Any, float]] | None = None
    rows: int | None = None
    endless: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.schedule, Mapping | None) or len(self.schedule or ()) > MAX_SCHEDULE_ENTRIES:
            raise InvalidArgument(
                f"Mix: schedule must be a dict of up to {MAX_SCHEDULE_ENTRIES} steps, as in {{90_000: {{'web@3': 1}}}}"
            )
        _check_weights("weights", self.weights)
        for step, weights in (self.schedule or {}).items():
            check_integer("Mix: a step of schedule", step, maximum=1 << 40, optional=False)
            _check_weights(f"schedule[{step}]", weights)
        check_integer("Mix: rows", self.rows)
        if self.endless and self.rows:
            raise InvalidArgument(f"Mix: pass either `rows={self.rows}` or `endless=True`, not both")
        _ = self._resolved

    @cached_property
    def _resolved(self) -> tuple[list[NamedSource], dict[int, dict[str, float]]]:
        """The sources in the order of their first mention, and their weights by step and name."""
        sources: dict[tuple[Source, int], None] = {}
        weights_by_step = {}
        for step, weights in sorted({0: self.weights, **(self.schedule or {})}.items()):
            # Two spellings of one reference in the same dict are two sources.
            mention_counts: Counter[Source] = Counter()
            keys = []
            for item in weights:
                source = item if isinstance(item, Source) else Source(item)
                source = replace(source, ref=Ref.parse(source.ref))
                keys.append((source, mention_counts[source]))
                mention_counts[source] += 1
            sources.update(dict.fromkeys(keys))
            weights_by_step[int(step)] = dict(zip(keys, map(float, weights.values())))
        if len(sources) > MAX_SOURCES:
            raise InvalidArgument(f"Mix: weights and schedule have {len(sources)} sources; the limit is {MAX_SOURCES}")
        named = dict(zip(sources, name_sources([source for source, _ in sources])))
        return list(named.values()), {
            step: {named[key].name: weight for key, weight in weights.items()}
            for step, weights in weights_by_step.items()
        }


def list_sources(ref: RefLike | Mix) -> list[NamedSource]:
    """Return the sources of a stream of `ref`."""
    return ref._resolved[0] if isinstance(ref, Mix) else name_sources([Source(ref)])


def get_weights_by_step(mix: Mix) -> dict[int, dict[str, float]]:
    """Return the weights by source name from step 0, and from each step of the schedule, in ascending order."""
    return mix._resolved[1]


def name_sources(sources: Sequence[Source]) -> list[NamedSource]:
    """Give each source a unique name. Default names that collide gain the version, and then an ordinal."""
    refs = [Ref.parse(source.ref) for source in sources]
    names = [source.name or ref.full_name for source, ref in zip(sources, refs)]
    counts = Counter(names)
    names = [
        name if source.name or counts[name] == 1 else str(replace(ref, store=None))
        for source, ref, name in zip(sources, refs, names)
    ]
    counts = Counter(names)
    ordinals: Counter[str] = Counter()
    for index, (source, name) in enumerate(zip(sources, names)):
        if counts[name] > 1 and source == Source(source.ref):
            ordinals[name] += 1
            names[index] = f"{name}#{ordinals[name]}"
    if duplicates := [name for name, count in Counter(names).items() if count > 1]:
        raise InvalidArgument(
            f"Mix: several sources are named {format_values(duplicates)}: give each its own with Source(..., name=)"
        )
    return [
        NamedSource(name, ref, source.split, source.where, source.name is not None)
        for source, ref, name in zip(sources, refs, names)
    ]


def _check_weights(parameter: str, weights: object) -> None:
    if not isinstance(weights, Mapping) or not 0 < len(weights) <= MAX_SOURCES:
        raise InvalidArgument(
            f"Mix: {parameter} must be a dict of 1 to {MAX_SOURCES} sources, as in {{'web@3': 0.7, 'code@1': 0.3}}"
        )
    for source, weight in weights.items():
        if not (isinstance(weight, Real) and 0 <= float(weight) < math.inf):
            raise InvalidArgument(f"Mix: the weight of {source} must be a number of at least 0, got {weight!r}")
    if not any(weights.values()):
        raise InvalidArgument(f"Mix: every weight in {parameter} is 0: give a source a weight above 0")
