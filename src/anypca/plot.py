"""Figures of a fitted model. They need matplotlib, which is imported on use.

Each function takes the model first, draws on `ax` or on a new figure, and returns the
axes. Data may be in any library. `components` counts from 0.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ._interop.transfer import transfer
from ._model import apply
from ._model.limits import Laws
from ._model.parameters import is_count, refuse
from ._model.summary import feature_label, printable, require_single
from ._pca import PCA
from ._platform.backend import NUMPY, backend_of, is_array
from ._platform.host import to_host
from ._sources.cells import computed, is_dask

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["biplot", "loadings", "outliers", "scores", "scree"]

_MOST_GROUPS = 10
_LONGEST_NAME = 32
_ACCENT = "C3"
_ABOVE: dict[str, Any] = {
    "loc": "lower center",
    "bbox_to_anchor": (0.5, 1),
    "frameon": False,
}


def scree(pca: PCA, *, ax: Axes | None = None) -> Axes:
    """Each component's share of the variance, and their running sum."""
    shares = 100 * _shares(pca)
    numbers, ax = np.arange(1, len(shares) + 1), _axes(ax)
    few = len(shares) <= 40
    ax.bar(numbers, shares, width=0.8 if few else 1.0, label="Each")
    ax.plot(
        numbers,
        np.cumsum(shares),
        "o-" if few else "-",
        c="C1",
        ms=4,
        label="Cumulative",
    )
    ax.set(xlabel="Component", ylabel="Share of variance (%)", ylim=(0, 103))
    ax.locator_params(axis="x", integer=True, min_n_ticks=1)
    ax.legend(loc="center right")
    return ax


def scores(
    pca: PCA,
    X: Any,
    *,
    components: tuple[int, int] = (0, 1),
    labels: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """The rows of X on two components, coloured by one label per row if given."""
    titles = _titles(pca, components)
    points = _on_rows(pca, apply.scores, X)[:, list(components)]
    groups = None if labels is None else _host(labels)
    if groups is not None and groups.shape != (len(points),):
        refuse("The shape of labels", groups.shape, f"({len(points)},), one per row")
    ax = _axes(ax)
    _scatter(ax, points, groups)
    ax.set(xlabel=titles[0], ylabel=titles[1])
    return ax


def biplot(
    pca: PCA,
    X: Any,
    *,
    components: tuple[int, int] = (0, 1),
    labels: Any = None,
    top: int = 8,
    ax: Axes | None = None,
) -> Axes:
    """`scores`, with arrows for the `top` features' loadings, all stretched alike."""
    _titles(pca, components)
    arrows = to_host(pca.loadings_)[:, list(components)].astype(float)
    shown = _largest(np.hypot(*arrows.T), top)
    ax = scores(pca, X, components=components, labels=labels, ax=ax)
    reach = np.abs([ax.get_xlim(), ax.get_ylim()]).max(axis=1)
    tips = arrows[shown] * 0.8 / (np.abs(arrows[shown] / reach).max() or 1)
    ax.set(
        xlim=(-1.6 * reach[0], 1.6 * reach[0]), ylim=(-1.1 * reach[1], 1.1 * reach[1])
    )

    # Names stand in a column on each side, where they cannot cover one another.
    names = _names(pca)
    for side in (-1, 1):
        here = [i for i in np.argsort(tips[:, 1]) if (tips[i, 0] >= 0) == (side > 0)]
        heights = _spread_out(tips[here, 1] / reach[1], gap=0.14) * reach[1]
        for index, height in zip(here, heights, strict=True):
            arrow = {"arrowstyle": "->", "color": "black", "shrinkA": 0, "shrinkB": 0}
            ax.annotate("", tuple(tips[index]), (0, 0), arrowprops=arrow)
            ax.annotate(
                names[shown[index]],
                tuple(tips[index]),
                (side * 1.55 * reach[0], height),
                ha="right" if side > 0 else "left",
                va="center",
                fontsize="small",
                bbox={"facecolor": "white", "alpha": 0.8, "linewidth": 0, "pad": 1},
                arrowprops={"arrowstyle": "-", "color": "grey", "linestyle": ":"},
            )
    return ax


def loadings(
    pca: PCA, *, component: int = 0, top: int = 20, ax: Axes | None = None
) -> Axes:
    """Bars for the `top` features with the largest loadings on one component."""
    title, names = _title(pca, component), _names(pca)
    values = to_host(pca.loadings_)[:, component]
    shown, ax = _largest(abs(values), top)[::-1], _axes(ax)
    colours = ["C0" if value >= 0 else _ACCENT for value in values[shown]]
    ax.barh(range(len(shown)), values[shown], color=colours)
    ax.set_yticks(range(len(shown)), [names[index] for index in shown])
    ax.axvline(0, color="black", linewidth=0.8)
    ax.set_xlabel(f"Loading on {title}")
    if len(shown) < len(names):
        ax.set_ylabel(f"Largest {len(shown)} of {len(names)} features")
    return ax


def outliers(pca: PCA, X: Any, *, alpha: float = 0.01, ax: Axes | None = None) -> Axes:
    """T² against Q with their limits. The oddest rows show their position in X."""
    share, model = _shares(pca).sum(), pca._fit.model
    found = _on_rows(pca, apply.against_limits(pca._fit, alpha), X)
    limits = Laws.of(model).limits(alpha)[0]
    # A row with holes has limits of its own, so it is drawn in proportion to those.
    shares = found[:, :2] / found[:, 2:]
    points, oddness = shares * np.nan_to_num(limits, posinf=0), shares.max(axis=1)
    units = np.array([1.0, float(to_host(model.noise_variance))])
    points, flagged, ax = points * units, oddness > 1, _axes(ax)

    style = _point_style(len(points))
    ax.scatter(*points[~flagged].T, **style)
    label = f"{flagged.sum():,} of {len(points):,} flagged at α = {alpha:g}"
    style = _point_style(int(flagged.sum()))
    ax.scatter(*points[flagged].T, color=_ACCENT, label=label, **style)
    for line, limit, unit in zip((ax.axvline, ax.axhline), limits, units, strict=True):
        if np.isfinite(limit):
            line(limit * unit, color="grey", linestyle="--", linewidth=1)
    _number(ax, points, [row for row in _largest(oddness, 5) if flagged[row]])
    ax.margins(0.08)
    ax.set_xlabel(f"T², within {pca.n_components_} components ({share:.1%})")
    ax.set_ylabel(f"Q, beyond them ({max(1 - share, 0):.1%})")
    ax.legend(**_ABOVE)
    return ax


def _number(ax: Axes, points: NDArray[Any], rows: list[int]) -> None:
    """Write each row's position beside it, unless that would cover an earlier one."""
    room, taken = np.ptp(points, axis=0) * [0.1, 0.04] if rows else 0, np.empty((0, 2))
    for row in rows:
        if not np.any(np.all(abs(taken - points[row]) < room, axis=1)):
            where = tuple(points[row])
            ax.annotate(
                str(row), where, (3, 3), textcoords="offset points", size="small"
            )
            taken = np.vstack([taken, where])


def _axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt

    return plt.figure(layout="constrained").add_subplot()


def _host(given: Any) -> NDArray[Any]:
    given = computed(given)
    return to_host(given) if is_array(given) else np.asarray(given)


def _on_rows(pca: PCA, row_map: apply.RowMap, X: Any) -> NDArray[Any]:
    """Apply the model where X is, since the model is the smaller one to move."""
    fit = pca._fit
    place = NUMPY if is_dask(X) or not is_array(X) else backend_of(X)
    if not place.same_place(fit.backend):
        fit = transfer(fit, place)
    result = _host(row_map.flat(fit, X)[0])
    return result.reshape(-1, result.shape[-1]).astype(float)


def _shares(pca: PCA) -> NDArray[Any]:
    require_single(pca._fit, "A plot")
    return to_host(pca.explained_variance_ratio_).astype(float)


def _title(pca: PCA, component: int) -> str:
    shares = _shares(pca)
    if not (is_count(component) and component < len(shares)):
        refuse("A component", component, f"an int below n_components_={len(shares)}")
    return f"PC{component + 1} ({shares[component]:.1%})"


def _titles(pca: PCA, components: Sequence[int]) -> list[str]:
    if len(components) != 2:
        refuse("components", components, "a pair")
    return [_title(pca, component) for component in components]


def _as_text(name: object) -> str:
    """Shorten a name, and keep matplotlib from reading it as mathematics."""
    text = printable(str(name))
    half = _LONGEST_NAME // 2
    text = text if len(text) <= _LONGEST_NAME else f"{text[: half - 1]}…{text[-half:]}"
    return text.replace("$", r"\$")


def _names(pca: PCA) -> list[str]:
    return [_as_text(feature_label(pca._fit, i)) for i in range(pca.n_features_in_)]


def _largest(sizes: NDArray[Any], top: int) -> NDArray[Any]:
    if not is_count(top, least=1):
        refuse("top", top, "an int of at least 1")
    return np.argsort(-sizes, kind="stable")[:top]


def _spread_out(heights: NDArray[Any], gap: float) -> NDArray[Any]:
    """Move sorted heights in [-1, 1] apart until they are `gap` from each other."""
    steps = np.arange(len(heights)) * min(gap, 2 / max(len(heights), 1))
    up = np.maximum.accumulate(heights - steps)
    down = np.minimum.accumulate((heights - steps)[::-1])[::-1]
    lowest = np.clip((up + down) / 2, -1, 1 - steps.max(initial=0))
    return np.asarray(lowest + steps)


def _point_style(count: int) -> dict[str, Any]:
    """Smaller and fainter points for more rows, so that density still shows."""
    crowding = max(count / 500, 1)
    size, alpha = max(18 / crowding**0.5, 1.5), max(0.85 / crowding**0.3, 0.1)
    return {"s": size, "alpha": alpha, "linewidths": 0, "rasterized": count > 5000}


def _scatter(ax: Axes, points: NDArray[Any], groups: NDArray[Any] | None) -> None:
    style = _point_style(len(points))
    if groups is None:
        ax.scatter(*points.T, **style)
        return
    numeric = groups.dtype.kind in "fiu"
    kinds, index = np.unique(
        groups if numeric else groups.astype(str), return_inverse=True
    )
    if len(kinds) > _MOST_GROUPS:
        dots = ax.scatter(
            points[:, 0], points[:, 1], c=groups if numeric else index, **style
        )
        if numeric:
            bar = ax.figure.colorbar(dots, ax=ax)
            bar.solids.set(alpha=1)
        return
    handles = [ax.scatter(*points[index == i].T, **style) for i in range(len(kinds))]
    legend = ax.legend(
        handles, map(_as_text, kinds), ncols=min(len(kinds), 4), **_ABOVE
    )
    for handle in legend.legend_handles:
        handle.set(alpha=1, sizes=[25])
