"""The computation of the published ratios, and of the benchmark's exit status."""

from benchmarks import report
from benchmarks.cases import MLDPFS_SIDE, Metric


def make_side(name, *values, is_peer=True, error=None):
    return {"name": name, "setting": "", "is_peer": is_peer, "runs": [{"x": value} for value in values], "error": error}


def build_row(metric, *sides):
    return report.build_rows({"case": "suite:case", "metrics": [vars(metric)], "sides": sides})[0]


SIDES = [
    make_side(MLDPFS_SIDE, 10, 60, 12),
    make_side("A", 2),
    make_side("A", 8),
    make_side("B", 4),
    make_side("disk", 100, is_peer=False),
]


def test_ratio_compares_median_with_best_setting_of_fastest_peer():
    row = build_row(Metric("x", "Rate", "rows/s", 2), *SIDES)
    assert (row["rival"]["name"], row["ratio"], row["met"]) == ("A", 1.5, False)


def test_a_shorter_time_is_a_larger_ratio():
    row = build_row(Metric("x", "Time", "s", 1, lower_is_better=True), make_side(MLDPFS_SIDE, 1), *SIDES[1:])
    assert (row["ratio"], row["met"]) == (2, True)


def test_failed_peer_setting_is_reported_but_fails_the_run_only_if_no_setting_ran():
    sides = [*SIDES, make_side("A", error="Traceback")]
    assert report.find_failed_sides({"sides": sides}) == set()
    assert build_row(Metric("x", "Rate", "rows/s", 1), *sides)["failed"] == ["A"]
    assert report.find_failed_sides({"sides": [*sides, make_side("C", error="Traceback")]}) == {"C"}


def test_failed_mldpfs_setting_fails_the_run():
    sides = [*SIDES, make_side(MLDPFS_SIDE, error="Traceback")]
    assert report.find_failed_sides({"sides": sides}) == {MLDPFS_SIDE}


def test_failed_peer_is_shown_in_the_table():
    row = build_row(Metric("x", "Rate", "rows/s", 1), *SIDES, make_side("C", error="Traceback"))
    assert "yes (C failed)" in report.format_table([row])
