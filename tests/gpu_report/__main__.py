"""Run the tests and a short benchmark on a GPU, and add the results to a report."""

import argparse
import platform
import shutil
import signal
import sys
from datetime import datetime
from importlib.metadata import distributions
from pathlib import Path

from .parts import Part, parts
from .writing import Report

SECONDS = 230  # so that a part, with its start and its end, takes under four minutes
LIBRARIES = ("array-api-compat", "cupy", "jax", "numpy", "scikit-learn", "torch")
CARD = ["nvidia-smi", "--query-gpu=name,compute_cap,memory.total,driver_version"]


def parsed():
    listed = "\n".join(f"  {name:16}{x.summary}" for name, x in parts().items())
    parser = argparse.ArgumentParser(
        prog="python -m tests.gpu_report",
        description=__doc__,
        epilog=f"parts, the most telling first:\n{listed}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("parts", nargs="*", help="by default, all")
    parser.add_argument("--output", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--seconds", type=float, default=SECONDS, help="for each part")
    parser.add_argument("--rehearse", action="store_true", help="on the imitations")
    parser.add_argument("-k", default="", help="select tests, as in pytest")
    options = parser.parse_args()
    if unknown := [name for name in options.parts if name not in parts()]:
        parser.error(f"there is no part {unknown[0]!r}; choose from\n{listed}")
    return options


def main():
    options = parsed()
    # A scheduler's signal then closes the section and ends the workers, as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    report, known = Report(options.output), parts(options.rehearse, options.k)
    found = {f"{x.name} {x.version}".replace("_", "-") for x in distributions()}
    releases = ", ".join(sorted(x for x in found if x.startswith(LIBRARIES)))
    where = "imitations of a GPU" if options.rehearse else "a GPU"
    report.write(
        f"\n# anypca on {where}, {datetime.now():%Y-%m-%d %H:%M}\n\n"
        f"{platform.system()}, Python {platform.python_version()}, {releases}.\n"
    )
    if shutil.which(CARD[0]):
        report.run("card", Part("the hardware", [*CARD, "--format=csv"], {}), 10)
    passed = [report.run(name, known[name], options.seconds) for name in options.parts or known]
    print(f"\nWrote {options.output}. Please attach it to an issue, whatever it says.")
    return not all(passed)


if __name__ == "__main__":
    sys.exit(main())
