"""Lanczos with deflation, for spectra that fall too far for one search.

One Krylov space resolves only the variances near its largest. So those pairs are locked and
projected out, what they leave is measured on the data, and the search starts again on that. It is
the last resort where the matrix is too large for `eigh`, and the quick way where the rank is low.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ..._platform.backend import backend_of
from ..._platform.host import random_normal
from ..._platform.standard import Array
from ..._platform.tracing import known_true, read_scalar
from ..arithmetic import column_sums, row_sums
from ..operators.base import Operator
from ..settings import Settings
from .contract import Search, SolverResult, faintest_seen, pair_count
from .dense import zero_null_variances
from .eigenpairs import Eigenpairs, eigh
from .graded import NULL_BELOW
from .lanczos import lanczos
from .orthonormal import orthonormal, orthonormal_beyond
from .tail import Tail

# Projecting a direction out leaves up to this many ε of its standard deviation.
LEFT_BY_PROJECTING = 32.0
FAINT = 1e-3  # Float32 products can measure a tail of more than this share of the trace.
MIN_ORDER = 200  # Below this, `eigh` costs less than the passes that would save it.
MAX_STEPS = 30  # A search among the faint variances then gives way to `eigh`.


class DeflatedOperator:
    """An operator with some orthonormal vectors projected out of it."""

    explicit = False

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


def solve_by_deflation(
    search: Search, operator: Operator, trace: Array, start: Eigenpairs | None = None
) -> SolverResult | None:
    """Lock pairs until k are found, or until only rounding error is left.

    `start` stands in for the first search. Those pairs must prove accurate, and leave too little
    for any larger one to hide in.
    """
    backend, least = backend_of(trace), operator.precision.refine_below
    unseen = (LEFT_BY_PROJECTING * backend.epsilon(backend.widest_float)) ** 2 * trace
    # A sparse sum of n equal terms errs by up to n ε / 4, and the locked vectors with it.
    left_by_sums = unseen * (operator.data.moments.weight_sums.rows / 4 / LEFT_BY_PROJECTING) ** 2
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

        if start is None:
            result = lanczos(search._replace(k=wanted, ignore_below=least), deflated, trace)
            if not (result and result.converged):
                if known_true(trace < left_by_sums):
                    break
                return None
        found = start or result.pairs.leading(wanted)  # type: ignore[union-attr]
        new, residuals = _after_power_step(operator, deflated, found, least)
        if operator.precision.scatter_only:  # Each product then errs by a few ε of the largest.
            unseen = NULL_BELOW * backend.xp.max(locked.followed_by(new).values)
            search = search._replace(least_residual=read_scalar(unseen, 0.0) / 10)
            new = new._replace(values=backend.xp.where(new.values > unseen, new.values, 0.0))
            if known_true(new.values == 0):
                break
        locked = locked.followed_by(new)
        real = int(read_scalar(backend.xp.count_nonzero(new.values), 0))
        wanted, trace = wanted - real, operator.residual(locked.vectors)
        if start is not None:
            precision, start = operator.precision, None
            allowed = precision.rtol * new.values + precision.atol * new.values[:1, :]
            if not known_true((residuals < allowed) & (new.values > trace)):
                return None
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
) -> tuple[Eigenpairs, Array]:
    """Take one power step on the resolved pairs, to rid them of weaker directions.

    Also return their residuals.
    """
    xp = backend_of(pairs.values).xp
    count = int(read_scalar(xp.count_nonzero(pairs.values > least * pairs.values[:1, :]), 0))
    values, vectors = pairs.leading(count)
    vectors = orthonormal(deflated.outside(deflated.times(vectors) / values), values)
    image, inner = operator.projected(vectors)
    values, rotation = eigh(inner)
    pairs = Eigenpairs(values, rotation @ vectors)
    residuals = xp.sqrt(row_sums((rotation @ image - values * pairs.vectors) ** 2))
    return zero_null_variances(operator, pairs, 0.0), residuals


def finish_at_low_rank(
    operator: Operator, result: SolverResult, settings: Settings, on_data: Callable[[], Operator]
) -> SolverResult | None:
    """Go on from a search whose pairs hold nearly all the variance, with `on_data` in float64."""
    (values, _), k, trace = result.pairs, settings.n_components, row_sums(operator.diagonal())
    backend = backend_of(trace)
    if not (isinstance(k, int) and k and values.ndim == 2 and backend.has_float64):
        return None
    if operator.order < MIN_ORDER or not known_true(
        column_sums(values[:k, :]) > (1 - FAINT) * trace
    ):
        return None
    # Values near the rounding of the search's products are no pairs at all.
    real = values[:k, :] > 10 * faintest_seen(operator.precision) * values[:1, :]
    start = result.pairs.leading(int(read_scalar(backend.xp.count_nonzero(real), 0)))
    count = pair_count(k, settings.n_oversamples)
    search = Search(k, count, count, MAX_STEPS, settings.tol, settings.seed)
    found = solve_by_deflation(search, on_data(), trace, start)
    return found and replace(found, kept=result.kept)
