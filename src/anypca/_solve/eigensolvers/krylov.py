"""Block Lanczos iteration, for a few leading eigenpairs.

It uses full reorthogonalisation and thick restarts. It stops when every wanted Ritz
pair has a residual ‖Cv - λv‖ within the promised accuracy.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from ..._platform.backend import backend_of, namespace
from ..._platform.buffers import GrowingRows
from ..._platform.host import random_basis, random_normal, read_scalars
from ..._platform.jit import jittable
from ..._platform.standard import Array
from ..._platform.tracing import PassCount, count_passed, known_true, read_count
from ..arithmetic import column_maxima, column_sums, indicator, row_sums, safe_divide, safe_sqrt
from ..moments.standardise import Standardised
from ..operators.base import LinearOperator, Operator, storage_rounding_bound
from ..operators.rough import RoughMatrix
from ..precision import Precision
from ..rank import share_to_exceed
from .dense import sensitivity_of, too_rough_below
from .eigenpairs import Eigenpairs, SolverResult, Tail, eigh
from .orthonormal import orthonormal_beyond, svqb

# The first check comes after at least this many steps, and later ones at most so many apart.
MIN_STEPS, MAX_UNCHECKED = 3, 8
# After this many steps with no better residual, only rounding error is left.
STALLED_STEPS = 40
# A residual below this share of the spectral gap rules out a hidden larger value.
GAP_SHARE = 0.05

# The basis is restarted from its best Ritz vectors when it has this many blocks, or
# this many vectors for each pair, if that is more.
MAX_BLOCKS, MAX_PER_PAIR, MIN_ROWS = 16, 7, 128
# A search for a share gives up if that takes this many times the pairs that were guessed.
MAX_MISJUDGED = 3

# Eigenvalues within this many promised residuals of each other may be one repeated
# value.
CLUSTER_WIDTH = 10.0

# If a new block's smallest squared singular value is below this, normalising it
# amplifies its rounding along the basis, and it is orthogonalised again.
MIN_INDEPENDENCE = 1e-3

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
    first_check: int = 0
    steps_per_check: float = 0.0  # A check costs as much as so many steps.
    # If this is not 0, k is a guess at the count whose variances exceed this share of the trace.
    share: float = 0.0


def pair_count(k: int, oversamples: int) -> int:
    """Add the oversampling to k, and round to a multiple of 8, which is fastest."""
    return max(16, (k + max(oversamples, 4)) // 8 * 8, (k + 11) // 8 * 8)


class KrylovBasis:
    """An orthonormal basis Q of the Krylov space, as rows.

    All but its last block have been multiplied by the operator. Those products are not
    stored, since they equal `coefficients @ Q`.
    """

    def __init__(self, start: Array, start_factor: Array, max_rows: int) -> None:
        """Start from a result of `random_basis`."""
        self.block, self.start_factor = start.shape[0], start_factor
        self.rows = GrowingRows(start, max_rows + self.block)
        # The next product has large coefficients only on this many last rows.
        self.coupled = self.block
        self.last = self.rows.array
        # These are the rows of `coefficients`, each without the zeros at its end.
        self.parts: list[Array] = []

    @property
    def multiplied(self) -> int:
        return self.rows.array.shape[0] - self.block

    @property
    def coefficients(self) -> Array:
        if len(self.parts) > 1:
            self.parts = [_joined(*self.parts)]
        return self.parts[0]

    def extend(self, operator: LinearOperator) -> None:
        """Multiply the last block, and add what is new in the product to the basis."""
        basis = self.rows.array
        image = operator.times(self.last)
        coefficients, rest, new, is_orthogonal = _next_block(image, basis, self.coupled)
        if not known_true(is_orthogonal):
            new = orthonormal_beyond(basis, new)
            coefficients = _with_last_block(coefficients[:, : basis.shape[0]], rest, new)
        self.rows.append(new)
        self.parts.append(coefficients)
        self.last, self.coupled = new, 2 * self.block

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
        self.parts = [xp.concat([within, mix @ self.coefficients[:, -self.block :]], axis=1)]


@jittable
def _next_block(image: Array, basis: Array, coupled: int) -> tuple[Array, ...]:
    """Orthogonalise a new product, `image`, against the basis.

    In exact arithmetic it has coefficients only on the last `coupled` rows (the Lanczos
    recurrence). With those removed first, one projection on the whole basis is usually
    enough.

    Returns its coefficients, the part of the image outside the basis,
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
    new = svqb(new)[0]
    coefficients = _with_last_block(along, rest, new)
    return (coefficients, rest, new, cosine_eigenvalues * surviving_share**2 > MIN_INDEPENDENCE)


@jittable
def _with_last_block(along: Array, rest: Array, new: Array) -> Array:
    return namespace(rest).concat([along, rest @ new.mT], axis=1)


@jittable
def _joined(*parts: Array) -> Array:
    backend, width = backend_of(parts[0]), parts[-1].shape[1]
    zeros = (backend.full((x.shape[0], width - x.shape[1]), 0.0) for x in parts)
    padded = [backend.xp.concat(x, axis=1) for x in zip(parts, zeros, strict=True)]
    return backend.xp.concat(padded, axis=0)


@jittable
def _ritz(coefficients: Array) -> Eigenpairs:
    square = coefficients[:, : coefficients.shape[0]]
    return eigh((square + square.mT) / 2)


def solve_by_krylov(search: KrylovSearch, operator: Operator) -> SolverResult:
    """Run Lanczos. A result near the rounding level counts as not converged."""
    trace = row_sums(operator.diagonal())
    rough = RoughMatrix.if_it_serves(operator, search.k, search.tol)
    result = rough and lanczos(search._replace(measures_rounding=True), rough, trace)
    if not (result and result.converged):
        result = lanczos(search, operator, trace)
    k = result.kept or search.k
    reliable = result.converged and _is_above_rounding(k, operator, result.pairs, trace)
    return result._replace(converged=reliable)


def lanczos(search: KrylovSearch, operator: LinearOperator, trace: Array) -> SolverResult:
    """Iterate until the residuals converge, or until that would take too long."""
    block, order, spare = search.block, operator.order, search.n_pairs - search.k
    most_pairs = min(MAX_MISJUDGED * search.n_pairs, order // 4) if search.share else search.n_pairs
    max_rows = min(max(MAX_BLOCKS * block, MAX_PER_PAIR * most_pairs, MIN_ROWS), order - block)
    # The rest of the spectrum can be estimated only before the first restart.
    quadrature = None
    progress: list[Progress] = []
    step, ahead = 0, max(search.first_check, MIN_STEPS, math.ceil(search.n_pairs / block) + 1)
    start = random_basis(backend_of(trace), (block, order), search.seed)
    space = KrylovBasis(*start, max_rows)
    while ahead:
        for _ in range(ahead):
            if space.multiplied + block > max_rows:
                ritz = space.ritz()
                quadrature = quadrature or _quadrature(ritz, space.start_factor)
                space.restart(ritz.leading(max(most_pairs, max_rows // 3)))
            space.extend(operator)
        step, ritz = step + ahead, space.ritz()
        if search.share:
            k, is_found = _count_for_share(ritz, space.start_factor, trace, search.share)
            search = search._replace(k=k, n_pairs=k + spare)
            if search.n_pairs > most_pairs:
                return SolverResult(ritz, "krylov", converged=False)
            if not is_found or search.n_pairs > ritz.values.shape[0]:
                ahead = max(math.ceil(2 * search.n_pairs / block) - step, step // 4, 1)
                if step + ahead > search.max_steps:
                    return SolverResult(ritz, "krylov", converged=False)
                continue
        arguments = (trace, order, search.k, search.n_pairs, block, search.tol)
        promised, checks = _check(
            space.coefficients, ritz, *arguments, search.ignore_below, operator.precision
        )
        # Tracing gives no values, which stops the search as not converged.
        excess, done, repeated = read_scalars(checks) or (math.inf, 0, False)
        progress.append(Progress(step, excess, done))
        ahead = _steps_to_next_check(progress, search)

    converged = excess <= 1
    if converged and search.measures_rounding:
        converged = _rounding_is_small(space, ritz, promised, operator, search)
    # An eigenvalue that was found `block` times may have more copies, so search again
    # with a block that could hold them all.
    if converged and repeated:
        del space
        return lanczos(search._replace(block=search.n_pairs, first_check=0), operator, trace)
    pairs = _ritz_vectors(ritz.leading(search.n_pairs), space.rows.array)
    tail = _tail(*quadrature or _quadrature(ritz, space.start_factor), pairs, trace)
    return SolverResult(pairs, "krylov", tail, converged, search.k if search.share else 0)


def _count_for_share(
    ritz: Eigenpairs, start_factor: Array, trace: Array, share: float
) -> tuple[int, bool]:
    """Count the Ritz values that exceed this share of the trace, and tell whether they do.

    If they fall short, the count is estimated by quadrature.
    """
    xp, wanted = namespace(trace), share_to_exceed(share) * trace
    short = xp.cumulative_sum(ritz.values, axis=0) <= wanted
    values, counts = _quadrature(ritz, start_factor)
    # The leading Ritz values are better than their random weights, so add up from the other end.
    beyond = column_sums(values * counts) - xp.cumulative_sum(values * counts, axis=0)
    left_out = safe_divide(xp.clip(trace - wanted - beyond, min=0.0), values)
    estimate = column_sums(counts - xp.minimum(counts, left_out))
    found = read_scalars(xp.concat([column_sums(indicator(short)), estimate], axis=-1))
    count, size = found[0] if found else math.inf, ritz.values.shape[0]
    return (int(count) + 1, True) if count < size else (int(max([size, *found])), False)


@jittable
def _ritz_vectors(ritz: Eigenpairs, basis: Array) -> Eigenpairs:
    return Eigenpairs(ritz.values, ritz.vectors @ basis[: ritz.vectors.shape[-1], :])


@jittable
def _check(
    coefficients: Array,
    ritz: Eigenpairs,
    trace: Array,
    order: int,
    k: int,
    n_pairs: int,
    block: int,
    tol: float,
    ignore_below: float,
    precision: Precision,
) -> tuple[Array, Array]:
    """Test the Ritz pairs for convergence.

    Returns the promised residuals, and a row of three numbers: the largest ratio of a residual to
    its limit, how many are within it, and whether some eigenvalue is repeated as often as the
    block is wide.
    """
    xp, k = namespace(trace), max(k, 1)
    values, mix = ritz.leading(k)
    residual = _residuals(coefficients, Eigenpairs(values, mix))
    deviations = safe_sqrt(values)
    promised = precision.rtol * values + precision.atol * deviations * deviations[:1, :]
    # Each Ritz value is too small by about residual² / gap, and the gap is taken to be
    # about the value. That error ends up in the noise variance, which has a promised
    # accuracy too.
    tail = xp.maximum(trace - column_sums(values), ignore_below * trace)
    limit = xp.minimum(promised, deviations * safe_sqrt(precision.rtol * tail / k))
    # A cluster of equal eigenvalues that is wider than the block can hide a larger one
    # just above it. That shows in the residual only in proportion to its weight in the
    # random start, so without a clear gap the limit is tightened by that weight.
    gap = values - ritz.values[n_pairs - 1 : n_pairs, :]
    weight = math.sqrt(block / order) / 2
    limit = xp.minimum(limit, xp.maximum(GAP_SHARE * gap, weight * limit))
    width = CLUSTER_WIDTH * promised
    if tol > precision.rtol:
        loose = xp.minimum(tol * values, deviations * safe_sqrt(tol * tail / k))
        limit, promised = xp.maximum(limit, loose), xp.maximum(promised, loose)
        width = width + xp.minimum(CLUSTER_WIDTH * residual, tol / CLUSTER_WIDTH * values)
    wanted = values > ignore_below * values[:1, :]
    excess = xp.where(limit > 0, residual / limit, math.inf)
    excess = xp.where(wanted, excess, 0.0) if ignore_below else excess

    repeated = xp.zeros_like(trace)
    if block < k:
        last = slice(block - 1, k)
        close = values[: k - block + 1, :] - values[last, :] < width[last, :]
        repeated = column_maxima(indicator(close & wanted[last, :]))
    counts = [column_maxima(excess), column_sums(indicator(excess <= 1)), repeated]
    return promised, xp.concat(counts, axis=1)


def _residuals(coefficients: Array, ritz: Eigenpairs) -> Array:
    """Return ‖Cv - λv‖ for each Ritz pair, from the coefficients alone."""
    (values, mix), image = ritz, ritz.vectors @ coefficients
    within, beyond = image[:, : mix.shape[-1]], image[:, mix.shape[-1] :]
    return safe_sqrt(row_sums((within - values * mix) ** 2) + row_sums(beyond**2))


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


class Progress(NamedTuple):
    step: int
    excess: float  # This is the largest ratio of a residual to its limit.
    done: float  # So many pairs are within theirs.


def _steps_to_next_check(progress: list[Progress], search: KrylovSearch) -> int:
    """Predict how many more steps to take. 0 means converged, or too slow to go on."""
    step, excess, done = progress[-1]
    best = min(progress, key=lambda check: (-check.done, check.excess))
    if not 1 < excess < math.inf or step > best.step + STALLED_STEPS + search.n_pairs / 4:
        return 0
    # Pairs converge in order, at a steady pace. Once the last has begun to, its residual falls at
    # a rising rate, so take three quarters of what that predicts, and at least 5% in each step.
    remaining = 0.75 * step * (search.k / done - 1) if done else math.inf
    if len(progress) > 1:
        rate = math.log(progress[-2].excess / excess) / (step - progress[-2].step)
        remaining = min(remaining, 0.75 * math.log(excess) / max(rate, 0.05))
    elif remaining > step / 4:
        remaining = step / 4
    # The first rates are too low, above all with a narrow block, so never give up on those.
    is_early = step < search.max_steps / (2 if search.block < search.n_pairs else 3)
    is_nearly_done = remaining < search.max_steps / 3 and step < 1.5 * search.max_steps
    if step + remaining > search.max_steps and not (is_early or is_nearly_done):
        return 0
    # Where a check is dear, going too far costs less than another check.
    ahead = min(remaining, max(MAX_UNCHECKED, step / 4)) * (1 + min(search.steps_per_check, 4) / 8)
    return int(max(ahead, min(search.steps_per_check / 2, step / 8), 1))


@jittable
def _quadrature(ritz: Eigenpairs, start_factor: Array) -> tuple[Array, Array]:
    """Estimate the whole spectrum, by stochastic Lanczos quadrature.

    The random start's squared weight on a Ritz vector estimates how many eigenvalues
    that Ritz value stands for. Returns the Ritz values, and those counts.
    """
    n_random = start_factor.shape[0]
    counts = row_sums((ritz.vectors[:, :n_random] @ start_factor.mT) ** 2) / n_random
    return namespace(counts).clip(ritz.values, min=0.0), counts


@jittable
def _tail(values: Array, counts: Array, pairs: Eigenpairs, trace: Array) -> Tail:
    """Make the estimated tail agree with its known mean and sum.

    The counts are reweighted linearly in the value, which moves their mean to the true
    one. They are kept positive, and then rescaled to give the exact sum.
    """
    xp, (size, order) = namespace(trace), pairs.vectors.shape
    counts = xp.minimum(counts, xp.clip(xp.cumulative_sum(counts, axis=0) - size, min=0.0))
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
    # A Ritz value below `error` may be nothing but the rounding of the products.
    not_null = values > xp.maximum(along + precision.floor * values[:1, :], error)
    overlaps = vectors @ vectors.mT - backend.identity(max(k, 1))
    return count_passed(
        not_null & (xp.abs(overlaps) < MAX_OVERLAP * epsilon) & (tail > min_tail + rounding)
    )
