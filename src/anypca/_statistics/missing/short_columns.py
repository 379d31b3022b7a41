"""The M step for columns that have far fewer values than the others.

Plain EM fills such a column in all rows, so its own values are a small share of what is averaged,
and each round moves by only that share. But a Gaussian factorises into that of the fuller columns
and a regression on those, and the regression needs only the rows that have the column (Anderson,
1957). So the columns are put in tiers by their counts, and each tier is regressed on those before.

A short column may have fewer values than predictors. So each of its p standardised slopes has a
Gaussian prior of variance 1/p, which is a ridge of p times the residual variance.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from ..._platform.backend import backend_of
from ..._platform.host import read_scalars
from ..._platform.standard import Array
from ..._solve.arithmetic import column_sums, diagonal, indicator, safe_divide
from ..._solve.eigensolvers.eigenpairs import eigh
from .observed import ObservedColumns

# Each tier has this many times fewer values than the one before, which bounds EM's slowness in it.
TIER_RATIO = 4
# With as few values as predictors, any column fits exactly. So the ridge assumes that at least this
# share of the variance is unexplained, which falls to 0 at two values for each predictor.
UNEXPLAINED = 0.5
FLOOR = 1e-10  # This keeps a covariance invertible where columns are exactly dependent.


class Tier(NamedTuple):
    """Some short columns. Each mask is a row (1, d) of 0 and 1."""

    own: Array
    earlier: Array
    unit_ridge: float  # This is the ridge for a residual variance of 1, in rows.
    least_residual: Array

    def row_mask(self, observed: Array) -> Array:
        """Select the rows that have a value in this tier or a later one."""
        return indicator(observed @ (1 - self.earlier).mT > 0)


def tiers_of(columns: ObservedColumns) -> list[Tier]:
    """List the tiers after the first, whose columns are not short."""
    counts, xp = columns.counts, backend_of(columns.counts).xp
    levels = xp.floor(xp.log(xp.max(counts) / counts) / math.log(TIER_RATIO))
    # Heavy weights add no distinct values, so they must not outweigh the prior.
    weight = columns.rows / float(columns.weight_sums.kish_size)
    found, tiers = read_scalars(levels), []
    for level in sorted(set(found) - {0.0}):
        p = sum(each < level for each in found)
        least = UNEXPLAINED * xp.clip(1 - counts / weight / (2 * p), min=0.0)
        tiers.append(Tier(indicator(levels == level), indicator(levels < level), p * weight, least))
    return tiers


def regressed(
    tier: Tier, last: Array, shift: Array, covariance: Array, rows: Array, sums: list[Array]
) -> tuple[Array, Array]:
    """Extend the new estimate of the earlier tiers to this one.

    `last` is the covariance of the last round. `sums` are the expected first and second moments
    over the tier's `rows`. They and `shift` are about the last round's mean.
    """
    backend, own, earlier = backend_of(last), tier.own, tier.earlier
    xp, identity = backend.xp, backend.identity(last.shape[-1])
    ridges = tier.unit_ridge * xp.maximum(_slopes(tier, last, 0.0)[1], tier.least_residual) / rows

    mean = sums[0] / rows
    scatter = (sums[1] + sums[1].mT) / (2 * rows) - mean.mT * mean
    slopes = _slopes(tier, scatter, ridges)[0]
    to_residuals = identity * own - slopes
    residual = to_residuals.mT @ scatter @ to_residuals
    residual = residual + identity * ridges * column_sums(slopes * slopes)

    predict = identity * earlier + slopes
    return shift @ predict + mean @ to_residuals, predict.mT @ covariance @ predict + residual


def _slopes(tier: Tier, covariance: Array, ridges: Array | float) -> tuple[Array, Array]:
    """Regress each column of a tier with its own ridge. Also return the variance that is left."""
    values, vectors = eigh(covariance * tier.earlier * tier.earlier.mT)
    cross = covariance * tier.own * tier.earlier.mT
    slopes = vectors.mT @ safe_divide(vectors @ cross, values + ridges + FLOOR) * tier.earlier.mT
    return slopes, diagonal(covariance) - column_sums(slopes * cross)
