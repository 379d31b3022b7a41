"""Run the benchmark. It exits with 1 if a floor is missed twice."""

import argparse
import os
from functools import partial

os.environ["SCIPY_ARRAY_API"] = "1"  # scikit-learn's dispatch needs it before import
for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # They pin an older kernel.
    os.environ.pop(name, None)

from . import data, fits, report, sweep  # noqa: E402
from .activations import real_activations  # noqa: E402
from .counts import COUNTS  # noqa: E402
from .measure import PLACES, in_a_new_process  # noqa: E402
from .workloads import WORKLOADS  # noqa: E402

TIMED = ["numpy", "torch", "torch-cuda", "torch-cuda-tf32", "cupy"]


def measure_twice_if_missed(measure, describe):
    """Return the first results, and whether one missed twice. A busy moment can cost a third."""

    def printed():
        for result in measure():
            print(describe(result), flush=True)
            yield result

    first = list(printed())
    if not any(result.missed for result in first):
        return first, False
    print("Measuring that again", flush=True)
    return first, any(a.missed and b.missed for a, b in zip(first, list(printed()), strict=True))


def results_of(workload):
    results = in_a_new_process(workload)
    return [x._replace(for_developers=True) for x in results] if workload in COUNTS else results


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
    has_failed = any(each.missed for each in sweeps)
    for case in (case for case in data.CASES if options.only in str(case)):
        measure = partial(fits.compare, case, places)
        results, missed = measure_twice_if_missed(measure, report.describe)
        comparisons += results
        has_failed |= missed
    for workload in [*WORKLOADS, *COUNTS, real_activations] if "numpy" in options.on else ():
        if options.only in workload.__name__:
            measure = partial(results_of, workload)
            results, missed = measure_twice_if_missed(measure, report.describe_workload)
            workloads += results
            has_failed |= missed

    if options.publish:
        report.publish(sweeps, comparisons, workloads)
    return has_failed


if __name__ == "__main__":
    raise SystemExit(main())
