"""Chebyshev-filtered subspace iteration, for a few leading eigenpairs.

A block of vectors is multiplied by a polynomial of the matrix, which is small between 0 and the
block's weakest variance and grows steeply above it (Rutishauser; Zhou and Saad). Nearly all the
work is in products, with one small `eigh` at the end. That suits a GPU, and it takes a stack as
it is. The few numbers that steer it are worked on in the host's memory.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from ..._platform.backend import HOST, backend_of, cast, namespace, widen
from ..._platform.host import random_block
from ..._platform.jit import jittable
from ..._platform.standard import Array
from ..._platform.tracing import is_one_of_a_batch, known_true
from ..._platform.vectors import as_factor, brought
from ..arithmetic import column_sums, diagonal
from ..operators.base import Operator
from ..precision import FLOAT32_EPSILON
from ..products import matmul
from ..rank import share_to_exceed
from .contract import (
    Search,
    SolverResult,
    allowed_residuals,
    are_unsettled,
    faintest_seen,
    overlap_excess,
)
from .eigenpairs import Eigenpairs, eigh
from .orthonormal import cholesky_qr, ridge_for
from .tail import squares_beyond, tail_from_ratio

Multiply = Callable[[Array], Array]

# The squared condition number of the rows is held to this over the ridge, as it is only estimated.
CONDITION_MARGIN = 1e-3
# The last quotient of the block is still below its eigenvalue, by about this share of its residual.
LAG = 0.5
MAX_GROWTH = 5  # A filter has at most this many times the products so far, which its cut rests on.
# The residuals of the Ritz pairs are up to about this many times those of the block's own rows.
MIXING = 2.0
# A filter aims this far below the limit, since one more product costs less than another check.
OVERSHOOT = 2.0
# The first quotients are too low, and so is the degree that they predict. They are trusted, and a
# search may give up, only from this many products on.
TRUSTED_FROM = 9
MIN_PROGRESS = 4.0  # A filter that shrinks the residuals less than this has met their rounding.


def subspace_iteration(search: Search, operator: Operator, trace: Array) -> SolverResult | None:
    """Filter until the residuals converge, or until that would take too many products."""
    if is_one_of_a_batch(trace):  # No value can be read, so it could not tell when to stop.
        return None
    backend, host, block = backend_of(trace), HOST.xp, search.block
    ridge, shrink = ridge_for(backend, block)
    rough = _in_float32(operator) if search.filters_in_float32 else None

    # Two power steps come first. Their slight shift keeps the rows independent at any rank.
    start = random_block(backend, (block, operator.order), search.seed)
    shift, probed = ridge * trace, operator.times(start)
    (basis,) = cholesky_qr(shrink, probed + shift * start)
    (basis,) = cholesky_qr(shrink, (rough or operator.times)(basis) + shift * basis)

    products, earlier, gained = 3, math.inf, None
    while True:
        image = operator.times(basis)
        inner, *measured = _examined(basis, image)
        quotients, outside, total = brought([*measured, trace], HOST)
        quotients, outside = -host.sort(-quotients, axis=-2), host.sqrt(outside)
        search, excess = _excess(MIXING * outside, quotients, total, operator, search)
        k, worst = max(search.k, 1), float(host.max(excess))
        wanted, last = quotients[..., k - 1 : k, :], quotients[..., -1:, :]
        is_past_rank = known_true(
            wanted < faintest_seen(operator.precision) * quotients[..., :1, :]
        )
        if worst < 1 or is_past_rank:
            pairs, images, *measured = _rayleigh_ritz(basis, image, inner, start, probed, search)
            exact = None
            if search.has_few_rows and operator.explicit:
                own = pairs.leading(images.shape[-2]).values, measured[0][..., : search.k, :]
                exact = squares_beyond(operator.matrix, *own)
            values, residuals, overlap, *sums = brought([pairs.values, *measured, exact], HOST)
            search, excess = _excess(host.sqrt(residuals), values, total, operator, search)
            excess = host.maximum(excess, overlap)
            if (worst := float(host.max(excess))) < 1 or is_past_rank:
                result = _result(search, pairs, values, total, sums, converged=worst < 1)
                return replace(result, image=column_sums(images[..., : search.k, :]))
        if not worst < math.inf:
            return None

        # The filter must serve the most demanding matrix of a stack that has not converged.
        cut = host.minimum(last + LAG * outside[..., -1:, :], (2 * last + wanted) / 3)
        cut = host.maximum(cut, ridge * total)
        weakest = host.min(host.where(excess < 1, math.inf, wanted / cut))
        largest = quotients[..., :1, :] / cut
        degree = degree_for(worst, float(weakest))
        # The products so far are spent either way, and count only so that it ends.
        if products >= TRUSTED_FROM and products / 2 + degree > search.max_steps:
            return None
        degree = min(degree, MAX_GROWTH * products)
        rough = rough if worst * MIN_PROGRESS < earlier else None
        # Rough products put their own rounding along the strongest direction.
        floor = FLOAT32_EPSILON if rough or operator.precision.in_float32 else ridge
        gained = 2 * math.log(float(host.min(largest))) if gained is None else gained
        stops = stops_for(degree, float(host.max(largest)), gained, floor, ridge)
        scale = as_factor(2 / cut, backend)
        basis = _filtered(rough or operator.times, basis, image, scale, stops, shrink)
        gained += degree * growth_at(float(host.min(largest)))
        products, earlier = products + max(degree, 3), worst


def growth_at(ratio: float) -> float:
    """Return how much each degree adds to the filter's logarithm, at this multiple of the cut."""
    return math.acosh(max(2 * ratio - 1, 1 + 1e-12))


def degree_for(excess: float, ratio: float) -> int:
    """Return the degree that shrinks a residual by this factor, at this multiple of the cut."""
    return math.ceil(math.log(OVERSHOOT * max(excess, 1)) / growth_at(ratio))


def stops_for(degree: int, largest: float, gained: float, floor: float, ridge: float) -> list[int]:
    """List the degrees at which to orthonormalise, before the strongest direction swamps the rest.

    That leaves a weak row with as little of it as it has `gained` on the row so far, in logarithms,
    down to the `floor` of rounding. So each stretch can be longer than the last.
    """
    stops, growth, stop = [], growth_at(largest), 0
    # Cholesky QR squares the rows' condition number, which must stay well under 1 / ridge.
    spare = math.log(CONDITION_MARGIN / ridge) / 2
    while stop < degree:
        allowed = spare + min(gained + stop * growth, -math.log(floor))
        stops.append(stop := min(stop + max(int(allowed / growth), 1), degree))
    return stops


def _filtered(
    times: Multiply, basis: Array, image: Array, scale: Array, stops: list[int], shrink: Array
) -> Array:
    """Multiply the basis by Tₘ(2 C / cut - I), and orthonormalise it. `scale` is 2 / cut."""
    before, latest = basis, image * scale - basis
    for degree in range(1, stops[-1]):
        if degree in stops:  # Both terms are mixed alike, so the polynomial goes on where it was.
            latest, before = cholesky_qr(shrink, latest, before)
        before, latest = latest, _next_term(times(latest), latest, before, scale)
    return cholesky_qr(shrink, *cholesky_qr(shrink, latest))[0]


@jittable
def _next_term(image: Array, latest: Array, before: Array, scale: Array) -> Array:
    image *= scale
    image -= latest
    image *= 2
    image -= before
    return image


def _in_float32(operator: Operator) -> Multiply:
    """The filter only steers the block, so its products can be rough. Each check's is exact."""
    matrix = cast(operator.matrix, namespace(operator.matrix).float32)
    return partial(_rough_product, matrix)


@jittable
def _rough_product(matrix: Array, rows: Array) -> Array:
    return widen(matmul(cast(rows, matrix.dtype), matrix))


@jittable
def _examined(basis: Array, image: Array) -> tuple[Array, Array, Array]:
    """Return Q C Qᵀ, its diagonal, and the squared length of each product's part outside the block.

    Those parts are what `eigh` would leave of the residuals, so they tell when it is time for it.
    """
    xp, inner = namespace(basis), image @ basis.mT
    outside = inner @ basis
    outside -= image
    return inner, diagonal(inner).mT, xp.sum(outside * outside, axis=-1, keepdims=True)


@jittable
def _rayleigh_ritz(
    basis: Array, image: Array, inner: Array, start: Array, probed: Array, search: Search
) -> tuple[Eigenpairs, Array, Array, Array, Array, Any]:
    """Return the Ritz pairs, their products, squared residuals and overlap, and Σλ² / Σλ beyond.

    That ratio is estimated from the random start and its product, as Hutchinson estimates a trace.
    Spare pairs that still depend on that start bias it. So their last half is left out. With few
    rows, the ratio is that beyond the settled pairs, and the last result flags the others.
    """
    xp, (values, mix), k = namespace(inner), eigh(inner), search.k
    mix = mix[..., : (count := (k + inner.shape[-1] + 1) // 2), :]
    vectors, images = mix @ basis, mix @ image
    residuals = images - values[..., :count, :] * vectors
    residuals = xp.sum(residuals * residuals, axis=-1, keepdims=True)
    along, is_unsettled = probed @ vectors.mT, None
    if search.has_few_rows:
        is_unsettled = are_unsettled(residuals, values)
        along = along - along * is_unsettled.mT
    beyond = probed - along @ vectors
    squares = xp.sum(beyond * beyond, axis=(-2, -1), keepdims=True)
    ratio = squares / xp.sum(beyond * start, axis=(-2, -1), keepdims=True)
    overlap = overlap_excess(vectors, k)
    return Eigenpairs(values, vectors), images, residuals, overlap, ratio, is_unsettled


def _excess(
    residuals: Array, values: Array, trace: Array, operator: Operator, search: Search
) -> tuple[Search, Array]:
    """Return the search with its present k, and each matrix's largest residual over its limit."""
    xp = HOST.xp
    if search.share:  # If the values fall short of the share, all are wanted, which fails.
        short = xp.cumulative_sum(values, axis=0) <= share_to_exceed(search.share) * trace
        search = search._replace(k=min(int(float(xp.count_nonzero(short))) + 1, search.block))
    limit = allowed_residuals(values, trace, operator.order, search, operator.precision)[1]
    return search, xp.max(residuals[..., : limit.shape[-2], :] / limit, axis=-2, keepdims=True)


def _result(
    search: Search, pairs: Eigenpairs, values: Array, trace: Array, sums: list[Any], converged: bool
) -> SolverResult:
    count, order = pairs.vectors.shape[-2:]
    tail = tail_from_ratio(values[..., :count, :], order - count, trace, *sums)
    kept = search.k if search.share else 0
    return SolverResult(
        pairs.leading(count), "krylov", tail, converged, kept, values_read=values[..., :count, :]
    )
