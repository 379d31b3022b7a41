"""The share of the variance in each component."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from .._model.entry import entry_point
from .._pca import PCA
from .._solve.checks import raise_bad_parameter
from ..analysis._bootstrap import Bootstrap
from . import _canvas as canvas

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@entry_point
def scree(pca: PCA, *, intervals: Bootstrap | None = None, ax: Axes | None = None) -> Axes:
    """Draw each component's share of the variance, and their running sum.

    Parameters
    ----------
    pca : PCA
        A fitted model.
    intervals : Bootstrap, optional
        A result of `anypca.analysis.bootstrap` for this model, to draw as error bars.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.
    """
    shares = 100 * canvas.shares(pca)
    ends = intervals and 100 * np.array([*map(canvas.host, intervals.explained_variance_ratio)])
    if ends is not None and np.shape(ends) != (2, len(shares)):
        raise_bad_parameter("The number of intervals", np.shape(ends)[-1], str(len(shares)))
    numbers, ax = np.arange(1, len(shares) + 1), canvas.axes(ax)
    few = len(shares) <= 40
    shown: list[Any] = [ax.bar(numbers, shares, width=0.8 if few else 1.0, label="Each")]
    # Beside a sum that rises to 100%, small shares would lie flat on the axis.
    apart = not few or 0 < shares.max(initial=0) < 20
    sums, line = ax.twinx() if apart else ax, "o-" if few else "-"
    shown += sums.plot(numbers, np.cumsum(shares), line, c="C1", ms=4, label="Cumulative")
    if ends is not None:
        style = {"color": "black", "linewidth": 1.5, "zorder": 3}
        shown.append(ax.vlines(numbers, *ends, label="Interval", **style))
    sums.set(ylabel="Cumulative share (%)", ylim=(0, 103))
    ax.set(xlabel="Component", ylabel="Share of variance (%)")
    if not few and shares[0] > 30 * np.median(shares) > 0:
        ax.set_yscale("log")  # The elbow is among shares that are far below the first.
        ax.set_ylim(bottom=max(ax.get_ylim()[0], np.median(shares) / 100))
    ax.locator_params(axis="x", integer=True, min_n_ticks=1)
    ax.legend(handles=shown, ncols=3, **canvas.ABOVE)
    return ax
