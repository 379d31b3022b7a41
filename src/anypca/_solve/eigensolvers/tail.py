"""The tail, which is the variances that are not kept, and two ways to estimate it.

A search finds only the leading pairs. The sum of the other variances is the trace less theirs.
The outlier limits also need to know how that sum is spread, which a random start reveals.
"""

from __future__ import annotations

from typing import NamedTuple

from ..._platform.backend import backend_of, namespace
from ..._platform.jit import jittable
from ..._platform.standard import Array
from ..arithmetic import column_sums, row_sums, safe_divide
from ..products import matmul
from .eigenpairs import Eigenpairs, eigh

# On noise, power laws and planted ranks, so many nodes brought the outlier limits within 0.6% of
# those from the whole spectrum.
NODES = 8
# A difference of so many ε of its terms is good to a percent, which a random start cannot match.
CANCELLED = 1e3
INSIDE = {4: 1e-6, 8: 1e-12}  # A Beta distribution needs its moments this far inside their ranges.


class Tail(NamedTuple):
    """The discarded variances, largest first. Each stands for `counts` equal ones."""

    variances: Array  # (..., m, 1)
    counts: Array  # These are all 1, except where they are estimates.
    total: Array

    @classmethod
    def of(cls, variances: Array, beyond: Tail | None = None) -> Tail:
        """Make a tail of these variances, followed by those of another tail."""
        xp = namespace(variances)
        counts, total = xp.ones_like(variances), xp.sum(variances, axis=-2, keepdims=True)
        if beyond is None:
            return cls(variances, counts, total)
        return cls(
            xp.concat([variances, beyond.variances], axis=-2),
            xp.concat([counts, beyond.counts], axis=-2),
            total + beyond.total,
        )


class Variances(NamedTuple):
    """The whole spectrum: the values that a solver found, and any tail beyond them."""

    values: Array
    beyond: Tail | None


def tail_from_sums(count: int, total: Array, squares: Array, top: Array) -> Tail:
    """Estimate `count` variances between 0 and `top`, from their sum and their sum of squares.

    They are taken to follow the Beta distribution of that mean and variance. It can be a power law,
    an arch like that of noise, or a single value. Its Gaussian quadrature gives the result.
    """
    backend = backend_of(total)
    xp, total = backend.xp, backend.xp.clip(total, min=0.0)
    inside = INSIDE[backend.itemsize(total.dtype)]
    mean = xp.clip(safe_divide(total / count, top), min=inside, max=1 - inside)
    spread = (safe_divide(squares / count, top**2) - mean**2) / (mean - mean**2)
    size = 1 / xp.clip(spread, min=inside, max=1 - inside) - 1  # This is α + β.
    # The canonical moments give a Cholesky factor of the Jacobi matrix (Dette and Studden).
    j = backend.index_column(NODES).mT
    odd, even = (mean * size + j) / (size + 2 * j), (j + 1) / (size + 2 * j + 1)
    before = xp.concat([0 * size, even[..., :-1]], axis=-1)
    factor = xp.sqrt(odd * (1 - before)) * backend.identity(NODES)
    factor += xp.where(j.mT == j + 1, xp.sqrt(even * (1 - odd)), 0.0)
    nodes, vectors = eigh(factor @ factor.mT)
    return Tail(top * xp.clip(nodes, min=0.0), count * vectors[..., :1] ** 2, total)


def tail_from_ratio(
    values: Array,
    count: int,
    trace: Array,
    ratio: Array,
    is_unsettled: Array | None,
    exact: Array | None,
) -> Tail:
    """Estimate the `count` variances beyond these, from Σλ² / Σλ or any `exact` sum of squares.

    That ratio also takes in the values that are flagged as unsettled.
    """
    xp = namespace(values)
    total = trace - xp.sum(values, axis=-2, keepdims=True)
    squares = ratio * total
    if is_unsettled is not None:
        squares += column_sums(is_unsettled * values * (ratio - values))
    squares = squares if exact is None else xp.where(exact > 0, exact, squares)
    squares = xp.where(squares > 0, squares, 0.0)
    top = xp.maximum(values[..., -1:, :], 1e-30 * trace)
    if is_unsettled is not None:  # The last value may be far short of those that it stands above.
        top = xp.maximum(top, xp.minimum(safe_divide(squares, total), values[..., :1, :]))
    return tail_from_sums(count, total, squares, top)


@jittable
def squares_beyond(matrix: Array, values: Array, residuals: Array) -> Array:
    """Return the sum of squares that some Ritz values leave of a matrix's, or 0 if that cancels.

    The `residuals` are the squared ones of the converged pairs, whose values they still lack.
    """
    xp, flat = namespace(matrix), namespace(matrix).reshape(matrix, (*matrix.shape[:-2], 1, -1))
    whole = matmul(flat, flat.mT)
    rest = whole - column_sums(values * values) - 2 * column_sums(residuals)
    return xp.where(rest > CANCELLED * backend_of(matrix).epsilon(matrix.dtype) * whole, rest, 0.0)


@jittable
def lanczos_quadrature(ritz: Eigenpairs, start_factor: Array) -> tuple[Array, Array]:
    """Estimate the whole spectrum, by stochastic Lanczos quadrature.

    The start's squared weight on a Ritz vector estimates how many eigenvalues that Ritz value
    stands for, provided that the start was random. Returns the Ritz values, and those counts.
    """
    n_random = start_factor.shape[0]
    counts = row_sums((ritz.vectors[:, :n_random] @ start_factor.mT) ** 2) / n_random
    return namespace(counts).clip(ritz.values, min=0.0), counts


@jittable
def tail_from_quadrature(values: Array, counts: Array, pairs: Eigenpairs, trace: Array) -> Tail:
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
