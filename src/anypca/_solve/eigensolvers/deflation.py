"""Krylov with deflation, for steep spectra whose matrix is too large for `eigh`.

One Krylov space resolves only the variances near its largest. So those pairs are locked
and projected out, and the search starts again on what is left.
"""

from __future__ import annotations

from ..._platform.backend import backend_of
from ..._platform.host import random_normal
from ..._platform.standard import Array
from ..._platform.tracing import known_true, read_scalar
from ..arithmetic import column_sums, row_sums
from ..operators.base import Operator
from .contract import Search, SolverResult
from .dense import zero_null_variances
from .eigenpairs import Eigenpairs, eigh
from .lanczos import lanczos
from .orthonormal import orthonormal, orthonormal_beyond
from .tail import Tail

# Projecting a direction out leaves up to this many ε of its standard deviation.
LEFT_BY_PROJECTING = 32.0


class DeflatedOperator:
    """An operator with some orthonormal vectors projected out of it."""

    def __init__(self, operator: Operator, locked: Array) -> None:
        self.order, self.precision = operator.order, operator.precision
        self.whole = operator
        self.locked = locked

    def times(self, vectors: Array) -> Array:
        return self.outside(self.whole.times(self.outside(vectors)))

    def projected(self, vectors: Array) -> tuple[Array, Array]:
        image, inner = self.whole.projected(self.outside(vectors))
        return self.outside(image), inner

    def outside(self, vectors: Array) -> Array:
        return vectors - (vectors @ self.locked.mT) @ self.locked


def solve_by_deflation(search: Search, operator: Operator, trace: Array) -> SolverResult | None:
    """Lock pairs until k are found, or until only rounding error is left."""
    backend, least = backend_of(trace), operator.precision.refine_below
    unseen = (LEFT_BY_PROJECTING * backend.epsilon(backend.widest_float)) ** 2 * trace
    rounding = row_sums(operator.data.rounding**2)
    locked = Eigenpairs(backend.full((0, 1), 0.0), backend.full((0, operator.order), 0.0))
    wanted, noise = search.k, rounding

    while not known_true(trace <= unseen + backend.xp.clip(noise, min=0.0)):
        deflated = DeflatedOperator(operator, locked.vectors)
        if wanted <= 0:  # A few more steps estimate the shape of the tail.
            result = lanczos(search._replace(k=1, max_steps=0, first_check=0), deflated, trace)
            assert result is not None
            pairs = locked.sorted().leading(search.k).followed_by(result.pairs)
            return SolverResult(pairs, result.solver, result.tail, is_refined=True)

        result = lanczos(search._replace(k=wanted, ignore_below=least), deflated, trace)
        if not (result and result.converged):
            return None
        new = _after_power_step(operator, deflated, result.pairs.leading(wanted), least)
        locked = locked.followed_by(new)
        real = int(read_scalar(backend.xp.count_nonzero(new.values), 0))
        wanted, trace = wanted - real, operator.residual(locked.vectors)
        noise = noise - column_sums(operator.rounding_along(new.vectors)) if real else rounding

    # Only rounding is left, so any directions will do for the null components.
    count = max(search.k - locked.values.shape[0], 1)
    anywhere = random_normal(backend, (count, operator.order), search.seed + 1)
    zeros = backend.full((count, 1), 0.0)
    nulls = Eigenpairs(zeros, orthonormal_beyond(locked.vectors, anywhere))
    pairs = locked.followed_by(nulls).sorted()
    return SolverResult(pairs, "krylov", Tail.of(zeros[:0, :]), is_refined=True)


def _after_power_step(
    operator: Operator, deflated: DeflatedOperator, pairs: Eigenpairs, least: float
) -> Eigenpairs:
    """Take one power step on the resolved pairs, to rid them of weaker directions."""
    xp = backend_of(pairs.values).xp
    count = int(read_scalar(xp.count_nonzero(pairs.values > least * pairs.values[:1, :]), 0))
    values, vectors = pairs.leading(count)
    vectors = orthonormal(deflated.outside(deflated.times(vectors) / values), values)
    values, rotation = eigh(operator.projected(vectors)[1])
    return zero_null_variances(operator, Eigenpairs(values, rotation @ vectors), 0.0)
