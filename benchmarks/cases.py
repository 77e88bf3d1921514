"""The types that a suite uses to declare its cases."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from benchmarks.bench import Bench

MLDPFS_SIDE = "mldpfs"
FASTEST_PEER = "fastest peer"


@dataclass(frozen=True)
class Metric:
    """One row of the report.

    `target` is the minimum ratio to `against`, which is the fastest peer or the name of one side. A ratio above 1
    favours mldpfs. With `against=None`, `target` is a bound on the mldpfs measurement itself.
    """

    key: str
    title: str
    unit: str
    target: float
    lower_is_better: bool = False
    against: str | None = FASTEST_PEER


@dataclass(frozen=True)
class Side:
    """One system with one setting. `measure` creates missing data, runs once and returns values by metric key."""

    name: str
    setting: str
    measure: Callable[[], dict[str, float]]
    is_peer: bool = True  # False for a baseline, such as the local disk, that only `against=` compares with
    prepare: Callable[[], object] = lambda: None  # creates the data, for `--prepare`


@dataclass(frozen=True)
class Case:
    name: str
    metrics: list[Metric]
    sides: Callable[[Bench], Iterable[Side]]
