"""Rows on two components, in groups and with names."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from .._model import apply
from .._model.entry import entry_point
from .._model.limits import checked_level
from .._model.parameters import refuse
from .._pca import PCA
from . import _canvas as canvas
from ._canvas import Numbers

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_GROUPS = 10  # that colours can tell apart
ALL_NAMED = 60  # rows. With more, a name that would cover another is left out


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
    """The rows of X on two components.

    Parameters
    ----------
    labels : one per row, optional
        Colours the rows by group. Categories keep their order, and rows with a missing
        label are grey crosses.
    names : True, or one per row
        Writes each row's name beside it: with True, its index. Past 60 rows, a name
        that would cover one further out is left out.
    ellipses : True or a share
        Draws the ellipse that holds that share (0.95 for True) of each Gaussian group.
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
    """`add` draws more, and may change the limits, before the names are placed."""
    titles = canvas.titles(pca, components)
    points, index = canvas.on_rows(pca, apply.scores, X)
    points, count = points[:, list(components)], len(points)
    groups, kinds = (
        (np.zeros(count, int), []) if labels is None else _groups(labels, count)
    )
    level = ellipses and checked_level(
        0.95 if ellipses is True else ellipses, "ellipses"
    )
    if level and len(kinds) > MOST_GROUPS:
        refuse(
            "For ellipses, the number of groups", len(kinds), f"at most {MOST_GROUPS}"
        )
    unnamed = names is None or names is False
    index = index if unnamed or names is True else _per_row(names, count, "names")

    ax = canvas.axes(ax)
    _scatter(ax, points, groups, kinds)
    for group in range(max(len(kinds), 1)) if level else ():
        _ellipse(ax, points[groups == group], level, f"C{group}")
    add(ax)
    if not unnamed:
        outermost = np.argsort(-np.hypot(*(points / np.nanstd(points, axis=0)).T))
        rows = [row for row in outermost[:2000].tolist() if not _is_missing(index[row])]
        canvas.name_points(ax, points, index, rows, crowded=count > ALL_NAMED)
    ax.set(**titles)
    return ax


def _per_row(given: Any, count: int, name: str) -> Numbers:
    plain = isinstance(
        given, list | tuple
    )  # numpy would turn a NaN among text to "nan"
    values = np.array(given, dtype=object) if plain else canvas.host(given)
    if values.size != count or (
        values.ndim == 2 and 1 in values.shape[1:] and count > 1
    ):
        refuse(f"The shape of {name}", values.shape, f"({count},), one per row")
    return values.ravel()


def _is_missing(label: Any) -> bool:
    return label is None or type(label).__name__ == "NAType" or bool(label != label)


def _groups(labels: Any, count: int) -> tuple[Numbers, list[Any]]:
    """Each row's group, or -1 if it has none, and the groups' labels in order."""
    values = list(_per_row(labels, count, "labels"))
    present = {label for label in values if not _is_missing(label)}
    dtype = getattr(labels, "dtype", None)
    unordered = type(dtype).__name__ == "Categorical"  # polars' kind that has no order
    declared = None if unordered else getattr(dtype, "categories", None)
    if declared is not None:  # a pandas Categorical, or a polars Enum
        kinds = [label for label in declared.to_list() if label in present]
    else:
        kinds = sorted(present, key=None if _are_numbers(present) else str)
    places = {label: place for place, label in enumerate(kinds)}
    return np.array([-1 if _is_missing(x) else places[x] for x in values]), kinds


def _are_numbers(labels: Any) -> bool:
    return all(
        isinstance(label, int | float | np.integer | np.floating) for label in labels
    )


def _scatter(ax: Axes, points: Numbers, groups: Numbers, kinds: list[Any]) -> None:
    style, known = canvas.point_style(len(points)), groups >= 0
    if not known.all():
        ax.scatter(
            *points[~known].T, color="0.6", marker="x", **style | {"linewidths": 0.6}
        )
    if len(kinds) > MOST_GROUPS:
        numeric = _are_numbers(kinds)
        colours = np.array(kinds)[groups[known]] if numeric else groups[known]
        dots = ax.scatter(*points[known].T, c=colours, **style)
        if numeric:
            ax.figure.colorbar(dots, ax=ax).solids.set(alpha=1)
        return
    handles = [
        ax.scatter(*points[groups == i].T, color=f"C{i}", **style)
        for i in range(max(len(kinds), 1))
    ]
    if kinds:
        blanks = [" "] * len(kinds)  # Old releases drop a label that starts with "_".
        legend = ax.legend(handles, blanks, ncols=min(len(kinds), 4), **canvas.ABOVE)
        for handle, text, kind in zip(
            legend.legend_handles, legend.texts, kinds, strict=True
        ):
            handle.set(alpha=1, sizes=[25])
            text.set_text(canvas.as_text(kind))


def _ellipse(ax: Axes, points: Numbers, level: float, colour: str) -> None:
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
