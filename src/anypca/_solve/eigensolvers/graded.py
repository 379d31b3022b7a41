"""Small variances beside large ones, from a covariance matrix and no data.

A matrix is *graded* if its columns differ greatly in size, as a timestamp and a
temperature do. Each entry Cᵢⱼ is accurate to a few ε of σᵢσⱼ. So the variance along v
is known to about ε (Σ|vⱼ|σⱼ)², which for small columns is far below the ε λ₁ that one
`eigh` resolves.

The method follows Demmel and Veselić (1992): take a square root of the matrix, and
rotate its rows until they are orthogonal. A rotation of rows changes each column only
by ε of that column's own size.
"""

from __future__ import annotations

from ..._platform.backend import backend_of, namespace
from ..._platform.linalg import linalg
from ..._platform.standard import Array
from ..._platform.tracing import known_true, read_scalar
from ..arithmetic import diagonal, row_sums, safe_divide, safe_sqrt
from .eigenpairs import Eigenpairs, eigh

# A variance below this share of min(λ₁, (Σ|vⱼ|σⱼ)²) is null. It is some 400 epsilon,
# which covers summing and merging a scatter, and is just under the promised error.
NULL_BELOW = 0.95e-13

# Eigenvalues of the correlation matrix are raised to at least this. A dependence among
# large columns then stays above their rounding, and does not mix with small columns.
MIN_CORRELATION_EIGENVALUE = 1e-15

# One `eigh` makes rows orthogonal to about 1e-13, if their squared length is at least
# this share of the largest.
RESOLVED_SHARE = 1e-3

# A column with less than this share of the largest variance counts as constant, since
# epsilon squared times it would underflow.
MIN_VARIANCE = 1e-270


def graded_pairs(covariance: Array) -> Eigenpairs:
    """Find all eigenpairs of a float64 matrix whose largest diagonal entry is 1."""
    xp, variances = namespace(covariance), diagonal(covariance)
    varies = variances > MIN_VARIANCE
    deviations = xp.sqrt(xp.where(varies, variances, 0.0))
    rows = _root_of_correlations(safe_divide(safe_divide(covariance, deviations), deviations.mT))
    # A constant column has only the raised eigenvalue, so any size will do for it.
    least = xp.min(xp.where(varies, deviations, 1.0), axis=-1, keepdims=True)
    deviations = xp.where(varies, deviations, least)
    values, vectors = _singular_pairs(rows * deviations, deviations)
    known_to = xp.minimum((xp.abs(vectors) @ deviations.mT) ** 2, values[..., :1, :])
    null = (values <= NULL_BELOW * known_to) | ~xp.any(varies, axis=-1, keepdims=True)
    return Eigenpairs(xp.where(null, 0.0, values), vectors).sorted()


def _root_of_correlations(correlations: Array) -> Array:
    """Return R such that RᵀR is the correlation matrix."""
    vectors = eigh(correlations).vectors
    # `eigh` errs by ε of its largest eigenvalue, and these Rayleigh quotients do not.
    values = row_sums((vectors @ correlations) * vectors)
    xp = namespace(values)
    return xp.sqrt(xp.clip(values, min=MIN_CORRELATION_EIGENVALUE)) * vectors


def _singular_pairs(rows: Array, deviations: Array) -> Eigenpairs:
    """Find the eigenpairs of `rows.mT @ rows`, one group of similar size at a time."""
    backend, (*stack, remaining, d) = backend_of(rows), rows.shape
    # The loop needs one matrix's values, so for a stack or while tracing one SVD has to do.
    if stack or read_scalar(rows[0, 0], None) is None:
        _, singular_values, axes = linalg.svd(rows)
        return Eigenpairs(singular_values[..., None] ** 2, axes)

    found = Eigenpairs(backend.full((0, 1), 0.0), backend.full((0, d), 0.0))
    while True:
        values, rotation = eigh(rows @ rows.mT)
        rows = rotation @ rows
        resolved = values > RESOLVED_SHARE * values[:1, :]
        count = max(int(read_scalar(backend.xp.count_nonzero(resolved), 0)), 1)
        values = row_sums(rows[:count, :] ** 2)
        found = found.followed_by(
            Eigenpairs(values, safe_divide(rows[:count, :], safe_sqrt(values)))
        )
        if (remaining := remaining - count) == 0:
            return found.sorted()
        rows = _orthogonal_to(found.vectors, rows[count:, :], deviations)


def _orthogonal_to(axes: Array, rows: Array, deviations: Array) -> Array:
    """Project the axes out, until the rows' entries in large columns stop shrinking.

    Each projection leaves ε of what it removes. That can still be far more than a
    combination of small columns should have there.
    """
    xp = namespace(rows)
    sizes = xp.abs(rows) @ deviations.mT
    while True:
        rows = rows - (rows @ axes.mT) @ axes
        sizes, earlier = xp.abs(rows) @ deviations.mT, sizes
        if known_true(~(sizes < earlier / 2)):
            return rows
