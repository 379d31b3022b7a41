"""Testing each row's T² and Q against their limits, which are computed on the host."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from .._platform.backend import backend_of, namespace
from .._platform.host import move, to_host
from .._platform.standard import Array
from .._platform.tracing import known_true
from .._solve.arithmetic import indicator
from .._solve.model import Model
from . import likelihood
from .fitted_limits import FittedDistributions
from .limits import NullDistributions
from .posterior import NewRows, RowPosterior, with_missing_values
from .span import departures, is_singular

Distributions = NullDistributions | FittedDistributions


def measured(model: Model, rows: NewRows) -> Callable[[Array], Array]:
    """Return a function for T², Q over the noise, and `Distances.dimensions`."""

    def complete(X: Array) -> Array:
        distances = likelihood.distances(model, X)
        return namespace(distances).concat([distances, 0 * distances[..., :1]], axis=-1)

    def partial(posterior: RowPosterior) -> Array:
        xp, (t2, q, spanned) = namespace(posterior.X), posterior.distances()
        return xp.concat([t2, xp.where(posterior.noise > 0, q, 0.0), spanned], axis=-1)

    return with_missing_values(complete, model, rows, partial)


def outlier_tests(
    distributions: Distributions, alpha: float, pvalues: bool, model: Model, rows: NewRows
) -> Callable[[Array], Array]:
    """Return a function for the distances and their limits, each a column for T² and one for Q.

    Q is in units of the noise variance, or for a singular model of the row's squared margin. With
    `pvalues` there follow two of those, and that unit.
    """
    measure, usual = measured(model, rows), distributions.limits(alpha)
    departure = departures(model, rows)

    def of_rows(X: Array) -> Array:
        backend = backend_of(found := measure(X))
        xp, distances, own, limits = backend.xp, found[..., :2], distributions, usual
        if rows.allow_nan and not known_true(~xp.isnan(X)):
            own = distributions.given(model, to_host(~xp.isnan(X)), to_host(found[..., 2]))
            limits = own.limits(alpha)
        tables = [limits, own.pvalues(to_host(distances))] if pvalues else [limits]
        moved = (move(np.asarray(table), backend, found.dtype) for table in tables)
        columns = [distances, *(xp.broadcast_to(table, distances.shape) for table in moved)]
        unit = xp.zeros_like(found[..., :1]) + model.noise_variance[..., None, None]
        if departure is not None:
            squares = departure(X) ** 2
            ratio, margin = squares[..., :1], squares[..., 1:]
            of_q = is_singular(model) & (backend.index_column(2).mT == 1)
            instead = (ratio, xp.ones_like(ratio), indicator(ratio <= 1))
            columns = [xp.where(of_q, *x) for x in zip(instead, columns, strict=False)]
            unit = unit + margin
        return xp.concat([*columns, unit] if pvalues else columns, axis=-1)

    return of_rows
