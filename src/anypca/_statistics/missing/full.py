"""EM for the mean and the whole covariance (Dempster, Laird and Rubin, 1977).

It assumes no rank, and so needs many more rows than columns.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from ..._platform.backend import backend_of, namespace
from ..._platform.host import add_at, read_scalars
from ..._platform.linalg import linalg
from ..._platform.standard import Array
from ..._platform.tracing import read_scalar
from ..._solve.arithmetic import (
    column_maxima,
    column_sums,
    diagonal,
    row_maxima,
    safe_divide,
    safe_sqrt,
)
from ..._solve.eigensolvers.eigenpairs import eigh
from ..._solve.moments.moments import Moments
from ..._solve.moments.request import ROWS_PER_COLUMN
from ..._solve.source import ROWS, Block, BlockHint, Source, sum_over_blocks
from .observed import ObservedColumns
from .short_columns import FLOOR as FLOOR
from .short_columns import Tier, regressed, tiers_of
from .squarem import fixed_point

# The prior has the weight of one row, whose values are independent and each have the
# variance that the other columns leave unexplained.
PRIOR_ROWS = 1.0

# EM stops within this distance of its limit, in the standardised means and in the
# matrix logarithm of the covariance. The latter is a relative error in each variance.
TOLERANCE = 1e-3

# Variances below this are compared by their difference, since their ratio is only
# rounding. With the tolerance above, that still follows a null down to 1e-9.
SMALL_VARIANCE = 1e-6

# Each row needs a matrix for its missing values. This many entries are held at once.
VALUES_AT_ONCE = 2**17


class Gaussian(NamedTuple):
    """An estimate of the standardised columns' distribution."""

    mean: Array  # (1, d)
    covariance: Array
    # SQUAREM extrapolates this square root, since its square is never indefinite.
    square_root: Array
    logarithm: Array

    @classmethod
    def of(cls, mean: Array, covariance: Array) -> Gaussian:
        xp, (variances, vectors) = namespace(mean), eigh(covariance)
        logs = xp.log(xp.clip(variances, min=0.0) + SMALL_VARIANCE)
        functions = (vectors.mT @ (each * vectors) for each in (safe_sqrt(variances), logs))
        return cls(mean, covariance, *functions)

    def coordinates(self) -> Array:
        xp = namespace(self.mean)
        return xp.concat([self.mean, xp.reshape(self.square_root, (1, -1))], axis=-1)

    def moved_to(self, coordinates: Array) -> Gaussian:
        d = self.mean.shape[-1]
        square_root = namespace(self.mean).reshape(coordinates[:, d:], (d, d))
        return Gaussian.of(coordinates[:, :d], square_root.mT @ square_root)

    def distance_to(self, other: Gaussian) -> Array:
        return row_maxima(self.changes_by_column(other)) / TOLERANCE

    def changes_by_column(self, other: Gaussian) -> Array:
        xp = namespace(self.mean)
        changes = [self.mean - other.mean, self.logarithm - other.logarithm]
        return column_maxima(xp.abs(xp.concat(changes, axis=0)))

    def precision(self, rows: Array) -> Array:
        """Invert the covariance, with a prior that weighs one of each column's `rows`."""
        identity = backend_of(self.mean).identity(self.mean.shape[-1])
        floored = self.covariance + FLOOR * identity
        unexplained = 1 / namespace(floored).abs(diagonal(linalg.inv(floored)))
        return linalg.inv(floored + PRIOR_ROWS / rows * unexplained * identity)


def expected_moments(source: Source, columns: ObservedColumns) -> Moments:
    """Run EM to convergence, and return the moments of the complete data."""
    d, n = source.shape[-1], columns.rows
    hint = BlockHint(ROWS, source.backend.widest_float, ROWS_PER_COLUMN * d, d * d)
    tiers = tiers_of(columns)
    correlations, shared_rows, tier_rows = _pairwise(source, columns, tiers, hint)
    rows = 0 * columns.counts + n  # Each column is estimated from this many rows.
    for tier, count in zip(tiers, tier_rows, strict=True):
        rows = rows + tier.own * (count - n)
    xp, paired = namespace(shared_rows), shared_rows > 0
    fewest_by_column = read_scalars(xp.min(shared_rows, axis=0, keepdims=True))
    unpaired = [j for j, count in enumerate(fewest_by_column) if count == 0]

    def em_step(now: Gaussian) -> Gaussian:
        kernel = partial(_sums_by_tier, columns, tiers, now.mean, now.precision(rows))
        first, second, *others = sum_over_blocks(source, kernel, hint)
        shift = first / n
        covariance = (second + second.mT) / (2 * n) - shift.mT * shift
        for index, (tier, count) in enumerate(zip(tiers, tier_rows, strict=True)):
            sums = others[2 * index : 2 * index + 2]
            shift, covariance = regressed(tier, now.covariance, shift, covariance, count, sums)
        for column in unpaired:
            covariance = _completed(covariance, paired, column)
        return Gaussian.of(now.mean + shift, covariance)

    # Let two columns be observed together in a share s of the rows. The slowness is
    # then 1 / s if those rows are random, and under 1 / s³ if they are a Gaussian's
    # tail.
    inverse_shares = xp.minimum(rows, rows.mT) / xp.clip(shared_rows, min=1.0)
    slowness = float(xp.max(xp.where(paired, inverse_shares, 1.0))) ** 3
    start = Gaussian.of(0 * columns.mean, correlations)
    mean, covariance, *_ = fixed_point(em_step, start, slowness, source.describe)
    moments = columns.moments(source, mean, diagonal(covariance))
    return moments._replace(scatter=covariance * columns.spread * columns.spread.mT)


def _pairwise(
    source: Source, columns: ObservedColumns, tiers: list[Tier], hint: BlockHint
) -> tuple[Array, Array, list[Array]]:
    """Start from the pairwise-complete correlations, made positive definite.

    Also returns the number of rows that each two columns share, and that each tier has.
    """

    def sums(block: Block) -> list[Array]:
        values, observed, weights = columns.read(block)
        pairs = [(terms * weights).mT @ terms for terms in (values, observed)]
        return pairs + [weights.mT @ tier.row_mask(observed) for tier in tiers]

    products, counts, *tier_rows = sum_over_blocks(source, sums, hint)
    variances, vectors = eigh(safe_divide(products, counts))
    xp = namespace(variances)
    variances = xp.maximum(variances, xp.clip(-variances[-1:, :], min=1e-3))
    return vectors.mT @ (variances * vectors), counts, tier_rows


def _completed(covariance: Array, paired: Array, column: int) -> Array:
    """Make a column conditionally independent of those that it shares no row with.

    The likelihood is flat in those covariances, so EM would take about n rounds to move
    them. This is one step of Dempster's (1972) maximum-determinant completion.
    """
    backend, d = backend_of(covariance), covariance.shape[-1]
    xp = backend.xp
    identity = backend.identity(d)
    own = slice(column, column + 1)
    is_own = identity[:, own] > 0
    given = paired[:, own] & ~is_own
    among_given = xp.where(given & given.mT, covariance + FLOOR * identity, identity)
    slopes = linalg.solve(among_given, xp.where(given, covariance[:, own], 0.0))
    new = xp.where(paired[:, own], covariance[:, own], covariance @ slopes)
    return xp.where(is_own, new.mT, xp.where(is_own.mT, new, covariance))


def _sums_by_tier(
    columns: ObservedColumns, tiers: list[Tier], mean: Array, precision: Array, block: Block
) -> list[Array]:
    """List the `_expected_sums` over all rows, and then over each tier's."""
    values, observed, weights = columns.read(block)
    each = [weights, *(weights * tier.row_mask(observed) for tier in tiers)]
    return [x for own in each for x in _expected_sums(mean, precision, values, observed, own)]


def _expected_sums(
    mean: Array, precision: Array, values: Array, observed: Array, weights: Array
) -> list[Array]:
    """Take the E step: sum E[x - mean] and E[(x - mean)(x - mean)ᵀ] over some rows."""
    backend, (m, d) = backend_of(values), values.shape
    xp = backend.xp
    # Rows with about as many missing values go together, so that little padding is
    # needed.
    counts = xp.where(weights[:, 0] > 0, d - xp.sum(observed, axis=-1), 0.0)
    order = xp.argsort(-counts, axis=0, stable=True)
    centred, observed, weights, counts = (
        xp.take(x, order, axis=0) for x in ((values - mean) * observed, observed, weights, counts)
    )
    parts, left, start = [], backend.full((d, d), 0.0), 0
    while start < m and (most := int(read_scalar(counts[start], 0))):
        group = slice(start, min(start + max(VALUES_AT_ONCE // most**2, 1), m))
        own = (x[group, :] for x in (centred, observed, weights))
        filled, covariance = _conditional(precision, most, *own)
        parts.append(filled)
        left, start = left + covariance, group.stop
    filled = xp.concat([*parts, centred[start:, :]] if start < m else parts or [centred], axis=0)
    weighted = filled * weights
    return [column_sums(weighted), weighted.mT @ filled + left]


def _conditional(
    precision: Array, most: int, centred: Array, observed: Array, weights: Array
) -> tuple[Array, Array]:
    """Fill rows with their conditional means, and sum their conditional covariances.

    With precision P, missing columns m and observed columns o, the covariance is Pₘₘ⁻¹
    and the mean is -Pₘₘ⁻¹ Pₘₒ xₒ. No row has over `most` missing values.
    """
    backend, (m, d) = backend_of(centred), centred.shape
    xp = backend.xp
    # The missing columns sort first, and observed ones pad each row to `most`.
    missing = xp.argsort(observed, axis=-1, stable=True)[:, :most]
    real = 1 - xp.take_along_axis(observed, missing, axis=-1)[:, :, None]
    pairs = xp.reshape(missing[:, :, None] * d + missing[:, None, :], (-1,))
    own = xp.take(xp.reshape(precision, (-1,)), pairs, axis=0)
    own = xp.reshape(own, (m, most, most)) * real * real.mT
    covariances = linalg.inv(own + (1 - real) * backend.identity(most)) * real
    rhs = xp.take_along_axis(centred @ precision, missing, axis=-1)[:, :, None]

    rows = xp.arange(m, dtype=missing.dtype, device=backend.device)[:, None]
    means = add_at((m, d), rows * d + missing, covariances @ rhs)
    return centred - means, add_at((d, d), pairs, covariances * weights[:, :, None])
