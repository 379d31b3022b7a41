"""From a user's rows to a fit: all at once, or one batch further."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from .._platform.ambient import outside_inference_mode
from .._platform.backend import is_array
from .._platform.tracing import is_recorded, stop_gradient, untraceable
from .._solve import gradients
from .._solve.lasting import lasting
from .._solve.measure import Request, measure
from .._solve.moments import Moments
from .._solve.plan import reads_once
from .._solve.route import require_streamable_width
from .._solve.settings import Settings
from .._solve.solve import solve
from .._solve.source import COLUMNS, Block
from .._sources import boundary, gate
from .._sources.arrays import ArraySource
from .._sources.batches import require_not_collated
from .._sources.dask import DaskSource
from .._sources.gathered import Gathered
from .._sources.layout import Layout
from .._sources.skipping import without_empty
from .._sources.table import Table
from .._sources.weights import require_spread
from .fit import Fit, home_on
from .missing import fit_with_holes
from .model import Model
from .parameters import refuse, require_streamable


def fit_at_once(settings: Settings, feature_weight: Any, X: Any, weights: Any) -> Fit:
    rows = boundary.first_rows(X, settings.sample_axes, settings.missing != "raise")
    gate.require_training_shape(rows.source.shape, batched=settings.batched)
    _require_suited(settings, rows.source, X)
    boundary.require_positional(X, rows, weights, feature_weight)
    with outside_inference_mode():
        layout = rows.layout.with_weights(feature_weight)
        source, layout = _counted_cells(settings, rows.weighted(weights), layout)
        if settings.missing == "skip" and layout.empty is None:
            raise ValueError("X has no values in any row of positive weight.")
        if isinstance(source, DaskSource) and not reads_once(source, settings):
            source = source.counted()
        if isinstance(source, Gathered) and settings.differentiable:
            source = source.whole()
        model, moments = model_of(source, settings, layout)
        return Fit.of(settings, layout, moments, model, weights is not None)


def model_of(
    source: Table, settings: Settings, layout: Layout
) -> tuple[Model, Moments | None]:
    """And the moments, where a fit keeps them."""
    constant, (n, d) = _constant(source), source.shape[-2:]
    n = n if source.weights is None else require_spread(source.weights)
    settings.require_fittable(n, d)
    if settings.missing == "impute":
        return fit_with_holes(constant, settings, layout), None

    roots = layout.roots_on(source.backend)
    if settings.differentiable:
        whole = solve(constant, replace(settings, n_components=None), roots)
        block = Block(source.cells, source.weights)
        data, spectrum = gradients.attach(block, *whole, settings)
    else:
        data, spectrum = solve(constant, settings, roots)
    model = Model.of(data, spectrum, settings)
    kept = settings.keeps_moments(model.n_samples, d)
    return model, lasting(constant, data.moments, settings) if kept else None


def counted_rows(fit: Fit, X: Any, weights: Any) -> Table:
    """Rows like those of a fit, ready for `model_of` and of a known number."""
    rows = boundary.later_rows(X, fit.layout, fit.settings.missing != "raise")
    gate.require_training_shape(rows.source.shape, batched=False)
    gate.require_same_place(rows.source.backend, fit.backend)
    _require_suited(replace(fit.settings, differentiable=False), rows.source, X)
    source, _ = _counted_cells(fit.settings, rows.weighted(weights), fit.layout)
    return source.counted() if isinstance(source, DaskSource) else _constant(source)


def fit_of_batch(
    fit: Fit | None, settings: Settings, feature_weight: Any, X: Any, weights: Any
) -> Fit | None:
    """The moments of a batch for the stream `fit`, or None if it has no rows."""
    require_streamable(settings)
    holes = settings.missing == "skip"
    if fit is not None:
        fit.require_moments()
    if isinstance(X, list | tuple) and not X:
        return None
    require_not_collated(X)
    if fit is None:
        rows = boundary.first_rows(X, settings.sample_axes, holes)
        layout = rows.layout.with_weights(feature_weight)
    else:
        rows, layout = boundary.later_rows(X, fit.layout, holes), fit.layout
        gate.require_same_place(rows.source.backend, fit.backend)
        layout = layout if layout.names else replace(layout, names=rows.source.names)
        if layout.grid and rows.dims is not None:
            layout = replace(layout, grid=layout.grid.completed_by(X))
    boundary.require_positional(X, rows, weights, None if fit else feature_weight)
    if rows.source.shape[0] == 0:
        return None
    gate.require_training_shape(rows.source.shape, batched=False)

    backend, home = rows.source.backend, None
    with outside_inference_mode():
        source, layout = _counted_cells(settings, rows.weighted(weights), layout)
        width, source = source.shape[COLUMNS], _constant(source)
        if isinstance(settings.n_components, int) and settings.n_components > width:
            refuse("n_components", settings.n_components, f"at most n_features={width}")
        require_streamable_width(width)

        on_device = backend.has_float64 or is_recorded(source.cells)
        if isinstance(source, ArraySource | Gathered) and not on_device:
            source, home = source.on_host(), home_on(backend)
        moments = measure(source, Request(source.backend.wide, True, settings))
        if not isinstance(moments.mass.total, float):
            raise untraceable("A weighted stream")
        if moments.mass.rows == 0:
            return None
        moments = lasting(source, moments, settings)
    return Fit(settings, layout, moments, home=home, weighted=weights is not None)


def _counted_cells(
    settings: Settings, source: Table, layout: Layout
) -> tuple[Table, Layout]:
    """The source without what is skipped."""
    if settings.missing != "skip":
        return boundary.kept_features(source, layout), layout
    weighed = boundary.kept_features(source, replace(layout, empty=None))
    return without_empty(weighed, layout)


def _require_suited(settings: Settings, source: Table, X: Any) -> None:
    lazy = isinstance(source, DaskSource)
    if settings.missing == "impute" and (lazy or source.density is not None):
        option = 'missing="impute"'
    elif settings.differentiable and (lazy or not is_array(source.cells)):
        option = "differentiable=True"
    elif settings.batched and lazy:
        option = "batched=True"
    else:
        return
    raise TypeError(
        f"{option} needs a dense array in memory; got {type(X).__name__}. Convert it "
        "first."
    )


def _constant(source: Table) -> Table:
    """The same rows, outside any graph of gradients."""
    cells, weights = stop_gradient(source.cells), stop_gradient(source.weights)
    unchanged = cells is source.cells and weights is source.weights
    return source if unchanged else replace(source, cells=cells, weights=weights)
