"""Fitting with NaN cells: which rows count, and where EM runs."""

from __future__ import annotations

from dataclasses import replace

from .._platform.backend import cast, namespace
from .._platform.standard import Array
from .._platform.tracing import fails, needed_value
from .._solve.missing.estimate import estimate, of_filled
from .._solve.missing.observed import Observed
from .._solve.route import choose_route
from .._solve.settings import Settings
from .._solve.solve import solve
from .._solve.source import ROWS, Block, Cut
from .._sources.arrays import ArraySource
from .._sources.layout import Layout
from .._sources.table import Table
from .model import Model


def fit_with_holes(source: Table, settings: Settings, layout: Layout) -> Model:
    backend, (*stack, n, d) = source.backend, source.shape
    choose_route(
        n, d, of_filled(settings, n, d), True, backend.accelerated
    )  # may refuse
    if not backend.has_float64:
        return fit_with_holes(source.on_host(), settings, layout).to(
            backend, source.dtype
        )
    if stack:
        members = [
            fit_with_holes(_member(source, i), settings, layout)
            for i in range(stack[0])
        ]
        return Model.stacked(members)

    roots = layout.roots_on(backend)
    holes = source.map_parts(lambda part: part.map(_count_holes, Cut(ROWS, part.dtype)))
    most = needed_value(backend.xp.max(holes), 'missing="impute"')
    if most == 0:
        return Model.of(*solve(source, settings, roots), settings)
    if most == d:  # A row with no values counts for nothing.
        counted = cast(holes < d, backend.wide)
        weights = counted if source.weights is None else counted * source.weights
        source = replace(source, weights=weights)

    observed = Observed.of(source)
    if fails(observed.counts > 0):
        raise ValueError(
            f"X has no values in {source.label(observed.counts == 0)}, so there is "
            "nothing to estimate them from. Drop it, or skip it with a feature_weight "
            "of 0."
        )
    settings.require_fittable(observed.mass.rows, d)

    def holding(cells: Array) -> Table:
        return ArraySource(cells, source.dtype, backend, weights=source.weights)

    data, spectrum, seen = estimate(source, observed, settings, roots, holding)
    return Model.of(data, spectrum, settings, seen)


def _count_holes(block: Block) -> Array:
    cells = block.cells if block.weights is None else block.dense(block.weights.dtype)
    xp = namespace(cells)
    return xp.count_nonzero(cells != cells, axis=-1, keepdims=True)


def _member(stack: Table, index: int) -> Table:
    weights = stack.weights
    if weights is not None and weights.ndim == len(stack.shape):
        weights = weights[index, ...]
    return replace(stack, cells=stack.cells[index, ...], weights=weights)
