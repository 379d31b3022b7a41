"""Solving by one `eigh`, and refining the variances that are too small for it."""

from __future__ import annotations

import math
from dataclasses import replace

from ..._platform.backend import backend_of, namespace
from ..._platform.jit import jittable
from ..._platform.linalg import linalg
from ..._platform.standard import Array
from ..._platform.tracing import PassCount, count_passed, known_false, read_count, read_scalar
from ..arithmetic import column_sums, diagonal, indicator, row_sums, safe_divide, safe_sqrt
from ..operators.base import Operator
from ..precision import ALLOWED_SHARE, FLOAT64_PRODUCT_ERROR, PRODUCT_ERROR, Precision
from ..rank import is_reported
from ..settings import Settings
from .contract import SolverResult
from .eigenpairs import Eigenpairs, eigh
from .graded import graded_pairs

EIGH_ERROR = 16  # `eigh` errs by at most so many ε of its largest eigenvalue.


def solve_by_eigh(operator: Operator) -> SolverResult:
    return SolverResult(within_rank(eigh(operator.matrix), operator.data.rank), operator.name)


@jittable
def within_rank(pairs: Eigenpairs, rank: Array) -> Eigenpairs:
    """Set the eigenvalues beyond the data's rank to 0."""
    return Eigenpairs(zeroed_beyond(pairs.values, rank), pairs.vectors)


def zeroed_beyond(values: Array, rank: Array) -> Array:
    backend = backend_of(values)
    return backend.xp.where(backend.index_column(values.shape[-2]) < rank, values, 0.0)


@jittable
def is_finite(pairs: Eigenpairs) -> Array:
    """Flag the finite pairs. Some libraries report a failed `eigh` only through NaN."""
    return namespace(pairs.values).isfinite(pairs.vectors[..., :1] + pairs.values)


def eigh_failure(pairs: Eigenpairs) -> ValueError:
    return ValueError(
        f"{backend_of(pairs.values).library}'s eigh did not converge on a matrix of "
        f"order {pairs.vectors.shape[-1]}. Try float64 data, scale=True or another "
        "library."
    )


def sensitivity_of(operator: Operator) -> Array | None:
    """Return the rounding sensitivity, or None if the products were in float64."""
    return operator.rounding_sensitivity() if operator.precision.in_float32 else None


@jittable
def float32_resolution(vectors: Array, sensitivity: Array | None) -> Array | float:
    """Return the variance along each vector that the matrix's rounding would spoil.

    This is for a device without float64, which cannot form the matrix more precisely, and is
    promised twice the error. Elsewhere it is 0.
    """
    if sensitivity is None or backend_of(vectors).has_float64:
        return 0.0
    return (vectors * vectors) @ sensitivity.mT * (PRODUCT_ERROR / (2 * ALLOWED_SHARE))


def refine(operator: Operator, result: SolverResult, settings: Settings) -> SolverResult:
    """Recompute the small variances, which suffer from the squared condition number.

    `eigh` errs by ε times its largest eigenvalue. Projecting the data on the vectors of
    the small eigenvalues gives a matrix whose largest eigenvalue is small too, and that
    is solved in turn (Rayleigh-Ritz). This repeats until every variance is resolved.
    """
    pairs, start, precision = result.pairs, 0, operator.precision
    floor, arguments = precision.floor, (precision, settings)
    if precision.is_dithered:
        pairs, start = _refined_on_matrix(operator, pairs, settings)
        pairs = _solve_again_from(operator, pairs, start) if 0 < start < operator.order else pairs
    while start < operator.order:
        rough = 0.0 if start else float32_resolution(pairs.vectors, sensitivity_of(operator))
        first = _first_to_refine(pairs.values, rough, operator.data.rank, start, *arguments)
        # While tracing it is -1, and one SVD takes the place of the loop.
        start = int(read_scalar(first, -1))
        if start < operator.order and precision.scatter_only:
            pairs, start = graded_pairs(operator.matrix), operator.order
        elif start < 0:
            pairs, start = singular_pairs(operator, pairs.vectors), operator.order
            floor = max(floor, precision.svd_floor)
        elif start < operator.order:
            pairs = _solve_again_from(operator, pairs, start)
    return replace(result, pairs=zero_null_variances(operator, pairs, floor))


@jittable
def _first_to_refine(
    values: Array,
    rough: Array | float,
    rank: Array,
    start: int,
    precision: Precision,
    settings: Settings,
) -> Array:
    """Find the first value that the last `eigh`, which began at `start`, left rough.

    If there is none, return the order of the matrix.
    """
    backend, order = backend_of(values), values.shape[-2]
    position = backend.index_column(order)
    top = values[..., start : start + 1, :]
    limit = precision.refine_below * top + rough
    possible, kept = position < rank, is_reported(values, settings)
    # Discarded variances are reported only through their mean.
    discarded = indicator(possible & ~kept)
    mean = safe_divide(column_sums(values * discarded), column_sums(discarded))
    unresolved = (values < limit) & (kept | (mean < limit)) & possible & (position > start)
    error = EIGH_ERROR * backend.epsilon(backend.widest_float) * top
    unresolved = unresolved & (error > precision.floor * values[..., :1, :])
    return backend.xp.min(backend.xp.where(unresolved, position, order))


def _refined_on_matrix(
    operator: Operator, pairs: Eigenpairs, settings: Settings
) -> tuple[Eigenpairs, int]:
    """Replace the small eigenvalues by Rayleigh quotients, which needs no data.

    The matrix errs only by ε of its diagonal, and `eigh` by ε of the far larger λ₁. Also returns
    the position from which on that is not enough, or 0 if this could not be tried.
    """
    precision, rank, order = operator.precision, operator.data.rank, operator.order
    backend, xp = backend_of(rank), namespace(rank)
    start = int(read_scalar(_first_to_refine(pairs.values, 0.0, rank, 0, precision, settings), 0))
    if start in (0, order) or pairs.values.ndim > 2:
        return pairs, start * (pairs.values.ndim == 2)
    small = pairs.vectors[start:, :]
    inner = small @ operator.matrix @ small.mT
    found = diagonal(inner).mT
    values = xp.concat([pairs.values[:start, :], found], axis=0)

    # Each coupling that is left moves a value by its square over the gap, or at most by itself.
    coupling = xp.abs(inner - found * backend.identity(order - start))
    shifts = row_sums(
        safe_divide(coupling * coupling, xp.maximum(xp.abs(found - found.mT), coupling))
    )
    rounding = FLOAT64_PRODUCT_ERROR * (small * small) @ operator.diagonal().mT
    # The same holds for the coupling to the large pairs, which is the error of `eigh`.
    error = EIGH_ERROR * backend.epsilon(small.dtype) * values[0, 0]
    rounding += error * error / values[start - 1, 0]
    possible, kept = backend.index_column(order) < rank, is_reported(values, settings)
    # Coupling leaves the sum of the discarded variances as it is.
    rest = indicator(possible & ~kept)
    sizes = xp.where(kept, values, safe_divide(column_sums(values * rest), column_sums(rest)))
    allowed = precision.allowed_error(xp.clip(sizes[start:, :], min=0.0), values[:1, :])
    fails = (rounding + shifts * indicator(kept[start:, :]) >= allowed) & possible[start:, :]
    places = backend.index_column(order)[start:, :]
    first = xp.min(xp.where(fails, places, order))
    # The vectors that are solved again need with them those that they lean far toward.
    leans = (places.mT >= first) & (coupling > _slight_angle(small) * found)
    first = xp.minimum(first, xp.min(xp.where(leans, places, order)))
    return pairs._replace(values=values), int(read_scalar(first, 0))


def _solve_again_from(operator: Operator, pairs: Eigenpairs, start: int) -> Eigenpairs:
    pairs = _resolved(pairs, *operator.projected(pairs.vectors[..., start:, :]))
    if known_false(is_finite(pairs)):
        raise eigh_failure(pairs)
    return pairs


@jittable
def _resolved(pairs: Eigenpairs, image: Array, inner: Array) -> Eigenpairs:
    """Replace the last pairs, given their `Operator.projected` products."""
    backend, order = backend_of(image), image.shape[-1]
    start = order - image.shape[-2]
    (large_values, large), small = pairs.leading(start), pairs.vectors[..., start:, :]
    # Each small vector leans a little toward the large ones, which would pass for variance. A
    # rotation removes that, and is orthogonal up to the fourth power of its angle. A larger
    # angle can only be between two nulls, and is left alone.
    coupling = image @ large.mT
    angles = safe_divide(coupling, large_values.mT)
    angles = backend.xp.where(backend.xp.abs(angles) < _slight_angle(image), angles, 0.0)
    to_large, to_small = angles @ large, angles.mT @ small
    small, large = (
        small - angles @ (large + to_small / 2),
        large + angles.mT @ (small - to_large / 2),
    )
    values, rotation = eigh(inner - angles @ coupling.mT)
    return Eigenpairs(large_values, large).followed_by(Eigenpairs(values, rotation @ small))


def _slight_angle(vectors: Array) -> float:
    """Turning a vector by this angle toward each other one leaves it orthogonal to 64 ε."""
    return float(4 * backend_of(vectors).epsilon(vectors.dtype) ** 0.25 / vectors.shape[-1] ** 0.5)


def zero_null_variances(operator: Operator, pairs: Eigenpairs, floor: float) -> Eigenpairs:
    """Set each variance that is only rounding error to 0, and move it to the end.

    The cheap bound on the rounding is tried first, and the exact one only if it
    matters.
    """
    rank, highest = operator.data.rank, operator.rounding_bound()
    arguments = (pairs, rank, floor, operator.precision.is_mixed)
    cleared, clear = _zeroed_below(*arguments, 0.0 * rank, highest)
    if read_count(clear, if_traced=0):
        return cleared
    # Only the last few can be in doubt, and on the Gram route each costs a product with the data.
    (values, vectors), backend = pairs, backend_of(rank)
    xp, first = backend.xp, 0
    if not (backend.is_gpu or backend.uses_jit):
        doubtful = xp.where(values <= highest, backend.index_column(values.shape[-2]), math.inf)
        first = int(min(read_scalar(xp.min(doubtful), 0), values.shape[-2] - 1))
    rounding = operator.rounding_along(vectors[..., first:, :], values[..., :1, :])
    rounding = xp.concat([0 * values[..., :first, :], rounding], axis=-2)
    return _zeroed_below(*arguments, rounding, highest)[0]


@jittable
def _zeroed_below(
    pairs: Eigenpairs, rank: Array, floor: float, is_mixed: bool, rounding: Array, highest: Array
) -> tuple[Eigenpairs, PassCount]:
    """Zero the null variances. Also count whether all others are above `highest`."""
    (values, vectors), backend = pairs, backend_of(rank)
    # Float32 products scatter the nulls to both sides of 0. Zeroing only the negative
    # ones would bias the noise variance upward.
    sizes = backend.xp.abs(values) if is_mixed else values
    null = sizes <= backend.xp.maximum(floor * values[..., :1, :], rounding)
    null = null | (backend.index_column(values.shape[-2]) >= rank)
    cleared = Eigenpairs(backend.xp.where(null, 0.0, values), vectors).sorted()
    return cleared, count_passed(null | (sizes > highest))


@jittable
def square_root(inner: Array, vectors: Array, least: float = 0.0) -> Array:
    """Return R such that RᵀR is the matrix, given the vectors from one `eigh` of it.

    `inner` is the second result of `Operator.projected` on them. R does not square the condition
    number, and finding it reads no value, so it works while tracing. The data's scores on the
    vectors differ in size but are nearly orthogonal. Scaled to length 1, their products are
    therefore well conditioned. Any that are shorter than `least` count as that long.
    """
    backend = backend_of(inner)
    # A's widest column has length 1. Far shorter scores are null, and their squares may underflow.
    lengths = backend.xp.clip(
        safe_sqrt(diagonal(inner)), min=least or backend.epsilon(inner.dtype) ** 2
    )
    values, rotation = eigh(inner / lengths / lengths.mT)
    return (safe_sqrt(values) * rotation * lengths) @ vectors


def singular_pairs(operator: Operator, vectors: Array) -> Eigenpairs:
    """Find all eigenpairs from an SVD of the matrix's square root."""
    _, deviations, axes = linalg.svd(square_root(operator.projected(vectors)[1], vectors))
    return Eigenpairs(namespace(axes).abs(deviations[..., None]) ** 2, axes)
