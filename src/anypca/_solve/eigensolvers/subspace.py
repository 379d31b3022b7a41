"""Chebyshev-filtered subspace iteration, for a few leading eigenpairs.

A block of vectors is multiplied by a polynomial of the matrix, which is small between 0 and the
block's weakest variance and grows steeply above it (Rutishauser; Zhou and Saad). Nearly all the
work is in products, with one small `eigh` at the end. That suits a GPU, and it takes a stack as
it is. The few numbers that steer it are worked on in the host's memory.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from ..._platform.backend import NUMPY, backend_of, cast, namespace, widen
from ..._platform.host import move, random_block
from ..._platform.jit import jittable
from ..._platform.linalg import cholesky_unchecked, solve_triangular
from ..._platform.standard import Array
from ..._platform.tracing import is_one_of_a_batch
from ..._platform.vectors import brought
from ..operators.base import Operator
from ..products import matmul
from ..rank import share_to_exceed
from .contract import Search, SolverResult, allowed_residuals, overlap_excess
from .eigenpairs import Eigenpairs, eigh
from .tail import tail_from_sums

Multiply = Callable[[Array], Array]

# The products of b rows that nearly coincide can be indefinite by a few b ε. So their off-diagonal
# part is shrunk by this many b ε, which keeps Cholesky from failing.
RIDGE = 16.0
# The residuals of the Ritz pairs are up to about this many times those of the block's own rows.
MIXING = 2.0
# A filter aims this far below the limit, since one more product costs less than another check.
OVERSHOOT = 8.0
# The first quotients are too low, and so is the degree that they predict. They are trusted, and a
# search may give up, only from this many products on.
TRUSTED_FROM = 9
MIN_PROGRESS = 4.0  # A filter that shrinks the residuals less than this has met their rounding.


def subspace_iteration(search: Search, operator: Operator, trace: Array) -> SolverResult | None:
    """Filter until the residuals converge, or until that would take too many products."""
    if is_one_of_a_batch(trace):  # No value can be read, so it could not tell when to stop.
        return None
    backend, order, block = backend_of(trace), operator.order, search.block
    ridge = ridge_for(block, backend.epsilon(backend.widest_float))
    shrink = 1 - ridge + ridge * backend.identity(block)
    rough = _in_float32(operator) if search.filters_in_float32 else None

    # Two power steps come first. Their slight shift keeps the rows independent at any rank.
    start = random_block(backend, (block, order), search.seed)
    shift, probed = ridge * trace, operator.times(start)
    basis = _orthonormal(probed + shift * start, shrink)
    basis = _orthonormal((rough or operator.times)(basis) + shift * basis, shrink)

    products, earlier = 3, math.inf
    while True:
        image = operator.times(basis)
        inner, *measured = _examined(basis, image)
        quotients, outside, total = brought([*measured, trace], NUMPY)
        quotients = -NUMPY.xp.sort(-quotients, axis=-2)
        if search.share:
            search = search._replace(k=_count_for_share(quotients, total, search))
        excess = MIXING * _excess(outside, quotients, total, operator, search)
        if (worst := float(NUMPY.xp.max(excess))) < 1:
            pairs, *measured = _rayleigh_ritz(basis, image, inner, start, probed, search.k)
            values, residuals, overlap, typical = brought([pairs.values, *measured], NUMPY)
            if search.share:
                search = search._replace(k=_count_for_share(values, total, search))
            excess = NUMPY.xp.maximum(_excess(residuals, values, total, operator, search), overlap)
            if (worst := float(NUMPY.xp.max(excess))) < 1:
                return _result(search, pairs, values, total, typical)
        if not worst < math.inf:
            return None

        cut = NUMPY.xp.maximum(quotients[..., -1:, :], ridge * total)
        wanted = Filter.for_excess(excess, quotients, cut, search.k, ridge)
        # A round costs a few products' time, however low its degree.
        if products >= TRUSTED_FROM and products + max(wanted.degree, 3) > search.max_steps:
            return None
        degree = min(wanted.degree, 3 * products)
        rough = rough if worst * MIN_PROGRESS < earlier else None
        scale = move(2 / cut, backend, backend.widest_float)
        chosen = Filter(degree, wanted.stride)
        basis = chosen.applied(rough or operator.times, basis, image, scale, shrink)
        products, earlier = products + max(degree, 3), worst


def ridge_for(block: int, epsilon: float) -> float:
    return RIDGE * block * epsilon


def growth_at(ratio: float) -> float:
    """Return how much each degree adds to the filter's logarithm, at this multiple of the cut."""
    return math.acosh(max(2 * ratio - 1, 1 + 1e-12))


class Filter(NamedTuple):
    """The Chebyshev polynomial Tₘ(2 C / cut - I), which stays within ±1 up to the cut."""

    degree: int
    stride: int  # The block is orthonormalised after so many products.

    @classmethod
    def between(cls, excess: float, weakest: float, largest: float, ridge: float) -> Filter:
        """Shrink residuals by this factor, for variances between these multiples of the cut."""
        degree = math.ceil(math.log(OVERSHOOT * max(excess, 1)) / growth_at(weakest))
        # Cholesky QR squares the rows' condition number, which must stay well under 1 / ridge.
        return cls(degree, max(int(math.log(0.1 / ridge) / 2 / growth_at(largest)), 1))

    @classmethod
    def for_excess(cls, excess: Array, values: Array, cut: Array, k: int, ridge: float) -> Filter:
        """Serve the most demanding matrix of a stack, among those that have not converged."""
        xp, ratios = namespace(values), values / cut
        weakest = xp.where(excess < 1, math.inf, ratios[..., max(k, 1) - 1 : max(k, 1), :])
        extremes = xp.max(excess), xp.min(weakest), xp.max(ratios)
        return cls.between(float(extremes[0]), float(extremes[1]), float(extremes[2]), ridge)

    def applied(
        self, times: Multiply, basis: Array, image: Array, scale: Array, shrink: Array
    ) -> Array:
        """Return orthonormal rows that span the filtered basis. `scale` is 2 / cut."""
        before, latest = basis, image * scale - basis
        for step in range(1, self.degree):
            if step % self.stride == 0:
                before, latest = _both_normalised(before, latest, shrink)
            before, latest = latest, _next_term(times(latest), latest, before, scale)
        return _orthonormal(_orthonormal(latest, shrink), shrink)


@jittable
def _next_term(image: Array, latest: Array, before: Array, scale: Array) -> Array:
    image *= scale
    image -= latest
    image *= 2
    image -= before
    return image


@jittable
def _orthonormal(rows: Array, shrink: Array) -> Array:
    """Take one round of Cholesky QR. A second one leaves only rounding error."""
    return solve_triangular(cholesky_unchecked(rows @ rows.mT * shrink), rows)


@jittable
def _both_normalised(before: Array, latest: Array, shrink: Array) -> tuple[Array, Array]:
    """Mix two terms of the recurrence alike, so that the polynomial goes on where it was."""
    lower = cholesky_unchecked(latest @ latest.mT * shrink)
    return solve_triangular(lower, before), solve_triangular(lower, latest)


def _in_float32(operator: Operator) -> Multiply:
    """The filter only steers the block, so its products can be rough. Each check's is exact."""
    matrix = cast(operator.matrix, namespace(operator.matrix).float32)
    return partial(_rough_product, matrix)


@jittable
def _rough_product(matrix: Array, rows: Array) -> Array:
    return widen(matmul(cast(rows, matrix.dtype), matrix))


@jittable
def _examined(basis: Array, image: Array) -> tuple[Array, Array, Array]:
    """Return Q C Qᵀ, its diagonal, and the length of each product's part outside the block.

    Those parts are what `eigh` would leave of the residuals, so they tell when it is time for it.
    """
    inner = image @ basis.mT
    *stack, block, _ = inner.shape
    quotients = namespace(inner).reshape(inner, (*stack, block * block, 1))[..., :: block + 1, :]
    return inner, quotients, _lengths(image - inner @ basis)


def _lengths(rows: Array) -> Array:
    xp = namespace(rows)
    return xp.sqrt(xp.sum(rows * rows, axis=-1, keepdims=True))


@jittable
def _rayleigh_ritz(
    basis: Array, image: Array, inner: Array, start: Array, probed: Array, k: int
) -> tuple[Eigenpairs, Array, Array, Array]:
    """Return the Ritz pairs, their residuals and overlap, and Σλ² / Σλ of the variances beyond.

    That ratio is estimated from the random start and its product, as Hutchinson estimates a trace.
    The last half of the spare pairs is left out, since they still depend on that start.
    """
    xp, (values, mix) = namespace(inner), eigh(inner)
    mix = mix[..., : (k + inner.shape[-1] + 1) // 2, :]
    vectors = mix @ basis
    residuals = _lengths(mix @ image - values[..., : mix.shape[-2], :] * vectors)
    beyond = probed - (probed @ vectors.mT) @ vectors
    squares, total = (xp.sum(beyond * x, axis=(-2, -1), keepdims=True) for x in (beyond, start))
    return Eigenpairs(values, vectors), residuals, overlap_excess(vectors, k), squares / total


def _excess(
    residuals: Array, values: Array, trace: Array, operator: Operator, search: Search
) -> Array:
    """Return the largest ratio of a residual to its limit, for each matrix."""
    limit = allowed_residuals(values, trace, operator.order, search, operator.precision)[1]
    ratios = residuals[..., : limit.shape[-2], :] / limit
    return namespace(ratios).max(ratios, axis=-2, keepdims=True)


def _count_for_share(values: Array, trace: Array, search: Search) -> int:
    """Count the values that exceed the share. If they fall short, all are wanted, which fails."""
    xp = namespace(values)
    short = xp.cumulative_sum(values, axis=0) <= share_to_exceed(search.share) * trace
    return min(int(float(xp.count_nonzero(short))) + 1, search.block)


def _result(
    search: Search, pairs: Eigenpairs, values: Array, trace: Array, typical: Array
) -> SolverResult:
    xp, (count, order) = namespace(values), pairs.vectors.shape[-2:]
    total = trace - xp.sum(values[..., :count, :], axis=-2, keepdims=True)
    top = xp.maximum(values[..., count - 1 : count, :], 1e-30 * trace)
    tail = tail_from_sums(order - count, total, xp.where(typical > 0, typical * total, 0.0), top)
    kept = search.k if search.share else 0
    return SolverResult(pairs.leading(count), "krylov", tail, kept=kept)
