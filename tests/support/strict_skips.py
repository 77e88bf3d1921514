"""A pytest plugin that, with CI=true, turns the skip of a test or module into a failure."""

import os

import pytest

from tests.support.needs import UNSUPPORTED_PREFIX


def fail_if_skipped(report):
    if os.environ.get("CI", "").lower() == "true" and report.skipped:
        reason = str(report.longrepr)
        if UNSUPPORTED_PREFIX not in reason:
            report.outcome = "failed"
            report.longrepr = f"CI must not skip this test: {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return fail_if_skipped((yield))
