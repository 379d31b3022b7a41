"""Krylov with locking, for what it would otherwise hand over to a dense route.

One Krylov space resolves only the variances near its largest. So those are locked and
projected out, and the search starts again on what is left.
"""

from __future__ import annotations

from .._platform.backend import backend_of
from .._platform.host import gaussian
from .._platform.standard import Array
from .._platform.tracing import surely, value
from .arithmetic import sum_across, sum_down
from .dense import without_rounding
from .krylov import Search, lanczos
from .operators import Operator
from .orthonormal import orthonormal, orthonormal_beyond
from .pairs import Found, Pairs, Tail, eigh

# Projecting out leaves a few epsilon of each deviation behind.
LEFT_BY_PROJECTING = 32.0


class Deflated:
    """An operator with some orthonormal vectors projected out of it."""

    def __init__(self, operator: Operator, locked: Array) -> None:
        self.order, self.precision = operator.order, operator.precision
        self.iterating, self.whole, self.locked = operator.iterating, operator, locked

    def times(self, vectors: Array) -> Array:
        return self.outside(self.whole.times(self.outside(vectors)))

    def projected(self, vectors: Array) -> tuple[Array, Array]:
        image, inner = self.whole.projected(self.outside(vectors))
        return self.outside(image), inner

    def outside(self, vectors: Array) -> Array:
        return vectors - (vectors @ self.locked.mT) @ self.locked


def by_deflation(search: Search, operator: Operator) -> Found:
    trace = sum_across(operator.diagonal())
    backend, least = backend_of(trace), operator.precision.blurred_below
    unseen = (LEFT_BY_PROJECTING * backend.epsilon(backend.wide)) ** 2 * trace
    rounding = sum_across(operator.data.rounding**2)
    locked = Pairs(backend.full((0, 1), 0.0), backend.full((0, operator.order), 0.0))
    wanted, noise = search.k, rounding

    while not surely(trace <= unseen + backend.xp.clip(noise, min=0.0)):
        deflated = Deflated(operator, locked.vectors)
        if wanted <= 0:  # A few more steps, to learn the shape of the tail.
            found = lanczos(search._replace(k=1, most_steps=0), deflated, trace)
            pairs = locked.sorted().leading(search.k).then(found.pairs)
            return Found(pairs, found.solver, found.beyond)

        found = lanczos(search._replace(k=wanted, least=least), deflated, trace)
        if not found.converged:
            return found
        new = _polished(operator, deflated, found.pairs.leading(wanted), least)
        locked = locked.then(new)
        real = int(value(backend.xp.count_nonzero(new.values), 0))
        wanted, trace = wanted - real, operator.residual(locked.vectors)
        noise = noise - sum_down(operator.rounding(new.vectors)) if real else rounding

    # All that is left is rounding, so any directions will do for the nulls.
    count = max(search.k - locked.values.shape[0], 1)
    anywhere = gaussian(backend, (count, operator.order), search.seed + 1)
    zeros = backend.full((count, 1), 0.0)
    nulls = Pairs(zeros, orthonormal_beyond(locked.vectors, anywhere))
    return Found(locked.then(nulls).sorted(), "krylov", Tail.of(zeros[:0, :]))


def _polished(
    operator: Operator, deflated: Deflated, pairs: Pairs, least: float
) -> Pairs:
    """The resolved pairs after a power step, which rids them of weaker directions."""
    xp = backend_of(pairs.values).xp
    count = int(value(xp.count_nonzero(pairs.values > least * pairs.values[:1, :]), 0))
    values, vectors = pairs.leading(count)
    vectors = orthonormal(deflated.outside(deflated.times(vectors) / values), values)
    values, rotation = eigh(operator.projected(vectors)[1])
    return without_rounding(operator, Pairs(values, rotation @ vectors), 0.0)
