"""Each fault test has a quick form, and a long form that runs with LONG_FAULTS=1."""

import os
import random

RUN_LONG_FORM = os.environ.get("LONG_FAULTS") == "1"


def sample_cases(cases, count, seed):
    """Return all cases in the long form, and otherwise a seeded sample of `count` cases."""
    cases = list(cases)
    return cases if RUN_LONG_FORM or len(cases) <= count else random.Random(str(seed)).sample(cases, count)
