"""Results as Markdown tables and a plot."""

import os
import platform
from importlib.metadata import PackageNotFoundError, version
from itertools import groupby
from pathlib import Path
from statistics import median

from threadpoolctl import threadpool_info

from . import peers
from .workloads import Budget, Race

DOCS = Path(__file__).parents[2] / "docs"
MARKER = "<!-- The benchmark writes what is between these marks. -->\n"
PACKAGES = ["numpy", "torch", "scikit-learn", "scikit-learn-intelex", "faiss-cpu"]


def duration(seconds):
    size, unit = (1, "s") if seconds >= 1 else (1e3, "ms")
    size, unit = (1e6, "µs") if seconds < 1e-3 else (size, unit)
    return f"{seconds * size:.3g} {unit}"


def cell(result, separator="<br>"):
    if isinstance(result, str):
        return result
    parts = [duration(result.seconds)]
    if result.error is not None:
        parts.append(f"{result.error:.0e}")
        if result.extra_bytes is not None:
            parts.append(f"{result.extra_bytes / 1e6:,.0f} MB")
    return separator.join(parts)


def describe(comparison):
    c = comparison
    lines = [
        f"{c.case} on {c.place}: {c.speedup:.2f}× scikit-learn by {c.route} "
        f"({c.route_ratio:.2f}× the best route's time)"
    ]
    if c.synchronisations is not None:
        lines.append(f"    {c.synchronisations} host synchronisations")
    lines += [f"    {name:13} {cell(result, '  ')}" for name, result in c.results.items()]
    if c.missed_goal:
        lines.append(f"    short of its goal of {c.missed_goal:g}")
    return "\n".join(lines + [f"    MISSED: {miss}" for miss in c.misses])


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def case_row(on_places):
    """One case beside scikit-learn in each place, and beside the quickest other peer."""
    first, results = on_places[0], on_places[0].results
    ours, theirs = results[peers.OURS], results[peers.REFERENCE]
    others = results.keys() - {peers.OURS, peers.REFERENCE, peers.LIMIT, peers.EIGH}
    others = [name for name in others if not isinstance(results[name], str)]
    other = ""
    if name := min(others, key=lambda name: results[name].seconds, default=None):
        other = f"{results[name].seconds / ours.seconds:.1f}× {name}, {results[name].error:.0e}"
    speedups = "; ".join(f"**{x.speedup:.1f}×**" for x in on_places)
    errors = f"{ours.error:.0e}; {theirs.error:.0e}"
    return [str(first.case), duration(ours.seconds), speedups, errors, other]


def sweep_row(sweep):
    losses = sum(x.speedup < 1 for x in sweep.outcomes)
    broken = (sum(x.errors[i] > 1 for x in sweep.outcomes) for i in (0, 1))
    figures = [f"**{sweep.mean:.1f}×**", f"**{sweep.worst:.2f}×**"]
    figures.insert(1, f"{median(x.speedup for x in sweep.outcomes):.1f}×")
    return [sweep.place, *figures, f"{losses} of {len(sweep.outcomes)}", *map(str, broken)]


def outcome_row(outcome):
    errors = (f"{error:.1g}" for error in outcome.errors)
    times = map(duration, (outcome.ours, outcome.theirs))
    return [str(outcome.draw), f"{outcome.speedup:.2f}×", *times, f"`{outcome.route}`", *errors]


def amount(size, unit):
    return f"{round(size, 1 if size < 10 else None):g} {unit}"


def workload_row(result):
    if isinstance(result, Budget):
        return [result.name, amount(result.found, result.unit)]
    errors = "; ".join(f"{error:.0e}" for error in result.errors or ())
    ratio = f"**{result.theirs / result.ours:.1f}×** {result.peer}"
    return [result.name, duration(result.ours), ratio + f" ({errors})" * bool(errors)]


def describe_workload(result):
    target = result.limit if isinstance(result, Budget) else result.floor
    row = workload_row(result)
    if result.missed:
        row.append(f"MISSED its target of {target:g}")
    elif result.is_short:
        row.append(f"short of its goal of {target:g}")
    return "  ".join(row)


def machine():
    def release(package):
        try:
            return f"{package} {version(package)}"
        except PackageNotFoundError:
            return f"no {package}"

    processor, info = platform.processor(), Path("/proc/cpuinfo")
    if info.exists() and "model name" in (text := info.read_text()):
        processor = text.split("model name")[1].splitlines()[0].strip("\t: ")
    libraries = (x for x in threadpool_info() if "numpy" in x["filepath"])
    blas = next(
        (f"{x['internal_api']}'s {x.get('architecture')} kernel" for x in libraries), "its own BLAS"
    )
    return (
        f"{os.cpu_count()} cores of an {processor}, with numpy on {blas}. "
        f"{platform.system()}, Python "
        f"{platform.python_version()}, {', '.join(map(release, PACKAGES))}."
    )


def markdown(sweeps, comparisons, workloads):
    races, budgets = ([x for x in workloads if isinstance(x, kind)] for kind in (Race, Budget))
    budgets = [x for x in budgets if not x.for_developers]
    header = ["`fit_transform` on random cases", "Geometric mean speed-up", "Median", "Worst"]
    header += ["Losses", "Cases past our error bound: anypca", "scikit-learn"]
    parts = [table(header, map(sweep_row, sweeps))]
    parts += [f"Measured with seed {sweeps[0].seed} on {machine()}"]

    cases = [[*each] for _, each in groupby(comparisons, lambda x: x.case)]
    places = "; ".join(x.place for x in cases[0])
    header = ["`fit`", "Time", f"Speed-up: {places}", "Error: ours; scikit-learn's"]
    header += ["Against the quickest other peer, and its error"]
    parts += ["## Chosen cases", table(header, map(case_row, cases))]
    header = ["Work", "Time", "Speed against a peer (our error; its error)"]
    parts += ["## Other work", table(header, map(workload_row, races))]
    parts += ["## Memory and other limits", table(["Work", "Measured"], map(workload_row, budgets))]
    return "\n\n".join(parts) + "\n"


def publish(sweeps, comparisons, workloads):
    """Replace the results on the benchmark's page, and its plot."""
    before, _, after = (page := DOCS / "benchmarks.md").read_text(encoding="utf-8").split(MARKER)
    results = markdown(sweeps, comparisons, workloads)
    page.write_text(f"{before}{MARKER}\n{results}\n{MARKER}{after}", encoding="utf-8")
    plot(comparisons, DOCS / "figures" / "time_and_error.png")


def plot(comparisons, path):
    from matplotlib.figure import Figure

    first = [c for c in comparisons if c.place == comparisons[0].place]
    first = [c for c in first if c.case.dtype == "float32"]
    figure = Figure(figsize=(5.2, 4.6), layout="constrained")
    ax = figure.subplots()
    names = [name for name in first[0].results if name not in (peers.LIMIT, peers.EIGH)]
    for name, marker in zip(names, "os^vD", strict=False):
        points = [
            (c.results[name].seconds / c.results[peers.OURS].seconds, c.results[name].error)
            for c in first
            if not isinstance(c.results[name], str)
        ]
        if points:
            ax.scatter(*zip(*points, strict=True), label=name, marker=marker, alpha=0.8)
    ax.axhline(1e-4, color="grey", linestyle=":", label="promised accuracy")
    ax.set(
        xscale="log",
        yscale="log",
        xlabel="Time to fit, as a multiple of anypca's",
        ylabel="Largest relative error in a variance",
        title=f"Each point is one float32 case on {first[0].place}",
    )
    ticks = [0.2, 0.5, 1, 2, 5, 10, 20]
    ax.set_xticks(ticks, [f"{tick:g}×" for tick in ticks])
    ax.minorticks_off()
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=150)
