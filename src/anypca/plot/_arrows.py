"""Features as arrows on two components: among the rows, and in a circle."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from .._model import apply
from .._model.entry import entry_point
from .._model.summary import feature_label
from .._pca import PCA
from .._platform.host import to_host
from .._platform.releases import optional
from .._solve.moments.standardise import standardise
from .._solve.settings import Settings
from ..analysis._interpretation import correlations_with_scores
from . import _canvas as canvas
from ._canvas import Numbers
from ._names import named_arrows
from ._rows import draw_rows

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@entry_point
def biplot(
    pca: PCA,
    X: Any,
    *,
    components: tuple[int, int] = (0, 1),
    labels: Any = None,
    names: Any = False,
    ellipses: float | bool = False,
    top: int = 15,
    ax: Axes | None = None,
) -> Axes:
    """Draw the rows on two components, with an arrow for each feature's loadings.

    Both axes have the same scale, so angles are true. The arrows' scale is on the upper
    and right edges.

    Parameters
    ----------
    pca : PCA
        A fitted model.
    X : array-like of shape (m, d)
        The rows to draw.
    components : pair of int, default=(0, 1)
        The components on the horizontal and the vertical axis.
    labels : array-like of shape (m,), optional
        Colours the rows by group, as in `scores`.
    names : bool or array-like of shape (m,), default=False
        Writes a name beside each row, as in `scores`.
    ellipses : bool or float, default=False
        Draws an ellipse around each group, as in `scores`.
    top : int, default=15
        The most arrows to show. The longest are chosen.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.
    """
    canvas.titles(pca, components)
    arrows = to_host(pca._fit.loadings())[:, list(components)].astype(float)
    shown = canvas.largest(np.hypot(*arrows.T), top)

    def add_arrows(ax: Axes) -> None:
        ax.autoscale_view()
        corners = np.array([ax.get_xlim(), ax.get_ylim()]).T
        stretch = 0.7 * abs(corners).max() / (abs(arrows).max() or 1)
        drawn = np.r_[corners, arrows[shown] * stretch, [[0, 0]]]
        inner = np.array([drawn.min(axis=0), drawn.max(axis=0)])
        _arrows(pca, ax, arrows * stretch, shown, inner)
        scale = (lambda score: score / stretch, lambda loading: loading * stretch)
        ax.secondary_xaxis("top", functions=scale)
        ax.secondary_yaxis("right", functions=scale).set_ylabel("Loading, for the arrows")
        if legend := ax.get_legend():
            legend.set_bbox_to_anchor((0.5, 1.05))

    return draw_rows(pca, X, components, labels, names, ellipses, ax, add_arrows)


@entry_point
def correlation_circle(
    pca: PCA,
    X: Any = None,
    *,
    components: tuple[int, int] = (0, 1),
    sample_weight: Any = None,
    top: int = 15,
    ax: Axes | None = None,
) -> Axes:
    """Draw each feature's correlations with two components, as an arrow.

    An arrow that reaches the circle lies wholly in the plane of those components.

    Parameters
    ----------
    pca : PCA
        A fitted model.
    X : array-like of shape (m, d), optional
        The rows to correlate over. By default the fitted rows, which needs ``scale=True`` or a
        model that kept its covariance matrix, as a stream and `convert.from_covariance` do.
    components : pair of int, default=(0, 1)
        The components on the horizontal and the vertical axis.
    sample_weight : array-like of shape (m,), optional
        The weights of the rows of X, which are required after a weighted fit.
    top : int, default=15
        The most arrows to show. The longest are chosen.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.
    """
    titles, settings = canvas.titles(pca, components), (fit := pca._fit).settings
    rows = pca._state.fit
    if X is not None:
        found = _correlations_with_own_features(canvas.moved_to_data(pca, X), X, sample_weight)
    elif sample_weight is not None:
        raise ValueError("sample_weight weights the rows of X. Pass X too.")
    elif settings.scale and settings.center:
        found = to_host(fit.loadings())
    elif settings.center and rows and rows.moments and fit.model.rounding is not None:
        scale: Any = standardise(rows.moments, Settings(None, scale=True)).scale
        found = to_host(fit.loadings()) / to_host(fit.features.expanded(scale, 1.0)).T
    else:
        raise ValueError("Pass X too: this model's loadings are no correlations.")
    arrows = np.nan_to_num(found[:, list(components)].astype(float))
    shown, ax = canvas.largest(np.hypot(*arrows.T), top), canvas.axes(ax)
    ax.add_patch(optional("matplotlib.patches").Circle((0, 0), 1, fill=False, color="grey"))
    for line in (ax.axhline, ax.axvline):
        line(0, color="0.85", linewidth=0.8, zorder=0)
    _arrows(pca, ax, arrows, shown, np.array([[-1.0, -1], [1, 1]]))
    ticks = [-1, -0.5, 0, 0.5, 1]
    ax.set(xticks=ticks, yticks=ticks)
    ax.set(**{key: f"Correlation with {text}" for key, text in titles.items()})
    return ax


def _correlations_with_own_features(pca: PCA, X: Any, weights: Any) -> Numbers:
    fit, data = pca._read(X, masks_allowed=True)
    data.samples.require_all_here()
    # `impute` gives the rows as a dense table, with any missing values filled.
    values: Any = canvas.host(apply.impute.flat(fit, data, weights))
    kept = fit.features.compressed(values.reshape(-1, fit.features.width))
    values = fit.features.expanded(kept, np.nan)  # A skipped feature gets no arrow.
    return to_host(correlations_with_scores(fit, data, values, weights))


def _arrows(pca: PCA, ax: Axes, tips: Numbers, shown: Numbers, inner: Numbers) -> None:
    named_arrows(ax, tips[shown], [feature_label(pca._fit, index) for index in shown], inner)
    if len(shown) < len(tips):
        note = f"Longest {len(shown)} of {len(tips):,} features"
        ax.text(0.01, 0.01, note, transform=ax.transAxes, size="x-small", c="0.3")
