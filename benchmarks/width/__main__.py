"""Time every command and public call on three sizes of each shape, and flag what grows faster than its job."""

from __future__ import annotations

import argparse
import signal
import sys
from pathlib import Path

from benchmarks.bench import Bench
from benchmarks.processes import ROOT
from benchmarks.width.report import Result, format_page
from benchmarks.width.shapes import SHAPES
from benchmarks.width.timing import ALL_CALLS


def _call_in_subprocess(
    bench: Bench, function: str, data: Path, directory: Path, /, **arguments: object
) -> dict[str, float]:
    env = {
        "MLDPFS_STORE": data / "store",
        "MLDPFS_CACHE_DIR": directory / "cache",
        "XDG_STATE_HOME": directory / "state",
    }
    return bench.call(f"benchmarks.width.timing:{function}", env=env | {"MLDPFS_AUDIT_READS": "0"}, **arguments)


def _ensure_store(bench: Bench, shape: str, size: int) -> Path:
    """Build the store for `shape` and `size` on first use, and return its directory."""

    def build(directory: Path) -> None:
        with bench.create_scratch_directory() as scratch:
            _call_in_subprocess(bench, "build_store", directory, scratch, shape=shape, size=size, directory=directory)

    return bench.ensure_data(f"width-{shape}-{size}", build, SHAPES[shape].description)


def _measure_sizes(bench: Bench, name: str, shape: str) -> Result:
    """Time the call `name` on each size of `shape`."""
    runs = []
    for size in SHAPES[shape].sizes:
        source = _ensure_store(bench, shape, size)
        with bench.create_scratch_directory() as scratch:
            runs.append(
                _call_in_subprocess(
                    bench, "measure_call", source, scratch, name=name, shape=shape, source=source, scratch=scratch
                )
            )
    return Result(name, shape, ALL_CALLS[name].is_fixed, [run["wall"] for run in runs], [run["cpu"] for run in runs])


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.width", description=__doc__)
    parser.add_argument("--only", action="append", default=[], metavar="TEXT", help="part of `CALL SHAPE`; repeatable")
    parser.add_argument("--report", type=Path, metavar="DIR", help="write width.md there")
    parser.add_argument("--work", type=Path, default=ROOT / ".bench" / "width", help="default: .bench/width")
    options = parser.parse_args()
    pairs = [(name, shape) for name, call in ALL_CALLS.items() for shape in call.shapes]
    selected = [pair for pair in pairs if any(text in " ".join(pair) for text in options.only or [""])]
    if not selected:
        parser.error(f"no call or shape has {' or '.join(options.only)} in its name")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    results = []
    with Bench(options.work.resolve()) as bench:
        for name, shape in selected:
            try:
                results.append(_measure_sizes(bench, name, shape))
                print(results[-1].format_line(), flush=True)
            except RuntimeError as error:
                print(f"{name} failed on {shape}: {error}", file=sys.stderr)
    if options.report:
        (options.report / "width.md").write_text(format_page(results))
    return int(len(results) < len(selected))


if __name__ == "__main__":
    sys.exit(main())
