"""Run mldpfs and its peers on the same workloads, and report the ratios.

Data, the peers' environments and results persist in the work directory. A case that ran with every side replaces its
previous result, and the report uses the latest result of each case. A run with --only or --sweep is printed but not
saved.
"""

from __future__ import annotations

import argparse
import datetime
import fcntl
import importlib
import json
import os
import pkgutil
import platform
import signal
import sys
import time
import traceback
from pathlib import Path

from benchmarks import report, suites
from benchmarks.bench import Bench
from benchmarks.cases import Case, Side
from benchmarks.processes import ROOT


def select_cases(selectors: list[str]) -> dict[str, Case]:
    """Return the selected cases, keyed by `suite:case`. Only the selected suites are imported."""
    modules = {module.name.rstrip("_"): module.name for module in pkgutil.iter_modules(suites.__path__)}
    selected = {}
    for name in selectors or modules:
        suite, _, case_name = name.partition(":")
        if suite not in modules:
            sys.exit(f"There is no suite {suite}: choose from {', '.join(modules)}")
        cases = {case.name: case for case in importlib.import_module(f"{suites.__name__}.{modules[suite]}").CASES}
        if case_name and case_name not in cases:
            sys.exit(f"There is no case {name}: choose from {', '.join(cases)}")
        selected |= {f"{suite}:{key}": case for key, case in cases.items() if case_name in ("", key)}
    return selected


def select_sides(bench: Bench, case: Case, only: list[str]) -> list[Side]:
    """Return the sides of `case` that are named in `only`, or all of them if it is empty."""
    return [side for side in case.sides(bench) if not only or side.name.lower() in only]


def run_case(bench: Bench, name: str, case: Case, only: list[str], repeats: int) -> report.Record:
    """Measure each selected side `repeats` times, and return a record of the measurements and errors."""
    print(name, file=sys.stderr)
    sides = select_sides(bench, case, only)
    records = [{"name": s.name, "setting": s.setting, "is_peer": s.is_peer, "runs": [], "error": None} for s in sides]
    for side, record in list(zip(sides, records)) * repeats:
        start = time.monotonic()
        try:
            record["runs"].append(side.measure())
            outcome = "  ".join(f"{key} {report.format_number(value)}" for key, value in record["runs"][-1].items())
        except Exception:
            record["error"] = outcome = traceback.format_exc(limit=-1)
        print(f"  {side.name} ({side.setting}): {outcome}  [{time.monotonic() - start:.0f} s]", file=sys.stderr)
    return {
        "case": name,
        "date": datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
        "machine": f"{os.cpu_count()} cores, {platform.platform()}, Python {platform.python_version()}",
        "metrics": [vars(metric) for metric in case.metrics],
        "sides": records,
    }


def merge_saved_sides(result: report.Record, result_path: Path) -> report.Record:
    """Add the sides that did not run to `result`, from the last saved complete run."""
    measured_names = {side["name"] for side in result["sides"]}
    saved_sides = json.loads(result_path.read_text())["sides"] if result_path.exists() else []
    return result | {"sides": result["sides"] + [side for side in saved_sides if side["name"] not in measured_names]}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("selectors", nargs="*", metavar="SUITE[:CASE]", help="default: all")
    parser.add_argument("--only", action="append", default=[], type=str.lower, metavar="SIDE", help="such as mldpfs")
    parser.add_argument("--quick", action="store_true", help="small data and short runs, reported apart")
    parser.add_argument(
        "--sweep", action="store_true", help="try every setting of each side briefly, not just its best"
    )
    parser.add_argument("--repeats", type=int, default=1, help="rounds over the sides; the median counts")
    parser.add_argument("--work", type=Path, default=ROOT / ".bench", help="default: .bench")
    modes = parser.add_argument_group("instead of measuring").add_mutually_exclusive_group()
    modes.add_argument("--list", action="store_true", help="name the cases")
    modes.add_argument("--prepare", action="store_true", help="install the peers and make the data")
    modes.add_argument("--report", type=Path, metavar="DIR", help="write ratios.{md,json,png} of the results so far")
    return parser.parse_args()


def main() -> int:
    options = parse_options()
    cases = select_cases(options.selectors)
    work_directory = options.work.resolve()
    bench = Bench(work_directory, quick=options.quick, sweep=options.sweep)
    results_directory = bench.home / "results"
    results_directory.mkdir(parents=True, exist_ok=True)
    result_paths = {name: results_directory / f"{name.replace(':', '.')}.json" for name in cases}
    if options.list:
        print("\n".join(cases))
        return 0
    if options.report:
        report.write_report(
            [json.loads(path.read_text()) for path in result_paths.values() if path.exists()], options.report
        )
        print("Not measured yet:", ", ".join(name for name in cases if not result_paths[name].exists()) or "nothing")
        return 0

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that servers stop too
    is_partial_run = options.only or options.sweep
    results = []
    with (work_directory / "lock").open("w") as lock, bench:
        fcntl.flock(lock, fcntl.LOCK_EX)  # two runs at once would corrupt each other's data and timings
        for name, case in cases.items():
            if options.prepare:
                for side in select_sides(bench, case, options.only):
                    side.prepare()
                continue
            results.append(run_case(bench, name, case, options.only, options.repeats))
            if not is_partial_run:
                result_paths[name].write_text(json.dumps(results[-1], indent=1))
    if options.prepare:
        return 0

    if not any(result["sides"] for result in results):
        sys.exit(f"These cases have no side named {', '.join(options.only)}")
    displayed_results = (
        [merge_saved_sides(result, result_paths[result["case"]]) for result in results] if options.only else results
    )
    print(report.format_table([row for result in displayed_results for row in report.build_rows(result)]))
    if options.only:
        print("Figures of the sides that did not run are from the last whole run.", file=sys.stderr)
    if not is_partial_run:
        report.write_report(
            [json.loads(path.read_text()) for path in sorted(results_directory.glob("*.json"))], bench.home
        )
        print(f"Wrote ratios.md, ratios.json and ratios.png in {bench.home}", file=sys.stderr)
    return int(any(report.find_failed_sides(result) for result in results))


if __name__ == "__main__":
    sys.exit(main())
