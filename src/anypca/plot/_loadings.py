"""One component's loadings: as bars, as a curve over ordered features, or as a map."""

from __future__ import annotations

from contextlib import suppress
from datetime import datetime, timedelta
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .._labels.features import Features, labels_of_last_axis
from .._labels.frames import library_of
from .._labels.grid import is_data_array
from .._model.entry import entry_point
from .._model.summary import feature_label
from .._pca import PCA
from .._platform.host import to_host
from .._solve.checks import raise_bad_parameter
from ..analysis._rotation import RotatedScores, Rotation
from ..analysis._tables import require_same_features
from . import _canvas as canvas
from ._canvas import Numbers

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis

BARS, NAMED_TICKS = 20, 20


@entry_point
def loadings(
    pca: PCA,
    *,
    component: int = 0,
    rotation: Rotation | None = None,
    x: Any = None,
    top: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the features' loadings on one component.

    Features whose labels are numbers or dates in order, as in a spectrum, give a curve. Features
    along two axes, as in an image, give a map. Others give bars for the 20 largest loadings.

    Parameters
    ----------
    pca : PCA
        A fitted model.
    component : int, default=0
        Which component, counted from 0.
    rotation : Rotation, optional
        A result of `anypca.analysis.rotate` for this model, whose component is drawn instead.
    x : array-like of shape (d,), optional
        A number or a date for each feature, such as its wavelength. Draws a curve over these,
        whatever the labels.
    top : int, optional
        Draws bars for so many features, whatever their labels.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure. Curves can share them.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.
    """
    title, features = canvas.title(pca, component), pca._fit.features
    if rotation is None:
        values = to_host(pca._fit.loadings())[:, component]
    else:
        values, title = _rotated(pca, rotation, component)
    along = [axis for axis in _feature_axes(features) if len(axis.labels) > 1]
    kept = features.kept
    gaps = values if kept is None else np.where(np.isin(range(len(values)), kept), values, np.nan)
    if x is not None:
        if top is not None:
            raise ValueError("x draws a curve, and top draws bars. Pass only one of them.")
        given, order = _given_axis(x, features)
        return _curve(canvas.axes(ax), gaps[order], given, title)
    if top is None and len(along) == 2:
        return _map(canvas.axes(ax), gaps, along[0], along[1], title)
    if top is None and len(along) == 1 and along[0].is_ordered and len(values) > 2:
        return _curve(canvas.axes(ax), gaps, along[0], title)
    shown = canvas.largest(abs(values), BARS if top is None else top)[::-1]
    return _bars(canvas.axes(ax), values, {i: feature_label(pca._fit, i) for i in shown}, title)


def _rotated(pca: PCA, rotation: Rotation, component: int) -> tuple[Numbers, str]:
    if not isinstance(own := getattr(rotation, "transform", None), RotatedScores):
        raise_bad_parameter("rotation", rotation, "a result of anypca.analysis.rotate")
    require_same_features(pca._fit, own.pca._fit, "A plot of a rotation")
    canvas.title(own.pca, component)
    variances = canvas.host(rotation.variances)
    share = canvas.shares(own.pca).sum() * variances[component] / variances.sum()
    values = own.loadings[:, component]
    return values, f"rotated PC{component + 1} ({share:.1%})"


class FeatureAxis(NamedTuple):
    name: str
    labels: Numbers
    is_ordered: bool = False  # The labels are numbers or dates, which rise or fall throughout.

    @classmethod
    def of(cls, name: object, labels: Any) -> FeatureAxis:
        name, places = _axis_name(name, labels := np.asarray(labels)), _as_positions(labels)
        if places is None:
            return cls(name, labels)
        is_ordered = bool(np.all(places[1:] > places[:-1]) or np.all(places[1:] < places[:-1]))
        return cls(name, places if is_ordered else labels, is_ordered)

    def places(self) -> Numbers:
        return self.labels if self.is_ordered else np.arange(len(self.labels))

    def annotate(self, axis: Axis) -> None:
        axis.set_label_text(self.name)
        if not self.is_ordered:
            shown = self.places()[:: -(-len(self.labels) // NAMED_TICKS)]
            slant = 90 * (axis.axis_name == "x")
            axis.set_ticks(shown, [*map(canvas.as_text, self.labels[shown])], rotation=slant)
        elif self.labels.dtype.kind == "M":
            canvas.show_dates(axis)


def _given_axis(x: Any, features: Features) -> tuple[FeatureAxis, Numbers]:
    """Check a position for each feature. Also return the order to draw them in."""
    own, theirs = features.axis_names(), labels_of_last_axis(x)
    if own and theirs and set(own.keys) == set(theirs.keys):
        own.require_same(theirs, "The labels of x")
    bare = x.to_list() if library_of(x) == "polars" else x  # numpy would drop its time zone.
    places = canvas.host(x.data if is_data_array(x) else bare)
    if places.shape != (features.width,):
        needed = f"({features.width},), with a position for each feature"
        raise_bad_parameter("The shape of x", places.shape, needed)
    places = places.astype("timedelta64[us]") if isinstance(places[0], timedelta) else places
    name, found = _axis_name(getattr(x, "name", None), places), _as_positions(places)
    if found is None or not np.isfinite(found).all() or np.ma.is_masked(x):
        raise ValueError("x must hold finite numbers or dates, such as 900 for '900 nm'.")
    falls = np.all(found[1:] < found[:-1])
    order = np.arange(len(found)) if falls else np.argsort(found, kind="stable")
    return FeatureAxis(name, found[order], True), order


def _axis_name(name: object, labels: Numbers) -> str:
    text = "" if name is None else canvas.as_text(name)
    return f"{text} (s)".strip() if labels.dtype.kind == "m" else text


def _as_positions(labels: Numbers) -> Numbers | None:
    """Files, and frames other than pandas', keep numbers and dates as text."""
    if labels.dtype.kind == "m":
        return np.asarray(labels / np.timedelta64(1, "s"))
    texts = [str(getattr(label, "start_time", label)) for label in labels]
    with suppress(ValueError):
        times = [*map(datetime.fromisoformat, texts)]
        texts = [*map(str, _local_times(times))] if all(x.tzinfo for x in times) else texts
    for dtype in (float, "datetime64[us]"):
        with suppress(ValueError):
            return np.array(texts).astype(dtype)
    return None


def _local_times(times: list[datetime]) -> list[datetime]:
    """Drop the time zone. Where the clocks go back, one offset must serve to keep the order."""
    if any(a.replace(tzinfo=None) >= b.replace(tzinfo=None) for a, b in pairwise(sorted(times))):
        times = [x.astimezone(times[0].tzinfo) for x in times]
    return [x.replace(tzinfo=None) for x in times]


def _feature_axes(features: Features) -> list[FeatureAxis]:
    """Describe the features' axes, unless there is one and nothing says that it has an order."""
    if features.names is not None:
        index = features.names.original
        name, is_duration = getattr(index, "name", None), hasattr(index, "total_seconds")
        axis = FeatureAxis.of(name, index if is_duration else np.array(features.names.keys, object))
        # A frame without names numbers its columns.
        numbered = name is None and [*map(str, features.names.keys)] == [
            *map(str, range(features.width))
        ]
        return [] if numbered else [axis]
    dims: tuple[str | None, ...]
    known: dict[str | None, Numbers]
    if features.grid is None:
        dims, shape, known = (None,) * len(features.shape), features.shape, {}
    elif len(features.grid.variables) == 1:
        dims, shape = features.grid.variables[0].features, features.grid.variables[0].shape
        known = {each.name: each.values for each in features.grid.coordinates}
    else:
        return []
    long = [(dim, length) for dim, length in zip(dims, shape, strict=True) if length > 1]
    if len(long) == 1 and long[0][0] not in known:
        return []
    return [FeatureAxis.of(dim, known.get(dim, np.arange(length))) for dim, length in long]


def _bars(ax: Axes, values: Numbers, names: dict[int, str], title: str) -> Axes:
    shown = values[list(names)]
    ax.barh(range(len(shown)), shown, color=["C0" if x >= 0 else canvas.ACCENT for x in shown])
    ax.set_yticks(range(len(shown)), [*map(canvas.as_text, names.values())])
    ax.axvline(0, color="black", linewidth=0.8)
    ax.set_xlabel(f"Loading on {title}")
    if len(shown) < len(values):
        ax.set_ylabel(f"Largest {len(shown)} of {len(values)} features")
    return ax


def _curve(ax: Axes, values: Numbers, along: FeatureAxis, title: str) -> Axes:
    gaps = np.r_[True, np.isnan(values), True]  # No line shows a value between two gaps.
    marked = ~gaps[1:-1] & ((gaps[:-2] & gaps[2:]) | (len(values) <= BARS))
    style = "o-" if marked.any() else "-"
    ax.plot(along.labels, values, style, ms=4, markevery=marked.tolist(), label=title)
    ax.axhline(0, color="black", linewidth=0.8)
    along.annotate(ax.xaxis)
    if along.labels[0] > along.labels[-1]:  # Wavenumbers are read from high to low.
        ax.xaxis.set_inverted(True)
    ax.set_ylabel(f"Loading on {title}")
    if len(ax.get_legend_handles_labels()[0]) > 1:
        ax.set_ylabel("Loading")
        ax.legend(fontsize="small")
    return ax


def _map(ax: Axes, values: Numbers, up: FeatureAxis, across: FeatureAxis, title: str) -> Axes:
    reach = np.nanmax(abs(values)) or 1.0
    style = {"cmap": "RdBu_r", "vmin": -reach, "vmax": reach, "rasterized": True}
    table = values.reshape(len(up.labels), len(across.labels))
    mesh = ax.pcolormesh(across.places(), up.places(), table, **style)
    ax.set_facecolor("0.75")  # Skipped features show this, and a loading of 0 is white.
    ax.figure.colorbar(mesh, ax=ax, label=f"Loading on {title}")
    across.annotate(ax.xaxis)
    up.annotate(ax.yaxis)
    if np.array_equal(up.places(), np.arange(len(table))):  # An image's first row is at the top.
        ax.yaxis.set_inverted(True)
    if not (up.name or across.name) and max(table.shape) <= 4 * min(table.shape):
        ax.set_aspect("equal")
    return ax
