"""One total of all the pytest runs in a `nox`, which is printed after nox's own summary."""

import atexit
import time
from collections import Counter
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from xml.etree import ElementTree

STARTED = time.monotonic()
reports = []


def next_report():
    """The path for one run's JUnit file."""
    reports.append(Path(_folder().name) / f"{len(reports)}.xml")
    return reports[-1]


@cache
def _folder():
    folder = TemporaryDirectory()
    atexit.register(lambda: print(summary(reports, time.monotonic() - STARTED)))
    return folder


def summary(paths, seconds):
    outcomes, reasons = Counter(), Counter()
    for path in paths:
        if not path.exists():  # pytest crashed, or never started.
            outcomes["failed"] += 1
            continue
        for case in ElementTree.parse(path).iter("testcase"):
            if case.find("failure") is not None or case.find("error") is not None:
                outcomes["failed"] += 1
            elif (skipped := case.find("skipped")) is not None:
                outcomes["skipped"] += 1
                reasons[skipped.get("message")] += 1
            else:
                outcomes["passed"] += 1
    lines = [f"Skipped {count}: {reason}" for reason, count in reasons.most_common()]
    counts = ", ".join(f"{outcomes[name]} {name}" for name in ("passed", "failed", "skipped"))
    return "\n".join([*lines, f"Total: {counts} in {seconds:.0f}s"])
