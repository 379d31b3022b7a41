"""The share of the variance in each component."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from .._model.entry import entry_point
from .._pca import PCA
from .._solve.checks import raise_bad_parameter
from ..analysis._bootstrap import Bootstrap
from ..analysis._validation import CrossValidation
from . import _canvas as canvas

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@entry_point
def scree(
    pca: PCA,
    *,
    intervals: Bootstrap | None = None,
    cross_validation: CrossValidation | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw each component's share of the variance, and their running sum.

    Parameters
    ----------
    pca : PCA
        A fitted model.
    intervals : Bootstrap, optional
        A result of `anypca.analysis.bootstrap` for this model, to draw as error bars.
    cross_validation : CrossValidation, optional
        A result of `anypca.analysis.cross_validate` for this model. Its Q² is drawn under the
        running sum, with a ring at the best number of components.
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
    q2 = cross_validation and 100 * canvas.host(cross_validation.q2)
    if q2 is not None and len(q2) != len(shares) + 1:
        raise_bad_parameter("The cross-validated n_components", len(q2) - 1, str(len(shares)))
    numbers, ax = np.arange(1, len(shares) + 1), canvas.axes(ax)
    few = len(shares) <= 40
    shown: list[Any] = [ax.bar(numbers, shares, width=0.8 if few else 1.0, label="Each")]
    # Beside a sum that rises to 100%, small shares would lie flat on the axis.
    apart = not few or 0 < shares.max(initial=0) < 20
    sums, line = ax.twinx() if apart else ax, "o-" if few else "-"
    shown += sums.plot(numbers, np.cumsum(shares), line, c="C1", ms=4, label="Cumulative")
    if cross_validation is not None and q2 is not None:
        best, ring = cross_validation.best, {"mfc": "none", "ms": 11, "clip_on": False}
        shown += sums.plot(numbers, q2[1:], line, c="C2", ms=4, label="Predicted (Q²)")
        shown += sums.plot(best, q2[best], "o", c="black", label=f"Best: {best}", **ring)
    if ends is not None:
        style = {"color": "black", "linewidth": 1.5, "zorder": 3}
        shown.append(ax.vlines(numbers, *ends, label="Interval", **style))
    sums.set(ylabel="Cumulative share (%)", ylim=(0, 103))
    ax.set(xlabel="Component", ylabel="Share of variance (%)")
    if not few and shares[0] > 30 * np.median(shares) > 0:
        ax.set_yscale("log")  # The elbow is among shares that are far below the first.
        ax.set_ylim(bottom=max(ax.get_ylim()[0], np.median(shares) / 100))
    ax.locator_params(axis="x", integer=True, min_n_ticks=1)
    ax.legend(handles=shown, ncols=2 if len(shown) == 4 else 3, **canvas.ABOVE)
    return ax
