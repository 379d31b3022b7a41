"""Each row's T² and Q beside their limits. The distributions are on the host."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from .._platform.backend import backend_of, namespace
from .._platform.host import move, to_host
from .._platform.standard import Array
from .._platform.tracing import surely
from . import likelihood
from .holes import Seen, with_holes
from .limits import Laws
from .model import Model


def measured(model: Model, holes: bool) -> Callable[[Array], Array]:
    """T², Q over the noise variance, and the dimensions of T² in a row with holes."""

    def complete(X: Array) -> Array:
        distances = likelihood.distances(model, X)
        return namespace(X).concat([distances, 0 * distances[..., :1]], axis=-1)

    def partial(seen: Seen) -> Array:
        xp, (t2, q, spanned) = namespace(seen.X), seen.distances()
        return xp.concat([t2, xp.where(seen.noise > 0, q, 0.0), spanned], axis=-1)

    return with_holes(complete, model, partial) if holes else complete


def against_limits(
    laws: Laws, alpha: float, pvalues: bool, model: Model, holes: bool
) -> Callable[[Array], Array]:
    """Pairs of columns for T² and Q: distances, limits and, if wanted, p-values."""
    measure, usual = measured(model, holes), laws.limits(alpha)

    def of_rows(X: Array) -> Array:
        backend, found = backend_of(X), measure(X)
        xp, distances, own, limits = backend.xp, found[..., :2], laws, usual
        if holes and not surely(~xp.isnan(X)):
            own = laws.given(model, to_host(~xp.isnan(X)), to_host(found[..., 2]))
            limits = own.limits(alpha)
        tables = [limits, own.pvalues(to_host(distances))] if pvalues else [limits]
        moved = (move(np.asarray(table), backend, X.dtype) for table in tables)
        columns = [xp.broadcast_to(table, distances.shape) for table in moved]
        return xp.concat([distances, *columns], axis=-1)

    return of_rows
