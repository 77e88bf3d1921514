"""Convert measurements to ratios, and write them as Markdown, JSON and plots."""

from __future__ import annotations

import json
import re
import statistics
from pathlib import Path
from typing import Any

from benchmarks.cases import FASTEST_PEER, MLDPFS_SIDE, Metric

Record = dict[str, Any]

HEADLINE_CASES = re.compile(r"(loader|images|packing):.*|mount:(list|\w+-1)")  # the cases in the README's plot


def build_rows(result: Record) -> list[Record]:
    """Return one row per metric of `result`, using the median of each setting and the best setting of each side."""
    return [_build_row(result, Metric(**metric)) for metric in result["metrics"]]


def _build_row(result: Record, metric: Metric) -> Record:
    """Compare mldpfs with the baseline of `metric`, and record whether the target is met."""
    measurements = [
        {
            "name": side["name"],
            "setting": side["setting"],
            "is_peer": side["is_peer"],
            "value": statistics.median(values),
        }
        for side in result["sides"]
        if (values := [run[metric.key] for run in side["runs"] if metric.key in run])
    ]
    best_by_name: dict[str, Record] = {}
    for measurement in sorted(
        measurements, key=lambda measurement: measurement["value"], reverse=not metric.lower_is_better
    ):
        best_by_name.setdefault(measurement["name"], measurement)
    mldpfs_best = best_by_name.pop(MLDPFS_SIDE, None)
    if metric.against == FASTEST_PEER:
        baseline = next((measurement for measurement in best_by_name.values() if measurement["is_peer"]), None)
    else:
        baseline = best_by_name.get(metric.against)

    ratio = met = None
    if mldpfs_best and metric.against is None:
        met = mldpfs_best["value"] <= metric.target if metric.lower_is_better else mldpfs_best["value"] >= metric.target
    elif mldpfs_best and baseline and baseline["value"]:
        ratio = (
            baseline["value"] / mldpfs_best["value"]
            if metric.lower_is_better
            else mldpfs_best["value"] / baseline["value"]
        )
        met = ratio >= metric.target
    return {
        "case": result["case"],
        **vars(metric),
        "ours": mldpfs_best,
        "rival": baseline,
        "others": list(best_by_name.values()),
        "ratio": ratio,
        "met": met,
        "failed": sorted({side["name"] for side in result["sides"] if side["error"]}),
    }


def find_failed_sides(result: Record) -> set[str]:
    """Return the names of the sides that fail the run: mldpfs after any error, a peer if all its settings failed."""
    working_peers = {
        side["name"]
        for side in result["sides"]
        if side["is_peer"] and side["name"] != MLDPFS_SIDE and not side["error"]
    }
    return {side["name"] for side in result["sides"] if side["error"]} - working_peers


def format_number(value: float) -> str:
    """Format `value` as an integer from 100 upwards, otherwise with three significant digits."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def format_table(rows: list[Record]) -> str:
    """Return a Markdown table of the ratios and their targets."""
    lines = ["| Work | Unit | mldpfs | Against | Ratio | Target | Met |", "|---|---|--:|---|--:|--:|---|"]
    for row in rows:
        mldpfs_best, baseline = row["ours"], row["rival"]
        bound = f"{'at most' if row['lower_is_better'] else 'at least'} {format_number(row['target'])}"
        verdict = {True: "yes", False: "**no**", None: ""}[row["met"]]
        cells = [
            row["title"],
            row["unit"],
            format_number(mldpfs_best["value"]) if mldpfs_best else "",
            f"{baseline['name']} {format_number(baseline['value'])}" if baseline else "",
            "" if row["ratio"] is None else f"{row['ratio']:.2f}x",
            f"{row['target']:g}x" if row["against"] else bound,
            f"{verdict} ({', '.join(row['failed'])} failed)" if row["failed"] else verdict,
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def _format_sides_table(rows: list[Record]) -> str:
    """Return a Markdown table of the best value and setting of each side."""
    lines = ["| Work | Side | Figure | Best setting |", "|---|---|--:|---|"]
    for row in rows:
        for side in filter(None, [row["ours"], *row["others"]]):
            value = f"{format_number(side['value'])} {row['unit']}"
            lines.append(f"| {row['title']} | {side['name']} | {value} | {side['setting']} |")
    return "\n".join(lines)


def write_report(results: list[Record], directory: Path) -> None:
    """Write ratios.md, ratios.json and the plots to `directory`."""
    rows = [row for result in results for row in build_rows(result)]
    machines = "; ".join(sorted({result["machine"] for result in results}))
    directory.mkdir(parents=True, exist_ok=True)
    origin = f"Written by `python -m benchmarks`, on {machines}. A ratio above 1 is in favour of mldpfs."
    origin += " [benchmarks.md](benchmarks.md) gives the method, and [ratios.png](ratios.png) plots the ratios."
    sections = ["# Measured figures", origin]
    for suite in dict.fromkeys(map(_get_suite_name, rows)):
        dates = sorted({result["date"][:10] for result in results if _get_suite_name(result) == suite})
        table = format_table([row for row in rows if _get_suite_name(row) == suite])
        sections += [f"## {suite.title()}", f"Measured on {' and '.join(dates)}.", table]
    sections += ["## Every side", _format_sides_table([row for row in rows if row["others"]])]
    (directory / "ratios.md").write_text("\n\n".join(sections) + "\n")
    (directory / "ratios.json").write_text(json.dumps({"rows": rows, "results": results}, indent=1) + "\n")
    if compared := [row for row in rows if row["ratio"]]:
        _plot_ratios(compared, directory / "ratios.png")
    if headline := [row for row in compared if HEADLINE_CASES.fullmatch(row["case"])]:
        _plot_ratios(headline, directory / "headline.png")


def _get_suite_name(row: Record) -> str:
    return row["case"].partition(":")[0]


def _plot_ratios(rows: list[Record], path: Path) -> None:
    """Save a bar chart of the ratios and their targets to `path`."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 1.2 + 0.32 * len(rows)), layout="constrained")
    axes = figure.subplots()
    y_positions = range(len(rows))
    ratios = [row["ratio"] for row in rows]
    colours = ["#4c9be8" if row["met"] else "#f0a04b" for row in rows]
    axes.barh(y_positions, [ratio - 1 for ratio in ratios], left=1, color=colours, height=0.6)
    axes.scatter([row["target"] for row in rows], y_positions, marker="|", s=220, color="black", zorder=3)
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_yticks(y_positions, [row["title"] for row in rows])
    labels = [f"{row['ratio']:.2f}x {row['rival']['name']}" for row in rows]
    axes.secondary_yaxis("right").set_yticks(y_positions, labels)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_xlabel("mldpfs against the other side (black mark: target; orange: missed)")
    axes.invert_yaxis()
    figure.savefig(path, dpi=120)
