"""Block Lanczos iteration, for a few leading eigenpairs.

It uses full reorthogonalisation and thick restarts. It stops when every wanted Ritz
pair has a residual ‖Cv - λv‖ within the promised accuracy.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from ..._platform.backend import backend_of, namespace
from ..._platform.buffers import GrowingRows
from ..._platform.host import random_basis, random_normal, read_scalars
from ..._platform.jit import jittable
from ..._platform.standard import Array
from ..._platform.tracing import PassCount, count_passed, known_true, read_count
from ..arithmetic import column_maxima, column_sums, row_sums, safe_divide, safe_sqrt
from ..moments.standardise import Standardised
from ..operators.base import LinearOperator, Operator, storage_rounding_bound
from ..precision import Precision
from .dense import sensitivity_of, too_rough_below
from .eigenpairs import Eigenpairs, SolverResult, Tail, eigh
from .orthonormal import orthonormal_beyond, svqb

# Convergence is first checked when the basis has 3 vectors for each pair, and then at
# least every 8 steps.
FIRST_CHECK, MAX_UNCHECKED = 3, 8
# After this many steps with no better residual, only rounding error is left.
STALLED_STEPS = 40
# A residual below this share of the spectral gap rules out a hidden larger value.
GAP_SHARE = 0.05

# The basis is restarted from its best Ritz vectors when it has this many blocks, or
# this many vectors for each pair, if that is more.
MAX_BLOCKS, MAX_PER_PAIR = 16, 7

# Eigenvalues within this many promised residuals of each other may be one repeated
# value.
CLUSTER_WIDTH = 10.0

# If a new block's smallest squared singular value is below this, normalising it
# amplifies its rounding along the basis, and it is orthogonalised again.
MIN_INDEPENDENCE = 1e-3

# After a warm start, a missed eigenvector must have been amplified to this many times
# the rest of the random vectors.
MIN_GAIN = 10.0

# The error of float32 products may use up this share of the promised residuals. It is
# measured on this many random combinations of the Ritz vectors.
ROUNDING_SHARE, ROUNDING_PROBES = 0.4, 4

# Ritz vectors that are further from orthonormal than this many ε are not trusted.
MAX_OVERLAP = 256


class KrylovSearch(NamedTuple):
    """What to look for, and how much work to spend on it."""

    k: int
    # This many pairs are returned, of which the first k are held to the accuracy.
    n_pairs: int
    block: int  # Each product takes this many vectors.
    max_steps: int
    tol: float
    seed: int
    # Pairs below this share of the largest eigenvalue need not converge.
    ignore_below: float = 0.0
    # The products' rounding is measured, since sparse sums have no bound on it.
    measures_rounding: bool = False


class KrylovBasis:
    """An orthonormal basis Q of the Krylov space, as rows.

    All but its last block have been multiplied by the operator. Those products are not
    stored, since they equal `coefficients @ Q`.
    """

    def __init__(
        self, random: Array, start_factor: Array, guesses: Array | None, max_rows: int
    ) -> None:
        """Start from a result of `random_basis`, and any guessed eigenvectors."""
        xp, start = namespace(random), random
        if guesses is not None:
            start = xp.concat([random, orthonormal_beyond(random, guesses)], axis=0)
        self.block, self.start_factor = start.shape[0], start_factor
        self.rows = GrowingRows(start, max_rows + self.block)
        # The next product has large coefficients only on this many last rows.
        self.coupled = self.block
        self.last = self.rows.array
        self.coefficients = backend_of(start).full((0, self.block), 0.0)

    def extend(self, operator: LinearOperator) -> None:
        """Multiply the last block, and add what is new in the product to the basis."""
        basis = self.rows.array
        image = operator.times(self.last)
        coefficients, rest, new, is_orthogonal = _next_block(
            self.coefficients, image, basis, self.coupled
        )
        if not known_true(is_orthogonal):
            new = orthonormal_beyond(basis, new)
            coefficients = _with_last_block(coefficients, rest, new)
        self.rows.append(new)
        self.coefficients, self.last = coefficients, new
        self.coupled = 2 * self.block

    def ritz(self) -> Eigenpairs:
        """Return the Ritz pairs, with their vectors in the coordinates of the basis."""
        return _ritz(self.coefficients)

    def restart(self, ritz: Eigenpairs) -> None:
        """Keep only these Ritz vectors, and the block that is to be multiplied next."""
        (values, mix), basis, xp = ritz, self.rows.array, namespace(ritz.values)
        kept = xp.concat([mix @ basis[: -self.block, :], basis[-self.block :, :]], axis=0)
        self.rows.replace(kept)
        self.coupled = kept.shape[0]
        within = values * backend_of(mix).identity(mix.shape[0])
        self.coefficients = xp.concat([within, mix @ self.coefficients[:, -self.block :]], axis=1)


@jittable
def _next_block(coefficients: Array, image: Array, basis: Array, coupled: int) -> tuple[Array, ...]:
    """Orthogonalise a new product, `image`, against the basis.

    In exact arithmetic it has coefficients only on the last `coupled` rows (the Lanczos
    recurrence). With those removed first, one projection on the whole basis is usually
    enough.

    Returns the extended coefficients, the part of the image outside the basis,
    orthonormal rows that span that part, and whether they are orthogonal enough to the
    basis.
    """
    xp = namespace(image)
    recent = basis[-coupled:, :]
    older = basis.shape[0] - coupled
    large = image @ recent.mT
    image = image - large @ recent
    small = image @ basis.mT
    rest = image - small @ basis
    along = xp.concat([small[:, :older], small[:, older:] + large], axis=1)
    new, cosine_eigenvalues, lengths = svqb(rest)
    # Rounding along the basis is amplified by as much as the projection shortened a
    # row, and by as much as the rows depend on one another.
    surviving_share = xp.min(safe_divide(lengths.mT, safe_sqrt(row_sums(image * image))))
    new, rows = svqb(new)[0], xp.concat([coefficients, along], axis=0)
    coefficients = _with_last_block(rows, rest, new)
    return (coefficients, rest, new, cosine_eigenvalues * surviving_share**2 > MIN_INDEPENDENCE)


@jittable
def _with_last_block(coefficients: Array, rest: Array, new: Array) -> Array:
    """Set the coefficients on the new rows, which are 0 but for the last product."""
    backend, m, block = backend_of(rest), coefficients.shape[0], new.shape[0]
    border = [backend.full((m - block, block), 0.0), rest @ new.mT]
    return backend.xp.concat([coefficients[:, :m], backend.xp.concat(border, axis=0)], axis=1)


@jittable
def _ritz(coefficients: Array) -> Eigenpairs:
    square = coefficients[:, : coefficients.shape[0]]
    return eigh((square + square.mT) / 2)


def solve_by_krylov(
    search: KrylovSearch, operator: Operator, start: Array | None = None
) -> SolverResult:
    """Run Lanczos. A result near the rounding level counts as not converged."""
    trace = row_sums(operator.diagonal())
    result = lanczos(search, operator, trace, start)
    reliable = result.converged and _is_above_rounding(search.k, operator, result.pairs, trace)
    return result._replace(converged=reliable)


def lanczos(
    search: KrylovSearch, operator: LinearOperator, trace: Array, start: Array | None = None
) -> SolverResult:
    """Iterate until the residuals converge, or until that would take too long.

    Any `start` vectors take the place of some of the random ones.
    """
    block, n_pairs, order = search.block, search.n_pairs, operator.order
    max_rows = min(max(MAX_BLOCKS * block, MAX_PER_PAIR * n_pairs), order - block)
    rtol = max(operator.precision.rtol, search.tol)
    precision = replace(operator.precision, rtol=rtol)
    # The rest of the spectrum can be estimated only before the first restart.
    other_eigenvalues = None
    progress: list[tuple[int, float]] = []
    step, ahead = 0, FIRST_CHECK * math.ceil(n_pairs / block)
    n_random = block if start is None else block - start.shape[0]
    with operator.repeated_products(block):
        random, start_factor = random_basis(backend_of(trace), (n_random, order), search.seed)
        space = KrylovBasis(random, start_factor, start, max_rows)
        while ahead:
            for _ in range(ahead):
                if space.coefficients.shape[0] + block > max_rows:
                    ritz = space.ritz()
                    other_eigenvalues = other_eigenvalues or _other_eigenvalues(
                        ritz, space.start_factor, n_pairs
                    )
                    space.restart(ritz.leading(max(n_pairs, max_rows // 3)))
                space.extend(operator)
            step += ahead
            ritz = space.ritz()
            promised, checks = _check(space.coefficients, ritz, trace, order, search, precision)
            # Tracing gives no values, which stops the search as not converged.
            excess, repeated = read_scalars(checks) or (math.inf, False)
            if start is not None and excess <= 1:
                complete = _no_larger_value_missed(
                    space.coefficients, ritz, search, n_random / order
                )
                if not known_true(complete):
                    excess = 2.0  # Any value above 1 asks for another step.
            progress.append((step, excess))
            ahead = _steps_to_next_check(progress, search)

        converged = excess <= 1
        if converged and search.measures_rounding:
            converged = _rounding_is_small(space, ritz, promised, operator, search)
    # An eigenvalue that was found `block` times may have more copies, so search again
    # with a block that could hold them all.
    if converged and repeated:
        del space
        return lanczos(search._replace(block=n_pairs), operator, trace)
    pairs = _ritz_vectors(ritz.leading(n_pairs), space.rows.array)
    tail = _tail(
        *other_eigenvalues or _other_eigenvalues(ritz, space.start_factor, n_pairs), pairs, trace
    )
    return SolverResult(pairs, "krylov", tail, converged)


@jittable
def _ritz_vectors(ritz: Eigenpairs, basis: Array) -> Eigenpairs:
    return Eigenpairs(ritz.values, ritz.vectors @ basis[: ritz.vectors.shape[-1], :])


@jittable
def _check(
    coefficients: Array,
    ritz: Eigenpairs,
    trace: Array,
    order: int,
    search: KrylovSearch,
    precision: Precision,
) -> tuple[Array, Array]:
    """Test the Ritz pairs for convergence.

    Returns the promised residuals, and a row of two numbers: the largest ratio of a
    residual to its limit, and whether some eigenvalue is repeated as often as the block
    is wide.
    """
    xp, k, block = namespace(trace), max(search.k, 1), search.block
    values, mix = ritz.leading(k)
    residual = _residuals(coefficients, Eigenpairs(values, mix))
    deviations = safe_sqrt(values)
    promised = precision.rtol * values + precision.atol * deviations * deviations[:1, :]
    # Each Ritz value is too small by about residual² / gap, and the gap is taken to be
    # about the value. That error ends up in the noise variance, which has a promised
    # accuracy too.
    tail = xp.maximum(trace - column_sums(values), search.ignore_below * trace)
    limit = xp.minimum(promised, deviations * safe_sqrt(precision.rtol * tail / k))
    # A cluster of equal eigenvalues that is wider than the block can hide a larger one
    # just above it. That shows in the residual only in proportion to its weight in the
    # random start, so without a clear gap the limit is tightened by that weight.
    gap = values - ritz.values[search.n_pairs - 1 : search.n_pairs, :]
    weight = math.sqrt(block / order) / 2
    limit = xp.minimum(limit, xp.maximum(GAP_SHARE * gap, weight * limit))
    excess = xp.where(limit > 0, residual / limit, math.inf)
    wanted = values > search.ignore_below * values[:1, :]
    excess = column_maxima(xp.where(wanted, excess, 0.0) if search.ignore_below else excess)

    repeated = xp.zeros_like(excess)
    if block < k:
        first = slice(k - block + 1)
        close = values[first, :] - values[block - 1 :, :] < CLUSTER_WIDTH * promised[first, :]
        repeated = column_maxima(xp.astype(close & wanted[first, :], excess.dtype))
    return promised, xp.concat([excess, repeated], axis=1)


def _residuals(coefficients: Array, ritz: Eigenpairs) -> Array:
    """Return ‖Cv - λv‖ for each Ritz pair, from the coefficients alone."""
    (values, mix), image = ritz, ritz.vectors @ coefficients
    within, beyond = image[:, : mix.shape[-1]], image[:, mix.shape[-1] :]
    return safe_sqrt(row_sums((within - values * mix) ** 2) + row_sums(beyond**2))


def _no_larger_value_missed(
    coefficients: Array, ritz: Eigenpairs, search: KrylovSearch, share: float
) -> Array:
    """Tell whether a larger eigenvalue that the guesses missed would have shown by now.

    Its vector starts with this `share` of the random vectors' squared length, and the
    steps amplify that by a Chebyshev polynomial (the Kaniel-Paige bound). It could
    still be rising as the first unwanted Ritz value, so that one must be clearly
    smaller.
    """
    k, values, steps = search.k, ritz.values, coefficients.shape[0] // search.block
    last, first_other = values[k - 1 : k, :], values[k : k + 1, :]
    x = 2 * last / values[search.n_pairs - 1 : search.n_pairs, :] - 1
    gain = (x + safe_sqrt(x * x - 1)) ** (steps - 1) / 2
    residual = _residuals(coefficients, ritz.leading(k + 1))[k:, :]
    shown: Array = gain * math.sqrt(share) > MIN_GAIN
    return shown & (first_other + residual < last)


def _rounding_is_small(
    space: KrylovBasis,
    ritz: Eigenpairs,
    promised: Array,
    operator: LinearOperator,
    search: KrylovSearch,
) -> bool:
    """Measure the error of float32 products, by repeating a few in float64.

    A random combination of the Ritz vectors has about the sum of their squared errors,
    each in units of its promised residual.
    """
    backend, k, basis = backend_of(promised), promised.shape[0], space.rows.array
    draws = random_normal(backend, (ROUNDING_PROBES, k), search.seed + 1) / promised.mT
    mix = draws @ ritz.vectors[:k, :]
    exact = operator.projected(mix @ basis[: -search.block, :])[0]
    squares = column_sums(row_sums((exact - mix @ space.coefficients @ basis) ** 2))
    return known_true(squares < ROUNDING_PROBES * ROUNDING_SHARE**2)


def _steps_to_next_check(progress: list[tuple[int, float]], search: KrylovSearch) -> int:
    """Predict how many more steps to take. 0 means converged, or too slow to go on."""
    step, excess = progress[-1]
    best_step = min(progress, key=lambda check: check[1])[0]
    if not 1 < excess < math.inf or step > best_step + STALLED_STEPS:
        return 0
    remaining = 1.0
    if len(progress) > 1:
        earlier_step, earlier = progress[-2]
        rate = math.log(earlier / excess) / (step - earlier_step)
        # Lanczos converges faster as it goes, so take three quarters of the steps that
        # this rate predicts, and assume at least 5% progress in each.
        remaining = max(0.75 * math.log(excess) / max(rate, 0.05), 1)
    ahead = min(int(remaining), MAX_UNCHECKED)
    # A narrow block starts slowly, so never give up on it in the first half of its
    # steps.
    if search.block < search.n_pairs and step < search.max_steps / 2:
        return ahead
    return 0 if step + remaining > search.max_steps else ahead


@jittable
def _other_eigenvalues(ritz: Eigenpairs, start_factor: Array, n_pairs: int) -> tuple[Array, Array]:
    """Estimate the rest of the spectrum, by stochastic Lanczos quadrature.

    The random start's squared weight on a Ritz vector estimates how many eigenvalues
    that Ritz value stands for. Returns the Ritz values, and those counts without the
    leading pairs.
    """
    xp, n_random = namespace(ritz.values), start_factor.shape[0]
    counts = row_sums((ritz.vectors[:, :n_random] @ start_factor.mT) ** 2) / n_random
    beyond = xp.clip(xp.cumulative_sum(counts, axis=0) - n_pairs, min=0.0)
    return xp.clip(ritz.values, min=0.0), xp.minimum(counts, beyond)


@jittable
def _tail(values: Array, counts: Array, pairs: Eigenpairs, trace: Array) -> Tail:
    """Make the estimated tail agree with its known mean and sum.

    The counts are reweighted linearly in the value, which moves their mean to the true
    one. They are kept positive, and then rescaled to give the exact sum.
    """
    xp, (size, order) = namespace(trace), pairs.vectors.shape
    total = xp.clip(trace - column_sums(pairs.values), min=0.0)
    shares = safe_divide(counts, column_sums(counts))
    values = xp.minimum(values, xp.clip(pairs.values[-1:, :], min=0.0))
    offsets = values - column_sums(shares * values)
    shift = total / (order - size) - column_sums(shares * values)
    tilt = safe_divide(shift * offsets, column_sums(shares * offsets**2))
    counts = shares * xp.clip(1 + tilt, min=0.1)
    return Tail(values, counts * safe_divide(total, column_sums(counts * values)), total)


def _is_above_rounding(k: int, operator: Operator, pairs: Eigenpairs, trace: Array) -> bool:
    """Tell whether the result can be reported without `refine`.

    No kept pair may be null, the vectors must be orthonormal, and the tail's sum must
    be accurate. That sum is the trace minus the kept variances, which can cancel.
    """
    arguments = (sensitivity_of(operator), k, pairs, trace, operator.data, operator.precision)
    if read_count(_check_above_rounding(None, *arguments), if_traced=0):
        return True
    along = operator.rounding_along(pairs.leading(max(k, 1)).vectors)
    return read_count(_check_above_rounding(along, *arguments), if_traced=0) == 1


@jittable
def _check_above_rounding(
    along: Array | None,
    sensitivity: Array | None,
    k: int,
    pairs: Eigenpairs,
    trace: Array,
    data: Standardised,
    precision: Precision,
) -> PassCount:
    """Make those checks, given the rounding `along` each vector or None for a bound."""
    backend, (values, vectors) = backend_of(trace), pairs.leading(max(k, 1))
    xp, epsilon = backend.xp, backend.epsilon(backend.widest_float)
    tail, error = trace - column_sums(values[:k, :]), 8 * epsilon * trace
    # Above `min_tail`, that error is within the relative or the absolute tolerance.
    largest_tail = (data.moments.width - k) * values[:1, :]
    min_tail = xp.minimum(error / precision.rtol, (error / precision.atol / 2) ** 2 / largest_tail)
    rounding = row_sums(data.rounding**2)
    if along is None:
        along = storage_rounding_bound(data)
    else:
        rounding = xp.clip(rounding - column_sums(along[:k, :]), min=0.0)
    along = along + too_rough_below(vectors, sensitivity)
    not_null = values > along + precision.floor * values[:1, :]
    overlaps = vectors @ vectors.mT - backend.identity(max(k, 1))
    return count_passed(
        not_null & (xp.abs(overlaps) < MAX_OVERLAP * epsilon) & (tail > min_tail + rounding)
    )
