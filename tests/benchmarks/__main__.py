"""Run the benchmark. It exits with 1 if a floor is missed."""

import argparse
import os

os.environ["SCIPY_ARRAY_API"] = "1"  # scikit-learn's dispatch needs it before import
for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # They pin an older kernel.
    os.environ.pop(name, None)

from . import data, fits, report, sweep  # noqa: E402
from .activations import real_activations  # noqa: E402
from .counts import COUNTS  # noqa: E402
from .measure import PLACES, in_a_new_process  # noqa: E402
from .workloads import WORKLOADS  # noqa: E402

TIMED = ["numpy", "torch", "torch-cuda", "torch-cuda-tf32", "cupy"]


def main():
    parser = argparse.ArgumentParser(prog="nox -s bench --", description=__doc__)
    parser.add_argument("--on", nargs="+", choices=TIMED, default=["numpy", "torch"])
    parser.add_argument("--only", default="", help="run the cases with this in their name")
    parser.add_argument("--seed", type=int, default=sweep.SEED, help="of the sweep's cases")
    parser.add_argument("--publish", action="store_true", help="update the docs page")
    options = parser.parse_args()
    places = [PLACES[name]() for name in options.on]

    print(report.machine(), "\nEach entry: time, error, peak extra memory", flush=True)
    comparisons, workloads = [], []
    sweeps = [sweep.Sweep(x.name, options.seed, []) for x in places if options.only in "sweep"]
    for draw in sweep.draws(options.seed, sweep.COUNT) if sweeps else ():
        for each, outcome in zip(sweeps, sweep.outcomes(draw, places), strict=True):
            print(each.place, *report.outcome_row(outcome), sep="  ", flush=True)
            each.outcomes.append(outcome)
    for each in sweeps:
        verdict = "MISSED" * each.missed or "short of its goals" * each.is_short
        print(*report.sweep_row(each), verdict, sep="  ", flush=True)
    for case in (case for case in data.CASES if options.only in str(case)):
        for comparison in fits.compare(case, places):
            print(report.describe(comparison), flush=True)
            comparisons.append(comparison)
    for workload in [*WORKLOADS, *COUNTS, real_activations] if "numpy" in options.on else ():
        for result in in_a_new_process(workload) if options.only in workload.__name__ else ():
            if workload in COUNTS:
                result = result._replace(for_developers=True)
            print(report.describe_workload(result), flush=True)
            workloads.append(result)

    if options.publish:
        report.publish(sweeps, comparisons, workloads)
    return any(c.misses for c in comparisons) or any(x.missed for x in (*sweeps, *workloads))


if __name__ == "__main__":
    raise SystemExit(main())
