"""Axes and labels come off an input here, and go back on its results."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .._platform.backend import backend_of, namespace
from .._platform.host import to_host
from .._platform.standard import Shape
from .._solve.source import COLUMNS
from . import gate
from .cells import as_array, computed
from .dask import UNKNOWN
from .frames import frame_library, require_same_names, require_scores_in_order
from .gathered import Axes, flattened, rearranged, selected
from .grid import (
    COMPONENT,
    Grid,
    along,
    by_name,
    is_labelled,
    labelled,
    require_free_component,
)
from .layout import Layout
from .table import Table


@dataclass(eq=False)
class Rows:
    """An input as a source of flat rows, and what it takes to undo that."""

    source: Table
    layout: Layout
    shape: Shape | None = None  # of the sample axes, if there was any flattening
    order: Axes | None = None  # where the sample axes, then the feature axes, belong
    dims: tuple[str, ...] | None = None  # of the samples of a DataArray
    coordinates: Any = None  # along those
    all_coordinates: Any = None  # if it held data, and not scores

    def weighted(self, given: Any) -> Table:
        """The source with `sample_weight`, which has the shape of the sample axes."""
        if given is None or self.shape is None:
            return self.source if given is None else self.source.weighted(given)
        if self.dims is not None and is_labelled(given):
            self._require_same_samples(given, "sample_weight")
            given = computed(by_name(given, self.dims, "sample_weight"))
            if all(m in (1, n) for m, n in zip(given.shape, self.shape, strict=True)):
                given = namespace(given).broadcast_to(given, self.shape)
        weights = as_array(computed(given), "sample_weight")
        if tuple(weights.shape) not in ((), self.shape):
            raise ValueError(
                f"sample_weight has shape {tuple(weights.shape)}, and the sample axes "
                f"of X have {self.shape}."
            )
        if not backend_of(weights).same_place(self.source.backend):
            weights = to_host(weights)  # Its own device is not the current one.
        flat = (math.prod(self.shape),) if weights.ndim else ()
        return self.source.weighted(rearranged(weights, None, flat))

    def aligned(self, given: Any, name: str) -> Any:
        """A DataArray with the sample dimensions first."""
        for dim in self.dims or ():
            if dim not in given.dims:
                raise ValueError(f"{name} lacks X's dimension {dim!r}.")
        self._require_same_samples(given, name)
        return given.transpose(*self.dims or (), ...)

    def _require_same_samples(self, given: Any, name: str) -> None:
        for dim in given.indexes.keys() & self.coordinates.keys():
            if not np.array_equal(given[dim], self.coordinates[dim]):
                raise ValueError(f"Coordinate {dim!r} of {name} is not X's.")

    def per_row(self, result: Any, last: str = COMPONENT) -> Any:
        """One value for each row, or one more axis of them."""
        if self.shape is None:
            return result
        result = rearranged(result, None, (*self.shape, *result.shape[1:]))
        if self.dims is None:
            return result
        return labelled(result, (*self.dims, last)[: result.ndim], self.coordinates)

    def as_data(self, result: Any) -> Any:
        """Rows of all d features, in the data's own layout."""
        if self.shape is None:
            return result
        result, grid = (
            rearranged(result, None, (*self.shape, *self.layout.shape)),
            self.layout.grid,
        )
        back = None if self.order is None else tuple(np.argsort(self.order).tolist())
        if self.dims is None or grid is None:
            return rearranged(result, back)
        dims = (*self.dims, *grid.features)
        own = self.all_coordinates
        labels = (grid.labels(), self.coordinates) if own is None else (own,)
        result = labelled(result, dims, *labels)
        return result if back is None else result.transpose(*(dims[i] for i in back))


def first_rows(X: Any, sample_axes: tuple[Any, ...] | None, holes: bool) -> Rows:
    """Of the input that sets a model's layout. No feature is skipped yet."""
    source, grid = gate.as_source(X, holes=holes), None
    if sample_axes is None:
        gate.require_two_axes(source.shape)
        library = frame_library(X) if source.names else "pandas"
        return Rows(source, Layout(source.shape[COLUMNS:], None, source.names, library))
    _require_axes(source)
    if isinstance(sample_axes[0], str):
        if not is_labelled(X):
            raise TypeError(
                f"sample_axes names {sample_axes[0]!r}, and only an xarray.DataArray "
                f"has named dimensions; got {type(X).__name__}. Give axis numbers."
            )
        grid = Grid.of(X, sample_axes)
        sample_axes = X.get_axis_num(sample_axes)
    samples, count = _positions(sample_axes, source.shape), len(source.shape)
    shape = tuple(source.shape[axis] for axis in range(count) if axis not in samples)
    return _flattened(X, source, Layout(shape, samples, grid=grid))


def later_rows(X: Any, layout: Layout, holes: bool) -> Rows:
    """Of an input that must match the layout. No feature is skipped yet."""
    source = gate.as_source(X, holes=holes)
    if layout.sample_axes is not None:
        return _flattened(X, source, layout)
    gate.require_two_axes(source.shape)
    require_same_names(source.names, layout.names)
    gate.require_width(source.shape[COLUMNS], layout.shape[0])
    return Rows(source, layout)


def require_positional(
    X: Any, rows: Rows, sample_weight: Any, feature_weight: Any
) -> None:
    """Without named axes a DataArray is a plain array, and so must be its weights."""
    if rows.dims is not None or not is_labelled(X):
        return
    count = X.ndim - len(rows.layout.shape)
    dims = [X.dims[axis] for axis in rows.order or range(X.ndim)]
    for name, given, own in [
        ("sample_weight", sample_weight, dims[:count]),
        ("feature_weight", feature_weight, dims[count:]),
    ]:
        if is_labelled(given) and list(given.dims) != own[len(own) - given.ndim :]:
            raise ValueError(
                f"{name} has dimensions {given.dims}, and would be laid on "
                f"{tuple(own)} by position. Give sample_axes as names instead."
            )


def kept_features(source: Table, layout: Layout) -> Table:
    """Without the skipped features, and with errors that name the others."""
    if layout.kept is None and layout.sample_axes is None:
        return source
    source = source if layout.kept is None else selected(source, layout.kept)
    return replace(source, describe=layout.describe)


def scores(given: Any, layout: Layout, k: int, holes: bool) -> Rows:
    """Of scores, whose results have the layout of the fit."""
    dims, grid, coordinates = None, layout.grid, None
    if grid is not None and is_labelled(given):
        if COMPONENT not in given.dims:
            raise ValueError(
                f"Scores need a dimension {COMPONENT!r}; got {given.dims}."
            )
        require_scores_in_order(tuple(given[COMPONENT].values.tolist()))
        given = given.transpose(..., COMPONENT)
        dims, coordinates = _sample_labels(given, (COMPONENT,))
    source = gate.as_source(given, holes=holes)
    shape, axes, order = source.shape, layout.sample_axes, None
    if axes is None or not shape:
        gate.require_two_axes(shape)
    gate.require_width(shape[COLUMNS], k, "components")
    require_scores_in_order(source.names)
    if axes is None:
        return Rows(source, layout)

    if grid is not None and dims is not None:
        own = (*dims, *grid.features)
        order = tuple(map(grid.dims.index, own)) if set(own) == set(grid.dims) else None
    elif not layout.features_last:
        _require_count(shape, len(axes) + 1)
        order = axes + _others(axes, len(axes) + len(layout.shape))
    last = len(shape) - 1
    source = flattened(source, tuple(range(last)), (last,))
    return Rows(source, layout, shape[:-1], order, dims, coordinates)


def _flattened(X: Any, source: Table, layout: Layout) -> Rows:
    shape, grid, dims, coordinates = source.shape, layout.grid, None, None
    if UNKNOWN in shape:
        raise ValueError(
            "sample_axes needs known lengths. Call X.compute_chunk_sizes()."
        )
    count, samples = len(shape), layout.sample_axes or ()
    if grid is not None and is_labelled(X):
        for dim in grid.features:
            if dim not in X.dims:
                raise ValueError(
                    f"X lacks the fit's dimension {dim!r}; it has {X.dims}."
                )
        grid.require_same(X, layout.shape)
        features = tuple(X.get_axis_num(grid.features))
        dims, coordinates = _sample_labels(X, grid.features)
        require_free_component(dims)
    elif layout.features_last and count >= len(layout.shape):
        features = tuple(range(count - len(layout.shape), count))
    else:
        _require_count(shape, len(samples) + len(layout.shape))
        features = _others(samples, count)
    layout.require_features(shape, features)
    samples = _others(features, count)
    own = tuple(source.cells.shape[axis] for axis in samples)
    flat = flattened(source, samples, features)
    return Rows(
        flat,
        layout,
        own,
        samples + features,
        dims,
        coordinates,
        None if dims is None else X.coords,
    )


def _sample_labels(X: Any, others: tuple[str, ...]) -> tuple[tuple[str, ...], Any]:
    dims = tuple(dim for dim in X.dims if dim not in others)
    return dims, along(X, dims, scalars=True)


def _others(axes: Axes, count: int) -> Axes:
    return tuple(axis for axis in range(count) if axis not in axes)


def _positions(given: Axes, shape: Shape) -> Axes:
    count = len(shape)
    for axis in given:
        if not -count <= axis < count:
            raise ValueError(f"sample_axes has axis {axis}, and X has shape {shape}.")
    axes = [axis % count for axis in given]
    for axis in axes:
        if axes.count(axis) > 1:
            raise ValueError(f"sample_axes names axis {axis} more than once.")
    if len(axes) == count:
        raise ValueError(
            f"sample_axes names every axis of X, of shape {shape}, which leaves no "
            "feature axis."
        )
    return tuple(sorted(axes))


def _require_count(shape: Shape, count: int) -> None:
    if len(shape) != count:
        raise ValueError(
            f"X has shape {shape}, and the fit's layout needs {count} axes."
        )


def _require_axes(source: Table) -> None:
    if source.names is not None or source.density is not None:
        raise TypeError(
            "sample_axes is for dense arrays. The rows of a frame or of a sparse "
            "matrix are its samples, so leave it at None."
        )
