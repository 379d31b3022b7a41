"""Testing each row's T² and Q against their limits, which are computed on the host."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from .._platform.backend import backend_of, namespace
from .._platform.host import move, to_host
from .._platform.standard import Array
from .._platform.tracing import known_true
from .._solve.model import Model
from . import likelihood
from .limits import NullDistributions
from .posterior import RowPosterior, with_missing_values


def measured(model: Model, allow_nan: bool) -> Callable[[Array], Array]:
    """Return a function for T², Q over the noise, and `Distances.dimensions`."""

    def complete(X: Array) -> Array:
        distances = likelihood.distances(model, X)
        return namespace(X).concat([distances, 0 * distances[..., :1]], axis=-1)

    def partial(posterior: RowPosterior) -> Array:
        xp, (t2, q, spanned) = namespace(posterior.X), posterior.distances()
        return xp.concat([t2, xp.where(posterior.noise > 0, q, 0.0), spanned], axis=-1)

    return with_missing_values(complete, model, partial) if allow_nan else complete


def outlier_tests(
    distributions: NullDistributions, alpha: float, pvalues: bool, model: Model, allow_nan: bool
) -> Callable[[Array], Array]:
    """Return a function for the distances, their limits and, if wanted, p-values.

    Each of those is a pair of columns, for T² and for Q.
    """
    measure, usual = measured(model, allow_nan), distributions.limits(alpha)

    def of_rows(X: Array) -> Array:
        backend, found = backend_of(X), measure(X)
        xp, distances, own, limits = backend.xp, found[..., :2], distributions, usual
        if allow_nan and not known_true(~xp.isnan(X)):
            own = distributions.given(model, to_host(~xp.isnan(X)), to_host(found[..., 2]))
            limits = own.limits(alpha)
        tables = [limits, own.pvalues(to_host(distances))] if pvalues else [limits]
        moved = (move(np.asarray(table), backend, X.dtype) for table in tables)
        columns = [xp.broadcast_to(table, distances.shape) for table in moved]
        return xp.concat([distances, *columns], axis=-1)

    return of_rows
