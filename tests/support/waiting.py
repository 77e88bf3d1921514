"""Polling for a condition that another thread or process makes true."""

import time


def wait_until(condition, timeout_seconds=30):
    """Return the first true value of `condition()`, or fail after the timeout."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {timeout_seconds} seconds"
        time.sleep(0.02)
    return value
