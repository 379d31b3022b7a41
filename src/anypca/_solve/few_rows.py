"""Models whose shapes do not depend on the rows' weights, as compiled code needs.

The class keeps fewer components where few rows have weight, or raises. Here the components that
the rows cannot give are null.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from .._platform.backend import backend_of
from .._platform.tracing import known_false, known_true
from .arithmetic import column_sums
from .blocks import DenseSource
from .checks import raise_bad_parameter
from .fit import fit_source, with_null_components
from .model import Model
from .moments.magnitudes import column_magnitudes
from .moments.moments import Moments, WeightSums
from .moments.unchecked import completed, with_square_root
from .settings import Settings
from .size_limits import require_streamable_width
from .solve import solve
from .source import ROWS
from .weights import BAD_WEIGHTS, require_two_weighted_rows


def fit_with_nulls(source: DenseSource, settings: Settings) -> Model:
    """Fit with min(n, d) components, or as many as the settings ask for."""
    *stack, n, d = source.shape
    settings.require_fittable(n, d)
    if source.weights is None:
        return fit_source(source, settings)[0]
    if not stack:
        require_two_weighted_rows(source.weights)
    source = _with_a_spread(source)
    rows, k = source.weight_sums().rows, settings.n_components
    count = k if isinstance(k, int) else min(n, d)
    if k is not None and count > rows:
        settings = replace(settings, n_components=rows)
    return with_null_components(fit_source(source, settings)[0], count)


def _with_a_spread(source: DenseSource) -> DenseSource:
    """Replace each matrix that has under two rows by copies of its one row, or by zeros."""
    xp, weights = source.backend.xp, source.weights
    assert weights is not None
    enough = xp.count_nonzero(weights, axis=ROWS, keepdims=True) > 1
    if known_true(enough):
        return source
    rows = source.as_block().dense(source.dtype)
    storage = xp.where(enough, rows, column_sums(rows))
    return replace(source, storage=storage, weights=xp.where(enough, weights, 1.0))


def solve_with_nulls(moments: Moments, settings: Settings) -> Model:
    """Solve for d components, or as many as the settings ask for, however few the rows."""
    backend, d, k = backend_of(moments.mean), moments.width, settings.n_components
    require_streamable_width(d, settings)
    moments = completed(moments)
    if isinstance(k, int) and k > d:
        raise_bad_parameter("n_components", k, f"at most n_features={d}")
    xp, sums = backend.xp, moments.weight_sums
    if known_false(xp.isfinite(sums.total)):  # type: ignore[arg-type]
        raise ValueError(BAD_WEIGHTS)
    column_magnitudes(DenseSource(moments.squares + moments.mean, backend.widest_float, backend))

    # A single row has no variance. It stands in as one of two equal rows.
    enough: Any = sums.others > 0
    pair = WeightSums.of(None, 2)
    sums = WeightSums._make(xp.where(enough, *x) for x in zip(sums, map(float, pair), strict=True))
    moments = moments._replace(weight_sums=sums)
    if not settings.center:
        moments = moments._replace(mean=xp.where(enough, moments.mean, 0.0))
    moments = moments if backend.has_float64 else with_square_root(moments)
    return solve(moments, replace(settings, n_components=d if k is None else k)).model(settings)
