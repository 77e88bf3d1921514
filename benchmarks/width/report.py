"""Format the measurements as docs/width.md, and flag calls whose cost grows faster than expected."""

from __future__ import annotations

import datetime
import os
import platform
from typing import NamedTuple

from benchmarks.width.shapes import SHAPES

MAX_GROWTH = {False: 15, True: 4}  # by whether the job is fixed
NOISE_SECONDS = 0.1


class Result(NamedTuple):
    name: str
    shape: str
    is_fixed: bool
    wall: list[float]  # for each size
    cpu: list[float]

    @property
    def growth(self) -> float:
        return self.cpu[2] / self.cpu[1]

    @property
    def is_flagged(self) -> bool:
        return self.growth > MAX_GROWTH[self.is_fixed] and self.cpu[2] > NOISE_SECONDS

    def format_line(self) -> str:
        times = f"wall {_format_milliseconds(self.wall):>22}  CPU {_format_milliseconds(self.cpu):>22} ms"
        warning = "  grows too fast" if self.is_flagged else ""
        return f"{self.name:26} {self.shape:9} {times} {self.growth:5.1f}x{warning}"


def _format_milliseconds(seconds: list[float]) -> str:
    return " / ".join(f"{duration * 1000:,.0f}" for duration in seconds)


def _format_table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def _format_cell(result: Result | None) -> str:
    if result is None:
        return ""
    return f"**{_format_milliseconds(result.wall)}**" if result.is_flagged else _format_milliseconds(result.wall)


def format_page(results: list[Result]) -> str:
    by_name: dict[str, dict[str, Result]] = {}
    for result in results:
        by_name.setdefault(result.name, {})[result.shape] = result
    calls = [
        [
            f"{name} †" if next(iter(by_shape.values())).is_fixed else name,
            *(_format_cell(by_shape.get(shape)) for shape in SHAPES),
        ]
        for name, by_shape in by_name.items()
        if not name.startswith("mldpfs ")
    ]
    commands = [
        [f"`{result.name}`", _format_cell(result), _format_milliseconds(result.cpu)]
        for result in results
        if result.name.startswith("mldpfs ")
    ]
    shapes = [
        [name, " / ".join(f"{size:,}" for size in shape.sizes) + f" {shape.description}"]
        for name, shape in SHAPES.items()
    ]
    flagged = [
        [result.name, result.shape, _format_milliseconds(result.cpu), f"{result.growth:.1f}x"]
        for result in results
        if result.is_flagged
    ]
    return f"""# Every call, timed

Each cell is the wall time in milliseconds on a tiny input, a usual one, and one ten times that. For comparisons with
other systems, see [ratios.md](ratios.md).

`python -m benchmarks.width --report docs` wrote this page on {datetime.date.today()}, with {os.cpu_count()} cores, \
{platform.system()}, Python {platform.python_version()} and a load average of {os.getloadavg()[1]:.0f}.
`--only TEXT` runs the calls or the shapes whose names hold that text.

## Method

Each figure is one run in a fresh process with an empty cache, on a local store in the page cache. A Python call
includes opening the dataset, but not importing mldpfs; a command includes starting Python. The 1% filter keeps every
hundredth row, so it can skip no block. The adapters for PyTorch, TensorFlow and Ray are left to ratios.md.

{_format_table(["Shape", "Tiny / usual / ten times"], shapes)}

## Growth

A call is flagged, and shown in bold, if ten times the input takes over {NOISE_SECONDS} s of CPU and over \
{MAX_GROWTH[False]} times the CPU time of the usual one.
For a call marked †, whose job does not grow with the input, the limit is {MAX_GROWTH[True]} times.

{_format_table(["Call", "Shape", "CPU, ms", "Growth"], flagged) if flagged else "Nothing is flagged."}

## Python

{_format_table(["Call", *SHAPES], calls)}

## Commands

On the shape `plain`.

{_format_table(["Command", "Wall", "CPU"], commands)}
"""
