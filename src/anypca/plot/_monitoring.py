"""T² and Q beside their limits: against each other, and over time."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from .._labels.samples import Samples
from .._model.entry import entry_point
from .._model.outliers import are_fitted, distributions, with_limits
from .._pca import PCA
from .._platform.host import to_host
from .._statistics.span import is_singular
from . import _canvas as canvas
from ._canvas import Numbers
from ._names import name_points

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_NAMED = 5
FAR = 5  # On a linear axis, a row at this multiple of its limit would squeeze the rest together.


@entry_point
def outliers(
    pca: PCA, X: Any, *, alpha: float = 0.01, fitted: bool | None = None, ax: Axes | None = None
) -> Axes:
    """Draw each row's T² against its Q, with their limits.

    The most extreme rows are labelled with their index or position. A row with missing
    values has limits of its own, and is drawn in proportion to those. Where a row is
    far beyond a limit, that axis is logarithmic from the limit on.

    Parameters
    ----------
    pca : PCA
        A fitted model.
    X : array-like of shape (m, d)
        The rows to test.
    alpha : float, default=0.01
        As in `PCA.outliers`.
    fitted : bool, optional
        As in `PCA.outliers`.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.
    """
    share, fit = canvas.shares(pca).sum(), pca.to(np)._fit
    multiples, samples, fitted = _multiples_of_limits(pca, X, alpha, fitted)
    limits, axis = distributions(fit, fitted).limits(alpha)[0], "Q"
    if to_host(is_singular(fit.model)).any():  # Each row's Q has its own rounding as its limit.
        limits[1], axis = 1.0, "Q over its limit"
    limits[1] *= float(fit.model.noise_variance) or 1
    points = multiples * np.nan_to_num(limits, posinf=0)
    oddness = multiples.max(axis=1)
    flagged, ax = oddness > 1, canvas.axes(ax)

    ax.scatter(*points[~flagged].T, **canvas.point_style(len(points)))
    style = canvas.point_style(int(flagged.sum()))
    label = _count(flagged, alpha)
    ax.scatter(*points[flagged].T, color=canvas.ACCENT, label=label, **style)
    for line, limit in zip((ax.axvline, ax.axhline), limits, strict=True):
        if np.isfinite(limit):
            line(limit, color="grey", linestyle="--", linewidth=1)
    ax.margins(0.08)
    for name, values, limit in zip("xy", points.T, limits, strict=True):
        if (largest := values.max(where=np.isfinite(values), initial=0)) > FAR * limit > 0:
            _logarithmic_beyond(limit, ax, name, largest)
    oddest = [row for row in canvas.largest(oddness, MAX_NAMED) if flagged[row]]
    ax.set_xlabel(f"T², within {pca._count} components ({share:.1%})")
    ax.set_ylabel(f"{axis}, beyond them ({max(1 - share, 0):.1%})")
    ax.legend(**canvas.ABOVE)
    name_points(ax, points, canvas.row_names(samples, len(points)), oddest)
    return ax


@entry_point
def control_chart(
    pca: PCA, X: Any, *, alpha: float = 0.01, fitted: bool | None = None, ax: Axes | None = None
) -> Axes:
    """Draw T² and Q row by row, each as a multiple of its limit.

    Parameters
    ----------
    pca : PCA
        A fitted model.
    X : array-like of shape (m, d)
        The rows to test. They are placed by their index if that holds times or numbers,
        and otherwise by position.
    alpha : float, default=0.01
        As in `PCA.outliers`.
    fitted : bool, optional
        As in `PCA.outliers`.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.
    """
    canvas.shares(pca)
    multiples, samples, _ = _multiples_of_limits(pca, X, alpha, fitted)
    times = samples.times()
    times = np.arange(len(multiples)) if times is None else times
    order, ax = np.argsort(times, kind="stable"), canvas.axes(ax)
    times, multiples = times[order], multiples[order]
    for name, values, colour in zip(("T²", "Q"), multiples.T, ("C0", "C1"), strict=True):
        if np.any(values > 0):
            ax.plot(times, values, color=colour, linewidth=0.9, label=name)
    ax.axhline(1, color="grey", linestyle="--", linewidth=1, label="Limit")
    flagged = multiples.max(axis=1) > 1
    style = {"color": canvas.ACCENT, "s": 14, "zorder": 3, "label": _count(flagged, alpha)}
    ax.scatter(times[flagged], multiples[flagged].max(axis=1), **style)
    _logarithmic_beyond(1.0, ax, "y", multiples.max(where=np.isfinite(multiples), initial=1))
    ax.set_ylabel("Multiple of the limit")
    if times.dtype.kind == "M":
        canvas.show_dates(ax.xaxis)
    ax.set_xlabel("Time" if times.dtype.kind == "M" else "Row")
    ax.legend(ncols=4, **canvas.ABOVE)
    return ax


def _logarithmic_beyond(limit: float, ax: Axes, name: str, largest: float) -> None:
    """Make an axis linear up to a limit, and logarithmic from there to the largest value."""
    axis, decades = getattr(ax, f"{name}axis"), math.log10(largest / limit)
    # The rows within the limit get a third of the axis, however far the others are.
    getattr(ax, f"set_{name}scale")("symlog", linthresh=limit, linscale=max(0.7, decades / 2))
    low, top = limit / 3, largest * 10 ** (0.15 + decades / 20)
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(top)), 1 + int(decades / 6))
    ticks = np.outer(10.0 ** np.array(powers), [1, 2, 5] if decades < 2 else [1])
    axis.set_ticks([0, *ticks[(low < ticks) & (ticks < top)]])
    axis.set_ticks([], minor=True)
    if decades < 2:
        axis.set_major_formatter("{x:g}")
    ax.set(**{f"{name}lim": (0, top)})


def _multiples_of_limits(
    pca: PCA, X: Any, alpha: float, fitted: bool | None
) -> tuple[Numbers, Samples, bool]:
    fit, data = canvas.read(pca, X)
    fitted = are_fitted(fit, data, fitted)
    found = canvas.on_rows(with_limits(fit, alpha, fitted), fit, data)
    return found[:, :2] / found[:, 2:], data.samples, fitted


def _count(flagged: Numbers, alpha: float) -> str:
    return f"{flagged.sum():,} of {len(flagged):,} flagged at α = {alpha:g}"
