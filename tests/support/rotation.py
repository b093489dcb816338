"""Choose the cases that `make test` runs: the core ones always, and a few of the others, by the commit."""

import os
import random
import subprocess
from collections import defaultdict
from pathlib import Path

import pytest

VARIABLE = "TEST_ROTATION"


def _commit():
    try:
        return subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=Path(__file__).parent, text=True)[:12]
    except (OSError, subprocess.CalledProcessError):  # a source archive has no history
        return "none"


# Workers, and the processes that a test starts, inherit it.
SEED = os.environ.get(VARIABLE) or os.environ.setdefault(VARIABLE, _commit())


def sitting_out(cases, count, purpose):
    """All but `count` of the cases. Each `purpose` has a draw of its own."""
    return random.Random(f"{SEED} {purpose}").sample(cases, max(0, len(cases) - count))


def rotate(items):
    """Mark as slow those cases of each test with `rotates(count, **core)` that this commit does not run.

    `core` gives, for some parameters, the values that they have in the cases which always run.
    """
    others = defaultdict(list)
    for item in items:
        if mark := item.get_closest_marker("rotates"):
            is_core = mark.kwargs and all(item.callspec.params[name] in core for name, core in mark.kwargs.items())
            if not is_core and not item.get_closest_marker("slow"):
                others[item.nodeid.partition("[")[0], *mark.args].append(item)
    for (test, count), cases in others.items():
        for item in sitting_out(cases, count, test):
            item.add_marker(pytest.mark.slow)
