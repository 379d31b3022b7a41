"""Small variances beside large ones, from a covariance matrix and no data.

Each entry Cᵢⱼ is good to a few epsilon of σᵢσⱼ. So the variance along v is known to
about epsilon times (Σ|vⱼ|σⱼ)², which for quiet columns is far below the epsilon times
λ₁ that one `eigh` resolves. The method follows Demmel and Veselić (1992): take a square
root of the matrix, and rotate its rows until they are orthogonal. A rotation of rows
changes each column only by epsilon of that column's own size.
"""

from __future__ import annotations

from .._platform.backend import backend_of, namespace
from .._platform.host import linalg
from .._platform.standard import Array
from .._platform.tracing import surely, value
from .arithmetic import diagonal, divide, root, sum_across
from .pairs import Pairs, eigh

# A variance below this share of min(λ₁, (Σ|vⱼ|σⱼ)²) is null. It is some 400 epsilon,
# which covers summing and merging a scatter, and is just under the promised error.
NULL_BELOW = 0.95e-13

# Eigenvalues of the correlation matrix are raised to at least this. A dependence among
# loud columns then stands clear of rounding, and does not mix with quiet columns.
LEAST_CORRELATION_EIGENVALUE = 1e-15

# Rows down to this share of the longest one's square are orthogonal to about 1e-13
# after one `eigh`.
RESOLVED_SHARE = 1e-3

# A column with less than this share of the largest variance counts as constant, since
# epsilon squared times it would underflow.
LEAST_VARIANCE = 1e-270


def graded_pairs(covariance: Array) -> Pairs:
    """All eigenpairs of a float64 matrix whose largest diagonal entry is 1."""
    xp, variances = namespace(covariance), diagonal(covariance)
    varies = variances > LEAST_VARIANCE
    deviations = xp.sqrt(xp.where(varies, variances, 0.0))
    rows = _root_of_correlations(divide(divide(covariance, deviations), deviations.mT))
    # Any size will do for a constant column, which has only the raised eigenvalue.
    deviations = xp.where(varies, deviations, xp.min(xp.where(varies, deviations, 1.0)))
    values, vectors = _singular_pairs(rows * deviations, deviations)
    known_to = xp.minimum((xp.abs(vectors) @ deviations.mT) ** 2, values[:1, :])
    null = (values <= NULL_BELOW * known_to) | ~xp.any(varies)
    return Pairs(xp.where(null, 0.0, values), vectors).sorted()


def _root_of_correlations(correlations: Array) -> Array:
    vectors = eigh(correlations).vectors
    # `eigh` errs by epsilon of its largest value, and these Rayleigh quotients do not.
    values = sum_across((vectors @ correlations) * vectors)
    xp = namespace(values)
    return xp.sqrt(xp.clip(values, min=LEAST_CORRELATION_EIGENVALUE)) * vectors


def _singular_pairs(rows: Array, deviations: Array) -> Pairs:
    """The eigenpairs of `rows.mT @ rows`, the largest group at a time."""
    backend, (remaining, d) = backend_of(rows), rows.shape
    if value(rows[0, 0], None) is None:  # While tracing, one SVD has to do.
        _, singular_values, axes = linalg.svd(rows)
        return Pairs(singular_values[:, None] ** 2, axes)

    found = Pairs(backend.full((0, 1), 0.0), backend.full((0, d), 0.0))
    while True:
        values, rotation = eigh(rows @ rows.mT)
        rows, resolved = rotation @ rows, values > RESOLVED_SHARE * values[:1, :]
        count = max(int(value(backend.xp.count_nonzero(resolved), 0)), 1)
        values = sum_across(rows[:count, :] ** 2)
        found = found.then(Pairs(values, divide(rows[:count, :], root(values))))
        if (remaining := remaining - count) == 0:
            return found.sorted()
        rows = _orthogonal_to(found.vectors, rows[count:, :], deviations)


def _orthogonal_to(axes: Array, rows: Array, deviations: Array) -> Array:
    """Project until the rows' parts in the loud columns stop shrinking.

    Each projection leaves epsilon of what it removes, which can still be far more than
    a row of quiet columns should have there.
    """
    xp = namespace(rows)
    sizes = xp.abs(rows) @ deviations.mT
    while True:
        rows = rows - (rows @ axes.mT) @ axes
        sizes, earlier = xp.abs(rows) @ deviations.mT, sizes
        if surely(~(sizes < earlier / 2)):
            return rows
