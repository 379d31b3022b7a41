"""Block Lanczos iteration, for a few leading eigenpairs.

It uses full reorthogonalisation and thick restarts. It stops when every wanted Ritz
pair has a residual ‖Cv - λv‖ within the promised accuracy.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from ..._platform.backend import backend_of, namespace
from ..._platform.buffers import GrowingRows
from ..._platform.host import random_basis, random_normal, read_scalars
from ..._platform.jit import jittable
from ..._platform.standard import Array
from ..._platform.tracing import known_true
from ..arithmetic import column_maxima, column_sums, indicator, row_sums, safe_divide, safe_sqrt
from ..operators.base import LinearOperator
from ..precision import Precision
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
from .orthonormal import orthonormal_beyond, svqb
from .tail import (
    Tail,
    lanczos_quadrature,
    squares_beyond,
    tail_from_quadrature,
    tail_from_ratio,
)

# The first check comes after at least this many steps, and later ones at most so many apart.
MIN_STEPS, MAX_UNCHECKED = 3, 8
# After this many steps with no better residual, only rounding error is left.
STALLED_STEPS = 40
# Residuals of this many ε of the largest variance are rounding too. They were measured at 2 to 7.
RESIDUAL_ROUNDINGS = 32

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


def lanczos(search: Search, operator: Any, trace: Array) -> SolverResult | None:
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
                quadrature = quadrature or lanczos_quadrature(ritz, space.start_factor)
                space.restart(ritz.leading(max(most_pairs, max_rows // 3)))
            space.extend(operator)
        step, ritz = step + ahead, space.ritz()
        if search.share:
            k, is_found = _count_for_share(ritz, space.start_factor, trace, search.share)
            search = search._replace(k=k, n_pairs=k + spare)
            if search.n_pairs > most_pairs:
                return None
            if not is_found or search.n_pairs > ritz.values.shape[0]:
                ahead = max(math.ceil(2 * search.n_pairs / block) - step, step // 4, 1)
                if step + ahead > search.max_steps:
                    return None
                continue
        promised, checks = _check(
            space.coefficients, ritz, trace, order, search, operator.precision
        )
        # Tracing gives no values, which stops the search as not converged.
        excess, done, repeated, is_rounding = read_scalars(checks) or (math.inf, 0, False, False)
        progress.append(Progress(step, excess, done, bool(is_rounding)))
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
    quadrature = quadrature or lanczos_quadrature(ritz, space.start_factor)
    if search.has_few_rows:
        tail = _tail_of_few_rows(
            space, ritz.leading(search.n_pairs), *quadrature, operator, trace, search.k
        )
    else:
        tail = tail_from_quadrature(*quadrature, pairs, trace)
    converged = converged and known_true(overlap_excess(pairs.vectors, search.k) < 1)
    image = _image_of_sum(ritz.leading(search.k), space.coefficients, space.rows.array)
    kept = search.k if search.share else 0
    return SolverResult(pairs, "krylov", tail, converged, kept, image=image)


def _tail_of_few_rows(
    space: KrylovBasis,
    ritz: Eigenpairs,
    nodes: Array,
    counts: Array,
    operator: Any,
    trace: Array,
    k: int,
) -> Tail:
    """Take only two moments from the quadrature, which gives those with no bias."""
    values, squares = ritz.values, _residuals(space.coefficients, ritz) ** 2
    is_unsettled = are_unsettled(squares, values)
    is_beyond = backend_of(trace).index_column(nodes.shape[0]) >= column_sums(1 - is_unsettled)
    sizes = counts * nodes * indicator(is_beyond)
    ratio = safe_divide(column_sums(sizes * nodes), column_sums(sizes))
    exact = squares_beyond(operator.matrix, values, squares[:k, :]) if operator.explicit else None
    return tail_from_ratio(
        values, operator.order - values.shape[0], trace, ratio, is_unsettled, exact
    )


def _count_for_share(
    ritz: Eigenpairs, start_factor: Array, trace: Array, share: float
) -> tuple[int, bool]:
    """Count the Ritz values that exceed this share of the trace, and tell whether they do.

    If they fall short, the count is estimated by quadrature.
    """
    xp, wanted = namespace(trace), share_to_exceed(share) * trace
    short = xp.cumulative_sum(ritz.values, axis=0) <= wanted
    values, counts = lanczos_quadrature(ritz, start_factor)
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
def _image_of_sum(ritz: Eigenpairs, coefficients: Array, basis: Array) -> Array:
    return column_sums(ritz.vectors) @ coefficients @ basis


@jittable
def _check(
    coefficients: Array,
    ritz: Eigenpairs,
    trace: Array,
    order: int,
    search: Search,
    precision: Precision,
) -> tuple[Array, Array]:
    """Test the Ritz pairs for convergence.

    Returns the promised residuals, and a row of four numbers: the largest ratio of a residual to
    its limit, how many are within it, whether some eigenvalue is repeated as often as the block is
    wide, and whether every residual is down to rounding.
    """
    xp, k, block, tol = namespace(trace), max(search.k, 1), search.block, search.tol
    values, mix = ritz.leading(k)
    residual = _residuals(coefficients, Eigenpairs(values, mix))
    promised, limit = allowed_residuals(ritz.values, trace, order, search, precision)
    width = CLUSTER_WIDTH * promised
    if tol > precision.rtol:
        promised = xp.maximum(promised, limit)
        width = width + xp.minimum(CLUSTER_WIDTH * residual, tol / CLUSTER_WIDTH * values)
    wanted = values > search.ignore_below * values[:1, :]
    is_seen = values > min(faintest_seen(precision), search.ignore_below or 1) * values[:1, :]
    excess = xp.where((limit > 0) & is_seen, residual / limit, math.inf)
    excess = xp.where(wanted, excess, 0.0) if search.ignore_below else excess

    repeated = xp.zeros_like(trace)
    if block < k:
        last = slice(block - 1, k)
        close = values[: k - block + 1, :] - values[last, :] < width[last, :]
        repeated = column_maxima(indicator(close & wanted[last, :]))
    counts = [column_maxima(excess), column_sums(indicator(excess <= 1)), repeated]
    rounding = RESIDUAL_ROUNDINGS * backend_of(trace).epsilon(values.dtype) * values[:1, :]
    is_rounding = indicator(column_maxima(residual) <= rounding)
    return promised, xp.concat([*counts, is_rounding], axis=1)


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
    search: Search,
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
    is_rounding: bool


def _steps_to_next_check(progress: list[Progress], search: Search) -> int:
    """Predict how many more steps to take. 0 means converged, or too slow to go on."""
    step, excess, done, is_rounding = progress[-1]
    best = min(progress, key=lambda check: (-check.done, check.excess))
    if not 1 < excess < math.inf or step > best.step + STALLED_STEPS + search.n_pairs / 4:
        return 0
    # Once rounding alone decides which pairs are within their limits, more steps cannot help.
    if is_rounding and len(progress) > 1 and progress[-2].is_rounding and done < best.done:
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
