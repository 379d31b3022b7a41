"""Features against components: as bars, as arrows among the rows, and in a circle."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from .._model import apply
from .._model.entry import entry_point
from .._model.summary import feature_label
from .._pca import PCA
from .._platform.host import to_host
from ..analysis import correlations
from . import _canvas as canvas
from ._canvas import Numbers
from ._rows import draw_rows

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@entry_point
def loadings(
    pca: PCA, *, component: int = 0, top: int = 20, ax: Axes | None = None
) -> Axes:
    """Bars for the `top` features with the largest loadings on one component."""
    title = canvas.title(pca, component)
    values = to_host(pca.loadings_)[:, component]
    shown, ax = canvas.largest(abs(values), top)[::-1], canvas.axes(ax)
    colours = ["C0" if value >= 0 else canvas.ACCENT for value in values[shown]]
    ax.barh(range(len(shown)), values[shown], color=colours)
    ax.set_yticks(range(len(shown)), _names(pca, shown))
    ax.axvline(0, color="black", linewidth=0.8)
    ax.set_xlabel(f"Loading on {title}")
    if len(shown) < len(values):
        ax.set_ylabel(f"Largest {len(shown)} of {len(values)} features")
    return ax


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
    """`scores`, with an arrow for each feature's loadings, or for the `top` longest.

    The arrows' scale is on the upper and right edges.
    """
    canvas.titles(pca, components)
    arrows = to_host(pca.loadings_)[:, list(components)].astype(float)
    shown = canvas.largest(np.hypot(*arrows.T), top)

    def add_arrows(ax: Axes) -> None:
        reach = np.abs([ax.get_xlim(), ax.get_ylim()]).max(axis=1)
        stretch = 0.8 / (np.abs(arrows[shown] / reach).max() or 1)
        _arrows(ax, arrows[shown] * stretch, _names(pca, shown), reach, len(arrows))
        scale = (lambda score: score / stretch, lambda loading: loading * stretch)
        ax.secondary_xaxis("top", functions=scale)
        ax.secondary_yaxis("right", functions=scale).set_ylabel(
            "Loading, for the arrows"
        )
        if legend := ax.get_legend():
            legend.set_bbox_to_anchor((0.5, 1.05))

    return draw_rows(pca, X, components, labels, names, ellipses, ax, add_arrows)


@entry_point
def correlation_circle(
    pca: PCA,
    X: Any = None,
    *,
    components: tuple[int, int] = (0, 1),
    top: int = 15,
    ax: Axes | None = None,
) -> Axes:
    """Each feature's correlations with two components, or the `top` longest.

    An arrow that reaches the circle lies wholly in that plane. X is needed unless the
    fit had ``scale=True``, where the loadings are those correlations.
    """
    from matplotlib.patches import Circle

    titles, settings = canvas.titles(pca, components), pca._fit.settings
    if X is not None:
        found = _correlations_with_own_features(canvas.beside(pca, X), X)
    elif settings.scale and settings.center:
        found = to_host(pca.loadings_)
    else:
        raise ValueError(
            "Pass X too: without scale=True, loadings are no correlations."
        )
    arrows = np.nan_to_num(found[:, list(components)].astype(float))
    shown, ax = canvas.largest(np.hypot(*arrows.T), top), canvas.axes(ax)
    ax.add_patch(Circle((0, 0), 1, fill=False, color="grey"))
    for line in (ax.axhline, ax.axvline):
        line(0, color="0.85", linewidth=0.8, zorder=0)
    _arrows(ax, arrows[shown], _names(pca, shown), np.array([1.25, 1]), len(arrows))
    ticks = [-1, -0.5, 0, 0.5, 1]
    ax.set(aspect="equal", xticks=ticks, yticks=ticks)
    ax.set(**{key: f"Correlation with {text}" for key, text in titles.items()})
    return ax


def _correlations_with_own_features(pca: PCA, X: Any) -> Numbers:
    # `impute` gives the rows as a dense table, with any holes filled.
    cells, rows = apply.impute.flat(pca._fit, X)
    extra = canvas.host(cells)
    extra = extra if rows.shape is None else extra.reshape(*rows.shape, -1)
    return canvas.host(correlations(pca, X, extra))


def _names(pca: PCA, features: Numbers) -> list[str]:
    return [canvas.as_text(feature_label(pca._fit, index)) for index in features]


def _arrows(
    ax: Axes, tips: Numbers, names: list[str], reach: Numbers, count: int
) -> None:
    """Names stand in a column on each side, where they cannot cover one another."""
    ax.set(
        xlim=1.75 * reach[0] * np.array([-1, 1]),
        ylim=1.1 * reach[1] * np.array([-1, 1]),
    )
    for side in (-1, 1):
        here = [i for i in np.argsort(tips[:, 1]) if (tips[i, 0] >= 0) == (side > 0)]
        heights = _spread_out(tips[here, 1] / reach[1], gap=0.14) * reach[1]
        for index, height in zip(here, heights, strict=True):
            arrow = {"arrowstyle": "->", "color": "black", "shrinkA": 0, "shrinkB": 0}
            ax.annotate("", tuple(tips[index]), (0, 0), arrowprops=arrow)
            ax.annotate(
                names[index],
                tuple(tips[index]),
                (side * 1.72 * reach[0], height),
                ha="right" if side > 0 else "left",
                va="center",
                fontsize="small",
                bbox={"facecolor": "white", "alpha": 0.8, "linewidth": 0, "pad": 1},
                arrowprops={"arrowstyle": "-", "color": "grey", "linestyle": ":"},
            )
    if len(tips) < count:
        note = f"Longest {len(tips)} of {count:,} features"
        ax.text(
            0.5, 0.01, note, transform=ax.transAxes, ha="center", size="small", c="0.3"
        )


def _spread_out(heights: Numbers, gap: float) -> Numbers:
    """Move sorted heights in [-1, 1] apart until they are `gap` from each other."""
    steps = np.arange(len(heights)) * min(gap, 2 / max(len(heights), 1))
    up = np.maximum.accumulate(heights - steps)
    down = np.minimum.accumulate((heights - steps)[::-1])[::-1]
    lowest = np.clip((up + down) / 2, -1, 1 - steps.max(initial=0))
    return np.asarray(lowest + steps)
