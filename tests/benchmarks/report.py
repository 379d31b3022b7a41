"""Results as Markdown tables and a plot."""

import os
import platform
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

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
    lines += [
        f"    {name:13} {cell(result, '  ')}" for name, result in c.results.items()
    ]
    return "\n".join(lines + [f"    MISSED: {miss}" for miss in c.misses])


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def fit_table(comparisons):
    def row(c):
        floor = (
            f" (floor {c.case.floor:g}×)" if c.case.floor and c.place == "numpy" else ""
        )
        route = f"`{c.route}`<br>{c.route_ratio:.2f}× best"
        return [
            str(c.case),
            f"**{c.speedup:.2f}×**{floor}",
            route,
            *map(cell, c.results.values()),
        ]

    header = ["Data", "Speed-up", "Route", *comparisons[0].results]
    return table(header, map(row, comparisons))


def workload_row(result):
    if isinstance(result, Budget):
        return [
            result.name,
            *(
                f"{round(x, 1 if x < 10 else None):g} {result.unit}"
                for x in result[1:3]
            ),
        ]
    floor = f" (floor {result.floor:g}×)" if result.floor else ""
    ratio = f"**{result.theirs / result.ours:.1f}×**{floor}"
    return [result.name, ratio, duration(result.ours), duration(result.theirs)]


def machine():
    def release(package):
        try:
            return f"{package} {version(package)}"
        except PackageNotFoundError:
            return f"no {package}"

    processor, info = platform.processor(), Path("/proc/cpuinfo")
    if info.exists() and "model name" in (text := info.read_text()):
        processor = text.split("model name")[1].splitlines()[0].strip("\t: ")
    return (
        f"{os.cpu_count()} cores of an {processor}, {platform.system()}, Python "
        f"{platform.python_version()}, {', '.join(map(release, PACKAGES))}."
    )


def markdown(comparisons, workloads):
    parts = [f"Measured on {machine()}"]
    for place in dict.fromkeys(c.place for c in comparisons):
        here = [c for c in comparisons if c.place == place]
        parts += [f"## `fit` on {place}", fit_table(here)]
    for kind, title, header in [
        (Race, "Other work", ["Work", "Speed-up", "anypca", "scikit-learn"]),
        (Budget, "Budgets", ["Memory, time or work", "Measured", "Limit"]),
    ]:
        if rows := [workload_row(w) for w in workloads if isinstance(w, kind)]:
            parts += [f"## {title}", table(header, rows)]
    return "\n\n".join(parts) + "\n"


def publish(comparisons, workloads):
    """Replace the results on the benchmark's page, and its plot."""
    page = DOCS / "benchmarks.md"
    before, _, after = page.read_text(encoding="utf-8").split(MARKER)
    results = markdown(comparisons, workloads)
    page.write_text(f"{before}{MARKER}\n{results}\n{MARKER}{after}", encoding="utf-8")
    plot(comparisons, DOCS / "figures" / "time_and_error.png")


def plot(comparisons, path):
    from matplotlib.figure import Figure

    first = [c for c in comparisons if c.place == comparisons[0].place]
    first = [c for c in first if c.case.dtype == "float32"]
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    ax = figure.subplots()
    names = [name for name in first[0].results if name not in (peers.LIMIT, peers.EIGH)]
    for name, marker in zip(names, "os^vD", strict=False):
        points = [
            (
                c.results[name].seconds / c.results[peers.OURS].seconds,
                c.results[name].error,
            )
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
    ticks = [0.5, 1, 2, 5, 10, 20]
    ax.set_xticks(ticks, [f"{tick:g}×" for tick in ticks])
    ax.minorticks_off()
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)
