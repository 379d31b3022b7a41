"""Rows on two components, in groups and with names."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from .._model import apply
from .._model.entry import entry_point
from .._pca import PCA
from .._solve.checks import checked_level, raise_bad_parameter
from . import _canvas as canvas
from ._canvas import Numbers
from ._names import name_points

if TYPE_CHECKING:
    from matplotlib.axes import Axes

COLOURS, MARKERS = 20, "o^s"  # Each group has one pair of these.
MAX_GROUPS = COLOURS * len(MARKERS)
ALL_NAMED = 60  # With more rows than this, a name that would cover another is left out.


@entry_point
def scores(
    pca: PCA,
    X: Any,
    *,
    components: tuple[int, int] = (0, 1),
    labels: Any = None,
    names: Any = False,
    ellipses: float | bool = False,
    ax: Axes | None = None,
) -> Axes:
    """Draw the rows of X on two components.

    Parameters
    ----------
    pca : PCA
        A fitted model.
    X : array-like of shape (m, d)
        The rows to draw.
    components : pair of int, default=(0, 1)
        The components on the horizontal and the vertical axis.
    labels : array-like of shape (m,), optional
        Colours the rows by group, for up to 60 groups. Categories keep their order, and
        rows with a missing label are grey crosses. Numbers give a colour scale instead,
        if there are over 20 different ones, or over 10 that are not all integers.
    names : bool or array-like of shape (m,), default=False
        Writes a name beside each row. True uses the index of X. With over 60 rows, a
        name is left out if it would cover that of a row further from the centre.
    ellipses : bool or float, default=False
        Draws the ellipse that would hold this share of each group, if it were Gaussian.
        True means 0.95.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> X, species = load_iris(return_X_y=True)
    >>> scores(PCA(2).fit(X), X, labels=species).get_xlabel()
    'PC1 (92.5%)'
    """
    return draw_rows(pca, X, components, labels, names, ellipses, ax, lambda ax: None)


def draw_rows(
    pca: PCA,
    X: Any,
    components: tuple[int, int],
    labels: Any,
    names: Any,
    ellipses: float | bool,
    ax: Axes | None,
    add: Callable[[Axes], None],
) -> Axes:
    """Draw the rows. `add` draws more, and may change the limits, before the names."""
    titles = canvas.titles(pca, components)
    fit, data = canvas.read(pca, X)
    points, samples = canvas.on_rows(apply.component_scores, fit, data), data.samples
    points, count = points[:, list(components)], len(points)
    groups, kinds = (
        (np.zeros(count, int), [])
        if labels is None
        else _groups(samples.align(labels, "labels"), count)
    )
    level = ellipses and checked_level(0.95 if ellipses is True else ellipses, "ellipses")
    if _is_a_scale(kinds) and level:
        raise ValueError("ellipses needs groups, and these labels are a scale. Pass them as text.")
    if len(kinds) > MAX_GROUPS and not _is_a_scale(kinds):
        raise ValueError(
            f"labels has {len(kinds):,} groups, and a legend can tell {MAX_GROUPS} "
            "apart. Join some, pass numbers for a colour scale, or use names=."
        )
    unnamed = names is None or names is False
    if names is True:
        index = canvas.row_names(samples, count)
    elif not unnamed:
        index = _per_row(samples.align(names, "names"), count, "names")

    ax = canvas.axes(ax)
    _scatter(ax, points, groups, kinds)
    for group in range(max(len(kinds), 1)) if level else ():
        _ellipse(ax, points[groups == group], level, _colour(group))
    ax.set(**titles)
    add(ax)
    if not unnamed:
        outermost = np.argsort(-np.hypot(*(points / np.nanstd(points, axis=0)).T))
        rows = [row for row in outermost[:2000].tolist() if not _is_missing(index[row])]
        name_points(ax, points, index, rows, crowded=count > ALL_NAMED)
    return ax


def _per_row(given: Any, count: int, name: str) -> Numbers:
    # numpy would turn a NaN among text into "nan".
    plain = isinstance(given, list | tuple)
    values = np.array(given, dtype=object) if plain else canvas.host(given)
    if values.size != count or (values.ndim == 2 and 1 in values.shape[1:] and count > 1):
        raise_bad_parameter(f"The shape of {name}", values.shape, f"({count},), one per row")
    return values.ravel()


def _is_missing(label: Any) -> bool:
    return label is None or type(label).__name__ == "NAType" or bool(label != label)


def _groups(labels: Any, count: int) -> tuple[Numbers, list[Any]]:
    """Return each row's group, or -1 for none, and the groups' labels in order."""
    values = list(_per_row(labels, count, "labels"))
    present = {label for label in values if not _is_missing(label)}
    dtype = getattr(labels, "dtype", None)
    # polars' Categorical has no order.
    unordered = type(dtype).__name__ == "Categorical"
    declared = None if unordered else getattr(dtype, "categories", None)
    if declared is not None:  # A pandas Categorical or a polars Enum has one.
        kinds = [label for label in declared.to_list() if label in present]
    else:
        kinds = sorted(present, key=None if _are_numbers(present) else str)
    places = {label: place for place, label in enumerate(kinds)}
    return np.array([-1 if _is_missing(x) else places[x] for x in values]), kinds


def _are_numbers(labels: Any) -> bool:
    return all(isinstance(label, int | float | np.integer | np.floating) for label in labels)


def _is_a_scale(kinds: list[Any]) -> bool:
    if len(kinds) <= COLOURS / 2 or not _are_numbers(kinds):
        return False
    return len(kinds) > COLOURS or any(kind % 1 for kind in kinds)


def _colour(group: int) -> Any:
    """Use the style's own ten colours, and then matplotlib's ten pale ones."""
    from matplotlib import colormaps, colors

    index = group % COLOURS
    return colors.to_rgba(f"C{index}") if index < 10 else colormaps["tab20"](2 * index - 19)


def _scatter(ax: Axes, points: Numbers, groups: Numbers, kinds: list[Any]) -> None:
    from matplotlib.lines import Line2D

    style = canvas.point_style(len(points))
    if np.any(groups < 0):
        crosses = style | {"color": "0.6", "marker": "x", "linewidths": 0.6}
        ax.scatter(*points[groups < 0].T, **crosses)
    # Draw in a random order, so that no group paints over the others.
    rows = np.flatnonzero(groups >= 0)
    rows = np.random.default_rng(0).permutation(rows) if kinds else rows
    points, groups = points[rows], groups[rows]
    if _is_a_scale(kinds):
        dots = ax.scatter(*points.T, c=np.array(kinds)[groups], **style)
        ax.figure.colorbar(dots, ax=ax).solids.set(alpha=1)
        return
    colours = np.array([_colour(group) for group in range(max(len(kinds), 1))])
    for index, marker in enumerate(MARKERS[: math.ceil(len(colours) / COLOURS)]):
        own = groups // COLOURS == index
        ax.scatter(*points[own].T, c=colours[groups[own]], marker=marker, **style)
    if kinds:
        handles = [
            Line2D([], [], color=colour, marker=MARKERS[i // COLOURS], linestyle="", ms=5)
            for i, colour in enumerate(colours)
        ]
        blanks = [" "] * len(kinds)  # Old releases drop a label that starts with "_".
        texts = [canvas.as_text(kind) for kind in kinds]
        many = {"fontsize": "x-small", "columnspacing": 1, "handletextpad": 0}
        # A row of the legend holds about 60 letters, or 100 small ones.
        letters = 100 if len(kinds) > 8 else 60
        columns = min(len(kinds), letters // (max(map(len, texts)) + 6))
        options = canvas.ABOVE | (many if len(kinds) > 8 else {})
        legend = ax.legend(handles, blanks, ncols=columns, **options)
        for entry, text in zip(legend.texts, texts, strict=True):
            entry.set_text(text)


def _ellipse(ax: Axes, points: Numbers, level: float, colour: Any) -> None:
    from matplotlib.patches import Ellipse

    points = points[np.isfinite(points).all(axis=1)]
    if len(points) < 3:
        return
    variances, directions = np.linalg.eigh(np.cov(points.T))
    # The quantile of a χ² with two degrees of freedom has a closed form.
    height, width = 2 * np.sqrt(-2 * math.log1p(-level) * variances.clip(0))
    angle = math.degrees(math.atan2(directions[1, 1], directions[0, 1]))
    centre = tuple(points.mean(axis=0))
    ax.add_patch(Ellipse(centre, width, height, angle=angle, fill=False, color=colour))
    ax.autoscale_view()
